"""Name the causes of a run's outcome, most important first."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from gradfit._descent.divergence import diagnose_divergence
from gradfit._descent.side_effects import inspect_optimizer
from gradfit._descent.status import has_exploded
from gradfit._diagnostics import convergence_rate
from gradfit._diagnostics.run_diagnostics import RunDiagnostics
from gradfit._formatting import format_count, format_list, format_number
from gradfit._solvers.faults import (
    describe_nonfinite_gradient,
    describe_step_parameters,
    diagnose_failure,
    find_loss_fault,
)
from gradfit._solvers.neighborhood import find_step_parameters
from gradfit._solvers.notes import describe_bounds_reached, describe_flatness
from gradfit._solvers.solve import build_convergence_warning
from gradfit._solvers.structure import has_custom_derivative, has_hinge_loss
from gradfit._tracing.loss_faults import find_zero_gradient

PLATEAU_CAUSES = {
    "max": "a relu or a maximum that is off for every row",
    "min": "a minimum that is off for every row",
    "tanh": "a saturated tanh",
    "logistic": "a saturated sigmoid",
    "exp": "an exp that is zero for every row",
    "round": "a round",
    "select_n": "a branch that is flat",
}
"""By the primitive that each needs."""


class Finding(NamedTuple):
    """One cause of a run's outcome: its `kind`, and a `message` with its figures."""

    kind: str
    message: str


def find_faults(run: RunDiagnostics) -> Iterator[Finding]:
    """Yield the causes that no choice of rate or steps would fix."""
    fit, failed_at = run.fit, run.fit.failed_at
    if failed_at is not None and np.isfinite(failed_at).all() and not has_exploded(fit):
        is_moderate = run.objective.value(failed_at) <= run.initial_loss + 10 * abs(
            run.initial_loss
        )
        if is_moderate and (fault := describe_nonfinite_gradient(run.traced, failed_at)):
            when = (
                f"after {format_count(run.step_count, 'step')}"
                if run.step_count
                else "at the start"
            )
            yield Finding("nan_gradient", f"The run met a NaN {when}. {fault}")
            return
    if fit.status == "diverged":
        return
    if fit._solver_result is not None and run.nearby_minimum is not None:
        if not run.nearby_minimum.is_converged:  # say what solve said
            warning = diagnose_failure(run.traced, run.nearby_minimum)
            yield Finding(cast("str", warning.reason), warning.message)
    elif fault := _describe_step_parameters(run) or _describe_vanishing_gradient(run):
        yield Finding("zero_gradient", fault)
    elif fit.status != "converged" and run.nearby_minimum and run.nearby_minimum.is_unbounded:
        yield Finding("no_optimum", diagnose_failure(run.traced, run.nearby_minimum).message)


def classify_outcome(run: RunDiagnostics, is_fixed_by_rate: bool) -> Iterator[Finding]:
    """Yield the findings for a run without a fault."""
    fit, minimum = run.fit, run.nearby_minimum
    if fit.status == "converged":
        yield from _classify_converged_run(run)
    elif fit.status == "diverged":
        yield Finding("diverged", _describe_divergence(run))
        if run.has_verified_minimum and convergence_rate.is_ill_conditioned(run):
            yield Finding("ill_conditioned", convergence_rate.describe_conditioning(run))
    elif (
        minimum is not None
        and not minimum.is_converged
        and run.compute_excess(run.final_params) <= run.compute_allowed_excess(fit.loss)
    ):
        yield Finding("unconfirmed", build_convergence_warning(run.traced, minimum).message)
    else:
        yield from _classify_stopped_run(run, is_fixed_by_rate)
        if run.lower_restart:
            yield build_local_minimum_finding(run, "The run is heading for a local minimum")


def _classify_converged_run(run: RunDiagnostics) -> Iterator[Finding]:
    if run.lower_restart:
        yield build_local_minimum_finding(run, "The run has converged to a local minimum")
        return
    if reason := _describe_flat_directions(run):
        yield Finding("not_unique", reason)
    message = f"The run is at the optimum, with a loss of {format_number(run.fit.loss)}."
    if run.nearby_minimum and not run.is_convex:
        message += (
            " The problem is not proved convex, so that may be only a local one, but no lower "
            "minimum was found."
        )
    yield Finding("converged", message)
    if reached := describe_bounds_reached(run.traced, run.fit.history.vectors[-1]):
        yield Finding("at_bound", reached)


def _classify_stopped_run(run: RunDiagnostics, is_fixed_by_rate: bool) -> list[Finding]:
    conditioning = []
    if convergence_rate.is_ill_conditioned(run):
        conditioning = [Finding("ill_conditioned", convergence_rate.describe_conditioning(run))]
    is_proximal = "proximal_gradient" in inspect_optimizer(run.fit.optimizer).library_functions
    is_kinked = run.is_kinked and not (is_proximal and not has_hinge_loss(run.traced))
    kink = [Finding("kink", _describe_kink(run))] if is_kinked else []
    if run.weight_decay is not None:
        return [
            Finding("weight_decay", _describe_weight_decay(run.weight_decay)),
            *conditioning,
            *kink,
        ]
    if run.is_oscillating and run.uses_minibatches:
        return [Finding("noise_floor", _describe_noise_floor(run)), *kink, *conditioning]
    if kink and (run.is_oscillating or (run.has_frequent_rises and not run.uses_minibatches)):
        return [*kink, *conditioning]
    if run.is_oscillating or (run.fit.loss > run.initial_loss and not run.uses_minibatches):
        return [Finding("oscillating", _describe_oscillation(run)), *conditioning]
    if convergence_rate.has_stalled(run):
        return [Finding("step_too_small", convergence_rate.STALLED_MESSAGE), *conditioning, *kink]
    short_steps = [Finding("step_too_small", convergence_rate.describe_short_steps(run))]
    if conditioning and not convergence_rate.is_rate_the_main_cause(run, is_fixed_by_rate):
        is_rate_low = (convergence_rate.compute_stability_margin(run) or 0) > 10
        return [*conditioning, *short_steps * is_rate_low, *kink]
    return [*short_steps, *conditioning, *kink]


def _describe_divergence(run: RunDiagnostics) -> str:
    if run.fit.optimizer is not None:
        return diagnose_divergence(run.fit).message
    losses = f"{format_number(run.initial_loss, 3)} to {format_number(run.fit.loss, 3)}"
    message = f"The run diverged: the loss went from {losses}."
    if (
        run.rule
        and run.nearby_minimum
        and (convergence_rate.compute_stability_margin(run) or 1) < 1
    ):
        rate, limit = format_number(run.rule.rate), convergence_rate.format_stable_rate(run)
        return f"{message} Its rate {rate} is too large: rates below {limit} are stable."
    return f"{message} Lower the rate, and check the gradient's sign with check_gradient."


def _describe_step_parameters(run: RunDiagnostics) -> str | None:
    """A gradient that is zero for every parameter is the loss's fault, and has its own message."""
    if run.fit.status == "converged" or not run.fit.history.grad_norm.any():
        return None
    names = run.traced.parameters.list_names(find_step_parameters(run.traced, run.final_params))
    return describe_step_parameters(run.traced, names) if names else None


def _describe_vanishing_gradient(run: RunDiagnostics) -> str | None:
    """Return a message if the gradient does not point to a lower loss that is known to exist."""
    if run.quadratic is not None and not has_custom_derivative(run.traced):
        return None
    gradient = run.objective.value_and_grad(run.final_params)[1]
    if not gradient.any() and (
        fault := find_loss_fault(run.traced, run.final_params, find_zero_gradient)
    ):
        return fault
    is_stuck = (gradient == 0) & (run.initial_params == run.final_params)
    minimum = run.lowest_minimum if is_stuck.any() else run.nearby_minimum
    if run.fit.status == "converged":
        has_vanished = is_stuck.all() and run.lower_restart
    elif minimum is not None and gradient.any():
        # On a convex objective the gradient would predict at least the whole reduction.
        predicted_reduction = np.abs(gradient) @ np.abs(minimum.params - run.final_params)
        has_vanished = predicted_reduction < 1e-3 * (run.fit.loss - minimum.loss)
    else:
        has_vanished = not gradient.any()
    if not has_vanished:
        return None
    used = run.traced.widest_traces.primitive_names
    causes = ["factors that start at zero"]
    causes += [cause for operation, cause in PLATEAU_CAUSES.items() if operation in used]
    if names := run.traced.parameters.list_names(gradient == 0):
        opening = f"The gradient is exactly zero for {format_list(names, 6)}"
    else:
        opening = (
            f"The gradient has almost vanished, to {format_number(np.linalg.norm(gradient), 2)}"
        )
    return (
        f"{opening}, although this is not the optimum. The run is on a saddle or a plateau, as "
        f"with {format_list(causes).replace(' and ', ' or ')}. Start from other values."
    )


def build_local_minimum_finding(run: RunDiagnostics, opening: str) -> Finding:
    assert run.lower_restart
    assert run.nearby_minimum
    lower, nearby = run.lower_restart.result, run.optimal_params
    differences = np.abs(lower.params - nearby) / (np.abs(lower.params) + np.abs(nearby) + 1e-300)
    values = [
        f"{run.get_name(index)} = {format_number(lower.params[index], 4)}"
        for index in np.argsort(-differences)[:3]
    ]
    return Finding(
        "local_minimum",
        f"{opening}, with a loss of {format_number(run.nearby_minimum.loss)}. "
        f"A lower minimum has {format_number(lower.loss)}, with {format_list(values)}. "
        "A local search does not get there from here, so use another init.",
    )


def _describe_flat_directions(run: RunDiagnostics) -> str | None:
    if run.nearby_minimum is None:
        return None
    if warning := run.nearby_minimum.singular_warning:
        return f"The optimum is not unique. {warning.message}"
    if run.quadratic or not run.has_verified_minimum:
        return None
    return describe_flatness(run.traced, run.nearby_minimum)


def _format_recent_excess(run: RunDiagnostics) -> str:
    recent = run.dense_history.vectors[-max(2, len(run.dense_history) // 10) :][-20:]
    return format_number(np.mean(list(map(run.compute_excess, recent.astype(float)))), 2)


def _describe_weight_decay(fraction: float) -> str:
    return (
        "The optimiser's weight decay holds the run short of the optimum. Each step shrinks the "
        f"parameters by {format_number(fraction, 3)} of their value, and the run has settled where "
        "the gradient's steps only undo that. Lower weight_decay, or set it to 0. To keep the "
        "shrinkage, put a ridge penalty in the problem, so that it is part of the objective."
    )


def _describe_noise_floor(run: RunDiagnostics) -> str:
    return (
        f"The run has reached its noise floor, about {_format_recent_excess(run)} above the "
        f"optimum. Each gradient comes from {run.options.batch_size:,} of the "
        f"{len(run.traced.data.x):,} rows, and points to their optimum, not to the whole "
        "data's. More steps at this rate do not help. A falling rate or a larger batch does."
    )


def _describe_kink(run: RunDiagnostics) -> str:
    message = (
        "The optimum lies on a kink, as those of an absolute value do. The gradient jumps there "
        f"instead of shrinking, and ended at {format_number(run.fit.history.grad_norm[-1], 3)}, so "
        "steps at a constant rate keep crossing it. The rate has to decay towards zero."
    )
    if not run.has_rate:
        return "The optimum lies on a kink, where the gradient jumps instead of shrinking."
    is_at_bound = run.traced.bounds.find_touched(run.optimal_params)
    zeros = run.traced.parameters.list_names((run.optimal_params == 0) & ~is_at_bound)
    if zeros and run.traced.problem.penalty is not None:
        message += (
            f" solve gives {format_list(zeros, 6)} as exactly zero, and so does "
            "proximal_gradient, but plain descent never will."
        )
    return message


def _describe_oscillation(run: RunDiagnostics) -> str:
    recent = run.dense_history.vectors[-max(3, len(run.dense_history) // 4) :].astype(float)
    # Name the parameter whose reversals matter most to the predictions.
    reversals = np.abs(np.diff(recent, axis=0)).sum(axis=0) - np.abs(recent[-1] - recent[0])
    index = int(np.argmax(reversals / run.parameter_scale))
    message = (
        f"The run overshoots the optimum repeatedly: {run.get_name(index)} swings over a range of "
        f"{format_number(np.ptp(recent[:, index]), 3)}, and the loss averages about "
        f"{_format_recent_excess(run)} above its minimum."
    )
    rule, margin = run.rule, convergence_rate.compute_stability_margin(run)
    if rule is not None and margin is not None and margin < 1.3:
        return (
            f"{message} The rate {format_number(rule.rate)} is "
            f"{'above' if margin < 1 else 'close to'} "
            f"the stable limit there, {convergence_rate.format_stable_rate(run)}."
        )
    if rule is not None and rule.momentum:
        step_count = convergence_rate.format_approximately(2 * np.log(10) / (1 - rule.momentum))
        return (
            f"{message} With momentum {format_number(rule.momentum)}, the amplitude takes about "
            f"{step_count} steps to shrink tenfold."
        )
    remedy = ", so the rate has to" * run.has_rate
    return f"{message} Its steps do not shrink near the optimum{remedy}."
