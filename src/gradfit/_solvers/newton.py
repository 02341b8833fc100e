"""Damped Newton: minimise a quadratic model within the radius in which it has been accurate.

With the Gauss-Newton matrix in place of the Hessian, this is Levenberg-Marquardt.

Reference: Nocedal and Wright (2006), "Numerical Optimization", algorithm 4.1.
"""

from typing import Protocol

import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import get_epsilon
from gradfit._solvers.active_set import ActiveSetModel
from gradfit._solvers.bounded_step import BoundedModel
from gradfit._solvers.result import Iterate, Method, Recession, SolverResult
from gradfit._solvers.trust_region import TrustRegionModel
from gradfit._tracing.flat_objective import FlatObjective

# Thresholds on a reduction of the objective, relative to the objective, as powers of epsilon. A
# reduction is quadratic in the step, so a power of p stands for a relative step of ε^(p/2).
NEGLIGIBLE_REDUCTION = 1.4
"""The parameters have 70% of their digits, and the step after this one would be rounding error."""
CANCELLING_REDUCTION = 0.5
"""A difference of two values has lost half its digits, so the gradients measure the step."""
RECESSION_REDUCTION = 0.56
"""Long steps that gain less than this suggest an infimum that is not attained. It is just below
CANCELLING_REDUCTION, so that the test is made while the values still resolve the gains."""
REUSE_HESSIAN_REDUCTION = 0.3
"""After a step this short, the old Hessian still gives the next one several digits."""

SHORT_STEP = 1e-3
"""Over a longer step, the mean of the gradients at its ends may not give the reduction."""

MAX_IDLE_STEPS = 4
"""Along a flat direction, rounding error in the gradient gives long steps that gain nothing."""

STALL_INTERVAL = 100
MIN_STALL_PROGRESS = 1e-4
"""A non-convex run that gains less in one interval, as along a kink, is left to another method."""


class _QuadraticModel(Protocol):
    is_positive_definite: bool

    def compute_step(
        self, gradient: np.ndarray, params: np.ndarray, radius: float
    ) -> tuple[np.ndarray, bool]:
        """Return the step, and whether it is the undamped one."""
        ...


def minimize_newton(
    objective: FlatObjective,
    l1: np.ndarray,
    start: np.ndarray,
    scale: np.ndarray,
    *,
    radius: float,
    max_steps: int,
    is_convex: bool = False,
    tolerance: float = 0.0,
    bounds: Bounds | None = None,
) -> SolverResult:
    """Minimise objective(w) + Σ l1·|w|, until rounding error stops the progress.

    Args:
        objective: The differentiable part.
        l1: The lasso's strength for each parameter. Its zeros are exact.
        start: The initial parameters.
        scale: The unit in which each parameter's step is measured.
        radius: The initial bound on a step's norm, in those units.
        max_steps: The limit on trial steps.
        is_convex: Whether the Hessian is known to be positive semidefinite everywhere.
        tolerance: Stop earlier, at this predicted reduction relative to the objective.
        bounds: The limits on the parameters. The objective is never evaluated outside them.

    Returns:
        The lowest point. Its `excess_bound` is half the Newton decrement, if that is one.
    """
    epsilon = get_epsilon()

    def evaluate(params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective.value_and_grad(bounds.project(params) if bounds else params)
        if bounds is not None:  # as for sqrt(p) at a bound of 0
            is_blocked = bounds.find_active(params, gradient) & ~np.isfinite(gradient)
            gradient = np.where(is_blocked, np.copysign(1e100, gradient), gradient)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return value + l1 @ np.abs(params) if is_finite else np.inf, gradient

    start = bounds.snap(start) if bounds else start
    params, (value, gradient) = start, evaluate(start)
    iterates = [Iterate(params, value, gradient + l1 * np.sign(params))]
    scaled_bounds = bounds and Bounds(bounds.lower / scale, bounds.upper / scale)
    initial_value = checkpoint_value = value
    hessian, model, recession, idle_count = np.zeros(()), None, None, 0
    step_count, previous_length, decrement, excess_bound = 0, np.inf, np.inf, np.inf
    for iteration in range(1, max_steps if np.isfinite(value) else 0):
        if iteration % STALL_INTERVAL == 0 and not is_convex:
            if decrement == np.inf and checkpoint_value - value < MIN_STALL_PROGRESS * abs(value):
                break
            checkpoint_value = value
        if model is None:
            hessian = objective.hessian(params) * scale * scale[:, None]
            hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
            model = _build_model(hessian, l1 * scale, scaled_bounds, is_convex)
        scaled_step, is_undamped = model.compute_step(gradient * scale, params / scale, radius)
        trial = np.where(scaled_step == -params / scale, 0, params + scaled_step * scale)
        if bounds is not None:
            trial = bounds.snap(trial, 8 * epsilon * np.abs(params))
        step, length, magnitude = trial - params, np.linalg.norm(scaled_step), abs(value)
        lasso_change = l1 @ (np.abs(trial) - np.abs(params))
        curvature_term = scaled_step @ hessian @ scaled_step / 2
        predicted_reduction = -(gradient @ (scaled_step * scale) + curvature_term + lasso_change)
        decrement = abs(predicted_reduction) if is_undamped else np.inf
        excess_bound = decrement if is_convex or model.is_positive_definite else np.inf
        if not np.any(np.abs(step) > 2 * epsilon * np.abs(params)) or not np.isfinite(
            predicted_reduction
        ):
            break
        is_negligible = (
            predicted_reduction <= max(tolerance, epsilon**NEGLIGIBLE_REDUCTION) * magnitude
        )
        if is_negligible and (predicted_reduction <= 0 or np.array_equal(trial == 0, params == 0)):
            break

        trial_value, trial_gradient = evaluate(trial)
        actual_reduction = value_change = value - trial_value
        if (
            max(abs(actual_reduction), predicted_reduction)
            <= epsilon**CANCELLING_REDUCTION * magnitude
        ):
            integrated = -(gradient + trial_gradient) @ step / 2 - lasso_change
            if length < SHORT_STEP or abs(integrated - value_change) < 100 * epsilon * magnitude:
                actual_reduction = integrated
        ratio = actual_reduction / predicted_reduction
        if not ratio > 0.25:
            radius = length / (3 if ratio > -10 else 10)
        elif ratio > 0.75:
            radius = max(radius, 2.5 * length)
        if not ratio > 1e-4:
            if predicted_reduction < epsilon * magnitude and not (
                length > SHORT_STEP and predicted_reduction > epsilon * (initial_value - value)
            ):
                break
            continue

        params, value, gradient, step_count = trial, trial_value, trial_gradient, step_count + 1
        iterates.append(Iterate(params, value, gradient + l1 * np.sign(params)))
        is_idle = predicted_reduction < epsilon * min(magnitude, initial_value - value)
        idle_count = idle_count + 1 if is_idle and not model.is_positive_definite else 0
        if idle_count == MAX_IDLE_STEPS:
            break
        if (
            abs(ratio - 1) > 0.01
            or predicted_reduction > epsilon**REUSE_HESSIAN_REDUCTION * magnitude
        ):
            model = None
        # Near a minimum the steps shrink. If only the reductions do, there may be no minimum.
        far_multiple = 10 * (1 + float(np.linalg.norm(params / scale))) / length
        is_receding = (
            length > 0.6 * previous_length
            and far_multiple < 1e7
            and abs(value_change - actual_reduction) < actual_reduction / 5  # not rounding error
            and actual_reduction
            < epsilon**RECESSION_REDUCTION * max(magnitude, initial_value - value)
            # Along a flat direction, as for softmax's intercepts, the gains are rounding error.
            and not evaluate(params - 30 * step)[0] < value + 1e3 * epsilon * magnitude
            and (bounds is None or bounds.contains(params + far_multiple * step))
            and all(
                evaluate(params + multiple * step)[0] < value - actual_reduction / 10
                for multiple in (10, 100, 1000, far_multiple)
            )
        )
        if is_receding or value < -(epsilon**-2) * (1 + abs(initial_value)):
            recession, excess_bound = Recession(step), np.inf
            break
        previous_length = length
    return SolverResult(
        params,
        value,
        step_count,
        (Method.ACTIVE_SET_NEWTON if l1.any() else Method.DAMPED_NEWTON,),
        excess_bound=excess_bound,
        recession=recession,
        iterates=tuple(iterates),
        is_isolated=model is not None and model.is_positive_definite,
    )


def _build_model(
    hessian: np.ndarray, l1: np.ndarray, bounds: Bounds | None, is_convex: bool
) -> _QuadraticModel:
    if bounds is not None:
        return BoundedModel(hessian, l1, bounds, is_convex)
    return ActiveSetModel(hessian, l1, is_convex) if l1.any() else TrustRegionModel(hessian)
