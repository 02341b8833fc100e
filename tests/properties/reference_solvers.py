"""Independent optima in NumPy and SciPy.

Each solver takes a design matrix and the data, and returns the flat parameter vector. Column 0 of
the design matrix is the intercept's wherever a penalty applies, and is not penalised.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize

from tests.properties.sampling import Data, get_group_mask


def solve_least_squares(
    design: np.ndarray, data: Data, weights: np.ndarray | float = 1.0, ridge: float = 0.0
) -> np.ndarray:
    """Minimise `mean(weights * r**2) + ridge * sum(slope**2)`."""
    row_count, parameter_count = design.shape
    row_scale = np.sqrt(weights * np.ones(row_count) / row_count)
    matrix = np.vstack([row_scale[:, None] * design, np.sqrt(ridge) * np.eye(parameter_count)[1:]])
    targets = np.concatenate([row_scale * data.y, np.zeros(parameter_count - 1)])
    return np.linalg.lstsq(matrix, targets)[0]


def solve_elastic_net(design: np.ndarray, data: Data, l1: float, l2: float = 0.0) -> np.ndarray:
    """Minimise `mean(r**2) + l1 * sum(abs(slope)) + l2 * sum(slope**2)` over all sign patterns."""
    row_count, parameter_count = design.shape
    gram = design.T @ design / row_count + l2 * np.diag(np.arange(parameter_count) > 0)
    moments = design.T @ data.y / row_count
    for slope_signs in itertools.product([-1, 0, 1], repeat=parameter_count - 1):
        signs = np.array([0, *slope_signs])
        is_active = np.array([True, *slope_signs], dtype=bool)
        solution = np.zeros(parameter_count)
        solution[is_active] = np.linalg.solve(
            gram[np.ix_(is_active, is_active)], (moments - l1 * signs / 2)[is_active]
        )
        gradient = 2 * (gram @ solution - moments)
        if np.all(np.sign(solution[1:]) == signs[1:]) and np.all(abs(gradient[~is_active]) <= l1):
            return solution
    raise AssertionError(f"no sign pattern satisfies the KKT conditions for {l1=} and {l2=}")


def solve_piecewise_linear(
    design: np.ndarray,
    data: Data,
    pieces: Sequence[tuple[float, float]],
    *,
    is_minimax: bool = False,
) -> np.ndarray:
    """Minimise the mean, or the maximum, over rows of `max(a * r + b for a, b in pieces)`."""
    start = solve_least_squares(design, data)
    residuals = (design @ start - data.y) / data.unit
    row_count, parameter_count = design.shape
    epigraph = np.ones((row_count, 1)) if is_minimax else np.eye(row_count)
    result = optimize.linprog(
        np.concatenate([np.zeros(parameter_count), np.ones(epigraph.shape[1])]),
        A_ub=np.vstack([np.hstack([a * design, -epigraph]) for a, _ in pieces]),
        b_ub=np.concatenate([-a * residuals - b / data.unit for a, b in pieces]),
        bounds=(None, None),
    )
    assert result.success, result.message
    return start + data.unit * result.x[:parameter_count]


def solve_smooth_loss(
    design: np.ndarray, data: Data, derivative: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Minimise a smooth convex loss of `r / data.threshold` by iteratively reweighted lstsq."""
    solution = solve_least_squares(design, data)
    for _ in range(100):
        scaled_residuals = (design @ solution - data.y) / data.threshold
        solution = solve_least_squares(
            design, data, weights=derivative(scaled_residuals) / scaled_residuals
        )
    return solution


def solve_group_maximum(design: np.ndarray, data: Data) -> np.ndarray:
    """Minimise the larger of two groups' mean squared errors, through the Lagrangian dual."""
    in_group = get_group_mask(len(design))

    def solve_weighted(multiplier: float) -> np.ndarray:
        weights = np.where(in_group, multiplier / in_group.sum(), (1 - multiplier) / sum(~in_group))
        return solve_least_squares(design, data, weights)

    def compute_dual_gradient(multiplier: float) -> float:
        squares = (design @ solve_weighted(multiplier) - data.y) ** 2
        return squares[in_group].mean() - squares[~in_group].mean()

    if compute_dual_gradient(0) <= 0:
        return solve_weighted(0)
    if compute_dual_gradient(1) >= 0:
        return solve_weighted(1)
    return solve_weighted(optimize.brentq(compute_dual_gradient, 0, 1))


def solve_ordered_slopes(design: np.ndarray, data: Data, strength: float) -> np.ndarray:
    """Minimise `mean(r**2) + strength * max(0, abs(slope[1]) - abs(slope[0]))**2`.

    The penalty is quadratic where `slope[1] > slope[0] > 0`, and the optimum lies in that region.
    """
    row_count = len(design)
    matrix = np.vstack([design, np.sqrt(strength * row_count) * np.array([0, -1, 1, 0])])
    solution = np.linalg.lstsq(matrix, np.append(data.y, 0))[0]
    assert solution[2] > solution[1] > 0, f"{solution=} is outside the quadratic region"
    return solution
