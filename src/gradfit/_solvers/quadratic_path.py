"""Minimise one quadratic plus each of many elastic nets.

Given the signs of the non-zero parameters, an optimum is one linear solve. So guess them for all
penalties at once, and correct the guesses from the optimality conditions. That may cycle, and the
penalties that remain go to the active-set method, each from the solution before it.

Reference: Hintermüller, Ito and Kunisch (2002), "The primal-dual active set strategy as a
semismooth Newton method".
"""

import numpy as np

from gradfit._solvers.active_set import ActiveSetModel

MAX_CONDITION_NUMBER = 1e7
"""Of the Hessian of the non-zero parameters. Up to here, a solution keeps about 9 digits."""
MAX_BATCH_VALUES = 2**20
MAX_GUESSES = 8
GRADIENT_TOLERANCE = 1e-10


def minimize_elastic_nets(
    hessian: np.ndarray, linear_term: np.ndarray, l1: np.ndarray, l2: np.ndarray
) -> np.ndarray:
    """Minimise ½wᵀHw + linear_termᵀw + Σ l1·|w| + Σ l2·w², for each row of `l1` and `l2`.

    The Hessian has a unit diagonal, and the rows go from the strongest penalty to the weakest. A
    solution that is not accurate is NaN.
    """
    size, eigenvalues = len(hessian), np.linalg.eigvalsh(hessian)
    floor = eigenvalues[-1] / MAX_CONDITION_NUMBER
    is_conditioned = eigenvalues[0] + 2 * l2.min(axis=1) > floor
    solutions, is_solved = np.zeros(l1.shape), np.zeros(len(l1), bool)

    def compute_gradients(rows: np.ndarray | int) -> np.ndarray:
        return linear_term + solutions[rows] @ hessian + 2 * l2[rows] * solutions[rows]

    def is_optimal(rows: np.ndarray | int) -> np.ndarray:
        w, gradients = solutions[rows], compute_gradients(rows)
        excess = np.abs(gradients + l1[rows] * np.sign(w)) - l1[rows] * (w == 0)
        return excess.max(axis=-1) <= GRADIENT_TOLERANCE * np.abs(linear_term).max()

    for _ in range(MAX_GUESSES if len(l1) * size**2 <= MAX_BATCH_VALUES else 0):
        rows = np.flatnonzero(is_conditioned & ~is_solved)
        pulls = solutions[rows] * (1 + 2 * l2[rows]) - compute_gradients(rows)
        is_free = (np.abs(pulls) > l1[rows]) | (l1[rows] == 0)
        matrices = hessian * (is_free[:, :, None] & is_free[:, None, :])
        matrices[:, range(size), range(size)] = 1 + 2 * l2[rows]
        targets = -(linear_term + l1[rows] * np.sign(pulls)) * is_free
        solutions[rows] = np.linalg.solve(matrices, targets[..., None])[..., 0]
        is_solved[rows] = is_optimal(rows)
        if is_solved[is_conditioned].all():
            break

    for row in np.flatnonzero(~is_solved).tolist():
        solutions[row] = solutions[row - 1] if row else 0
        total = hessian + np.diag(2 * l2[row])
        if l1[row].any():
            model = ActiveSetModel(total, l1[row], is_convex=True)
            solutions[row] += model.compute_step(compute_gradients(row), solutions[row], np.inf)[0]
        elif is_conditioned[row]:
            solutions[row] = np.linalg.solve(total, -linear_term)
        free = np.flatnonzero((solutions[row] != 0) | (l1[row] == 0))
        is_solved[row] = is_optimal(row) and (
            is_conditioned[row]
            or bool((np.linalg.eigvalsh(total[np.ix_(free, free)]) > floor).all())
        )
    return np.where(is_solved[:, None], solutions, np.nan)
