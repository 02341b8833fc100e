"""Turn a formula and a table into features and targets, through formulaic."""

import re
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy, replace
from dataclasses import dataclass
from typing import Any, cast

import narwhals as nw
import numpy as np
lazy import formulaic
lazy import pandas as pd
lazy from formulaic.errors import FormulaicError

from gradfit import losses, models
from gradfit._formatting import format_list
from gradfit._tracing.traced_objective import is_builtin
from gradfit._validation import frames, tables
from gradfit._validation.arrays import ValidatedInput
from gradfit._validation.checksums import compute_checksum
from gradfit._validation.constraints import list_fixed_names
lazy from gradfit.problem import Problem

INTERCEPT = "Intercept"
MAX_PROBED_ROWS = 8
_CATEGORY_OF_COLUMN = re.compile(r"C\(\s*`?([^`,()]+?)`?\s*[,)]")


@dataclass(frozen=True, eq=False)
class _Encoder:
    """One side of a formula, with the categories, centres and knots that its table gave it."""

    text: str
    spec: formulaic.ModelSpec
    context: Mapping[str, object]
    """The caller's own functions and values that it uses."""
    numeric_columns: frozenset[str]
    mixing_terms: tuple[str, ...] = ()
    """Those that read other rows, as x - x.mean() does. They hold only for the same table."""
    checksum: int = 0

    @property
    def categories(self) -> dict[str, list[Any]]:
        return _list_categories(self.spec)

    def find_raw_table(self, value: object) -> pd.DataFrame | None:
        """Return None for what is no table, and for one that is already encoded."""
        if (table := tables.convert_to_pandas(value)) is None:
            return None
        names, encoded = set(table.columns), set(self.spec.column_names) - {INTERCEPT}
        return None if names >= encoded and not names >= self.spec.required_variables else table

    def encode(self, table: pd.DataFrame) -> pd.DataFrame:
        variables = sorted(self.spec.required_variables)
        if missing := [repr(name) for name in variables if name not in table.columns]:
            raise ValueError(
                f"the table lacks {format_list(missing)}, which the formula {self.text!r} uses. It "
                f"has {format_list(list(map(repr, table.columns)))}."
            )
        # Another column could shadow a variable of the caller's.
        table = tables.normalize_dtypes(table.loc[:, variables], self.text)
        tables.validate_columns(table, variables, self.text)
        for name in self.numeric_columns.intersection(variables):
            if not pd.api.types.is_numeric_dtype(table[name]):
                raise TypeError(
                    f"column {name!r} held numbers when the problem was built, but now holds "
                    f"{table[name].iloc[0]!r}. Convert it, as with pd.to_numeric."
                )
        try:
            for factor, categories in self.categories.items():
                self._validate_categories(factor, categories, table)
            matrix = self.evaluate(table)
        except ValueError, FormulaicError:
            if not self.mixing_terms:
                raise
            matrix = None
        if matrix is None or (self.mixing_terms and _hash_matrix(matrix) != self.checksum):
            raise ValueError(
                f"in the formula {self.text!r}, {format_list(self.mixing_terms, 4)} depends on the "
                "other rows of its table, so it would mean something else for these. Use center(x) "
                "or scale(x), which remember the table, or compute it beforehand as a column."
            )
        return matrix

    def evaluate(self, table: pd.DataFrame) -> pd.DataFrame:
        spec = deepcopy(self.spec)  # formulaic writes to the state of a spec that it evaluates
        try:
            with np.errstate(all="ignore"):
                return pd.DataFrame(spec.get_model_matrix(table, self.context, na_action="raise"))
        except (ValueError, FormulaicError) as error:
            raise ValueError(
                f"a term of the formula {self.text!r} has no value for some row. {error} Drop the "
                "rows that are outside its domain, or widen it."
            ) from error

    def _validate_categories(self, factor: str, known: list[Any], table: pd.DataFrame) -> None:
        """formulaic would encode a new category as the baseline."""
        name = match[1] if (match := _CATEGORY_OF_COLUMN.match(factor)) else factor
        if name in table.columns:
            unseen = table[name][~table[name].isin(known).to_numpy()].tolist()
        else:
            fresh: Any = formulaic.model_matrix(f"0 + {{{factor}}}", table, context=self.context)
            (present,) = _list_categories(fresh.model_spec).values()
            unseen = [value for value in present if value not in known]
        if unseen:
            raise ValueError(
                f"{name!r} has the category {unseen[0]!r}, which the fit has no parameter for. It "
                f"knows {format_list(list(map(repr, known)))}. Drop or relabel such rows, or fit "
                "again with rows of that category."
            )


@dataclass(frozen=True, eq=False)
class Formula:
    """Encodes raw rows as the table of `Problem.from_formula` was encoded."""

    features: _Encoder
    targets: _Encoder
    drops_intercept: bool
    """Whether the model has an intercept of its own, in place of a column of ones."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The categories of the target, in the order of their labels. Empty if it is numeric."""
        return tuple(map(str, next(iter(self.targets.categories.values()), ())))

    def encode_features(self, x: object) -> object:
        """Encode raw rows. A matrix or a table that is already encoded passes through."""
        variables = sorted(self.features.spec.required_variables)
        if isinstance(x, ValidatedInput):
            return x
        if tables.convert_to_pandas(x) is None:
            names, shape = frames.get_column_names(x), np.shape(cast("np.ndarray", x))
            if len(shape) == len(variables) == 1 and names in (None, tuple(variables)):
                x = {variables[0]: x}
            elif shape[1:] == (len(variables),) and not self._is_identity(variables):
                raise ValueError(
                    f"x has no column names, so it could hold {format_list(variables)} or the "
                    "formula's terms. Pass a data frame, or a dict of the columns."
                )
        if (table := self.features.find_raw_table(x)) is None:
            return x
        return self.select_features(self.features.encode(table))

    def encode_targets(self, y: object) -> object:
        """Encode raw rows, or categories. Other values are taken as the targets themselves."""
        series = frames.wrap_frame(y)
        if self.classes and isinstance(series, nw.Series) and not series.dtype.is_numeric():
            y = series.to_frame().to_native()
        if (table := self.targets.find_raw_table(y)) is None:
            return y
        return self.select_targets(self.targets.encode(table))

    def select_features(self, matrix: pd.DataFrame) -> pd.DataFrame:
        return matrix.drop(columns=INTERCEPT) if self.drops_intercept else matrix

    def select_targets(self, matrix: pd.DataFrame) -> pd.DataFrame | pd.Series:
        if self.classes:
            name = next(iter(self.targets.categories))
            return pd.Series(matrix.to_numpy().argmax(axis=1), matrix.index, name=name)
        return matrix.iloc[:, 0] if matrix.shape[1] == 1 else matrix

    def describe(self, loss: object) -> str:
        if loss is losses.logistic and self.classes:
            return f"Formula {self.features.text}, for the probability of {self.classes[1]!r}."
        return f"Formula {self.features.text}."

    def attach_to(self, problem: Problem) -> Problem:
        """Give a problem that was built during this call the formula, and its classes' names."""
        vars(problem)["_formula"] = self
        if self.classes and problem._labels and problem._labels.class_count == len(self.classes):
            vars(problem)["_parameters"] = replace(problem._parameters, target_names=self.classes)
        return problem

    def _is_identity(self, variables: Sequence[str]) -> bool:
        return sorted(self.features.spec.column_names[self.drops_intercept :]) == list(variables)


def build_formula_problem(
    text: str, table: object, scope: Mapping[str, object], options: dict[str, Any]
) -> Problem:
    if not isinstance(text, str) or text.count("~") != 1 or not text.partition("~")[0].strip():
        raise ValueError(f'formula must be text such as "y ~ x + C(group)", but it is {text!r}.')
    if (data := tables.convert_to_pandas(table)) is None:
        raise TypeError(f"table must be a data frame, but it is a {type(table).__name__}.")
    if not len(data):
        raise ValueError("table has no rows. Check the filter or slice that produced it.")
    data = tables.normalize_dtypes(data, text)
    for name, column in data.items():
        if isinstance(column.dtype, pd.CategoricalDtype):  # they would give columns of zeros
            data[name] = column.cat.remove_unused_categories()
    (features, x), (targets, y) = (
        _build_encoder(text, spec, data, scope) for spec in _learn_specs(text, data, scope)
    )
    is_linear = options.get("model", models.linear) is models.linear
    formula = Formula(features, targets, is_linear and x.columns[0] == INTERCEPT and x.shape[1] > 1)
    _validate_classes(formula, options.get("loss", losses.mse))

    for name in ("weights", "sigma"):
        if isinstance(column := options.get(name), str):
            if column not in data.columns:
                raise ValueError(f"{name} names the column {column!r}, which the table lacks.")
            options[name] = data[column]
    if is_linear and not formula.drops_intercept:
        options["fixed"] = (*list_fixed_names(options.get("fixed")), "intercept")
    problem = Problem(formula.select_features(x), formula.select_targets(y), **options)
    return formula.attach_to(problem)


def _learn_specs(
    text: str, table: pd.DataFrame, scope: Mapping[str, object]
) -> list[formulaic.ModelSpec]:
    """Return the specs of the right side and the left."""
    try:
        # Whatever formulaic warns of here is an error once the specs encode the table.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            matrices: Any = formulaic.model_matrix(text, table, context=scope, na_action="ignore")
    except Exception as error:
        named = [name for name in table.columns if tables.is_named(name, text)]
        tables.validate_columns(table, named, text)
        remedy = (
            f"The table has {format_list(list(map(repr, table.columns)), 30)}. Put a name with "
            "spaces or symbols in `backticks`."
        )
        if dates := [name for name in named if table[name].dtype.kind == "M"]:
            column = f"table[{dates[0]!r}]"
            remedy = f"Convert the dates in {dates[0]!r} to ({column} - {column}.min()).dt.days."
        raise ValueError(f"the formula {text!r} cannot be evaluated. {error}\n{remedy}") from error
    specs: list[Any] = [getattr(side, "model_spec", None) for side in (matrices.rhs, matrices.lhs)]
    if not all(spec and spec.column_names for spec in specs):
        raise ValueError(f'the formula {text!r} must have one set of terms on each side of "~".')
    return specs


def _build_encoder(
    text: str, spec: formulaic.ModelSpec, table: pd.DataFrame, scope: Mapping[str, object]
) -> tuple[_Encoder, pd.DataFrame]:
    """Return the encoder, and the table as it encodes that."""
    roots = {name.split(".")[0] for name in spec.variables_by_source.get("context", ())}
    context = {name: scope[name] for name in roots if name in scope}
    for name, value in context.items():
        if (index := frames.get_index(frames.wrap_frame(value))) is not None and len(index) == len(
            table
        ):
            frames.validate_indexes({"table": table.index, name: index})
    # A module cannot be pickled, and formulaic provides np itself.
    context = {
        name: value for name, value in context.items() if (name, id(value)) != ("np", id(np))
    }
    numeric = frozenset(table.select_dtypes(["number", "bool"]).columns)
    encoder = _Encoder(text, spec, context, numeric)
    matrix, mixing = encoder.encode(table), set[str]()
    # Evaluated alone, the row where such a term is largest almost always gets another value.
    calls = matrix.loc[:, ["(" in name for name in matrix.columns]].to_numpy(float)
    extremes = np.unique(calls.argmax(axis=0))[:MAX_PROBED_ROWS, None]
    for rows in (*extremes, [0], np.arange(len(table) // 2, len(table), 3)[:100]):
        try:
            with warnings.catch_warnings(action="ignore"):
                alone = encoder.evaluate(table.iloc[rows]).to_numpy(float)
            is_same = np.isclose(alone, matrix.iloc[rows].to_numpy(float), 1e-6, 1e-12).all(axis=0)
            mixing.update(matrix.columns[~is_same])
        except Exception:  # such as a variable of the caller's with a value for each row
            mixing.add("a term")
    if not mixing:
        return encoder, matrix
    terms = tuple(sorted(mixing - {"a term"} or mixing))
    return replace(encoder, mixing_terms=terms, checksum=_hash_matrix(matrix)), matrix


def _validate_classes(formula: Formula, loss: object) -> None:
    if not (classes := formula.classes):
        return
    is_single = len(formula.targets.spec.column_names) == len(classes)
    is_binary = loss is losses.logistic and len(classes) == 2
    if not is_single or not (is_binary or loss is losses.softmax or not is_builtin(loss)):
        raise ValueError(
            f"the target of {formula.targets.text!r} has the categories "
            f"{format_list(list(map(repr, classes)), 6)}. Pass it alone, with "
            "loss=losses.logistic for two categories, or losses.softmax for more."
        )


def _list_categories(spec: formulaic.ModelSpec) -> dict[str, list[Any]]:
    states = {factor: state for factor, (_, state) in spec.encoder_state.items()}
    return {name: state["categories"] for name, state in states.items() if "categories" in state}


def _hash_matrix(matrix: pd.DataFrame) -> int:
    return compute_checksum(np.ascontiguousarray(matrix.to_numpy(float)))
