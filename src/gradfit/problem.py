"""A regression problem: data, a model, a loss, a penalty and the initial parameters."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

from gradfit import _dtypes, _pytree, losses, models
from gradfit._formatting import format_count, format_list, get_function_name
from gradfit._labels import Labels, find_labels, make_linear_init
from gradfit._loss_declarations import validate_target_domain
from gradfit._parameters import ParameterSpec
from gradfit._problem_rows import shard_input_like, weight_rows
from gradfit._pytree import Params, UserPytree
from gradfit._reports import Printable, Report
from gradfit._scope import open_call_scope
from gradfit._sharding import Array
from gradfit._tracing import known_errors
from gradfit._tracing.traced_function import call_compiled, trace_user_function
from gradfit._tracing.traced_objective import (
    TracedObjective,
    is_builtin,
    trace_objective,
)
from gradfit._validation import arrays, frames
from gradfit._validation.arguments import validate_function
from gradfit._validation.arrays import Targets, ValidatedInput
from gradfit._validation.constraints import BoundsArgument, apply_constraints, list_fixed_names
from gradfit._validation.outputs import has_more_columns
from gradfit.core.objective import Data, Loss, Model, Objective, Penalty
from gradfit.penalties import Shrinkage
lazy from gradfit._formula import build_formula_problem
lazy from gradfit._function_problem import FunctionProblem

if TYPE_CHECKING:  # a dataclass reads its annotations, which would import formulaic
    from gradfit._formula import Formula


class _Inputs(NamedTuple):
    """The validated arguments, which `replace` passes on."""

    x: ValidatedInput[Array]
    y: ValidatedInput[Targets]
    weights: ValidatedInput[Array] | None
    sigma: ValidatedInput[Array] | None
    init: Params | None


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Problem(Printable):
    """Find the parameters that minimise `loss(model(params, x), y) + penalty(params)`.

    A problem is immutable. It copies data of up to 32 MB, and uses larger arrays in place. If one
    of those is changed afterwards, a call that needs its values raises an error.

    Args:
        x: The features, rows first: a list, an array, a data frame or a series.
        y: The targets, of shape `(n,)` or `(n, k)`. With a custom loss, also a dict of arrays,
            and `(n,)` for predictions of shape `(n, k)`.
        model: A pure function `model(params, x)` of any parameter pytree.
        loss: A function `loss(predictions, targets)`. It returns a scalar, or one value for each
            row or element, which are then averaged.
        init: The initial parameters. Leaves that are not numbers stay fixed. It is optional only
            for `models.linear`, which starts at zero.
        penalty: A function `penalty(params)`, added to the loss.
        weights: One for each row. It multiplies the row's loss, and 0 drops the row.
        feature_names: Names for the columns of an array. A data frame has its own.
        bounds: A pair `(lower, upper)` for each name, as in `{"K": (0, None)}`, or one pair for
            all parameters. A side is None, a number or an array. A name selects leaves as a
            penalty's `skip` does, or one element, as in `"slope[income]"`.
        fixed: The names of the parameters that stay at `init`.
        sigma: The known standard deviations of y, for a squared error. The residuals are divided
            by them, and `summary` takes the noise from them and not from the residuals.

    >>> problem = Problem([0, 1, 2], [1, 3, 5])
    >>> float(problem.objective({"intercept": 0.0, "slope": 2.0}))
    1.0
    """

    x: Array
    y: Targets
    model: Model
    loss: Loss
    penalty: Penalty | None
    weights: Array | None
    sigma: Array | None
    bounds: BoundsArgument | None
    fixed: tuple[str, ...]
    feature_names: tuple[str, ...] | None
    target_names: tuple[str, ...] | None
    dtype: np.dtype
    """The precision that the problem is descended in."""
    _parameters: ParameterSpec
    _inputs: _Inputs
    _labels: Labels | None
    _formula: Formula | None
    _has_rows = True

    @open_call_scope
    def __init__(
        self,
        x: object,
        y: object,
        *,
        model: Model = models.linear,
        loss: Loss = losses.mse,
        init: Params | None = None,
        penalty: Penalty | None = None,
        weights: object = None,
        feature_names: Sequence[str] | None = None,
        bounds: BoundsArgument | None = None,
        fixed: str | Iterable[str] | None = None,
        sigma: object = None,
    ) -> None:
        if not is_builtin(model):
            validate_function(model, "model", "model(params, x)", 2)
        if not is_builtin(loss):
            validate_function(loss, "loss", "loss(predictions, targets), like losses.mae", 2)
        validate_penalty(penalty)
        targets, features = arrays.validate_targets(y), arrays.validate_array(x, "x")
        row_weights = None if weights is None else arrays.validate_weights(weights)
        arrays.validate_row_alignment(features, targets, row_weights)
        errors = None if sigma is None else arrays.validate_sigma(sigma, targets, bool(row_weights))
        if features is not x or targets is not y:  # `replace` does not repeat the warning
            arrays.warn_if_target_is_feature(features, targets)
        targets = shard_input_like(targets, features)
        row_weights = row_weights and shard_input_like(row_weights, features)
        validate_target_domain(loss, targets.values)
        if errors is not None:
            known_errors.require_squared_error(loss, cast("Array", targets.values))

        dtype = _dtypes.select_float_dtype(*features.dtypes, *targets.dtypes)
        init = _pytree.convert_series_to_arrays(init)
        start = _get_initial_params(model, loss, init, features.values, targets.values)
        start = _pytree.convert_params(start, float, "init")
        labels = find_labels(
            model, loss, ParameterSpec(start), features.values, targets.values, init is None
        )
        if labels is not None:
            labels.validate(targets.values)
            if init is None and labels.class_count:
                start = make_linear_init(features.values, labels.class_count)
        names = _validate_feature_names(feature_names, features)
        has_named_outputs = (
            model is not models.linear
            or isinstance(targets.values, dict)
            or (np.shape(cast("dict[str, Array]", start)["intercept"]) == targets.values.shape[1:])
        )
        parameters = ParameterSpec(
            start,
            features.values.ndim - 1 if model is models.linear else None,
            names,
            targets.names if has_named_outputs else None,
        )
        exact_init, fixed = None if init is None else parameters.init, list_fixed_names(fixed)
        if bounds is not None or fixed:
            parameters = apply_constraints(parameters, bounds, fixed, is_default_init=init is None)
        vars(self).update(
            x=features.values,
            y=targets.values,
            model=model,
            loss=loss,
            penalty=penalty,
            weights=row_weights and row_weights.values,
            sigma=errors and errors.values,
            bounds=copy.deepcopy(bounds),
            fixed=fixed,
            feature_names=names,
            target_names=targets.names,
            dtype=dtype,
            _labels=labels,
            _formula=None,
            _parameters=parameters.convert_init(dtype),
            _inputs=_Inputs(features, targets, row_weights, errors, exact_init),
        )
        is_plain = self._is_builtin and model is models.linear and loss is not losses.softmax
        if not is_plain or weights is not None:
            _ = self._traces, self._data  # tracing validates the functions

    @staticmethod
    def from_function(
        objective: Callable[..., jax.typing.ArrayLike],
        init: Params,
        *,
        penalty: Penalty | None = None,
        bounds: BoundsArgument | None = None,
        fixed: str | Iterable[str] | None = None,
    ) -> Problem:
        """Make the problem of minimising a function that needs no data.

        Every call works on it except those that need rows: `predict`, `loss_on`, `summary`,
        `normal_equation`, minibatches, validation and the plots of the data.

        Args:
            objective: A function `objective(params)` that returns a scalar.
            init: The initial parameters.
            penalty: As for `Problem`.
            bounds: As for `Problem`.
            fixed: As for `Problem`.

        Returns:
            The problem.

        >>> import gradfit as gf
        >>> def rosenbrock(p):
        ...     return (1 - p["a"]) ** 2 + 100 * (p["b"] - p["a"] ** 2) ** 2
        >>> best = gf.solve(Problem.from_function(rosenbrock, {"a": -1.2, "b": 1.0}))
        >>> best.status, round(float(best.params["a"]), 9)
        ('converged', 1.0)
        """
        return FunctionProblem(objective, init, penalty=penalty, bounds=bounds, fixed=fixed)

    @staticmethod
    def from_formula(formula: str, table: object, **options: Any) -> Problem:
        """Make a problem from a formula and a table. It needs the `formula` extra.

        `predict`, `loss_on` and the bands then take raw rows, and encode them in the same way. A
        missing value or an unseen category is an error. A formula is run as Python code, so take
        none from a source that you do not trust.

        Args:
            formula: In formulaic's notation, such as `"y ~ x * C(group) + np.log(z)"`.
            table: A data frame.
            **options: As for `Problem`. `weights` and `sigma` may name a column.

        Returns:
            The problem, with a named column of `x` for each term.

        >>> import gradfit as gf
        >>> table = {"y": [1, 3, 6, 8], "x": [0, 1, 0, 1], "group": ["a", "a", "b", "b"]}
        >>> best = gf.solve(Problem.from_formula("y ~ x + group", table))
        >>> best.problem.feature_names, best.predict({"x": 2, "group": "b"}).round(9).tolist()
        (('x', 'group[T.b]'), [10.0])
        """
        caller = sys._getframe(1)
        return build_formula_problem(
            formula, table, {**caller.f_globals, **caller.f_locals}, options
        )

    @property
    def init(self) -> UserPytree:
        """A copy of the initial parameters."""
        parameters = self._parameters
        return parameters.restore_fixed(jax.device_put(parameters.fitted_init))

    def objective(self, params: Params) -> jax.Array:
        """Evaluate the objective. It works under `jax.grad`, `hessian`, `jit` and `vmap`.

        Args:
            params: A pytree with the structure of `init`.

        Returns:
            `loss(model(params, x), y) + penalty(params)`, with the functions as they are now. It
            is computed in float64 if the data or `params` are float64. Neither `bounds` nor
            `fixed` applies: `params` are taken as they are.
        """
        if self._parameters.fixed_leaves:
            return self._unconstrained.objective(params)
        params = jax.tree.map(_dtypes.convert_to_jax, self._parameters.select_fitted(params))
        leaves = jax.tree.leaves(params)
        is_float64 = any(leaf.dtype == np.float64 and not leaf.weak_type for leaf in leaves)
        arguments = _dtypes.move_to_device(
            (params, self._data), np.float64 if is_float64 else self.dtype
        )
        if not self._is_builtin:
            for like in self._traces[self.dtype].functions:
                if like.program.has_cached_subtrace:  # an eager call could run a stale trace
                    traced = trace_user_function(self._functions, *arguments, like=like)
                    return call_compiled(traced, *arguments)
        with jax.default_matmul_precision(_dtypes.get_matmul_precision()):
            return self._functions(*arguments)

    def replace(self, **changes: Any) -> Problem:
        """Make the same problem with some arguments changed.

        Args:
            **changes: Any of the constructor's arguments. A frame with the same columns in
                another order is matched by name.

        Returns:
            A new problem. This one is unchanged.
        """
        kept = {name: vars(self)[name] for name in ("model", "loss", "penalty", "bounds", "fixed")}
        if (formula := self._formula) is not None:
            encoders = {"x": formula.encode_features, "y": formula.encode_targets}
            changes |= {k: encode(changes[k]) for k, encode in encoders.items() if k in changes}
        for name, columns in (("x", self.feature_names), ("y", self.target_names)):
            new_columns = frames.get_column_names(changes.get(name)) or ()
            if len(new_columns) > 1 and sorted(new_columns) == sorted(columns or ()):
                changes[name] = frames.select_columns(changes[name], columns, name)
        x = changes.get("x", self.x)
        shape = x.values.shape if isinstance(x, ValidatedInput) else np.shape(x)
        if frames.wrap_frame(x) is None and shape[1:] == self.x.shape[1:]:
            kept["feature_names"] = self.feature_names
        problem = Problem(**{**self._inputs._asdict(), **kept, **changes})
        is_same_design = problem.feature_names == self.feature_names
        return formula.attach_to(problem) if formula and is_same_design else problem

    @cached_property
    def _is_builtin(self) -> bool:
        return all(is_builtin(f) for f in self._functions if f is not None)

    @cached_property
    def _functions(self) -> Objective:
        """The model, loss and penalty, as functions of the fitted leaves alone."""
        loss, penalty = self._labels.bind(self.loss) if self._labels else self.loss, self.penalty
        if self.sigma is not None and self.sigma.ndim > 1:
            loss = known_errors.divide_residuals(loss, self.sigma)
        if penalty and (self._parameters.fixed_leaves or not isinstance(penalty, Shrinkage)):
            penalty = self._bind_fixed_leaves(penalty)
        return Objective(self._bind_fixed_leaves(self.model), loss, penalty)

    def _bind_fixed_leaves[T](self, function: Callable[..., T]) -> Callable[..., T]:
        parameters = self._parameters
        if len(jax.tree.leaves(parameters.init)) == len(parameters.layout.shapes):
            return function
        return lambda fitted, *args: function(parameters.restore_fixed(fitted), *args)

    @cached_property
    def _unconstrained(self) -> Problem:
        return self.replace(bounds=None, fixed=None)

    @property
    def _has_row_weights(self) -> bool:
        return self.weights is not None or (self.sigma is not None and self.sigma.ndim == 1)

    @property
    def _element_sigma(self) -> np.ndarray | None:
        """`sigma` in the shape of y."""
        if self.sigma is None:
            return None
        return np.broadcast_to(np.asarray(self.sigma, float).T, cast("Array", self.y).shape[::-1]).T

    @property
    def _uses_linear_model(self) -> bool:
        """Whether the flat parameters are exactly the intercepts and slopes of `models.linear`."""
        return self._functions.model is models.linear

    def _require_rows(self, requirement: str) -> None:
        if not self._has_rows:
            raise ValueError(
                f"{requirement} rows of data, but a problem from Problem.from_function has none. "
                "Write it as Problem(x, y, model=..., loss=..., init=...)."
            )

    @cached_property
    def _traces(self) -> dict[np.dtype, TracedObjective]:
        """The functions as they were when the problem was built, by dtype."""
        return trace_functions(self)

    @property
    def _rows(self) -> Data:
        """All rows, without weights. JAX accepts a NumPy array wherever it takes one of its own."""
        return Data._make((self.x, self.y, None))

    @cached_property
    def _data(self) -> Data:
        return weight_rows(self, self._traces) if self._has_row_weights else self._rows

    def _describe(self) -> str:
        """Return a sentence on what is minimised, for reports."""
        sentence = self._describe_loss()
        if self._formula is not None:
            sentence = f"{self._formula.describe(self.loss)} {sentence}"
        if (bounds := self._parameters.bounds) is not None and (
            names := self._parameters.list_names(bounds.is_bounded & (bounds.lower < bounds.upper))
        ):
            sentence += f" Bounds on {format_list(names, 6)}."
        if fixed := self._parameters.describe_fixed():
            sentence += f" Fixed: {format_list(fixed, 6)}."
        if isinstance(self.penalty, Shrinkage):
            names = list(map(_pytree.format_leaf_name, self.penalty.covered(self._parameters.init)))
            sentence += f" Penalty {self.penalty} on {format_list(names) or 'no leaf'}."
        elif self.penalty is not None:
            sentence += f" Penalty {get_function_name(self.penalty)}."
        if _dtypes.get_widest_float() == np.float32:
            sentence += " JAX's float64 is off, so results have float32 accuracy."
        return sentence

    def _describe_loss(self) -> str:
        weighted = "weighted, " * (self.weights is not None)
        weighted += "known sigma, " * (self.sigma is not None)
        return (
            f"Model {get_function_name(self.model)}, loss {get_function_name(self.loss)}, "
            f"{format_count(len(self.x), 'row')}, {weighted}{self.dtype} data."
        )

    def _build_report(self) -> Report:
        title = f"Problem with {format_count(self._parameters.layout.size, 'parameter')}"
        features = [f"Features: {format_list(self.feature_names)}."] if self.feature_names else []
        return Report(title, [self._describe(), *features])

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}  # no traces


def validate_penalty(penalty: object) -> None:
    if penalty is not None:
        validate_function(penalty, "penalty", "penalty(params), like penalties.ridge(1)", 1)


def trace_functions(
    problem: Problem, previous: Mapping[np.dtype, TracedObjective] | None = None
) -> dict[np.dtype, TracedObjective]:
    """Trace a problem's functions as they are now: for descent, and in the widest float."""
    arguments = problem._functions, problem._parameters.fitted_init, problem._rows
    dtype, widest = problem.dtype, _dtypes.get_widest_float()
    traces = trace_objective(*arguments, dtype, previous[dtype] if previous else None)
    if previous and all(new is old for new, old in zip(traces, previous[dtype], strict=True)):
        return cast("dict[np.dtype, TracedObjective]", previous)
    if dtype == widest:
        return {dtype: traces}
    try:
        return {dtype: traces, widest: trace_objective(*arguments, widest)}
    except TypeError as error:
        raise TypeError(
            f"the model, loss and penalty run in {dtype}, but not in {widest}, in which gradfit "
            "solves and verifies. Take each array's dtype from the arguments, as in "
            "jnp.zeros(n, x.dtype), in place of a fixed one."
        ) from error


def _get_initial_params(
    model: Model, loss: Loss, init: Params | None, x: Array, y: Targets
) -> Params:
    if model is models.linear and not isinstance(y, dict):
        zeros = models.linear_init(x, y)
        if isinstance(init, dict) and (loss is losses.softmax or not is_builtin(loss)):
            outputs = np.broadcast_to(0, (len(y), *np.shape(cast("Any", init).get("intercept"))))
            zeros = (
                models.linear_init(x, outputs)
                if has_more_columns(outputs.shape, y.shape)
                else zeros
            )
        return zeros if init is None else _pytree.match_structure(init, zeros, "init")
    if init is None:
        raise ValueError(
            "init is missing. Only models.linear, with an array y, has default parameters. "
            'Pass the starting point, such as init={"a": 1.0, "b": 0.0}, '
            "models.polynomial_init(degree) or models.mlp_init(x, y)."
        )
    return init


def _validate_feature_names(
    names: Sequence[str] | None, x: ValidatedInput[Array]
) -> tuple[str, ...] | None:
    if names is None:
        return x.names
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if x.values.ndim > 2 or not len(set(names)) == len(names) == x.values.size // len(x.values):
        raise ValueError(
            f"feature_names must give each column of x, of shape {x.values.shape}, "
            f"a name of its own, but it is {list(names)}."
        )
    return names
