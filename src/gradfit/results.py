"""What a fit returns: its final parameters, and the history that led to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import chex
import numpy as np
import optax

from gradfit._formatting import format_count, format_number
from gradfit._parameters import ParameterSpec
from gradfit._problem_rows import validate_new_features, validate_new_rows
from gradfit._pytree import UserPytree
from gradfit._reports import Cell, Printable, Report, Table
from gradfit._scope import open_call_scope
from gradfit._traced_problem import TracedProblem
from gradfit._validation.arguments import validate_integer, validate_type
from gradfit.problem import Problem

type Status = Literal["converged", "stopped", "diverged"]

MAX_PRINTED_PARAMETERS = 25
MAX_PRINTED_STEPS = 30


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory(Printable):
    """The recorded rows of a run, as NumPy arrays. Row 0 is the start, and the last the result.

    `loss[k]` and `grad_norm[k]` are those of the whole objective at row k's parameters, which
    the run reached after `step[k]` updates.
    """

    step: np.ndarray
    vectors: np.ndarray
    """The parameters of each row, flattened: shape (rows, parameters)."""
    loss: np.ndarray
    grad_norm: np.ndarray
    validation_loss: np.ndarray | None
    _parameters: ParameterSpec

    def __post_init__(self) -> None:
        chex.assert_equal_shape_prefix(list(self._get_columns().values()), 1)
        for column in self._get_columns().values():
            column.flags.writeable = False

    @property
    def params(self) -> UserPytree:
        """The parameter pytree, with a leading axis of rows on each fitted leaf."""
        return self._parameters.unflatten(self.vectors)

    def __len__(self) -> int:
        return len(self.step)

    def head(self, rows: int) -> Trajectory:
        """Shorten the history.

        Args:
            rows: How many rows to keep.

        Returns:
            The history of the first `rows` rows.
        """
        return replace(
            self, **{name: values[:rows] for name, values in self._get_columns().items()}
        )

    def table(self, max_rows: int | None = None, max_params: int = 8) -> Table:
        """Build the step-by-step table, which printing a history shows.

        Args:
            max_rows: Beyond this many rows, the middle ones are left out.
            max_params: How many parameters to show.

        Returns:
            A table with a `header` and `rows`.
        """
        shown_count = min(self.vectors.shape[1], max_params)
        columns = {"loss": self.loss, "grad_norm": self.grad_norm}
        if self.validation_loss is not None:
            columns["validation_loss"] = self.validation_loss
        ellipsis = ["..."] * (self.vectors.shape[1] > shown_count)
        header = ["step", *columns, *map(self._parameters.get_name, range(shown_count)), *ellipsis]

        def build_row(index: int) -> list[Cell]:
            values = [column[index] for column in columns.values()]
            return [int(self.step[index]), *values, *self.vectors[index, :shown_count], *ellipsis]

        if max_rows is None or len(self) <= max_rows:
            return Table(header, [build_row(index) for index in range(len(self))])
        first, last = range(max_rows // 2), range(-(max_rows // 2), 0)
        return Table(header, [*map(build_row, first), ["..."] * len(header), *map(build_row, last)])

    def _get_columns(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _build_report(self) -> Report:
        title = f"History of {format_count(int(self.step[-1]), 'step')}"
        return Report(title, [self.table(MAX_PRINTED_STEPS)])


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Printable):
    """The result of `fit`, `normal_equation`, `solve` or `record`.

    It keeps the model, loss and penalty as they were when it was made. A global that they read may
    change afterwards without changing its predictions, its status or its standard errors.
    """

    _traced: TracedProblem
    history: Trajectory
    method: str
    _evaluate_status: Callable[[Fit], Status]
    optimizer: optax.GradientTransformation | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    rank: int | None = None
    """For the normal equation: how many columns are independent, the intercept's included."""
    condition_number: float | None = None
    """For the normal equation: that of the centred, scaled features."""
    failed_at: np.ndarray | None = None
    """The flattened parameters at which the run met an infinity or a NaN, if it did."""
    notes: tuple[str, ...] = ()
    """For `solve`: what to know about this optimum, such as that it may be only a local one."""
    _validation: Problem | None = None
    _solver_result: object = None
    """What `solve` concluded, which `explain` then reports in place of solving again."""

    @property
    def problem(self) -> Problem:
        """The problem that was fitted."""
        return self._traced.problem

    @property
    def params(self) -> UserPytree:
        """The final parameters, in the structure of `problem.init`."""
        return self._traced.parameters.unflatten_to_device(self.history.vectors[-1])

    @property
    def loss(self) -> float:
        """The objective at `params`, penalty included."""
        return float(self.history.loss[-1])

    @cached_property
    @open_call_scope
    def status(self) -> Status:
        """One of "converged", "stopped" and "diverged". It is computed on first use."""
        return self._evaluate_status(self)

    @open_call_scope
    def predict(self, x: object) -> UserPytree:
        """Apply the fitted model to new rows.

        Args:
            x: The features. A data frame's columns are matched by name.

        Returns:
            `model(params, x)`.
        """
        features = validate_new_features(self.problem, x).values
        return self._traced.predict(self.history.vectors[-1], features)

    @open_call_scope
    def loss_on(self, x: object, y: object) -> float:
        """Evaluate the fitted model on other rows.

        Args:
            x: The features. A data frame's columns are matched by name.
            y: The targets.

        Returns:
            `loss(model(params, x), y)`, without weights or penalty.
        """
        features, targets = validate_new_rows(self.problem, x, y)
        return self._traced.compute_loss(self.history.vectors[-1], features.values, targets.values)

    def at(self, step: int) -> Fit:
        """Go back to an earlier point of the run.

        Args:
            step: A recorded number of updates.

        Returns:
            The fit as it was after `step` updates.
        """
        step, steps = validate_integer(step, "step", minimum=0), self.history.step
        row = int(np.searchsorted(steps, step))
        if row == len(steps):
            raise ValueError(f"there is no step {step}: the run ended at step {steps[-1]}.")
        if steps[row] != step:
            raise ValueError(
                f"step {step} was not recorded. The nearest are {steps[row - 1]} and {steps[row]}. "
                "Fit with record_every=1 to keep every step."
            )
        if row == len(steps) - 1:
            return self
        options = {**self.options, "steps": step} if self.options else {}
        return replace(
            self,
            history=self.history.head(row + 1),
            options=options,
            failed_at=None,
            notes=(),
            _solver_result=None,
        )

    def __getstate__(self) -> dict[str, object]:
        # The traces are rebuilt after unpickling, which may fail, so the status is computed now.
        return {**vars(self), "status": self.status}

    def _build_report(self) -> Report:
        step_count, vector = int(self.history.step[-1]), self.history.vectors[-1]
        title, facts = f"Fit by {self.method}: {self.status}", f"Loss {format_number(self.loss)}"
        if step_count:
            title += f" after {format_count(step_count, 'step')}"
            facts += f", from {format_number(self.history.loss[0])} at the start"
        if self.rank is not None and self.condition_number is not None:
            facts += (
                f", rank {self.rank}. The centred, scaled features have a condition number of "
                f"{format_number(self.condition_number, 3)}"
            )
        rows: list[list[Cell]] = [
            [self._traced.parameters.get_name(index), value]
            for index, value in enumerate(vector[:MAX_PRINTED_PARAMETERS])
        ]
        if len(vector) > len(rows):
            rows.append([f"and {len(vector) - len(rows):,} more", ""])
        table = Table(["parameter", "value"], rows)
        return Report(title, [f"{self.problem._describe()} {facts}.", table, *self.notes])


def get_traced_problem(fit: Fit, example: str = "solve(problem)") -> TracedProblem:
    """Return the trace of a fit, for a call that reads its data. Raise if those have changed."""
    validate_type(fit, Fit, "fit", example)
    fit._traced.validate_data_unchanged()
    return fit._traced
