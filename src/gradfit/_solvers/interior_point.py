"""Find the exact minimum of a sum of hinges, by a primal-dual interior-point method.

With many rows, most are far from their kink and only their side of it matters. A sample finds
those, and they are merged into two rows.

References: Mehrotra (1992), "On the implementation of a primal-dual interior point method".
Portnoy and Koenker (1997), "The Gaussian hare and the Laplacian tortoise".
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._sharding import select_sample_indices
from gradfit._solvers.result import Iterate, Method, SolverResult

GAP_TOLERANCE = 1e-13
SAMPLE_GAP_TOLERANCE = 1e-4
"""Both are relative to the objective. A sample's solution only has to sort the rows by side."""
MAX_STEPS = 200
BOUNDARY_FRACTION = 0.9995
"""A step goes this far towards the point where a slack or a dual would reach zero."""


class Hinges(NamedTuple):
    """Σ (max(r, 0) − tilts·r) + linear·u + Σ l2·u², where r = u @ matrix − kinks."""

    matrix: np.ndarray
    kinks: np.ndarray
    tilts: np.ndarray
    linear: np.ndarray
    l2: np.ndarray

    def compute_residuals(self, params: np.ndarray) -> np.ndarray:
        return params @ self.matrix - self.kinks

    def take_rows(self, indices: np.ndarray, scale: float = 1.0) -> Hinges:
        matrix, kinks = scale * self.matrix[:, indices], scale * self.kinks[indices]
        return self._replace(matrix=matrix, kinks=kinks, tilts=self.tilts[indices])

    def append_rows(self, matrix: np.ndarray, kinks: np.ndarray, tilts: np.ndarray) -> Hinges:
        return self._replace(
            matrix=np.hstack([self.matrix, matrix]),
            kinks=np.append(self.kinks, kinks),
            tilts=np.append(self.tilts, tilts),
        )


def minimize_hinges(
    hinges: Hinges, l1: np.ndarray, start: np.ndarray, bounds: Bounds | None = None
) -> SolverResult:
    """Minimise the hinges plus Σ l1·|u| within the bounds, from any start.

    The result's `excess_bound` is the duality gap. Its `loss` is NaN: merged rows drop a constant.
    """
    size, row_count = hinges.matrix.shape
    bounds = bounds or Bounds.make_infinite(size)
    kept_count = max(int(0.6 * (size * row_count) ** (2 / 3)), 20 * size)
    if row_count < max(3 * kept_count, 2000):
        return _solve_directly(hinges, l1, bounds, start)
    sample = hinges.take_rows(select_sample_indices(row_count, kept_count), row_count / kept_count)
    estimate = _solve_directly(sample, l1, bounds, start, SAMPLE_GAP_TOLERANCE)
    residuals = hinges.compute_residuals(estimate.params)
    # A step on part of the rows says little about the whole, so each such solve is one iterate.
    iterates = [Iterate(bounds.project(start)), Iterate(estimate.params)]
    distances = np.abs(residuals) / np.sqrt(np.einsum("ij,ij->j", hinges.matrix, hinges.matrix))
    is_near = distances <= np.partition(distances, kept_count)[kept_count]
    while True:
        sides = np.stack([~is_near & (residuals > 0), ~is_near & (residuals <= 0)]).astype(float)
        merged = hinges.take_rows(np.flatnonzero(is_near))
        merged = merged.append_rows(hinges.matrix @ sides.T, sides @ hinges.kinks, np.array([1, 0]))
        slopes = sides[0] - hinges.tilts * ~is_near
        merged = merged._replace(linear=hinges.linear + hinges.matrix @ slopes)
        result = _solve_directly(merged, l1, bounds, estimate.params)
        iterates.append(Iterate(result.params))
        # The merged problem is never above the true one, and equals it if no row changed sides.
        has_crossed = ~is_near & ((hinges.compute_residuals(result.params) > 0) != (residuals > 0))
        if not has_crossed.any():
            return replace(result, step_count=len(iterates) - 1, iterates=tuple(iterates))
        if has_crossed.sum() > kept_count / 10:
            kept_count = min(2 * kept_count, row_count - 1)
            is_near |= distances <= np.partition(distances, kept_count)[kept_count]
        if has_crossed.sum() <= kept_count:
            is_near |= has_crossed
        if kept_count == row_count - 1:
            return _solve_directly(hinges, l1, bounds, estimate.params)


def _solve_directly(
    hinges: Hinges,
    l1: np.ndarray,
    bounds: Bounds,
    start: np.ndarray,
    tolerance: float = GAP_TOLERANCE,
) -> SolverResult:
    if bounds.is_bounded.any():
        start = bounds.project(start)
        hinges = _append_bounds(hinges, l1, bounds, start)
    penalized = np.flatnonzero(l1)
    rows = np.zeros((len(l1), len(penalized)))
    rows[penalized, np.arange(len(penalized))] = 2 * l1[penalized]  # |u| is 2·(max(u, 0) − u/2)
    hinges = hinges.append_rows(rows, np.zeros(len(penalized)), np.full(len(penalized), 0.5))
    params, duals, path = _follow_central_path(hinges, start, tolerance)

    # The path only approaches the active kinks. Project onto them, unless that widens the gap.
    residuals, norms = hinges.compute_residuals(params), np.linalg.norm(hinges.matrix, axis=0)
    typical_distance = np.abs(residuals).sum() / norms.sum() + 1e-6 * np.linalg.norm(params)
    is_active = np.abs(residuals) < 1e-6 * typical_distance * norms * np.minimum(duals, 1 - duals)
    active_rows = (hinges.matrix[:, is_active] / norms[is_active]).T
    projected = params - np.linalg.lstsq(active_rows, residuals[is_active] / norms[is_active])[0]
    projected[penalized[is_active[len(is_active) - len(penalized) :]]] = 0
    roundoff_error, gap = _estimate_roundoff_error(hinges), _compute_gap(hinges, params, duals)
    if (projected_gap := _compute_gap(hinges, projected, duals)) <= 10 * gap + roundoff_error:
        params, gap = projected, projected_gap
    bound = max(0, gap - roundoff_error)
    return SolverResult(
        bounds.snap(params, 1e-13 * np.linalg.norm(params)),
        np.nan,
        len(path) - 1,
        (Method.INTERIOR_POINT,),
        excess_bound=bound,
        iterates=tuple(Iterate(bounds.project(point)) for point in path),
    )


def _append_bounds(hinges: Hinges, l1: np.ndarray, bounds: Bounds, start: np.ndarray) -> Hinges:
    """Make each bound a hinge that is steeper than the objective can be, so none is crossed."""
    steepest = np.abs(hinges.matrix) @ np.maximum(np.abs(hinges.tilts), np.abs(1 - hinges.tilts))
    # Beyond the start, a ridge pulls a parameter across its bound no harder than it does there.
    steepest += np.abs(hinges.linear) + l1 + 2 * hinges.l2 * np.abs(start)
    slopes = np.diag(2 * np.where(steepest > 0, steepest, steepest.max()))
    for sign, side in ((-1, bounds.lower), (1, bounds.upper)):
        is_finite = np.isfinite(side)
        kinks = (sign * slopes.diagonal() * side)[is_finite]
        hinges = hinges.append_rows(sign * slopes[:, is_finite], kinks, np.zeros(len(kinks)))
    return hinges


def _follow_central_path(
    hinges: Hinges, params: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Write r = above − below, and give each row a dual: its hinge's slope, between 0 and 1.

    At the minimum the gradient that the duals make is zero, and so are dual·below and
    (1 − dual)·above. Newton's method is applied with those two held at a barrier that falls to 0.
    """
    matrix, kinks, tilts, _, l2 = hinges
    residuals, duals = hinges.compute_residuals(params), np.clip(tilts, 0.01, 0.99)
    complements = 1 - duals
    margin = np.abs(residuals).mean() + FLOAT64_EPSILON * np.abs(kinks).mean() + 1e-150
    above, below = np.maximum(residuals, 0) + margin, np.maximum(-residuals, 0) + margin
    best, best_gap, stall_count, path = (params, duals), np.inf, 0, [params]
    gap_floor = _estimate_roundoff_error(hinges) / 10
    while len(path) <= MAX_STEPS:
        barrier = (duals @ below + complements @ above) / (2 * len(duals))
        gap = _compute_gap(hinges, params, duals)
        stall_count += barrier * len(duals) < best_gap / 100
        if gap < best_gap:
            best, best_gap, stall_count = (params, duals), gap, 0
        magnitude = np.abs((duals - tilts) * (above - below)).sum()
        if not gap > tolerance * magnitude + gap_floor or stall_count > 5:
            break

        weights = 1 / (above / complements + below / duals)
        weighted = matrix * np.sqrt(weights)
        normal = weighted @ weighted.T
        regularization = 4 * FLOAT64_EPSILON * normal.diagonal() + 1e-300
        normal[np.diag_indices_from(normal)] += 2 * l2 + regularization
        gradient, below_target, above_target = (
            _compute_gradient(hinges, params, duals),
            -below,
            -above,
        )
        for is_corrector in (False, True):  # predict for a barrier of 0, then correct
            forcing = weights * (below_target - above_target)
            d_params = -np.linalg.solve(normal, gradient + matrix @ forcing)
            d_duals = weights * (d_params @ matrix) + forcing
            d_below = below_target - below / duals * d_duals
            d_above = above_target + above / complements * d_duals
            primal_step = _compute_max_step(d_below / below, d_above / above)
            dual_step = _compute_max_step(d_duals / duals, -d_duals / complements)
            if l2.any():
                primal_step = dual_step = min(primal_step, dual_step)
            new_duals = duals + dual_step * d_duals, complements - dual_step * d_duals
            new_slacks = below + primal_step * d_below, above + primal_step * d_above
            if is_corrector:
                params = params + primal_step * d_params
                path.append(params)
                (duals, complements), (below, above) = new_duals, new_slacks
            else:
                products = new_duals[0] @ new_slacks[0] + new_duals[1] @ new_slacks[1]
                next_barrier = barrier * (products / (2 * len(duals)) / barrier) ** 3
                below_target = (next_barrier - d_duals * d_below) / duals - below
                above_target = (next_barrier + d_duals * d_above) / complements - above
    return best[0], best[1], path


def _compute_max_step(*relative_changes: np.ndarray) -> float:
    """Return the longest step, up to 1, for which these changes leave everything positive."""
    return BOUNDARY_FRACTION / max(BOUNDARY_FRACTION, *(-c.min() for c in relative_changes))


def _compute_gradient(hinges: Hinges, params: np.ndarray, duals: np.ndarray) -> np.ndarray:
    return hinges.matrix @ (duals - hinges.tilts) + hinges.linear + 2 * hinges.l2 * params


def _compute_gap(hinges: Hinges, params: np.ndarray, duals: np.ndarray) -> float:
    """Return the duality gap, plus what the remaining gradient could gain over a long step."""
    residuals = hinges.compute_residuals(params)
    gap = np.sum(np.maximum(residuals, 0) - duals * residuals)
    infeasibility = np.linalg.norm(_compute_gradient(hinges, params, duals))
    return float(gap + infeasibility * np.linalg.norm(params))


def _estimate_roundoff_error(hinges: Hinges) -> float:
    return 20 * FLOAT64_EPSILON * float(np.abs(hinges.kinks).sum())
