"""Fit a problem by descent."""

import optax

from gradfit._descent import divergence, status
from gradfit._descent.optimizers import validate_optimizer
from gradfit._descent.options import FitOptions
from gradfit._descent.run import run_descent, trace_validation_rows
from gradfit._exceptions import ConvergenceWarning, issue_warning
from gradfit._pytree import Params
from gradfit._scope import open_call_scope
from gradfit._solvers.faults import find_loss_fault
from gradfit._traced_problem import TracedProblem, trace_problem
from gradfit._tracing import loss_faults
from gradfit._validation.arguments import validate_type
from gradfit.problem import Problem
from gradfit.results import Fit


@open_call_scope
def fit(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    steps: int = 1000,
    tol: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    standardize: bool = False,
    validation: tuple[object, object] | None = None,
    record_every: int | None = None,
    progress: bool | None = None,
    init: Params | None = None,
) -> Fit:
    """Descend from `problem.init`, by θ ← θ + optimizer(∇L(θ)), and keep the history.

    It runs the step and the loop of `gradfit.core` under `jit`. A run that diverges issues a
    `DivergenceWarning`, which gives a rate that works.

    Args:
        problem: What to minimise.
        optimizer: `sgd(rate)`, or any optax optimiser.
        steps: How many updates to make.
        tol: Stop once the gradient's norm is this small. That alone does not make a run
            "converged". With minibatches, the whole gradient is checked at the recorded steps.
        batch_size: Use shuffled minibatches of this many rows.
        seed: For the shuffling.
        standardize: Descend on centred, scaled features, or for other models than
            `models.linear` on scaled parameters. Results are still in your own units.
        validation: Rows `(x, y)` whose loss is recorded beside the objective.
        record_every: Record one step in this many. The default is every step, or every epoch with
            minibatches, thinned evenly to stay within 256 MB.
        progress: Whether to show a bar. By default a long run does, in a terminal or notebook.
        init: Start here, in place of `problem.init`.

    Returns:
        The fit, with its `history` and its `status`. Its `method` says "compressed" if a large
        least-squares problem was replaced by a few rows with the same objective.

    >>> import gradfit as gf
    >>> run = gf.fit(gf.Problem(*gf.datasets.line()), gf.sgd(0.25), steps=50, standardize=True)
    >>> run.status, round(float(run.params["intercept"]), 3)
    ('converged', 3.127)
    """
    validate_optimizer(optimizer)
    options = FitOptions(
        steps, tol, batch_size, seed, standardize, validation, record_every, progress
    )
    validate_type(problem, Problem, "problem", "Problem(x, y)")
    if init is None:
        traced = trace_problem(problem)
    else:
        traced = TracedProblem.from_new_problem(problem.replace(init=init))
    result = run_descent(
        traced, optimizer, options, validation=trace_validation_rows(traced, options)
    )
    if status.has_diverged(result):
        issue_warning(divergence.diagnose_divergence(result))
    elif warning := _diagnose_faulty_loss(result):
        issue_warning(warning)
    return result


def _diagnose_faulty_loss(result: Fit) -> ConvergenceWarning | None:
    """Look at the loss of a run that cannot move, or whose loss shows no sign of a lower bound."""
    history, traced = result.history, result._traced
    is_no_flatter = history.grad_norm[-1] >= 0.999 * history.grad_norm[0]
    if not history.grad_norm.any():
        reason, find = "zero_gradient", loss_faults.find_zero_gradient
    elif result.loss < history.loss[0] and (result.loss < 0 or is_no_flatter):
        reason, find = "no_optimum", loss_faults.find_unboundedness
    else:
        return None
    message = find_loss_fault(traced, history.vectors[-1], find)
    # A penalty, or a model with a limited range, may supply the bound that the loss lacks.
    if message is None or (find is loss_faults.find_unboundedness and result.status == "converged"):
        return None
    return ConvergenceWarning(message, reason=reason, step=int(history.step[-1]), loss=result.loss)
