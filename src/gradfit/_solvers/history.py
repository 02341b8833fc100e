"""Turn a solver's iterates into a `Trajectory`."""

import numpy as np

from gradfit._dtypes import get_widest_float
from gradfit._solvers.dispatch import get_history_objective
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.result import Iterate, SolverResult
from gradfit._traced_problem import TracedProblem
from gradfit.results import Trajectory

SAME_POINT_TOLERANCE = 1e-13
"""A solver starts where the one before it ended, but for the rounding of its coordinates."""


def build_history(traced: TracedProblem, result: SolverResult) -> Trajectory:
    """Return `init`, the iterates and the result. A direct method has only its result."""
    params = result.params.astype(float)
    if not result.step_count and (quadratic := get_quadratic(traced)) is not None:
        rows = [Iterate(params, result.loss, quadratic.compute_gradient(result.params))]
    else:
        objective = get_history_objective(traced)

        def complete_row(row: Iterate) -> Iterate:
            if np.isfinite(row.loss):
                return row
            return Iterate(row.params, *objective.value_and_grad(row.params), row.step_count)

        last = Iterate(params, result.loss, objective.value_and_grad(params)[1])
        path = _drop_repeats([Iterate(traced.initial_params.astype(float)), *result.iterates, last])
        earlier = [row for row in map(complete_row, path[:-1]) if np.isfinite(row.loss)]
        rows = [*earlier, last._replace(step_count=path[-1].step_count)]
    vectors, losses, gradients, step_counts = map(np.array, zip(*rows, strict=True))
    if traced.has_bounds:
        vectors = traced.bounds.snap(vectors)
        gradients = traced.bounds.project_gradient(vectors, gradients)
    return Trajectory(
        np.cumsum(step_counts) - step_counts[0],
        vectors.astype(get_widest_float()),
        losses,
        np.hypot.reduce(gradients, axis=1, initial=0),
        None,
        traced.parameters,
    )


def _drop_repeats(iterates: list[Iterate]) -> list[Iterate]:
    points = np.array([iterate.params for iterate in iterates])
    is_new = (np.abs(np.diff(points, axis=0)) > SAME_POINT_TOLERANCE * np.abs(points[1:])).any(1)
    return [iterate for iterate, is_kept in zip(iterates, [True, *is_new], strict=True) if is_kept]
