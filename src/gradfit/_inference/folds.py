"""Split the rows into folds, and measure a path's loss on the rows that each fold holds out."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from gradfit._problem_rows import replace_rows
from gradfit._sharding import gather_rows
from gradfit._solvers import structure
from gradfit._traced_problem import TracedProblem

EXAMPLES = "a number of folds, a scikit-learn splitter, or pairs of (training, validation) indices"


@runtime_checkable
class Splitter(Protocol):
    def split(self, X: Any, y: Any) -> Iterable[tuple[Any, Any]]: ...

    def get_n_splits(self, *args: Any) -> int: ...


type CrossValidation = int | Splitter | Iterable[tuple[Any, Any]]


class Fold(NamedTuple):
    """Indices of the problem's rows."""

    training: np.ndarray
    validation: np.ndarray


def make_folds(traced: TracedProblem, cv: CrossValidation) -> list[Fold]:
    """A number gives scikit-learn's default: consecutive rows, and for labels, of each class."""
    problem = traced.problem
    problem._require_rows("cross-validation needs")
    row_count, labels = len(problem.x), _find_class_labels(traced)
    if isinstance(cv, Integral) and not isinstance(cv, bool):
        if not 2 <= (count := int(cv)) <= row_count:
            raise ValueError(f"cv must be from 2 to the {row_count:,} rows, but it is {cv}. Try 5.")
        if labels is not None:
            indices = _assign_stratified(labels, count)
        else:
            indices = np.repeat(np.arange(count), np.bincount(np.arange(row_count) % count))
        pairs = [(np.flatnonzero(indices != k), np.flatnonzero(indices == k)) for k in range(count)]
        folds = list(map(Fold._make, pairs))
    elif isinstance(cv, Splitter | Iterable) and not isinstance(cv, str):
        y = None if isinstance(problem.y, dict) else np.asarray(problem.y)
        pairs = cv.split(np.asarray(problem.x), y) if isinstance(cv, Splitter) else cv
        folds = [_validate_fold(pair, index, row_count) for index, pair in enumerate(pairs)]
    else:
        raise TypeError(f"cv must be {EXAMPLES}, but it is {cv!r}.")
    if not folds:
        raise ValueError("cv gives no folds. A generator is empty after one use, so pass a list.")
    if problem.weights is not None:
        is_kept = np.asarray(problem.weights) != 0
        folds = [Fold._make(rows[is_kept[rows]] for rows in fold) for fold in folds]
    for index, fold in enumerate(folds):
        if not all(map(len, fold)):
            raise ValueError(
                f"in fold {index}, all training rows or all validation rows have weight 0. Drop "
                "the rows of weight 0 first, or pass cv=KFold(5, shuffle=True)."
            )
        if (
            labels is not None
            and (absent := np.setdiff1d(labels[fold.validation], labels[fold.training])).size
        ):
            raise ValueError(
                f"fold {index} has no training row of class {absent[0]:g}, so that class's logit "
                "has no optimum there. Merge rare classes, or pass stratified folds."
            )
    return folds


def select_rows(traced: TracedProblem, rows: np.ndarray) -> TracedProblem:
    """Return the problem on these rows, without its penalty."""
    inputs = traced.problem._inputs._asdict()
    changes = {
        name: inputs[name]._replace(
            values=gather_rows(inputs[name].values, rows), row_labels=None, checksums={}
        )
        for name in ("x", "y", "weights", "sigma")
        if inputs[name] is not None
    }
    return TracedProblem.from_new_problem(replace_rows(traced.problem, penalty=None, **changes))


def is_partition(folds: Sequence[Fold], row_count: int) -> bool:
    """Return whether each fold trains on exactly the rows that the others validate on."""
    owners = np.full(row_count, -1, np.int32)
    for index, fold in enumerate(folds):
        owners[fold.validation] = index
    total = sum(len(fold.validation) for fold in folds)
    if np.count_nonzero(owners >= 0) != total:
        return False
    for index, (training, validation) in enumerate(folds):
        is_used = np.zeros(row_count, bool)
        is_used[training] = True
        if (
            len(training) + len(validation) != total
            or (is_used != ((owners >= 0) & (owners != index))).any()
        ):
            return False
    return True


def _find_class_labels(traced: TracedProblem) -> np.ndarray | None:
    """Return y if it holds classes: for softmax, or 0 and 1 under a loss not of the residual."""
    problem = traced.problem
    if isinstance(problem.y, dict) or problem.y[0].size > 1:
        return None
    if problem._labels and problem._labels.class_count:
        return np.ravel(problem.y)
    if (
        structure.get_squared_error(traced)
        or structure.analyze_loss(traced).is_function_of_residual
    ):
        return None
    return np.ravel(problem.y) if np.isin(problem.y, (0, 1)).all() else None


def _assign_stratified(labels: np.ndarray, fold_count: int) -> np.ndarray:
    """Deal the sorted labels out in turn to size the folds, and fill them in the rows' order."""
    _, first_rows, classes = np.unique(labels, return_index=True, return_inverse=True)
    indices, start = np.empty(len(labels), int), 0
    for label in np.argsort(first_rows):
        rows = np.flatnonzero(classes == label)
        indices[rows] = np.sort(np.arange(start, start := start + len(rows)) % fold_count)
    return indices


def _validate_fold(pair: Any, index: int, row_count: int) -> Fold:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise TypeError(f"cv must be {EXAMPLES}, but its item {index} is not such a pair.")
    parts = []
    for name, rows in zip(Fold._fields, map(np.asarray, pair), strict=True):
        if rows.dtype == bool and rows.shape == (row_count,):
            rows = np.flatnonzero(rows)
        is_valid = rows.ndim == 1 and rows.dtype.kind in "iu" and len(rows)
        if not (is_valid and rows.min() >= 0 and rows.max() < row_count):
            raise ValueError(
                f"the {name} rows of fold {index} must be one or more indices from 0 to "
                f"{row_count - 1:,}, or a mask of all rows, but they are "
                f"{np.array2string(rows, threshold=6)}."
            )
        parts.append(rows)
    if np.isin(parts[1], parts[0]).any():
        raise ValueError(
            f"fold {index} validates on row {np.intersect1d(*parts)[0]}, which it also trains on, "
            "so it would favour too weak a penalty. Keep the two sets apart."
        )
    return Fold._make(parts)
