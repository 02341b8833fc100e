"""Look for a lower minimum than the one that a run found, and for a start that leads to it."""

from typing import NamedTuple

import numpy as np

from gradfit._exceptions import NonFiniteObjectiveError
from gradfit._solvers.multistart import search_minimum
from gradfit._solvers.restarts import MAX_RESTART_PARAMETERS, find_minimum
from gradfit._solvers.result import SolverResult
from gradfit._traced_problem import TracedProblem


class Restart(NamedTuple):
    start: np.ndarray
    result: SolverResult


def find_lower_minimum(
    traced: TracedProblem, reached: SolverResult, threshold: float
) -> Restart | None:
    """Try what `solve` finds and, if the problem is small, its restarts."""
    try:
        results = [find_minimum(traced)]
    except NonFiniteObjectiveError:
        return None
    if traced.layout.size <= MAX_RESTART_PARAMETERS:
        incumbent = min(reached, *results, key=lambda result: result.loss)
        results += filter(None, search_minimum(traced, incumbent, is_exhaustive=True)[:1])
    lower = [result for result in results if result.is_converged and result.loss < threshold]
    if not lower:
        return None
    best = min(lower, key=lambda result: result.loss)
    if best.restart_note is None and best is results[0]:
        return Restart(traced.initial_params.astype(float), best)
    return Restart(round_for_printing(traced, best.params), best)


def round_for_printing(traced: TracedProblem, params: np.ndarray) -> np.ndarray:
    """Round to three digits, so that a printed start is exactly the one that was tried."""
    return traced.bounds.project(np.array([float(f"{value:.3g}") for value in params]))
