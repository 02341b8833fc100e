"""The coordinates that a run descends in: the user's own, or standardized ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import numpy as np

from gradfit._bounds import Bounds
from gradfit._linalg.affine_transform import AffineTransform
from gradfit._linalg.design import BLOCK_ROWS
from gradfit._pytree import FlatLayout, Params
from gradfit._sharding import Array, gather_rows, is_resident, view_as_numpy
from gradfit._solvers.objectives import compute_sensitivities
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit.core.objective import Data, Model, Objective, Penalty, Pytree


@cache_on_problem
def get_transform(traced: TracedProblem, standardize: bool) -> AffineTransform:
    """Centre and scale the features of `models.linear`, or scale any other model's parameters."""
    if not standardize:
        return AffineTransform()
    if not traced.problem._uses_linear_model:
        scale, _ = compute_sensitivities(traced, traced.initial_params)
        return AffineTransform.from_scale(np.where((scale > 0) & np.isfinite(scale), scale, 1))
    x = view_as_numpy(traced.data.x).reshape(len(traced.data.x), -1)
    means, deviations = _compute_moments(x, traced.data.sample_weights)
    has_bounded_intercept = traced.bounds.is_bounded[traced.layout.slices["intercept"]].any()
    if has_bounded_intercept:  # centring would mix it with the slopes
        means, deviations = 0 * means, np.hypot(means, deviations)
    is_varying = deviations > traced.input_epsilons * np.abs(means)
    scale = np.repeat([1, *np.where(is_varying, deviations, 1)], traced.layout.sizes[0])
    return AffineTransform.from_scale(scale, means[None])


def transform_bounds(traced: TracedProblem, standardize: bool, dtype: np.dtype) -> Bounds | None:
    """Return the bounds on a run's coordinates. Each bounded parameter is only scaled."""
    if (bounds := traced.parameters.bounds) is None:
        return None
    scale = get_transform(traced, standardize).matrix
    return (bounds if scale is None else bounds.rescale(scale)).round_inwards(dtype)


def transform_objective(
    objective: Objective, transform: AffineTransform, layout: FlatLayout
) -> Objective:
    """Return the same objective as a function of the coordinates, for `transform_data`'s rows."""
    if transform.is_identity:
        return objective
    model, loss, penalty = objective
    return Objective(
        _Reparameterized(model, transform, layout) if transform.shift is None else model,
        loss,
        penalty and cast("Penalty", _Reparameterized(penalty, transform, layout)),
    )


def transform_data(data: Data, transform: AffineTransform) -> Data:
    """Return the standardized features, if the transform centres them."""
    if transform.shift is None or transform.matrix is None:
        return data
    x = view_as_numpy(data.x).reshape(len(data.x), -1) - transform.shift
    x /= transform.matrix.reshape(1 + x.shape[1], -1)[1:, 0]
    return data._replace(x=x.reshape(data.x.shape))


@partial(
    jax.tree_util.register_dataclass, data_fields=["function", "transform"], meta_fields=["layout"]
)
@dataclass(frozen=True)
class _Reparameterized:
    function: Model
    transform: AffineTransform
    layout: FlatLayout

    def __call__(self, coordinates: Params, *args: object) -> Pytree:
        vector = self.layout.flatten(coordinates)
        params = self.transform.inverse_transform(vector).astype(vector.dtype)
        return self.function(self.layout.unflatten(params), *args)


def _compute_moments(x: np.ndarray, weights: Array | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean and standard deviation, despite offsets and overflow."""
    block_rows = len(x) if is_resident(x) else BLOCK_ROWS
    blocks = [slice(start, start + block_rows) for start in range(0, len(x), block_rows)]
    total = len(x) if weights is None else float(weights.sum())

    def compute_mean(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        if weights is None:
            return np.asarray(sum(function(x[rows]).sum(axis=0) for rows in blocks)) / total
        return np.asarray(sum(weights[rows] @ function(x[rows]) for rows in blocks)) / total

    head = gather_rows(x, slice(BLOCK_ROWS)).astype(float)
    means = head[0] + compute_mean(lambda rows: rows - head[0])
    scales = np.abs(head - means).max(axis=0)
    scales[scales == 0] = 1
    return means, scales * np.sqrt(compute_mean(lambda rows: ((rows - means) / scales) ** 2))
