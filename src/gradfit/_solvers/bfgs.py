"""BFGS with a weak Wolfe line search, which also converges on most functions with kinks.

Reference: Lewis and Overton (2013), "Nonsmooth optimization via quasi-Newton methods".
"""

import numpy as np

from gradfit._bounds import Bounds
from gradfit._solvers.result import Iterate, Method, SolverResult
from gradfit._tracing.flat_objective import FlatObjective

SUFFICIENT_DECREASE = 1e-4
CURVATURE_CONDITION = 0.5
MAX_LINE_SEARCH_STEPS = 60
"""Enough bisections to reach the rounding error of any step."""


def minimize_bfgs(
    objective: FlatObjective,
    l1: np.ndarray,
    start: np.ndarray,
    scale: np.ndarray,
    max_steps: int,
    bounds: Bounds | None = None,
) -> SolverResult:
    """Minimise objective(w) + Σ l1·|w|, with each parameter measured in its `scale`.

    Outside the bounds, the objective is its value at the nearest point within them plus a multiple
    of the distance. That has the same minima, and a bound is only one more kink.
    """
    box = bounds or Bounds.make_infinite(len(start))
    start = box.project(start)
    outside_slope = np.linalg.norm(objective.value_and_grad(start)[1] * scale) if bounds else 0.0

    def evaluate(params: np.ndarray) -> tuple[float, np.ndarray]:
        inside = box.project(params)
        (value, gradient), offsets = objective.value_and_grad(inside), (params - inside) / scale
        gradient = gradient + l1 * np.sign(inside)
        if bounds is not None:
            gradient = box.project_gradient(inside, gradient)
        gradient = np.where(offsets, outside_slope * np.sign(offsets), gradient * scale)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        value += l1 @ np.abs(inside) + outside_slope * np.abs(offsets).sum()
        return float(value) if is_finite else np.inf, gradient

    def make_iterate() -> Iterate:
        if box.contains(params):
            return Iterate(params, value, gradient / scale)
        return Iterate(box.project(params))

    params, (value, gradient), step_count = start, evaluate(start), 0
    iterates = [make_iterate()]
    inverse_hessian = np.eye(len(params)) * 0.01 / (np.linalg.norm(gradient) or 1)
    while step_count < max_steps:
        direction, low, high, length = -inverse_hessian @ gradient, 0.0, np.inf, 1.0
        slope = gradient @ direction
        for _ in range(MAX_LINE_SEARCH_STEPS if slope < 0 else 0):
            trial_value, trial_gradient = evaluate(params + length * direction * scale)
            if not trial_value < value + SUFFICIENT_DECREASE * length * slope:
                high = length
            elif trial_gradient @ direction < CURVATURE_CONDITION * slope:
                low = length
            else:
                break
            length = (low + high) / 2 if high < np.inf else 4 * length
        else:
            params = params + low * direction * scale
            break
        step, change = length * direction, trial_gradient - gradient
        image, curvature = inverse_hessian @ change, step @ change
        inverse_hessian += (
            np.outer(step, (1 + change @ image / curvature) * step - image) / curvature
        )
        inverse_hessian -= np.outer(image, step) / curvature
        params, value, gradient = params + step * scale, trial_value, trial_gradient
        step_count += 1
        iterates.append(make_iterate())

    # The iterates only approach a lasso's zeros and the bounds. Set them, unless that is higher.
    params = box.project(params)
    value = evaluate(params)[0]
    sparse = box.snap(np.where((l1 > 0) & (np.abs(params) < 1e-8 * scale), 0, params), 1e-8 * scale)
    if (sparse_value := evaluate(sparse)[0]) <= value + 1e-10 * abs(value):
        params, value = sparse, sparse_value
    return SolverResult(params, value, step_count, (Method.BFGS,), iterates=tuple(iterates))
