"""How far above a minimum still counts as converged.

A tolerance that is relative to the loss would grow with a constant added to it, and a Poisson loss
has a large one. So it is relative to the loss above that of perfect predictions: the deviance, for
a likelihood. That changes with the loss's units, and with no constant.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradfit._dtypes import get_epsilon, get_widest_float
from gradfit._pytree import FlatLayout
from gradfit._solvers import structure
from gradfit._solvers.newton import NEGLIGIBLE_REDUCTION
from gradfit._solvers.objectives import (
    compute_penalty,
    get_autodiff_objective,
    get_objective,
)
from gradfit._traced_problem import TracedProblem
from gradfit.core.objective import Data, Objective, Pytree, reduce_loss

EXCESS_TOLERANCE = 1e-6
"""Converged means an excess below this fraction of both the loss's reduction and its scale."""
MIN_REDUCTION = 1e-4
"""A run that starts at the optimum counts as having reduced this fraction of the scale."""
MAX_PROBED_AXES = 20
_TINY = float(np.finfo(float).tiny)


def get_relative_roundoff(dtype: np.dtype) -> float:
    """Return the relative error that counts as rounding. float32 has no digits to spare."""
    return get_epsilon(dtype) * (100 if dtype == np.float64 else 3)


def compute_allowed_excess(
    initial_loss: float, loss: float, loss_scale: float, dtype: np.dtype, roundoff_excess: float = 0
) -> float:
    """Return the excess that counts as converged. Rounding the parameters costs the last term."""
    relative = EXCESS_TOLERANCE * np.clip(
        initial_loss - loss, MIN_REDUCTION * loss_scale, loss_scale
    )
    unresolved = 10 * get_epsilon() ** NEGLIGIBLE_REDUCTION * abs(loss)  # where Newton steps end
    return max(relative, get_relative_roundoff(dtype) * loss_scale + roundoff_excess + unresolved)


@np.errstate(all="ignore")
def compute_loss_scale(traced: TracedProblem, params: np.ndarray, loss: float) -> float:
    """Return how far `loss`, the objective at `params`, is above that of a perfect fit.

    It is zero only if the fit is perfect.
    """
    if not traced.problem._has_rows:
        return measure_variation(traced, params, loss)
    penalty, baseline = (compute_penalty(traced, point) for point in (params, 0 * params))
    scale = compute_misfit(traced, params, loss - penalty)
    squares = structure.get_squared_error(traced)
    if squares is not None and not squares.center.any():  # equations, whose data give no scale
        scale = max(scale, EXCESS_TOLERANCE * measure_variation(traced, params, loss))
    return scale + float(np.nan_to_num(abs(penalty - baseline), posinf=0))


def measure_value_noise(traced: TracedProblem, params: np.ndarray) -> float:
    """Return the objective's rounding error. Cancellation makes it large far along a valley."""
    points = traced.bounds.project(params * (1 + get_epsilon() ** 0.75 * np.arange(6)[:, None]))
    values = list(map(get_objective(traced).value, points))
    scatter = np.nan_to_num(np.abs(np.diff(values, 2)), posinf=0).max()
    return 4 * scatter + get_relative_roundoff(get_widest_float()) * abs(values[0])


def compute_misfit(traced: TracedProblem, params: np.ndarray, loss: float) -> float:
    """Return how far the loss falls if the predictions are free, or a good part of that."""
    if (squares := structure.get_squared_error(traced)) is not None:
        return max(0, loss - squares.constant)
    objective, misfit = get_autodiff_objective(traced), _TINY
    evaluate_loss = objective.compile(_evaluate_loss)
    if structure.has_matching_targets(traced):
        y = cast("Data", objective.data).y
        misfit = loss - float(evaluate_loss(y, y, 0.0))
        if misfit >= 0 and structure.analyze_loss(traced).is_function_of_residual:
            return misfit
    predictions, step = objective.compile(_find_steepest_step)(params.astype(objective.dtype))
    reduction = 0.0
    for length in 4.0 ** np.arange(1, -24, -1):
        trial = loss - float(evaluate_loss(predictions, step, float(length)))
        if reduction > 0 and not trial > reduction:
            break
        reduction = trial if np.isfinite(trial) else 0.0
    return float(np.fmax(misfit, max(reduction, 0))) or (_TINY if misfit else 0.0)


def _evaluate_loss(
    layout: FlatLayout,
    function: Objective,
    data: Data,
    predictions: Pytree,
    step: Pytree,
    length: float,
) -> jax.Array:
    moved = optax.tree.add_scale(predictions, -length, step)
    return reduce_loss(function.loss, moved, data.y, data.sample_weights)


def _find_steepest_step(
    layout: FlatLayout, function: Objective, data: Data, params: jax.Array
) -> tuple[Pytree, Pytree]:
    """Return the predictions, and the loss's gradient by them, scaled to their own size."""
    predictions = function.model(layout.unflatten(params), data.x)
    slopes = jax.grad(reduce_loss, 1, allow_int=True)(
        function.loss, predictions, data.y, data.sample_weights
    )
    slopes = jax.tree.map(
        lambda p, s: jnp.nan_to_num(s, posinf=0, neginf=0) if s.dtype == p.dtype else 0 * p,
        predictions,
        slopes,
    )
    size, steepest = (optax.tree.norm(tree, "inf") for tree in (predictions, slopes))
    return predictions, optax.tree.scale(jnp.where(size > 0, size, 1) / steepest, slopes)


def measure_variation(traced: TracedProblem, params: np.ndarray, loss: float) -> float:
    """Return the least rise from moving one parameter by 1% of its magnitude, or of its start's."""
    objective, bounds, rises = get_objective(traced), traced.bounds, []
    lengths = 0.01 * traced.compute_magnitudes(params)
    for index in np.random.default_rng(0).permutation(len(params))[:MAX_PROBED_AXES]:
        offset = lengths * (np.arange(len(params)) == index)
        values = [objective.value(bounds.project(params + sign * offset)) for sign in (1, -1)]
        finite = [value for value in values if np.isfinite(value)] or [loss]
        noise = get_relative_roundoff(get_widest_float()) * max(abs(loss), *map(abs, finite))
        if (rise := abs(np.mean(finite) - loss)) > noise:
            rises.append(rise)
    return float(min(rises, default=_TINY))
