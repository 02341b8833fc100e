"""Run the solvers that support a problem, in order, until the convergence check passes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradfit._dtypes import get_widest_float
from gradfit._solvers import general, linear, structure
from gradfit._solvers.convergence import check_convergence, describe_local_shape
from gradfit._solvers.coupled_outputs import CoupledNewtonSolver
from gradfit._solvers.faults import find_finite_start
from gradfit._solvers.least_squares import (
    LeastSquaresSolver,
    get_certified_quadratic,
    get_quadratic,
    validate_data_if_needed,
)
from gradfit._solvers.linear_problem import prepare_linear_problem
from gradfit._solvers.neighborhood import move_off_jump
from gradfit._solvers.objectives import get_objective
from gradfit._solvers.result import Iterate, Solver, SolverResult, Termination
from gradfit._threads import limit_blas_threads_for
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit._tracing.flat_objective import FlatObjective, SumObjective

SOLVERS: tuple[Solver, ...] = (
    LeastSquaresSolver(),
    linear.InteriorPointSolver(),
    linear.WorkingSetSolver(),
    linear.LinearNewtonSolver(),
    linear.LinearLBFGSSolver(),
    CoupledNewtonSolver(),
    general.LevenbergMarquardtSolver(),
    general.NewtonSolver(),
    general.BFGSSolver(perturbation=1e-2),
    general.BFGSSolver(perturbation=1e-4),
    general.BFGSSolver(perturbation=1e-7),
    general.NeighborhoodSolver(),
    general.LBFGSSolver(),
    general.LBFGSSolver(),  # a restart takes a new scale, and clears the curvature pairs
)
"""From the most specialised to the most general. Each continues from the lowest point so far."""


@cache_on_problem
def find_local_minimum(traced: TracedProblem) -> SolverResult:
    """Solve the problem from its own initial parameters, once."""
    with limit_blas_threads_for(len(traced.data.x), traced.layout.size):
        return run_solvers(traced, traced.initial_params)


def find_minimum_from(traced: TracedProblem, start: np.ndarray) -> SolverResult:
    """Find the local minimum that `start` leads to. A convex problem is not solved again."""
    if structure.is_convex(traced) or np.array_equal(start, traced.initial_params):
        return find_local_minimum(traced)
    return run_solvers(traced, start)


@np.errstate(all="ignore")
def run_solvers(
    traced: TracedProblem, start: np.ndarray, solvers: Sequence[Solver] = SOLVERS
) -> SolverResult:
    """Return the lowest result, whose `loss` is the real objective's value at its `params`."""
    start, best = traced.bounds.project(start.astype(float)), None
    initial_loss = np.nan
    for solver in solvers:
        if not solver.supports_problem(traced):
            continue
        result = solver.minimize(
            traced, _choose_start(traced, start) if best is None else best.params
        )
        params = traced.bounds.snap(result.params) if traced.has_bounds else result.params
        if result.step_count and structure.may_have_jump(traced):
            params = move_off_jump(get_objective(traced), params, traced.bounds)
        result = replace(result, params=params.astype(get_widest_float()))
        measured = replace(result, loss=_measure_loss(traced, result))
        if not np.isfinite(measured.loss) or (best and best.is_lower_than(measured)):
            continue
        if best is None:  # a direct method has no start to compare with
            initial_loss = measured.loss
            if get_quadratic(traced) is None:
                initial_loss = np.fmin(get_history_objective(traced).value(start), 1e300)
        # A large constant in the loss can hide a real improvement, so an equal result is checked.
        is_lower = best is None or measured.is_lower_than(best)
        if not (is_lower or (result.step_count and isinstance(solver, general.NewtonSolver))):
            continue
        convergence = check_convergence(
            traced, result.params, initial_loss, lambda r=result: r, True
        )
        best = measured if best is None else chain_results(best, measured)
        if convergence.is_converged:
            return replace(best, termination=Termination.CONVERGED, is_flat=convergence.is_flat)
        best = replace(best, excess_bound=np.inf, recession=convergence.recession)
        if best.is_unbounded:
            return best
    if best is None:
        find_finite_start(traced, start)  # raises with the cause
    assert best is not None
    if structure.is_linear_model(traced):
        return best
    return replace(
        best, recession=describe_local_shape(traced, best.params, initial_loss).recession
    )


def is_converged(traced: TracedProblem, params: np.ndarray, initial_loss: float) -> bool:
    """Check parameters that no solver produced, such as those of a descent."""
    validate_data_if_needed(traced)
    find_minimum = partial(find_local_minimum, traced)
    return check_convergence(traced, params, initial_loss, find_minimum).is_converged


def get_history_objective(traced: TracedProblem) -> FlatObjective:
    """Return the objective for a history's other entries: a lasso's is on its compressed rows."""
    penalty = structure.get_elastic_net(traced)
    if (
        penalty
        and structure.get_squared_error(traced)
        and (problem := prepare_linear_problem(traced))
    ):
        return SumObjective(problem.unconditioned_loss, penalty)
    return get_objective(traced)


def _measure_loss(traced: TracedProblem, result: SolverResult) -> float:
    if (quadratic := get_certified_quadratic(traced)) and not result.step_count:
        return quadratic.minimum
    return get_objective(traced).value(result.params)


def _choose_start(traced: TracedProblem, start: np.ndarray) -> np.ndarray:
    """Zero is a stationary point of many penalties, so prefer the unpenalised optimum if lower."""
    is_default = np.array_equal(start, traced.initial_params)
    if structure.get_elastic_net(traced) or not (is_default and structure.is_linear_model(traced)):
        return start
    unpenalized = traced.replace_penalty(None)
    if get_quadratic(unpenalized) is None and prepare_linear_problem(unpenalized) is None:
        return start
    solver = next(solver for solver in SOLVERS if solver.supports_problem(unpenalized))
    candidate = traced.bounds.project(solver.minimize(unpenalized, start).params)
    objective = get_objective(traced)
    return (
        candidate if objective.value(candidate) < np.fmin(objective.value(start), np.inf) else start
    )


def chain_results(first: SolverResult, second: SolverResult) -> SolverResult:
    methods = dict.fromkeys(first.methods + second.methods if first.step_count else second.methods)
    return replace(
        second,
        step_count=first.step_count + second.step_count,
        methods=tuple(methods),
        iterates=(*first.iterates[:-1], Iterate(first.params), *second.iterates),
        singular_warning=first.singular_warning,
    )
