"""Find why an objective or its gradient is not finite, or why it has no minimum."""

import jax
import numpy as np
from jax.tree_util import Partial

from gradfit._dtypes import move_to_device
from gradfit._exceptions import ConvergenceWarning, NonFiniteObjectiveError
from gradfit._formatting import format_count, format_list
from gradfit._loss_declarations import get_declaration, get_target_domain
from gradfit._problem_rows import overwrite_dropped_rows
from gradfit._pytree import Params
from gradfit._sharding import gather_rows, is_resident, select_sample_indices
from gradfit._solvers import structure
from gradfit._solvers.neighborhood import find_step_parameters
from gradfit._solvers.objectives import compute_parameter_scale, get_objective
from gradfit._solvers.result import SolverResult
from gradfit._solvers.subgradients import is_on_kink
from gradfit._traced_problem import TracedProblem
from gradfit._tracing import loss_faults
from gradfit._tracing.flat_objective import AutodiffObjective
from gradfit._tracing.loss_probe import LossProbe
from gradfit._tracing.nonfinite import describe_nan_gradient, find_nonfinite_operation
from gradfit._tracing.traced_function import call_compiled
from gradfit.core.objective import Data, Objective, compute_row_losses

MAX_GATHERED_ROWS = 1000


def find_loss_fault(
    traced: TracedProblem, params: np.ndarray, *finders: loss_faults.FaultFinder
) -> str | None:
    """Evaluate a user's own loss around the predictions at `params`, as `check_loss` does."""
    if get_declaration(traced.problem.loss) or not traced.problem._has_rows:
        return None
    dtype, data = traced.problem.dtype, traced.data
    model, loss, _ = traced.get_objective(dtype)
    if is_resident(data) and any(traced.widest_traces.model.is_shared):
        return None
    arguments = move_to_device((traced.layout.unflatten(params), data.x), dtype)
    pair = call_compiled(model, *arguments), data.y
    row_loss = traced.traces[dtype].loss.one_row
    if row_loss is not None and structure.is_sum_over_rows(traced):
        if is_resident(data):
            indices = select_sample_indices(len(data.x), min(len(data.x), MAX_GATHERED_ROWS))
            pair = gather_rows(pair, indices)
        if is_resident(data) or data.sample_weights is not None:
            loss = Partial(compute_row_losses, row_loss)
    elif is_resident(data) and len(data.x) > MAX_GATHERED_ROWS:
        return None
    predictions, y = jax.tree.map(np.asarray, pair)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(predictions)):
        return None
    probe = LossProbe(loss, predictions, y, dtype)
    return next(filter(None, (find(probe) for find in finders)), None)


def build_start_error(
    traced: TracedProblem, start: np.ndarray, loss: float
) -> NonFiniteObjectiveError:
    fault = find_loss_fault(traced, start, loss_faults.find_overflow, loss_faults.find_nan_gradient)
    remedy = fault or _describe_nonfinite_value(traced, start)
    return NonFiniteObjectiveError(f"the objective is {loss} at the start. {remedy}")


def _describe_nonfinite_value(traced: TracedProblem, params: np.ndarray) -> str:
    function, arguments, is_row_used = _bind_all_rows(traced, params)
    found = None if is_resident(traced.data) else find_nonfinite_operation(function, *arguments)
    cause = f"{found.describe(is_row_used)}. " if found else ""
    if found and not found.is_overflow:
        return f"{cause}Choose an init at which it is defined, and use bounds to keep it so."
    return (
        f"{cause}Choose an init at which the objective is defined, and rescale data whose squares "
        f"are too large for {traced.problem.dtype}."
    )


def _bind_all_rows(
    traced: TracedProblem, params: np.ndarray
) -> tuple[Objective, tuple[Params, Data], np.ndarray | None]:
    """Return the unweighted objective, its arguments, and which of the user's rows count."""
    problem, dtype = traced.problem, traced.problem.dtype
    model, loss, penalty = traced.traces[dtype]
    arguments = move_to_device(
        (traced.layout.unflatten(params), overwrite_dropped_rows(problem)), dtype
    )
    is_row_used = (
        np.ones(len(problem.x), bool)
        if problem.weights is None
        else np.asarray(problem.weights) > 0
    )
    return (
        Objective(model.all_rows, loss.all_rows, penalty),
        arguments,
        is_row_used if problem._has_rows else None,
    )


def find_finite_start(traced: TracedProblem, start: np.ndarray) -> np.ndarray:
    """Return `start`, or a point beside it if only the gradient fails, as a norm's does at 0."""
    objective = get_objective(traced)
    loss, gradient = objective.value_and_grad(start)
    if not np.isfinite(loss):
        raise build_start_error(traced, start, loss)
    if np.isfinite(traced.bounds.project_gradient(start, gradient)).all():
        return start
    offset = 1e-6 * np.random.default_rng(0).random(len(start)) * (np.abs(start) + 1e-3)
    perturbed = traced.bounds.project(
        start + np.where(start < traced.bounds.upper, offset, -offset)
    )
    if not np.isfinite(np.append(*objective.value_and_grad(perturbed))).all():
        cause = describe_nonfinite_gradient(traced, start) or ""
        raise NonFiniteObjectiveError(f"the gradient is not finite at or around the start. {cause}")
    return perturbed


def describe_nonfinite_gradient(traced: TracedProblem, params: np.ndarray) -> str | None:
    """Return why the gradient is not finite in the problem's dtype, or None if it is."""
    dtype = traced.problem.dtype
    function, data = traced.get_objective(dtype), move_to_device(traced.data, dtype)
    gradient = AutodiffObjective(function, data, traced.layout, dtype).value_and_grad(params)[1]
    if np.isfinite(gradient).all():
        return None
    name = traced.parameters.get_name(int(np.argmin(np.isfinite(gradient))))
    function, arguments, is_row_used = _bind_all_rows(traced, params)
    cause = describe_nan_gradient(function, *arguments, is_row_used=is_row_used)
    return f"The loss is finite, but its gradient for {name} is not: {cause}"


def diagnose_failure(traced: TracedProblem, result: SolverResult) -> ConvergenceWarning:
    """Return the reason why a solver's result is not a verified optimum."""
    reason, names, start = "no_optimum", [], traced.initial_params
    if message := find_loss_fault(traced, start, loss_faults.find_unboundedness):
        pass
    elif message := find_loss_fault(traced, start, loss_faults.find_zero_gradient):
        reason = "zero_gradient"
    elif names := traced.parameters.list_names(find_step_parameters(traced, result.params)):
        reason, message = "zero_gradient", describe_step_parameters(traced, names)
    elif result.recession is not None:
        names = traced.parameters.list_names(result.recession.find_runaways(result.params))
        message = _describe_recession(traced, names, result.recession.is_towards_zero)
    else:
        reason = "unconfirmed"
        message = (
            f"The result is the lowest point found in {format_count(result.step_count, 'step')}, "
            "but the objective may still fall from there. Try another init, or bounds or a ridge "
            "penalty if the parameters are many or keep growing."
        )
        if not structure.is_smooth(traced) and is_on_kink(
            get_objective(traced), result.params, compute_parameter_scale(traced, result.params)
        ):
            message += " It lies on a kink or a jump, so smoothing that may help."
    return ConvergenceWarning(
        message, reason=reason, step=result.step_count, loss=result.loss, parameters=tuple(names)
    )


def describe_step_parameters(traced: TracedProblem, names: list[str]) -> str:
    used = traced.widest_traces.primitive_names
    return (
        f"The gradient for {format_list(names, 6)} is zero everywhere, so derivatives can neither "
        f"move nor confirm {'it' if len(names) == 1 else 'them'}. The objective changes with "
        f"{'it' if len(names) == 1 else 'them'} only in jumps, through "
        f"{loss_faults.format_step_operations(used)}. Replace each jump with a steep, smooth "
        f"transition, or try several values with fixed={names[:6]}."
    )


def _describe_recession(traced: TracedProblem, names: list[str], is_towards_zero: bool) -> str:
    subject = format_list(names, 6) or "the parameters"
    if is_towards_zero:
        return (
            f"The objective keeps falling as {subject} tends to 0, where it is singular, so there "
            "is no optimum in that direction. Use the simpler model that is the limit, or a bound "
            "that keeps it away from 0."
        )
    opening = (
        f"The objective keeps falling as {subject} run{'s' * (len(names) == 1)} off to infinity"
    )
    if domain := get_target_domain(traced.problem.loss):
        return (
            f"{opening}: {domain.no_optimum_reason}, so there is no optimum. Add a penalty, such "
            "as penalties.ridge(1e-3), or merge the groups that cause this."
        )
    return (
        f"{opening}, so there is no optimum in that direction. Try another init, a model with "
        "fewer parameters, bounds, or a penalty, such as penalties.ridge(1e-3)."
    )
