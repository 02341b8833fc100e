"""Detect a kink, and test whether zero is an average of the gradients on its sides."""

from collections.abc import Callable

import numpy as np
lazy from scipy.optimize import nnls

from gradfit._dtypes import get_epsilon
from gradfit._tracing.flat_objective import FlatObjective

KINK_WIDTH = 0.55
"""As a power of epsilon: just inside √ε, the accuracy to which a solver locates a minimum."""


def is_on_kink(objective: FlatObjective, params: np.ndarray, scale: np.ndarray) -> bool:
    """Return whether the slope across `params` changes as much over a far shorter distance."""
    direction = scale * np.random.default_rng(0).standard_normal(len(params))
    width = get_epsilon() ** KINK_WIDTH

    def measure_slope_change(distance: float) -> float:
        before, after = (
            objective.value_and_grad(params + d * direction)[1] for d in (-distance, distance)
        )
        return abs(float((after - before) @ direction))

    smooth_change = max(
        0.3 * measure_slope_change(100 * width), 10 * width * measure_slope_change(1)
    )
    return measure_slope_change(width) > smooth_change > 0


def is_zero_a_subgradient(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    whitening: np.ndarray,
    allowed_excess: float,
    roundoff_error: np.ndarray,
    value_error: float = 0.0,
) -> bool:
    """Collect nearby gradients until an average of them is negligible, or a descent is found.

    The next gradient is taken where the shortest average so far would lead.

    Reference: Wolfe (1975), "A method of conjugate subgradients for minimizing nondifferentiable
    functions".

    Args:
        evaluate: Gives the objective and its gradient at an offset from the point.
        whitening: A gradient g predicts a reduction of ½‖whitening @ g‖².
        allowed_excess: The reduction that is negligible.
        roundoff_error: That of each parameter.
        value_error: The rounding error of the objective.
    """
    loss, gradient = evaluate(np.zeros_like(roundoff_error))
    bundle = [whitening @ gradient]
    radius = min(1e-3, allowed_excess / np.abs(gradient).sum())
    for _ in range(10 * len(roundoff_error) + 30):
        if not np.isfinite(bundle[-1]).all():
            return False
        shortest = _find_min_norm_average(np.array(bundle))
        if shortest @ shortest / 2 <= allowed_excess + np.abs(gradient) @ roundoff_error:
            return True
        direction = -whitening.T @ shortest
        offset = max(radius, 4 * roundoff_error.max()) * direction / np.abs(direction).max()
        value, gradient = evaluate(offset)
        tolerance = allowed_excess + value_error + 8 * np.abs(gradient).sum() * roundoff_error.max()
        if not value >= loss - 2 * tolerance:
            return False
        if abs(value - gradient @ offset - loss) > tolerance:
            radius /= 4  # this gradient belongs to a piece that is too far away
        elif (whitening @ gradient) @ shortest > 0.999 * shortest @ shortest:
            return False
        else:
            bundle.append(whitening @ gradient)
    return False


def _find_min_norm_average(vectors: np.ndarray) -> np.ndarray:
    """Return the point nearest zero in the convex hull of the rows."""
    system = np.vstack([vectors.T / np.abs(vectors).max(), np.ones(len(vectors))])
    weights, _ = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(vectors))
    return weights @ vectors / weights.sum()
