"""The optimum without descent: the baseline that every run is compared with."""

from dataclasses import replace
from functools import partial

import numpy as np

from gradfit._exceptions import ConvergenceWarning, issue_warning
from gradfit._scope import open_call_scope
from gradfit._solvers import dispatch, structure
from gradfit._solvers.faults import diagnose_failure
from gradfit._solvers.history import build_history
from gradfit._solvers.least_squares import LeastSquaresSolver, get_quadratic, require_quadratic
from gradfit._solvers.notes import describe_bounds_reached, describe_flatness
from gradfit._solvers.restarts import find_minimum_near
from gradfit._solvers.result import SolverResult
from gradfit._traced_problem import TracedProblem, trace_problem
from gradfit.problem import Problem
from gradfit.results import Fit, Status

UNCONFIRMED_MESSAGE = "solve cannot confirm that its result is the optimum."
LOCAL_OPTIMUM_NOTE = (
    "This optimum may be only a local one: gradfit cannot prove that the problem is convex, so "
    "another init may lead to a lower one."
)


@open_call_scope
def solve(problem: Problem) -> Fit:
    """Find the optimum of any problem, with nothing to tune.

    The method is chosen from what the functions' operations prove about them, and the result is
    then verified on `problem.objective`. The optimum of a problem that is not convex is a local
    one, reached from `problem.init`. If that start leads to no sound optimum, seeded restarts over
    signs and scales are tried, and the fit's `notes` say so.

    Args:
        problem: What to minimise.

    Returns:
        A fit whose `method` says how it was found, and whose `history` holds the iterates. If the
        optimality conditions do not hold, it is the lowest point found, its status is "stopped",
        and a `ConvergenceWarning` says why.

    >>> import gradfit as gf
    >>> best = gf.solve(gf.Problem([0, 1, 2, 3, 4], [1, 3, 5, 7, 100], loss=gf.losses.mae))
    >>> best.status, round(float(best.params["slope"]), 9)
    ('converged', 2.0)
    """
    return solve_traced_problem(trace_problem(problem))


@open_call_scope
def normal_equation(problem: Problem) -> Fit:
    """Find the exact least-squares or ridge optimum, by solving (XᵀWX + λI) θ = XᵀWy.

    It solves the centred, scaled equations with `jnp.linalg.solve`. Where those would lose digits
    it uses QR, and `method` says so. See Björck (1996), "Numerical Methods for Least Squares
    Problems", chapter 2.

    Args:
        problem: A model that is linear in its parameters, a squared error, and at most a ridge
            penalty. Any other problem is refused, naming the operation that makes it so.

    Returns:
        A fit with a `rank` and a `condition_number`. Dependent columns get the least-norm slopes
        and a `SingularWarning`.

    >>> import gradfit as gf
    >>> exact = gf.normal_equation(gf.Problem([0, 1, 2], [1, 3, 5]))
    >>> float(exact.params["intercept"]), float(exact.params["slope"])
    (1.0, 2.0)
    """
    traced = trace_problem(problem)
    require_quadratic(traced)
    result = dispatch.run_solvers(traced, traced.initial_params, [LeastSquaresSolver()])
    return _build_fit_and_warn(traced, result)


@open_call_scope
def solve_traced_problem(traced: TracedProblem, warm_start: np.ndarray | None = None) -> Fit:
    return _build_fit_and_warn(traced, find_minimum_near(traced, warm_start))


@np.errstate(all="ignore")
def build_fit(traced: TracedProblem, result: SolverResult) -> tuple[Fit, ConvergenceWarning | None]:
    """Return a solver's result as a fit, and the warning that it deserves."""
    traced.verify_weights_at(result.params)
    history = build_history(traced, result)
    quadratic = None if result.step_count else get_quadratic(traced)
    result = replace(result, step_count=int(history.step[-1]), iterates=())
    warning = None if result.is_converged else build_convergence_warning(traced, result)
    notes = [result.restart_note, warning and warning.message]
    if warning is None and quadratic is None:
        notes += [describe_bounds_reached(traced, result.params), describe_flatness(traced, result)]
        notes += [] if structure.is_convex(traced) else [LOCAL_OPTIMUM_NOTE]
    fit = Fit(
        traced,
        history,
        ", then ".join(result.methods),
        partial(_get_status, result.step_count, result.is_converged),
        rank=quadratic and quadratic.factors.rank,
        condition_number=quadratic and quadratic.factors.condition_number,
        notes=tuple(filter(None, notes)),
        _solver_result=result,
    )
    return fit, warning


def build_convergence_warning(traced: TracedProblem, result: SolverResult) -> ConvergenceWarning:
    warning = diagnose_failure(traced, result)
    return replace(warning, message=f"{UNCONFIRMED_MESSAGE} {warning.message}")


def _build_fit_and_warn(traced: TracedProblem, result: SolverResult) -> Fit:
    fit, convergence_warning = build_fit(traced, result)
    for warning in (result.singular_warning, convergence_warning):
        if warning is not None:
            issue_warning(warning)
    return fit


def _get_status(last_step: int, is_converged: bool, fit: Fit) -> Status:
    if fit.history.step[-1] != last_step:  # as after `at(0)`
        is_converged = dispatch.is_converged(
            fit._traced, fit.history.vectors[-1], fit.history.loss[0]
        )
    return "converged" if is_converged else "stopped"
