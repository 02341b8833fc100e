"""The user's own objective as a `FlatObjective`, and the scale of each of its parameters."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gradfit._dtypes import get_widest_float, move_to_device
from gradfit._pytree import FlatLayout
from gradfit._scope import cache_during_call
from gradfit._sharding import Array, is_resident
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import build_design
from gradfit._solvers.linear_objective import LinearObjective, bind_separable_loss
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit._tracing.flat_objective import (
    AutodiffObjective,
    FlatObjective,
    SumObjective,
    linearize,
)
from gradfit._tracing.forms import QuadraticForm
from gradfit._tracing.loop_limits import has_while_loop, limit_loops
from gradfit._tracing.traced_function import call_compiled, to_abstract
from gradfit.core.objective import Data, Loss, Objective, Pytree, reduce_loss
from gradfit.penalties import Shrinkage

LOOP_COUNTS = (100, 1000, 10**4, 10**5, 10**6, 10**7)
LOOP_FACTOR = 100
MAX_EXACT_SENSITIVITIES = 2000
"""Beyond this many parameters, sensitivities are estimated by random projections."""


@cache_during_call
def get_objective(traced: TracedProblem) -> FlatObjective:
    """Return loss(model(params, x), y) + penalty(params), on all rows and in the widest float."""
    loss, penalty = get_linear_loss(traced), traced.problem.penalty
    if loss is not None and penalty is None:
        return loss
    if (
        loss is not None
        and type(penalty) is Shrinkage
        and (net := structure.get_elastic_net(traced))
    ):
        return SumObjective(loss, net)
    return get_autodiff_objective(traced)


@cache_during_call
def get_autodiff_objective(traced: TracedProblem) -> AutodiffObjective:
    """Return the objective with its data on the device, which may copy them."""
    dtype, function = get_widest_float(), get_limited_function(traced, LOOP_FACTOR)
    data = move_to_device(traced.data, dtype)
    return AutodiffObjective(function, data, traced.layout, dtype, repairs_derivatives=True)


def get_limited_function(traced: TracedProblem, loop_factor: int) -> Objective:
    """It is NaN where a `while_loop` takes over `loop_factor` times what suffices at the start."""
    function = traced.get_objective()
    if not has_while_loop(function):
        return function
    return limit_loops(function, loop_factor * _count_loop_iterations(traced))


@cache_on_problem
def _count_loop_iterations(traced: TracedProblem) -> int:
    """Return a round number of iterations after which the loops have ended at the start."""
    start = traced.layout.unflatten(traced.initial_params)
    arguments = move_to_device((start, traced.data), get_widest_float())
    for count in LOOP_COUNTS:
        if np.isfinite(call_compiled(limit_loops(traced.get_objective(), count), *arguments)):
            return count
    return LOOP_COUNTS[1]  # it is not finite there for another reason


def get_unpenalized_objective(traced: TracedProblem) -> FlatObjective:
    if (loss := get_linear_loss(traced)) is not None:
        return loss
    return drop_penalty(get_autodiff_objective(traced))


def drop_penalty(objective: AutodiffObjective) -> AutodiffObjective:
    return replace(objective, function=cast("Objective", objective.function)._replace(penalty=None))


class SplitObjective(NamedTuple):
    """The objective is `differentiable` + Σ l1·|w|. They are kept apart so that zeros are exact."""

    differentiable: FlatObjective
    l1: np.ndarray


def split_objective(traced: TracedProblem) -> SplitObjective:
    if (penalty := structure.get_elastic_net(traced)) is None:
        return SplitObjective(get_objective(traced), np.zeros(traced.layout.size))
    return SplitObjective(penalty.add_ridge_to(get_unpenalized_objective(traced)), penalty.l1)


@cache_during_call
def get_prediction_loss(traced: TracedProblem) -> AutodiffObjective:
    """Return the loss as a function of the flattened predictions."""
    (model, loss, _), dtype = traced.get_objective(), get_widest_float()
    params, x = to_abstract((traced.parameters.fitted_init, traced.data.x), dtype)
    layout = FlatLayout.from_pytree(jax.eval_shape(call_compiled, model, params, x))
    data = move_to_device(traced.data[1:], dtype)
    return AutodiffObjective(Partial(_apply_loss, loss), data, layout, dtype, True)


def compute_predictions(traced: TracedProblem, params: np.ndarray) -> np.ndarray:
    """Return the flattened predictions for the rows of the objective."""
    run = get_autodiff_objective(traced).compile(predict_flat)
    return np.asarray(run(params.astype(get_widest_float())), float)


def predict_flat(
    layout: FlatLayout, function: Objective, data: Data, params: jax.Array
) -> jax.Array:
    leaves = jax.tree.leaves(function.model(layout.unflatten(params), data.x))
    return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves]).astype(params.dtype)


def compute_penalty(traced: TracedProblem, params: np.ndarray) -> float:
    if (elastic_net := structure.get_elastic_net(traced)) is not None:
        return elastic_net.value(params)
    vector = params.astype(get_widest_float())
    return float(call_compiled(traced.widest_traces.penalty, traced.layout.unflatten(vector)))


@cache_during_call
def get_linear_loss(traced: TracedProblem) -> LinearObjective | None:
    """Return the loss of `models.linear` with one output, if NumPy can read x in place.

    It applies the user's traced loss to `intercept + x @ slope`, and so is no surrogate.
    """
    data, shape = traced.data, structure.get_prediction_shape(traced)
    if not (shape and structure.uses_features_as_design(traced) and traced.layout.sizes[0] == 1):
        return None
    if (
        is_resident(data)
        or data.x.dtype != np.float64
        or not structure.analyze_loss(traced).is_separable
    ):
        return None
    unit_squares = QuadraticForm(structure.get_prediction_origin(traced), np.ones(1), 0.0)
    design = build_design(traced, unit_squares, np.zeros(traced.layout.size))
    terms = bind_separable_loss(traced.get_objective().loss, data.y, data.sample_weights, shape)
    return LinearObjective(design, terms)


def compute_parameter_scale(traced: TracedProblem, params: np.ndarray) -> np.ndarray:
    """Return a large change for each parameter: one that moves the predictions by their size."""
    if not traced.problem._has_rows:
        return traced.compute_magnitudes(params)
    sensitivities, size = compute_sensitivities(traced, params, projection_count=8)
    size += _compute_target_size(traced, size)
    # A parameter that has almost no effect here must not move far beyond its own magnitude.
    limits = np.where(params == 0, np.inf, 1e6 * np.abs(params, dtype=float))
    with np.errstate(all="ignore"):
        scale = np.fmin((size or 1) / sensitivities, np.maximum(limits, 1e6))
    return np.where((sensitivities > 0) & (scale > 0), scale, np.maximum(np.abs(params), 1))


def compute_prediction_scale(traced: TracedProblem, params: np.ndarray) -> np.ndarray:
    """Return `compute_parameter_scale` for coordinates that each move the predictions by 1."""
    size = compute_sensitivities(traced, params, projection_count=1)[1]
    return np.full(len(params), size + _compute_target_size(traced, size) or 1.0)


def compute_sensitivities(
    traced: TracedProblem, params: np.ndarray, projection_count: int | None = None
) -> tuple[np.ndarray, float]:
    """Return how far each parameter moves a typical prediction, and the predictions' size.

    Both are root mean squares over the rows, so the first is √diag(JᵀJ / n), the root of the
    Gauss-Newton diagonal. With `projection_count`, it may be a seeded estimate.
    """
    size = traced.layout.size
    if not traced.problem._has_rows:  # without predictions, the Hessian's own diagonal serves
        product = partial(get_objective(traced).hessian_vector_product, params)
        diagonal = [product(1.0 * (np.arange(size) == index))[index] for index in range(size)]
        return np.sqrt(np.abs(diagonal) / 2), 0.0
    if (loss := get_linear_loss(traced)) is not None:
        x, weights = loss.design.rows.features, traced.data.sample_weights
        mean_square = partial(_compute_mean_square, weights=weights)
        predictions = x @ params[1:] + params[0]
        return np.sqrt(np.append(1, mean_square(x))), float(np.sqrt(mean_square(predictions)))
    if projection_count is None and size > MAX_EXACT_SENSITIVITIES:
        projection_count = 100
    objective, params = get_autodiff_objective(traced), params.astype(get_widest_float())
    run = objective.compile_derivative(
        _project_jacobian if projection_count else _square_jacobian_column
    )
    total, norm = np.zeros(size), 0.0
    for index in range(projection_count or size):
        squares, norm = run(params, np.int32(index))
        total += np.asarray(squares)
    return np.sqrt(total / (projection_count or 1)), float(norm)


def _apply_loss(
    loss: Loss, predictions: Pytree, rows: tuple[Pytree, jax.Array | None]
) -> jax.Array:
    return reduce_loss(loss, predictions, *rows)


def _compute_target_size(traced: TracedProblem, prediction_size: float) -> float:
    """Predictions may be logarithms, and then large targets say nothing about their scale."""
    size = max(float(abs(leaf).mean()) for leaf in jax.tree.leaves(traced.data.y))
    if (
        structure.get_squared_error(traced)
        or structure.analyze_loss(traced).is_function_of_residual
    ):
        return size
    return min(size, max(prediction_size, 1))


def _compute_mean_square(values: np.ndarray, weights: Array | None) -> np.ndarray:
    if weights is None:
        return np.einsum("i...,i...->...", values, values) / len(values)
    return np.einsum("i,i...,i...->...", weights, values, values) / weights.sum()


def _predict_weighted(
    layout: FlatLayout, objective: Objective, data: Data, params: jax.Array, equalizes: bool = False
) -> jax.Array:
    """Return the flattened predictions, scaled so that their squares sum to a mean over rows.

    If it `equalizes`, no one of several leaves exceeds the targets' size and so hides the others.
    """
    row_count, weights = len(data.x), data.sample_weights
    roots = row_count**-0.5 if weights is None else jnp.sqrt(weights / weights.sum())
    leaves = jax.tree.leaves(objective.model(layout.unflatten(params), data.x))
    weighted = [leaf.T * roots if leaf.shape[:1] == (row_count,) else leaf for leaf in leaves]
    if equalizes and len(weighted) > 1:
        size = sum(jnp.abs(leaf).mean() for leaf in jax.tree.leaves(data.y))
        norms = [jax.lax.stop_gradient(jnp.linalg.norm(jnp.ravel(leaf))) for leaf in weighted]
        factors = [jnp.where((norm > size) & (size > 0), size / norm, 1) for norm in norms]
        weighted = [leaf * factor for leaf, factor in zip(weighted, factors, strict=True)]
    return jnp.concatenate([jnp.ravel(leaf) for leaf in weighted]).astype(params.dtype)


def _square_jacobian_column(
    layout: FlatLayout, function: Objective, data: Data, params: jax.Array, index: jax.Array
) -> tuple[jax.Array, jax.Array]:
    predictions, push_forward = linearize(
        partial(_predict_weighted, layout, function, data), params
    )
    unit = jax.nn.one_hot(index, layout.size, dtype=params.dtype)
    return unit * jnp.sum(push_forward(unit) ** 2), jnp.linalg.norm(predictions)


def _project_jacobian(
    layout: FlatLayout, function: Objective, data: Data, params: jax.Array, seed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    predictions, pull_back = jax.vjp(
        partial(_predict_weighted, layout, function, data, equalizes=True), params
    )
    signs = _generate_signs(seed, len(predictions)).astype(params.dtype)
    return pull_back(signs)[0] ** 2, jnp.linalg.norm(predictions)


def _generate_signs(seed: jax.Array, count: int) -> jax.Array:
    """Return ±1 from a hash of each index. `jax.random` takes several times as long to compile."""
    offset = (seed + 1).astype(jnp.uint32) * np.uint32(0x9E3779B9)
    bits = jnp.arange(count, dtype=jnp.uint32) + offset
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # the multipliers of MurmurHash3's finaliser
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    return jnp.where(bits >> 31, 1, -1)
