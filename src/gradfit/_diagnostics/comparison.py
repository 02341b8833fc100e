"""Several runs side by side, each measured against the optimum."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import optax

from gradfit._descent.optimizers import validate_optimizer
from gradfit._descent.options import FitOptions
from gradfit._descent.record import build_recorded_fit
from gradfit._descent.run import run_descent, trace_validation_rows
from gradfit._descent.status import evaluate_status
from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._exceptions import NonFiniteObjectiveError, issue_warning
from gradfit._formatting import format_list, format_number
from gradfit._pytree import drop_fixed_leaves
from gradfit._reports import Cell, Printable, Report, Table
from gradfit._scope import open_call_scope
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.restarts import find_minimum
from gradfit._solvers.solve import build_fit
from gradfit._solvers.tolerance import (
    EXCESS_TOLERANCE,
    compute_allowed_excess,
    compute_loss_scale,
    get_relative_roundoff,
)
from gradfit._traced_problem import TracedProblem, trace_problem
from gradfit._validation.arguments import validate_function, validate_positive, validate_type
from gradfit._validation.constraints import select_feasible
from gradfit.problem import Problem
from gradfit.results import Fit, Status


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """The fits by name, and the `baseline` from `solve`. It is None if `solve` cannot start."""

    _traced: TracedProblem
    baseline: Fit | None
    fits: Mapping[Any, Fit]
    excess: Mapping[Any, np.ndarray]
    """How far above the optimum each recorded row of each fit is. Empty without a baseline."""
    notes: tuple[str, ...] = ()
    is_sweep: bool = False
    """Whether the names are learning rates."""

    @property
    def problem(self) -> Problem:
        """The problem that the runs are compared on."""
        return self._traced.problem

    @open_call_scope
    def to_records(self) -> list[dict[str, Any]]:
        """List the table's rows, for `pandas.DataFrame` or `polars.DataFrame`.

        Returns:
            For each run, its `name`, `loss` and `status`. `excess` is its final loss above the
            optimum's, and `distance` the Euclidean distance to the optimal parameters.
            `steps_to_optimum` is the first recorded step that had closed all but 1e-6 of the
            initial gap. Those are None without a baseline, or if no step did.
        """
        return [self._build_record(name, fit) for name, fit in self.fits.items()]

    def _build_record(self, name: Hashable, fit: Fit) -> dict[str, Any]:
        excess = distance = step_count = None
        if self.baseline is not None:
            gaps = self.excess[name]
            closed = np.flatnonzero(gaps <= EXCESS_TOLERANCE * gaps[0])
            step_count = int(fit.history.step[closed[0]]) if closed.size else None
            if step_count is None and fit.at(0).status == "converged":
                step_count = 0  # there was no gap to close
            offsets = fit.history.vectors[-1] - self.baseline.history.vectors[-1]
            excess, distance = float(gaps[-1]), float(np.hypot.reduce(offsets, initial=0))
        return {
            "name": name,
            "loss": fit.loss,
            "excess": excess,
            "distance": distance,
            "steps_to_optimum": step_count,
            "status": fit.status,
        }

    def _build_report(self) -> Report:
        def abbreviate(value: float | None) -> str | None:
            return None if value is None else format_number(value, 3)

        rows: list[list[Cell]] = [
            [format_run_name(name), loss, abbreviate(excess), abbreviate(distance), steps, status]
            for name, loss, excess, distance, steps, status in map(dict.values, self.to_records())
        ]
        label, description = "rate" if self.is_sweep else "run", self.problem._describe()
        if (best := self.baseline) is None:
            table = Table([label, "loss", "status"], [[row[0], row[1], row[-1]] for row in rows])
            return Report("Comparison", [description, table, *self.notes])
        rows.insert(0, [f"baseline ({best.method})", best.loss, None, None, None, best.status])
        table = Table([label, "loss", "excess", "distance", "steps to optimum", "status"], rows)
        legend = (
            "Excess is the loss above the baseline's, and distance is to its parameters. "
            "Steps to optimum are those that closed all but 1e-6 of the starting gap."
        )
        return Report("Comparison", [description, table, legend, *self.notes])


@open_call_scope
def compare(
    problem: Problem, runs: Mapping[Any, optax.GradientTransformation | Fit], **fit_options: Any
) -> Comparison:
    """Run each optimiser with the same options, and measure the results against the optimum.

    Args:
        problem: What to minimise.
        runs: Optimisers by name. A `Fit` in place of one has its path evaluated on this problem.
        **fit_options: Any options of `fit` but `init`.

    Returns:
        The fits and the baseline. A run that diverges has that status, and issues no warning.

    >>> import gradfit as gf, optax
    >>> problem = gf.Problem(*gf.datasets.line())
    >>> result = gf.compare(problem, {"by hand": gf.sgd(1e-4), "lbfgs": optax.lbfgs()}, steps=20)
    >>> [row["status"] for row in result.to_records()]
    ['stopped', 'converged']
    """
    validate_type(runs, Mapping, "runs", '{"adam": optax.adam(0.1)}')
    if not runs:
        raise ValueError(
            'there is nothing to compare. Pass runs such as {"adam": optax.adam(0.1)}.'
        )
    for name, entry in runs.items():
        if not isinstance(entry, Fit):
            validate_optimizer(entry, f"the run {name!r}")
    options, traced = FitOptions.from_mapping(fit_options), trace_problem(problem)
    validation = trace_validation_rows(traced, options)
    fits = {
        name: _evaluate_fit(traced, name, entry)
        if isinstance(entry, Fit)
        else run_descent(traced, entry, options, format_run_name(name), validation)
        for name, entry in runs.items()
    }
    try:
        result = find_minimum(traced)
    except NonFiniteObjectiveError as error:
        return Comparison(traced, None, fits, {}, (f"There is no baseline: {error}",))
    if result.singular_warning:
        issue_warning(result.singular_warning)
    (baseline, _), quadratic = build_fit(traced, result), get_quadratic(traced)
    excess = {
        name: quadratic.compute_excess(fit.history.vectors)
        if quadratic
        else fit.history.loss - result.loss
        for name, fit in fits.items()
    }
    notes = baseline.notes
    if lower := [
        format_run_name(n) for n, fit in fits.items() if not quadratic and _is_lower(fit, baseline)
    ]:
        notes += (
            f"The baseline is not the global optimum: {format_list(lower)} ended below it. "
            "To refine that result, solve problem.replace(init=fit.params).",
        )
    if higher := [format_run_name(name) for name, fit in fits.items() if _has_risen(fit)]:
        notes += (f"Ended above the starting loss: {format_list(higher)}. explain(fit) says why.",)
    return Comparison(traced, baseline, fits, excess, notes)


def sweep(
    problem: Problem,
    make_optimizer: Callable[[float], optax.GradientTransformation],
    learning_rates: Iterable[float],
    **fit_options: Any,
) -> Comparison:
    """Compare one optimiser at several learning rates. The loop is compiled once.

    Args:
        problem: What to minimise.
        make_optimizer: A function of the rate, such as `optax.adam`.
        learning_rates: The rates to try.
        **fit_options: Any options of `fit` but `init`.

    Returns:
        A comparison whose fits are keyed by rate.

    >>> import gradfit as gf
    >>> result = gf.sweep(gf.Problem(*gf.datasets.line()), gf.sgd, [1e-4, 1e-3], steps=15)
    >>> result.fits[1e-4].status, result.fits[1e-3].status
    ('stopped', 'diverged')
    """
    validate_function(make_optimizer, "make_optimizer", "of the rate, like optax.adam", 1)
    validate_type(learning_rates, Iterable, "learning_rates", "[0.01, 0.1]")
    rates = [validate_positive(rate, "each learning rate") for rate in learning_rates]
    if not rates:
        raise ValueError("learning_rates is empty. Pass rates such as [0.01, 0.1].")
    runs = {rate: make_optimizer(rate) for rate in rates}
    return replace(compare(problem, runs, **fit_options), is_sweep=True)


def format_run_name(name: Hashable) -> str:
    return format_number(name) if isinstance(name, float) else str(name)


def _is_lower(fit: Fit, baseline: Fit) -> bool:
    dtype, loss = fit.history.loss.dtype, baseline.loss
    if not fit.loss < loss:
        return False
    scale = compute_loss_scale(baseline._traced, baseline.history.vectors[-1], loss)
    margin = compute_allowed_excess(
        np.inf, loss, scale, dtype, get_relative_roundoff(dtype) * abs(loss)
    )
    return baseline.loss - fit.loss > margin + FLOAT64_EPSILON * abs(fit.history.loss[0])


def _has_risen(fit: Fit) -> bool:
    return fit.loss > fit.history.loss[0] and fit.status == "stopped"


def _evaluate_fit(traced: TracedProblem, name: Hashable, fit: Fit) -> Fit:
    """Return the same path, with this problem's objective along it."""
    problem, other = traced.problem, fit.problem
    if other is problem and traced.has_same_functions(fit._traced):
        return fit
    traced.parameters.select_fitted(fit.params, f"the parameters of {name!r}")
    for fitted_names, names in (
        (other.feature_names, problem.feature_names),
        (other.target_names, problem.target_names),
    ):
        if fitted_names and names and fitted_names != names and len(names) > 1:
            raise ValueError(
                f"{name!r} was fitted to the columns {list(fitted_names)}, but this problem has "
                f"{list(names)}. Build both from the same columns in the same order."
            )
    vectors = traced.parameters.unconstrained.layout.flatten(drop_fixed_leaves(fit.history.params))
    vectors = select_feasible(traced.parameters, vectors, f"the path of {name!r}")
    evaluated = build_recorded_fit(traced, fit.history.step, vectors, fit.method)
    return replace(evaluated, _evaluate_status=partial(_evaluate_inherited_status, fit))


def _evaluate_inherited_status(original: Fit, fit: Fit) -> Status:
    """A path that diverged on its own problem has diverged on any other."""
    if original.at(int(fit.history.step[-1])).status == "diverged":
        return "diverged"
    return evaluate_status(fit)
