"""The rows of a problem: weight them, and validate new ones against them."""

from collections.abc import Mapping

import jax
import numpy as np

from gradfit import _dtypes, _sharding
from gradfit._loss_declarations import validate_target_domain
from gradfit._sharding import Array
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.row_structure import require_reduction
from gradfit._tracing.traced_objective import (
    TracedObjective,
)
from gradfit._validation import arrays, frames
from gradfit._validation.arrays import Targets, ValidatedInput
from gradfit.core.objective import Data
lazy from gradfit.problem import Problem


def weight_rows(problem: Problem, traces: Mapping[np.dtype, TracedObjective]) -> Data:
    """Return the rows of non-zero weight, each with its factor in the objective."""
    if (sigma := problem.sigma) is not None:  # no row is dropped, so the model may mix them
        is_sum = traces[problem.dtype].loss.analyze_rows(0).reduction is Reduction.SUM
        weights = sigma.astype(float) ** -2 / (1 if is_sum else len(sigma))
        return problem._rows._replace(sample_weights=_sharding.shard_like(weights, problem.x))
    reduction = require_row_structure(problem, traces, "weights need")
    assert problem.weights is not None
    weights = problem.weights.astype(_sharding.get_widest_float_for(problem.weights))
    data = problem._rows._replace(sample_weights=weights)
    if not weights.all():
        # Multiplying by zero would let a huge value in such a row overflow the sums.
        is_kept = weights != 0
        data = (
            overwrite_dropped_rows(problem)._replace(sample_weights=weights)
            if _sharding.is_resident(data)  # shards have a fixed size
            else jax.tree.map(lambda values: np.asarray(values)[is_kept], data)
        )
    if reduction is Reduction.SUM:
        return data
    assert data.sample_weights is not None
    relative = data.sample_weights / weights.max()
    return data._replace(sample_weights=relative / relative.sum())


def require_row_structure(
    problem: Problem,
    traces: Mapping[np.dtype, TracedObjective],
    requirement: str,
    vector: np.ndarray | None = None,
) -> Reduction:
    """Return the loss's reduction, or raise. If it is unproved, check it at `vector` or `init`."""
    problem._require_rows(requirement)
    if problem.sigma is not None and problem.sigma.ndim > 1:
        raise ValueError(
            f"{requirement} one sigma for each row, but this one varies within a row. Stack the "
            "outputs as rows, with a column of x that says which output each is."
        )
    widest, parameters = traces[_dtypes.get_widest_float()], problem._parameters
    reduction = widest.loss.analyze_rows(0).reduction
    if reduction and widest.model.analyze_rows(1).is_rowwise:
        return reduction
    vector = parameters.layout.flatten(parameters.fitted_init) if vector is None else vector
    data = overwrite_dropped_rows(problem)
    return require_reduction(widest, parameters.layout, vector, data, requirement)


def validate_new_features(problem: Problem, x: object) -> ValidatedInput[Array]:
    """Validate new rows against a problem's features. A frame's columns are matched by name."""
    problem._require_rows("a prediction needs")
    if problem._formula is not None and x is not problem.x:
        x = problem._formula.encode_features(x)
    features = arrays.validate_array(frames.select_columns(x, problem.feature_names, "x"), "x")
    return features._replace(values=arrays.match_row_shape(features.values, problem.x, "x"))


def validate_new_rows(
    problem: Problem, x: object, y: object
) -> tuple[ValidatedInput[Array], ValidatedInput[Targets]]:
    """Validate a test set against a problem's features and targets."""
    features = validate_new_features(problem, x)
    y = y if problem._formula is None else problem._formula.encode_targets(y)
    targets = arrays.validate_targets(frames.select_columns(y, problem.target_names, "y"))
    arrays.validate_row_alignment(features, targets, None)
    values, expected = targets.values, problem.y
    if isinstance(expected, dict) and isinstance(values, dict) and expected.keys() <= values.keys():
        values = {
            key: arrays.match_row_shape(values[key], entry, f"y[{key!r}]")
            for key, entry in expected.items()
        }
    elif isinstance(expected, dict) or isinstance(values, dict):
        form = (
            f"a dict with the keys {list(expected)}" if isinstance(expected, dict) else "an array"
        )
        raise TypeError(f"y must be {form}, as it was when the problem was built.")
    else:
        values = arrays.match_row_shape(values, expected, "y")
    validate_target_domain(problem.loss, values)
    if problem._labels is not None:
        problem._labels.validate(values)
    return features, shard_input_like(targets._replace(values=values), features)


def replace_rows(problem: Problem, **changes: object) -> Problem:
    """As `replace`, with the same parameters although the new rows may lack a class."""
    init = problem._parameters.init if problem._labels else problem._inputs.init
    return problem.replace(init=init, **changes)


def shard_input_like[T](
    validated: ValidatedInput[T], x: ValidatedInput[Array]
) -> ValidatedInput[T]:
    return validated._replace(values=_sharding.shard_like(validated.values, x.values))


def overwrite_dropped_rows(problem: Problem) -> Data:
    """Return x and y with each row of weight zero replaced by one that is kept."""
    data = problem._rows
    if problem.weights is None or problem.weights.all():
        return data
    is_kept, xp = problem.weights != 0, _sharding.get_namespace(data)
    kept_row = _sharding.gather_rows(data, np.array([int(is_kept.argmax())]))
    return jax.tree.map(lambda values, row: xp.where(is_kept, values.T, row.T).T, data, kept_row)
