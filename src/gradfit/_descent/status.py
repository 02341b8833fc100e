"""Classify how a run ended: diverged, or else as `check_convergence` decides."""

import numpy as np

from gradfit._descent.momentum_rule import identify_momentum_rule
from gradfit._descent.spectrum import compute_initial_curvature
from gradfit._dtypes import get_epsilon
from gradfit._solvers import structure
from gradfit._solvers.dispatch import is_converged
from gradfit._solvers.least_squares import get_quadratic, validate_data_if_needed
from gradfit._solvers.objectives import get_objective
from gradfit._solvers.tolerance import compute_loss_scale
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit.results import Fit, Status

MIN_ROWS_FOR_TREND = 8
"""Fewer recorded rows cannot tell a trend from an overshoot."""


def evaluate_status(fit: Fit) -> Status:
    if fit.failed_at is None:
        validate_data_if_needed(fit._traced)
    if has_diverged(fit):
        return "diverged"
    history = fit.history
    is_optimal = is_converged(fit._traced, history.vectors[-1], float(history.loss[0]))
    return "converged" if is_optimal else "stopped"


def has_diverged(fit: Fit) -> bool:
    if fit.failed_at is not None or has_exploded(fit):
        return True
    # Above its stable rate, descent on a quadratic is certain to diverge, however slowly it starts.
    rise = fit.loss - fit.history.loss[0]
    if rise <= 0 or uses_minibatches(fit) or rise <= 1e-3 * _compute_initial_scale(fit):
        return False
    rule = identify_momentum_rule(fit.optimizer)
    if rule is None or not has_exact_stability_limit(fit._traced):
        return False
    curvature = compute_initial_curvature(fit._traced, fit.options["standardize"])
    return not 0 < rule.rate <= rule.compute_max_stable_rate(curvature)


def has_exact_stability_limit(traced: TracedProblem) -> bool:
    """Return whether the gradient is affine, so that one Hessian describes every step."""
    return get_quadratic(traced) is not None and not structure.has_custom_derivative(traced)


def uses_minibatches(fit: Fit) -> bool:
    return (fit.options.get("batch_size") or np.inf) < len(fit._traced.data.x)


def has_exploded(fit: Fit) -> bool:
    """Return whether a finite loss has risen far beyond the problem's scale, and keeps rising.

    The loss at zero parameters gives that scale when a run starts close to the optimum.
    """
    steps, losses = fit.history.step, fit.history.loss
    rises = losses.astype(float) - losses[0]
    if rises[-1] <= 0 or rises[-1] <= 10 * (scale := _compute_initial_scale(fit)):
        return False
    if np.isfinite(loss_at_zero := _compute_loss_at_zero(fit._traced)):
        scale = max(scale, scale + loss_at_zero - losses[0])
    if rises[-1] > 1e6 * scale:
        return True
    if len(losses) < MIN_ROWS_FOR_TREND:
        return False
    is_late = steps > steps[-1] / 2
    is_climbing = rises[-1] > 1e3 * scale and np.all(np.diff(rises)[is_late[1:]] > 0)
    return bool(is_climbing or rises[-1] / 10 > max(scale, rises[~is_late].max()))


def _compute_initial_scale(fit: Fit) -> float:
    """Return the starting loss without any constant in it, and at least its rounding error."""
    traced, start, loss = fit._traced, fit.history.vectors[0], fit.history.loss[0]
    scale = compute_loss_scale(traced, start.astype(float), float(loss))
    if not traced.problem._has_rows:  # its scale is local, so add the fall that the slope predicts
        scale += np.abs(get_objective(traced).value_and_grad(start)[1]) @ np.abs(start) / 2
    return float(scale + 1e3 * get_epsilon(loss.dtype) * abs(loss))


@cache_on_problem
def _compute_loss_at_zero(traced: TracedProblem) -> float:
    zeros = np.zeros(traced.layout.size)
    if (quadratic := get_quadratic(traced)) is not None:
        return quadratic.minimum + quadratic.compute_excess(zeros[None])[0]
    return get_objective(traced).value(zeros)
