"""Descend from many starts, and return the lowest minimum in its plainest form."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from gradfit._exceptions import NonFiniteObjectiveError
from gradfit._solvers import general, residual_tests, structure
from gradfit._solvers.dispatch import SOLVERS, chain_results, run_solvers
from gradfit._solvers.result import Iterate, Solver, SolverResult
from gradfit._solvers.row_sample import interpolate_rows, sample_rows
from gradfit._solvers.start_search import Candidates, StartSearch
from gradfit._solvers.tolerance import EXCESS_TOLERANCE, compute_loss_scale, measure_value_noise
from gradfit._threads import limit_blas_threads_for
from gradfit._traced_problem import TracedProblem

MAX_ROUNDS = 10
MAX_IDLE_ROUNDS = 4
"""The search ends after this many rounds in a row that find nothing lower, or twice as many if
it has found no isolated minimum."""
STARTS_PER_ROUND = 3
MAX_TRIAL_STEPS = 60
MAX_BRIEF_STEPS = 200
"""A run that needs more is probably following a valley to infinity, so restarts come first."""
MIN_CLOSE_FIT = 0.9
"""An R² above which a fit with no pattern in its residuals is not worth improving."""


@np.errstate(all="ignore")
def search_minimum(
    traced: TracedProblem, incumbent: SolverResult | None, is_exhaustive: bool = False
) -> tuple[SolverResult | None, int]:
    """Return a result that is significantly lower than `incumbent`, and the number of starts.

    The search ends at a fit that leaves only noise, unless it `is_exhaustive`.
    """
    sample = sample_rows(traced)
    search, step_count = StartSearch(sample), 1 if sample is traced else MAX_TRIAL_STEPS
    first = incumbent and run_trial(sample, incumbent.params, step_count)
    best, start_count = _run_rounds(sample, search, first, is_exhaustive)
    if best is None or best is first:
        return None, start_count
    best = _choose_plainest(sample, search, _remove_aliasing(sample, best))
    try:
        result = finish_solving(traced, solve_briefly(traced, best.params))
    except NonFiniteObjectiveError:  # at a row that the sample lacks
        return None, start_count
    if not (result.is_converged or result.is_unbounded):
        result = replace(result, recession=best.recession)
    path = best.iterates if sample is traced else (Iterate(best.params),)
    result = replace(result, iterates=(*path, *result.iterates), step_count=result.step_count + 1)
    return result if not incumbent or is_significantly_lower(
        traced, result, incumbent
    ) else None, start_count


def _run_rounds(
    traced: TracedProblem, search: StartSearch, best: SolverResult | None, is_exhaustive: bool
) -> tuple[SolverResult | None, int]:
    tried, idle_count = [], 0
    for _ in range(MAX_ROUNDS):
        candidates, idle_count = search.generate_starts(200, best and best.params), idle_count + 1
        for start in islice(_select_distinct(traced, candidates, tried), STARTS_PER_ROUND):
            if (trial := run_trial(traced, start)) and (
                not best or is_significantly_lower(traced, trial, best)
            ):
                best, idle_count = trial, 0
        is_done = best and not is_exhaustive and _is_satisfactory(traced, best)
        if is_done or idle_count >= MAX_IDLE_ROUNDS * (1 if best and best.is_isolated else 2):
            break
    return best, len(tried)


def _remove_aliasing(traced: TracedProblem, best: SolverResult) -> SolverResult:
    """Replace a curve that oscillates between evenly spaced rows by an equal one that does not."""
    if not residual_tests.is_aliased(traced, best.params):
        return best
    between = interpolate_rows(traced)
    smooth = _run_rounds(between, StartSearch(between), None, is_exhaustive=False)[0]
    trial = smooth and run_trial(traced, smooth.params)
    return trial if trial and not is_significantly_lower(traced, best, trial) else best


def solve_briefly(traced: TracedProblem, start: np.ndarray) -> SolverResult:
    """Run the general solvers for few steps. Only kinks and jumps need more than the first two."""
    limited = general.LevenbergMarquardtSolver, general.NewtonSolver, general.BFGSSolver
    solvers = [
        replace(solver, max_steps=MAX_BRIEF_STEPS) if isinstance(solver, limited) else solver
        for solver in SOLVERS
        if not (isinstance(solver, general.BFGSSolver) and structure.is_locally_regular(traced))
    ]
    with limit_blas_threads_for(len(traced.data.x), traced.layout.size):
        return run_solvers(traced, start, solvers)


def finish_solving(traced: TracedProblem, result: SolverResult) -> SolverResult:
    if result.is_converged or result.is_unbounded:
        return result
    return chain_results(result, run_solvers(traced, result.params))


def _is_satisfactory(traced: TracedProblem, trial: SolverResult) -> bool:
    """Return whether a trial ended at an isolated minimum that leaves only noise."""
    explained = residual_tests.compute_explained_fraction(traced, trial.params, trial.loss)
    return (
        trial.is_isolated
        and trial.step_count < MAX_TRIAL_STEPS / 2
        and explained > MIN_CLOSE_FIT
        and not residual_tests.has_serial_correlation(traced, trial.params)
    )


def is_significantly_lower(
    traced: TracedProblem, result: SolverResult, other: SolverResult
) -> bool:
    if not result.is_lower_than(other):
        return False
    if other.loss - result.loss < 100 * measure_value_noise(traced, result.params):
        return False
    scale = compute_loss_scale(traced, other.params, other.loss)
    explained = residual_tests.compute_explained_fraction(traced, other.params, other.loss)
    return other.loss - result.loss > EXCESS_TOLERANCE * scale and not explained >= 1


def run_trial(
    traced: TracedProblem, start: np.ndarray, max_steps: int = MAX_TRIAL_STEPS
) -> SolverResult | None:
    """Descend with one solver, and without a convergence check."""
    solver: Solver = general.LevenbergMarquardtSolver(max_steps)
    if not solver.supports_problem(traced):
        is_kinked = structure.has_hinge_loss(traced)
        solver = (
            general.BFGSSolver(0.0, max_steps) if is_kinked else general.NewtonSolver(max_steps)
        )
    try:
        result = solver.minimize(traced, start.astype(float))
    except NonFiniteObjectiveError:
        return None
    if not np.isfinite(result.loss):
        return None
    # Far out, a low value may be only rounding error, as in a difference of two huge log-gammas.
    noise = measure_value_noise(traced, result.params)
    explained = residual_tests.compute_constant_loss(traced) - result.loss
    reduction = result.iterates[0].loss - result.loss if np.isnan(explained) else explained
    return None if noise > 1e-6 * np.fmax(abs(result.loss), abs(reduction)) > 0 else result


def _select_distinct(
    traced: TracedProblem, candidates: Candidates, tried: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the starts whose curves differ from those in `tried`, and add them to it."""
    targets = residual_tests.get_link_targets(traced)
    for params, _, curve in zip(*candidates, strict=True):
        variation = np.linalg.norm(curve - curve.mean())
        radius = 0.5 * min(
            variation, np.inf if targets is None else np.linalg.norm(curve - targets)
        )
        if all(np.linalg.norm(curve - other) > radius for other in tried):
            tried.append(curve)
            yield params


def _choose_plainest(
    traced: TracedProblem, search: StartSearch, best: SolverResult
) -> SolverResult:
    """Among equal minima, as with ±width, prefer the signs of `init` and then small values."""

    def compute_oddness(params: np.ndarray) -> float:
        sign_changes = np.sum((params < 0) != (traced.initial_params < 0))
        return float(sign_changes + np.log10(np.maximum(np.abs(params), 2 * np.pi)).sum() / 2)

    def is_plainer(params: np.ndarray) -> bool:
        return compute_oddness(params) < compute_oddness(best.params) - 0.1

    for index in (*range(len(best.params)), None, None):
        if index is not None:
            candidates = search.generate_phases(best.params, index)
        elif np.any((best.params < 0) != (traced.initial_params < 0)):
            candidates = search.generate_sign_changes(best.params)
        else:
            break
        starts = candidates.params if candidates else ()
        start = next((start for start in starts if is_plainer(start)), None)
        trial = None if start is None else run_trial(traced, start, MAX_TRIAL_STEPS // 3)
        is_equal = trial is not None and not is_significantly_lower(traced, best, trial)
        if trial and is_equal and is_plainer(trial.params):
            best = best if residual_tests.is_aliased(traced, trial.params) else trial
    return best
