"""gradfit's warnings and errors. A warning's figures are attributes, so no code parses its text."""

import inspect
import warnings
from dataclasses import KW_ONLY, dataclass


@dataclass(eq=False)
class _Warning(UserWarning):
    message: str = ""

    def __post_init__(self) -> None:
        super().__init__(self.message)


@dataclass(eq=False)
class DivergenceWarning(_Warning):
    """A run diverged. An attribute is None where its value is not known.

    Attributes:
        step: The last step at which the objective was finite.
        initial_loss: The objective at the start.
        final_loss: The objective at `step`.
        learning_rate: The rate of plain or momentum descent.
        max_stable_rate: The stability limit of that optimiser at the start.
        suggested_rate: A rate that is stable, or that lowered the loss in a trial.
        suggested_factor: The same suggestion for any optimiser, as a factor on its updates.
    """

    _: KW_ONLY
    step: int | None = None
    initial_loss: float | None = None
    final_loss: float | None = None
    learning_rate: float | None = None
    max_stable_rate: float | None = None
    suggested_rate: float | None = None
    suggested_factor: float | None = None


@dataclass(eq=False)
class SingularWarning(_Warning):
    """The design matrix is rank-deficient, so the optimum is not unique.

    Attributes:
        rank: The number of independent columns, the intercept's included.
        column_count: The number of columns, the intercept's included.
        parameters: The names of the parameters whose columns are dependent.
    """

    _: KW_ONLY
    rank: int | None = None
    column_count: int | None = None
    parameters: tuple[str, ...] = ()


@dataclass(eq=False)
class ConvergenceWarning(_Warning):
    """A result is not a verified optimum.

    Attributes:
        reason: "no_optimum" if the objective has no minimum, "zero_gradient" if the loss is
            piecewise constant, or "unconfirmed" if the optimality conditions do not hold.
        step: The number of steps taken.
        loss: The objective at the result.
        parameters: For "no_optimum", the names of the parameters that tend to infinity.
    """

    _: KW_ONLY
    reason: str | None = None
    step: int | None = None
    loss: float | None = None
    parameters: tuple[str, ...] = ()


class NonFiniteObjectiveError(ValueError):
    """The objective or its gradient is NaN or infinite at the starting parameters."""


class UntraceableFunctionError(TypeError):
    """A user's function does something that JAX cannot trace."""


class UnsupportedStructureError(ValueError):
    """A problem lacks the structure that a specialised method requires."""


def issue_warning(warning: Warning) -> None:
    """Issue a warning from the innermost caller outside gradfit."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "gradfit":
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
