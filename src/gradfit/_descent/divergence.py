"""Find why a run diverged, and a rate at which it would not."""

from dataclasses import replace

import numpy as np
import optax

from gradfit._descent import status
from gradfit._descent.history import GRAD_NORM, LOSS
from gradfit._descent.momentum_rule import MomentumRule, identify_momentum_rule
from gradfit._descent.objectives import evaluate_path
from gradfit._descent.run import rerun_descent
from gradfit._descent.side_effects import get_repeatable
from gradfit._descent.spectrum import compute_initial_curvature
from gradfit._exceptions import DivergenceWarning
from gradfit._formatting import format_count, format_number, round_down
from gradfit._solvers.faults import describe_nonfinite_gradient, find_loss_fault
from gradfit._traced_problem import TracedProblem
from gradfit._tracing import loss_faults
from gradfit._tracing.row_analysis import Reduction
from gradfit.results import Fit

MAX_TRIAL_STEPS = 1000
TRIAL_FACTORS = np.array([1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-12, 1e-18])


def diagnose_divergence(fit: Fit) -> DivergenceWarning:
    """Return the warning for a run of `fit`. A rate that theory does not give is tried first."""
    history, traced = fit.history, fit._traced
    step, initial_loss = int(history.step[-1]), float(history.loss[0])
    warning = DivergenceWarning(step=step, initial_loss=initial_loss, final_loss=fit.loss)
    if fault := _find_fault_at_failure(fit):
        return replace(
            warning, message=f"The run stopped after {format_count(step, 'step')}. {fault}"
        )
    message = (
        f"The run diverged: the loss went from {format_number(initial_loss, 3)} to "
        f"{format_number(fit.loss, 3)} in {format_count(step, 'step')}"
        f"{'' if fit.failed_at is None else ', and then was no longer finite'}."
    )
    if step == 0:
        message = "The run diverged: the loss was no longer finite after the first step."

    rule, factor, first_trial_factor = identify_momentum_rule(fit.optimizer), None, 0.1
    warning.learning_rate = rule and rule.rate
    if rule is not None and rule.rate < 0:
        remedy = "The optimiser steps uphill. Use a positive rate, or end with optax.scale(-1)."
        return replace(warning, message=f"{message} {remedy}")
    curvature = 0 if rule is None else compute_initial_curvature(traced, fit.options["standardize"])
    if (
        rule is not None
        and curvature > 0
        and rule.rate > (limit := rule.compute_max_stable_rate(curvature))
    ):
        is_exact = status.has_exact_stability_limit(traced) and not status.uses_minibatches(fit)
        message += (
            f" The learning rate {format_number(rule.rate)} is too large: rates below "
            f"{format_number(round_down(limit, 3))} are stable"
            f"{'' if is_exact else ' for the whole objective near the start'}, since the Hessian's "
            f"largest eigenvalue is {format_number(curvature, 4)}."
            f"{_describe_summed_loss(traced, rule.rate / limit)}"
        )
        warning.max_stable_rate, first_trial_factor = limit, round_down(limit / 2, 2) / rule.rate
        if is_exact:
            factor = first_trial_factor
            message += f" Try {format_number(factor * rule.rate)}."
    if factor is None:
        factor, outcome = _try_smaller_steps(fit, rule, first_trial_factor)
        message += f" {outcome}"
    if not fit.options["standardize"]:
        message += " standardize=True often allows a much larger rate."
    rate = None if rule is None or factor is None else float(format_number(factor * rule.rate))
    return replace(warning, message=message, suggested_rate=rate, suggested_factor=factor)


def _find_fault_at_failure(fit: Fit) -> str | None:
    """A NaN that appears while the loss is moderate is often no fault of the rate."""
    params, traced = fit.failed_at, fit._traced
    if params is None or not np.isfinite(params).all() or status.has_exploded(fit):
        return None
    (row,) = evaluate_path(traced, params[None])
    is_finite = np.isfinite(row[LOSS])
    find = loss_faults.find_unboundedness if is_finite else loss_faults.find_overflow
    if fault := find_loss_fault(traced, params, find):
        return fault
    if not is_finite or np.isfinite(row[GRAD_NORM]):
        return None
    if fault := describe_nonfinite_gradient(traced, params):
        return fault
    if not np.isfinite(fit.history.grad_norm[0]):
        return f"The gradient overflows {params.dtype}. Rescale x and y."
    return None


def _describe_summed_loss(traced: TracedProblem, rate_over_limit: float) -> str:
    """Return a sentence if the loss is a sum, and the rate would be stable for the mean."""
    _, y, weights = traced.data
    row_count = len(traced.data.x) if weights is None else float(weights.sum())
    term_count = row_count * (1 if isinstance(y, dict) else y.size // len(y))
    reduction = traced.widest_traces.loss.analyze_rows(0).reduction
    if reduction is not Reduction.SUM or rate_over_limit >= term_count:
        return ""
    count = format_number(term_count, 9)
    return (
        f" This rate suits the mean, but the loss is a sum of n = {count} terms, so its "
        f"gradient is {count} times larger. Take the mean, or divide the rate by n."
    )


def _try_smaller_steps(
    fit: Fit, rule: MomentumRule | None, first_factor: float
) -> tuple[float | None, str]:
    """Return the first factor on the updates that lowers the loss, and a sentence on it."""
    if (optimizer := get_repeatable(fit.optimizer)) is None:
        return (
            None,
            "Try smaller steps. None were tried, since the optimiser keeps its state in Python.",
        )
    steps = int(np.clip(fit.options["steps"], 100, MAX_TRIAL_STEPS))
    for factor in map(float, first_factor * TRIAL_FACTORS):
        trial = rerun_descent(fit, optax.chain(optimizer, optax.scale(factor)), steps=steps)
        losses = trial.history.loss
        if losses[len(losses) // 2 :].max() < losses[0] and not status.has_diverged(trial):
            if rule is None:
                subject = f"A learning rate {format_number(1 / factor)} times smaller"
            else:
                subject = f"The rate {format_number(factor * rule.rate)}"
            return (
                factor,
                f"{subject} lowered the loss in a trial of {format_count(steps, 'step')}.",
            )
    return None, (
        "Smaller steps did not lower the loss either. Check that the optimiser steps downhill, "
        "and that the model and the loss are defined around the start."
    )
