"""The one decision of whether parameters are at an optimum, made on the user's own objective."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradfit._dtypes import get_widest_float
from gradfit._linalg.least_squares import FactoredQuadratic
from gradfit._solvers import structure
from gradfit._solvers.least_squares import get_certified_quadratic, get_quadratic
from gradfit._solvers.linear_problem import is_linear_problem
from gradfit._solvers.local_minimum import Neighborhood, is_local_minimum
from gradfit._solvers.neighborhood import find_lower_neighbor, find_step_parameters
from gradfit._solvers.objectives import (
    compute_parameter_scale,
    compute_prediction_scale,
    get_objective,
    get_unpenalized_objective,
)
from gradfit._solvers.preconditioner import find_preconditioner
from gradfit._solvers.profiles import LocalShape, find_local_shape
from gradfit._solvers.result import Recession, SolverResult
from gradfit._solvers.subgradients import is_on_kink
from gradfit._solvers.tolerance import (
    EXCESS_TOLERANCE,
    compute_allowed_excess,
    compute_loss_scale,
    get_relative_roundoff,
    measure_variation,
)
from gradfit._traced_problem import TracedProblem

CERTIFICATE_TOLERANCE = 1e-10
"""A solver runs to rounding error, so a bound above this fraction of the loss means it failed."""


class Convergence(NamedTuple):
    is_converged: bool
    recession: Recession | None = None
    """The direction in which the objective keeps falling, if that is why it has not converged."""
    is_flat: np.ndarray | None = None
    """For each parameter, whether other values of it are as good. None if that was not tested."""


@np.errstate(all="ignore")
def check_convergence(
    traced: TracedProblem,
    params: np.ndarray,
    initial_loss: float,
    find_minimum: Callable[[], SolverResult],
    is_solver_result: bool = False,
) -> Convergence:
    """Decide whether `params` minimise the objective: globally if it is convex, and else locally.

    Args:
        traced: The problem.
        params: The flat parameters, in the dtype that they were computed in.
        initial_loss: The objective where the run started.
        find_minimum: Returns a solver's result. It is evidence only if the real objective confirms
            its loss, and is asked for only where it is cheap or needed.
        is_solver_result: Whether `params` are those of that result.
    """
    if (quadratic := get_quadratic(traced)) is not None:
        return Convergence(_check_least_squares(traced, quadratic, params, initial_loss))
    if is_solver_result and (recession := find_minimum().recession):
        return Convergence(False, recession)
    objective, is_linear = get_objective(traced), is_linear_problem(traced)
    if not np.isfinite(loss := objective.value(params)):
        return Convergence(False)
    if is_solver_result and _verify_minimum(traced, find_minimum(), initial_loss) >= loss:
        return Convergence(True)
    loss_scale = compute_loss_scale(traced, params, loss)
    # At a kink derivatives say little, but the exact minimum of these problems gives the excess.
    has_constraint = structure.has_known_kink(traced) or traced.has_bounds
    if is_linear and has_constraint and not is_solver_result and structure.is_convex(traced):
        minimum = _verify_minimum(traced, find_minimum(), initial_loss)
        allowed = compute_allowed_excess(initial_loss, loss, loss_scale, params.dtype)
        if loss - minimum <= allowed + get_relative_roundoff(get_widest_float()) * abs(loss):
            return Convergence(True)

    neighborhood, allowed = _build_neighborhood(traced, params, initial_loss, loss, loss_scale)
    if _is_beside_pole(traced, params, loss, loss_scale, allowed):
        return Convergence(False)
    if not is_local_minimum(neighborhood, allowed, loss_scale, structure.is_smooth(traced)):
        return Convergence(False)
    if not structure.is_locally_regular(traced):
        margin = 2 * allowed + neighborhood.value_error
        threshold = loss - margin - np.abs(neighborhood.gradient) @ neighborhood.roundoff_error
        point, scale = params.astype(float), compute_parameter_scale(traced, params)
        arguments = objective, point, scale, threshold, traced.target_count
        if find_lower_neighbor(*arguments, bounds=traced.bounds) is not None:
            return Convergence(False)
        if loss_scale and find_step_parameters(traced, point).any():
            return Convergence(False)
    # The gradient also vanishes along a recession direction, as with separable classes.
    if is_linear:
        return Convergence(find_minimum().recession is None, find_minimum().recession)
    shape = find_local_shape(traced, neighborhood, loss_scale, allowed)
    return Convergence(not shape.has_lower_point, shape.recession, shape.is_flat)


@np.errstate(all="ignore")
def describe_local_shape(
    traced: TracedProblem, params: np.ndarray, initial_loss: float
) -> LocalShape:
    """Profile a point for which `check_convergence` had no need to."""
    loss = get_objective(traced).value(params)
    loss_scale = compute_loss_scale(traced, params, loss)
    neighborhood, allowed = _build_neighborhood(traced, params, initial_loss, loss, loss_scale)
    return find_local_shape(traced, neighborhood, loss_scale, allowed)


def _build_neighborhood(
    traced: TracedProblem, params: np.ndarray, initial_loss: float, loss: float, loss_scale: float
) -> tuple[Neighborhood, float]:
    """Return the objective around `params`, and the excess that is allowed there."""
    preconditioner, penalty = find_preconditioner(traced, params), structure.get_elastic_net(traced)
    compute_scale = compute_prediction_scale if preconditioner else compute_parameter_scale
    scale = compute_scale(traced, params)
    if penalty is not None and penalty.l1.any():  # a zero with a zero subgradient is optimal
        gradient = get_unpenalized_objective(traced).value_and_grad(params)[1]
        if preconditioner is not None:  # let the intercept follow each slope
            gradient = gradient @ preconditioner.basis / preconditioner.basis.diagonal()
        gradient = traced.bounds.project_gradient(params, gradient)
        scale[(params == 0) & (np.abs(gradient) <= penalty.l1) & (penalty.l1 > 0)] = 0
    bounds = traced.bounds_or_none
    neighborhood = Neighborhood(get_objective(traced), params, scale, preconditioner, bounds)
    roundoff_excess = neighborhood.estimate_roundoff_excess()
    if (squares := structure.get_squared_error(traced)) is not None:  # that of the predictions
        mean_square = float((squares.weights * squares.center**2).sum())
        roundoff_excess += get_relative_roundoff(params.dtype) ** 2 * mean_square
    allowed = compute_allowed_excess(initial_loss, loss, loss_scale, params.dtype, roundoff_excess)
    if bounds is None:
        return neighborhood, allowed
    # On a kink one gradient does not say whether a bound holds, so the bound becomes a kink too.
    free_scale = np.where(bounds.find_touched(params), 0, compute_parameter_scale(traced, params))
    if is_on_kink(neighborhood.objective, params.astype(float), free_scale * (scale > 0)):
        return replace(neighborhood, has_kinked_bounds=True), allowed
    return neighborhood.hold_active_bounds(allowed), allowed


def _is_beside_pole(
    traced: TracedProblem, params: np.ndarray, loss: float, loss_scale: float, allowed_excess: float
) -> bool:
    """There, as for a noise scale near 0, rounding the parameters would excuse any excess."""
    if is_linear_problem(traced) or structure.get_squared_error(traced):
        return False
    if structure.analyze_loss(traced).is_function_of_residual:
        return False
    limit = 1e3 * allowed_excess
    return limit > loss_scale > 0 and limit > measure_variation(traced, params, loss)


def _verify_minimum(traced: TracedProblem, result: SolverResult, initial_loss: float) -> float:
    """Return the real objective at a result that has a certificate, and else NaN."""
    roundoff, params = get_relative_roundoff(get_widest_float()), result.params
    bound, tolerance = result.excess_bound, max(roundoff, CERTIFICATE_TOLERANCE)
    if not bound <= tolerance * abs(result.loss):
        return np.nan
    loss = get_objective(traced).value(params.astype(get_widest_float()))
    is_resolved = bound > roundoff * abs(loss)  # a constant in the loss must not excuse it
    if is_resolved and bound > tolerance * compute_loss_scale(traced, params, loss):
        return np.nan
    error = EXCESS_TOLERANCE * abs(loss) + roundoff * min(abs(initial_loss), 1e6 * abs(loss))
    return loss if abs(loss - result.loss) <= error else np.nan


def _check_least_squares(
    traced: TracedProblem, quadratic: FactoredQuadratic, params: np.ndarray, initial_loss: float
) -> bool:
    """The factors give the excess exactly. Without an error bound, they are checked first."""
    is_certified = get_certified_quadratic(traced) is not None
    if is_certified and np.array_equal(params, quadratic.minimizer):
        return True
    (excess,) = quadratic.compute_excess(params[None])
    loss = quadratic.minimum + excess
    errors = get_relative_roundoff(params.dtype) * params.astype(float)
    roundoff_excess = quadratic.estimate_excess_from(errors)
    if not is_certified:  # a wrong rank gives huge parameters, whose rounding would excuse anything
        loss_at_zero = quadratic.minimum + quadratic.compute_excess(0 * params[None])[0]
        roundoff_excess = min(
            roundoff_excess, EXCESS_TOLERANCE * abs(loss_at_zero - quadratic.constant)
        )
    loss_scale = abs(loss - quadratic.constant)
    allowed = compute_allowed_excess(initial_loss, loss, loss_scale, params.dtype, roundoff_excess)
    if not excess <= allowed < np.inf:
        return False
    tolerance = allowed + 2 * np.sqrt(loss_scale * roundoff_excess)
    tolerance += EXCESS_TOLERANCE * abs(loss)
    return is_certified or bool(abs(get_objective(traced).value(params) - loss) <= tolerance)
