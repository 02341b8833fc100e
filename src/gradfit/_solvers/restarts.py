"""Solve from `init`, and from other starts if that leads to no sound optimum."""

from dataclasses import replace

import numpy as np

from gradfit._exceptions import NonFiniteObjectiveError
from gradfit._formatting import format_count, format_list, format_number
from gradfit._solvers import residual_tests, structure
from gradfit._solvers.dispatch import find_local_minimum, run_solvers
from gradfit._solvers.multistart import (
    MIN_CLOSE_FIT,
    finish_solving,
    is_significantly_lower,
    run_trial,
    search_minimum,
    solve_briefly,
)
from gradfit._solvers.result import SolverResult
from gradfit._solvers.row_sample import sample_rows
from gradfit._solvers.start_search import StartSearch
from gradfit._solvers.tolerance import compute_loss_scale
from gradfit._threads import limit_blas_threads_for
from gradfit._traced_problem import TracedProblem, cache_on_problem

MAX_RESTART_PARAMETERS = 20
NEAR_FACTOR = 3
"""A result is near `init` if no parameter has changed by more than this factor."""
MIN_GOOD_FIT = 0.5
"""An R² above which a result near `init` is not questioned."""
MIN_F_STATISTIC = 5
"""Below this, a fit is not significantly better than a constant."""
IS_BEST = "This result is the best of them."


@cache_on_problem
@np.errstate(all="ignore")
def find_minimum(traced: TracedProblem) -> SolverResult:
    """Return the result of `solve`."""
    if not can_restart(traced):
        return find_local_minimum(traced)
    try:
        local = solve_briefly(traced, traced.initial_params)
    except NonFiniteObjectiveError:
        found, start_count = search_minimum(traced, None)
        if found is None:
            raise
        return _add_note(found, "the objective or its gradient is not finite", start_count, IS_BEST)
    if (reason := _find_restart_reason(traced, local)) is None:
        return local
    found, start_count = search_minimum(traced, local)
    if found is None or not found.is_converged:
        local = finish_solving(traced, local)
    if found is None or not found.is_lower_than(local):
        return _add_note(local, reason, start_count, "None was lower.")
    if (chosen := _find_chosen_optimum(traced, local, found)) is None:
        return _add_note(found, reason, start_count, IS_BEST)
    outcome = (
        f"One reached a lower loss, {format_number(found.loss)}, but this is the optimum that init "
        "points to, so it was kept."
    )
    return _add_note(chosen, reason, start_count, outcome)


def find_minimum_near(traced: TracedProblem, start: np.ndarray | None) -> SolverResult:
    """As `find_minimum`, from a similar problem's optimum where that cannot change the result."""
    if start is not None and structure.is_convex(traced):
        with limit_blas_threads_for(len(traced.data.x), traced.layout.size):
            if (result := run_solvers(traced, start)).is_converged:
                return result
    return find_minimum(traced)


def can_restart(traced: TracedProblem) -> bool:
    """A linear model's solvers choose their own start, and no search covers many parameters."""
    is_small = traced.layout.size <= MAX_RESTART_PARAMETERS
    return is_small and not (structure.is_linear_model(traced) or structure.is_convex(traced))


def _find_restart_reason(traced: TracedProblem, local: SolverResult) -> str | None:
    if local.is_unbounded:
        return "the parameters run off without reaching an optimum"
    if not local.is_converged:
        return "the search stops short of an optimum"
    explained = residual_tests.compute_explained_fraction(traced, local.params, local.loss)
    if local.is_flat is not None and local.is_flat.any() and explained != 1:
        names = format_list(traced.parameters.list_names(local.is_flat), 6)
        return f"the result does not determine {names}"
    if np.isnan(explained) or (explained > MIN_GOOD_FIT and _is_near_init(traced, local.params)):
        return None
    if not _beats_constant(traced, explained):
        return "the result is not significantly better than a constant"
    if residual_tests.has_serial_correlation(traced, local.params):
        return "the result leaves a pattern in the residuals"
    if explained < MIN_CLOSE_FIT and not _is_near_init(traced, local.params):
        return "the result is a poor fit, far from that start"
    return None


def _find_chosen_optimum(
    traced: TracedProblem, local: SolverResult, found: SolverResult
) -> SolverResult | None:
    """Return an optimum that `init` points to, if it fits something that the lower one does not."""
    init = traced.initial_params.astype(float)

    def is_chosen(params: np.ndarray) -> bool:
        return residual_tests.has_similar_shape(
            traced, init, params
        ) and residual_tests.explains_another_feature(traced, params, found.params)

    if local.is_converged:
        explained = residual_tests.compute_explained_fraction(traced, local.params, local.loss)
        is_good = explained > MIN_GOOD_FIT or (
            _beats_constant(traced, explained) and _is_near_init(traced, local.params)
        )
        if (is_good and not found.is_converged) or is_chosen(local.params):
            return local
        # With few noisy rows, a spike through one of them may be lower by chance.
        is_preferred = _is_isolated(local) and (
            _is_near_init(traced, local.params) or not _is_isolated(found)
        )
        if is_preferred and not _is_significant_gain(traced, local, found):
            return local
    # A start with the right position but a very wrong height may have been led away from its peak.
    sample = sample_rows(traced)
    trial = run_trial(sample, start := StartSearch(sample).refit_linear_parameters(init))
    if not (trial and trial.is_isolated and is_chosen(trial.params)):
        return None
    result = solve_briefly(traced, start)
    is_other = result.is_converged and is_significantly_lower(traced, found, result)
    return result if is_other and is_chosen(result.params) else None


def _is_isolated(result: SolverResult) -> bool:
    return result.is_converged and (result.is_flat is None or not result.is_flat.any())


def _is_significant_gain(traced: TracedProblem, local: SolverResult, found: SolverResult) -> bool:
    """Compare the gain with the noise that `found` leaves, as an F test does."""
    residual_count = traced.target_count - traced.layout.size
    noise = compute_loss_scale(traced, found.params, found.loss) / max(residual_count, 1)
    return not traced.problem._has_rows or local.loss - found.loss > 2 * MIN_F_STATISTIC * noise


def _is_near_init(traced: TracedProblem, params: np.ndarray) -> bool:
    ratios = (params / traced.initial_params)[traced.initial_params != 0]
    return bool(np.all((ratios > 1 / NEAR_FACTOR) & (ratios < NEAR_FACTOR)))


def _beats_constant(traced: TracedProblem, explained: float) -> bool:
    size = traced.layout.size
    return explained * max(traced.target_count - size, 1) > MIN_F_STATISTIC * (1 - explained) * size


def _add_note(result: SolverResult, reason: str, start_count: int, outcome: str) -> SolverResult:
    opening = f"From init, {reason}, so solve tried {format_count(start_count, 'restart')}."
    return replace(result, restart_note=f"{opening} {outcome}")
