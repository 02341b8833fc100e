"""Look for a lower point by values alone, where a jump or a kink can hide one from derivatives."""

from collections.abc import Iterator

import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import get_epsilon
from gradfit._solvers import structure
from gradfit._solvers.objectives import get_objective
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import FlatObjective
from gradfit._tracing.forms import ROUNDING_ULPS

RADII = np.logspace(-7, -2, 11)
"""Relative to each parameter's magnitude. A lower point further away is another local minimum."""
MAX_DIRECTIONS = 24
WORK_LIMIT = 1e7
"""One search reads about this many target values, unless that allows fewer than 2 directions."""
STEP_OFFSETS = np.outer([1, -1], 2.0 ** np.array([-9, -6, -4, -2, -1, 0, 1, 3, 6, 10, 20])).ravel()
"""Relative to a parameter's magnitude."""
JUMP_CLEARANCE_ULPS = 100 * ROUNDING_ULPS
MAX_CLEARANCE_DIRECTIONS = 100
"""On k jumps at once, about one direction in 2ᵏ leads away from them all."""


def find_lower_neighbor(
    objective: FlatObjective,
    params: np.ndarray,
    scale: np.ndarray,
    threshold: float,
    target_count: int,
    seed: int = 0,
    bounds: Bounds | None = None,
) -> np.ndarray | None:
    """Return the lowest of some seeded points around `params`, if it is below `threshold`."""
    rng, size = np.random.default_rng(seed), len(params)
    count = int(np.clip(WORK_LIMIT / (2 * len(RADII) * target_count), 2, MAX_DIRECTIONS))
    axes = rng.permutation(size)[: count // 2]
    is_zero = params == 0
    magnitudes = np.where(is_zero, scale, np.maximum(np.abs(params), 1e-3 * scale))
    lowest = None
    for radius in RADII:
        directions = rng.standard_normal((count, size))
        directions[: len(axes)] = np.arange(size) == axes[:, None]
        if is_zero.sum() > 1:  # factors that are zero have an effect only together
            directions[len(axes) :: 2] *= is_zero
        for offset in radius * magnitudes * directions:
            for point in _reflect_offset(params, offset, bounds):
                if (value := objective.value(point)) < threshold:
                    lowest, threshold = point, value
    return lowest


def move_off_jump(
    objective: FlatObjective, params: np.ndarray, bounds: Bounds | None = None
) -> np.ndarray:
    """Return `params`, or a point beside them if rounding error decides their side of a jump.

    A line search bisects right up to a jump. Another order of summation would then give the
    objective on its other side.
    """
    rng, epsilon, value = np.random.default_rng(0), get_epsilon(), objective.value(params)
    limit = value + epsilon**0.5 * abs(value)

    def generate_values(ulps: float, count: int) -> Iterator[tuple[np.ndarray, float]]:
        for offset in ulps * epsilon * params * rng.standard_normal((count, len(params))):
            yield from ((p, objective.value(p)) for p in _reflect_offset(params, offset, bounds))

    if all(nearby <= limit for _, nearby in generate_values(ROUNDING_ULPS, 2)):
        return params
    candidates = generate_values(JUMP_CLEARANCE_ULPS, MAX_CLEARANCE_DIRECTIONS)
    return next((point for point, nearby in candidates if nearby <= limit), params)


def find_step_parameters(traced: TracedProblem, params: np.ndarray) -> np.ndarray:
    """Return the parameters that change the objective only by jumps, as a step's position does."""
    objective, is_step = get_objective(traced), np.zeros(len(params), bool)
    if not structure.may_have_jump(traced):
        return is_step
    value, gradient = objective.value_and_grad(params)
    lengths = np.outer(traced.compute_magnitudes(params), STEP_OFFSETS)
    for index in np.flatnonzero(gradient == 0)[:MAX_DIRECTIONS]:
        points = params + np.outer(lengths[index], np.arange(len(params)) == index)
        values, gradients = zip(
            *map(objective.value_and_grad, traced.bounds.project(points)), strict=True
        )
        is_step[index] = np.nanmax(np.abs(np.subtract(values, value))) > 0 and not any(
            g[index] for g in gradients
        )
    return is_step


def _reflect_offset(params: np.ndarray, offset: np.ndarray, bounds: Bounds | None) -> np.ndarray:
    """Return the points on both sides of `params`."""
    points = np.array([params + offset, params - offset])
    return bounds.project(points) if bounds else points
