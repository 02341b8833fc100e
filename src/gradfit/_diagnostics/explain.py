"""Say why a run ended where it did, and what would make it converge."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from gradfit._descent.record import build_recorded_fit
from gradfit._diagnostics import convergence_rate
from gradfit._diagnostics.advice import Advice, Change, find_advice
from gradfit._diagnostics.findings import (
    Finding,
    build_local_minimum_finding,
    classify_outcome,
    find_faults,
)
from gradfit._diagnostics.restarts import round_for_printing
from gradfit._diagnostics.run_diagnostics import RunDiagnostics
from gradfit._formatting import format_count, format_list, format_number
from gradfit._pytree import Params, is_fitted_leaf
from gradfit._reports import Code, Printable, Report
from gradfit._scope import open_call_scope
from gradfit._solvers.faults import describe_nonfinite_gradient
from gradfit._solvers.objectives import compute_parameter_scale
from gradfit._solvers.result import SolverResult
from gradfit.results import Fit, get_traced_problem

MAX_PRINTED_INIT_SIZE = 20


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Printable):
    """The result of `explain`."""

    fit: Fit
    findings: tuple[Finding, ...]
    """Most important first. Each has a `kind` and a `message`."""
    advice: dict[str, Any] | None
    """Arguments with which `fit(problem, **advice)` converged in a trial. None if none are needed,
    or none were found."""
    code: str | None
    """The advice as a line of Python."""
    steps_needed: int | None
    """For plain descent on least squares: the further steps that would make this run converge."""
    _opening: str
    _closing: str

    def _build_report(self) -> Report:
        title = f"The run {self.fit.status}"
        if step_count := int(self.fit.history.step[-1]):
            title += f" after {format_count(step_count, 'step')}"
        causes = [f"[{finding.kind}] {finding.message}" for finding in self.findings]
        parts = [self._opening, *causes, self._closing, self.code and Code(self.code)]
        return Report(title, [part for part in parts if part])


@open_call_scope
def explain(fit: Fit) -> Explanation:
    """Find why a run missed the optimum, and the smallest change with which it converges.

    The advice is tried before it is given, so this may take some dozens of times the run's time.

    Args:
        fit: Any fit, one from `record` included.

    Returns:
        The `findings`, and the `advice` as arguments of `fit` and as `code`.

    >>> import gradfit as gf
    >>> run = gf.fit(gf.Problem(*gf.datasets.line()), gf.sgd(1e-4), steps=15)
    >>> explanation = gf.explain(run)
    >>> explanation.findings[0].kind, explanation.code
    ('ill_conditioned', 'gf.fit(problem, gf.sgd(0.5), steps=15, standardize=True)')
    """
    get_traced_problem(fit, "fit(problem, optimizer)")
    with np.errstate(all="ignore"):
        run = RunDiagnostics(fit)
        findings = tuple(find_faults(run))
        advice = _choose_advice(run, has_fault=bool(findings))
        if findings and run.lower_restart and findings[0].kind == "no_optimum":
            findings += (build_local_minimum_finding(run, "The run is heading for that limit"),)
        if not findings:
            is_fixed_by_rate = advice is not None and advice.changes == (Change.RAISE_RATE,)
            findings = tuple(classify_outcome(run, is_fixed_by_rate))
        steps_needed = (
            convergence_rate.predict_remaining_steps(run) if fit.status == "stopped" else None
        )
        opening = _describe_final_point(run, steps_needed)
    arguments, code = (advice.arguments, advice.code) if advice else (None, None)
    return Explanation(
        fit, findings, arguments, code, steps_needed, opening, _describe_advice(run, advice)
    )


def _choose_advice(run: RunDiagnostics, has_fault: bool) -> Advice | None:
    if run.lower_restart is not None:
        return _find_advice_from(run, *run.lower_restart)
    if run.fit.status == "converged":
        return None
    if not has_fault:
        return find_advice(run)
    # A saddle, or a NaN at one point, needs only another start. A faulty function has no advice.
    if not run.has_verified_minimum:
        return None
    init = run.traced.initial_params.astype(float)
    start = round_for_printing(run.traced, init + 0.1 * (run.optimal_params - init))
    if describe_nonfinite_gradient(run.traced, start):
        return None
    return _find_advice_from(run, start, None)


def _find_advice_from(
    run: RunDiagnostics, start: np.ndarray, target: SolverResult | None
) -> Advice | None:
    fit = run.fit
    if np.array_equal(start, run.traced.initial_params):
        return find_advice(RunDiagnostics(fit, target))
    traced = run.traced.replace_initial_params(start)
    unmoved = build_recorded_fit(traced, np.zeros(1, int), traced.initial_params[None], fit.method)
    unmoved = replace(unmoved, optimizer=fit.optimizer, options=fit.options)
    if (advice := find_advice(RunDiagnostics(unmoved, target))) is None:
        return None
    init = traced.parameters.unflatten(start)
    return replace(
        advice,
        arguments={**advice.arguments, "init": init},
        code_arguments=(*advice.code_arguments, f"init={_format_init(init)}"),
        changes=(Change.INIT, *advice.changes),
    )


def _format_init(params: Params) -> str:
    """Write out small parameters in plain containers, and refer to any others."""
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    plain_keys = (jax.tree_util.DictKey, jax.tree_util.SequenceKey)
    if (
        not all(map(is_fitted_leaf, leaves))
        or sum(map(np.size, leaves)) > MAX_PRINTED_INIT_SIZE
        or not all(isinstance(key, plain_keys) for path in paths for key in path)
    ):
        return 'explanation.advice["init"]'

    class Unquoted(str):
        __repr__ = str.__str__

    def format_leaf(leaf: np.ndarray) -> Unquoted:
        return Unquoted(f"np.array({leaf.tolist()})" if leaf.ndim else repr(float(leaf)))

    return repr(jax.tree.map(format_leaf, params))


def _describe_advice(run: RunDiagnostics, advice: Advice | None) -> str:
    if advice is not None:
        return (
            f"Advice: {format_list(advice.changes) or 'descend'}. In a trial this converged, to a "
            f"loss of {format_number(advice.loss)}."
            f"{' Here optimizer is the one that this run used.' * advice.refers_to_optimizer}"
        )
    if run.fit.status == "converged" or not run.has_verified_minimum:
        return ""
    if run.fit.failed_at is not None and not run.step_count:
        return "solve(problem) finds a minimum as the function stands."
    if run.is_convex:
        return "No trial of descent converged. solve(problem) finds the optimum directly."
    return (
        "No trial of descent converged. solve(problem.replace(init=fit.params)) continues to the "
        "minimum nearby."
    )


def _describe_final_point(run: RunDiagnostics, steps_needed: int | None) -> str:
    fit, tol, minimum, final = run.fit, run.options.tol, run.lowest_minimum, run.final_params
    if fit.status != "stopped" or minimum is None or minimum.is_unbounded:
        return ""
    excess = fit.loss - minimum.loss if run.lower_restart else run.compute_excess(final)
    if not excess > 0:
        return ""
    # Name the parameter with most of its distance left, among those that matter to the predictions.
    remaining, total = np.abs(minimum.params - final), np.abs(minimum.params - run.initial_params)
    effects = remaining / compute_parameter_scale(run.traced, minimum.params)
    index = int(np.argmax(effects * np.fmin(remaining / total, 1)))
    message = (
        f"The loss is {format_number(fit.loss)}, which is {format_number(excess, 3)} above the "
        f"{'optimum' if run.is_convex and minimum.is_converged else 'lowest found'}. Furthest "
        f"behind is {run.get_name(index)}, at {format_number(final[index], 4)} in place of "
        f"{format_number(minimum.params[index], 4)}."
    )
    if tol is not None and fit.history.grad_norm[-1] <= tol:
        message += (
            f" tol={format_number(tol)} ended the run, but a small gradient can be far from the "
            "optimum."
        )
    if steps_needed is not None:
        step_count = convergence_rate.format_approximately(steps_needed)
        message += f" At this rate it would converge after about {step_count} more steps."
    return message
