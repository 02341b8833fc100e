"""A `Fit` or a `Comparison`, as the runs to draw and the optimum to draw them against."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.typing import ColorType

from gradfit._diagnostics.comparison import Comparison, format_run_name
from gradfit._dtypes import get_epsilon
from gradfit._exceptions import NonFiniteObjectiveError
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.objectives import compute_parameter_scale
from gradfit._solvers.restarts import find_minimum
from gradfit._solvers.result import SolverResult
from gradfit._traced_problem import TracedProblem
from gradfit.plot import style
from gradfit.results import Fit

MAX_DRAWN_POINTS = 2000


class Run(NamedTuple):
    name: str
    fit: Fit
    color: ColorType

    @property
    def label(self) -> str:
        return self.name + " (diverged)" * (self.fit.status == "diverged")

    @property
    def drawn_rows(self) -> np.ndarray:
        """The indices of the rows to draw. A diverged run ends once it is far outside the axes."""
        losses = self.fit.history.loss.astype(float)
        outside = np.flatnonzero(losses - losses[0] > 1e4 * abs(losses[0]))
        is_cut = self.fit.status == "diverged" and outside.size
        return thin_indices(int(outside[0]) + 1 if is_cut else len(losses), MAX_DRAWN_POINTS)

    @property
    def framed_vectors(self) -> np.ndarray:
        """The parameters that may set the axis limits: none from after a run began to diverge."""
        history = self.fit.history
        is_high = history.loss > history.loss[0] + 3 * abs(history.loss[0])
        if self.fit.status == "diverged":
            return history.vectors[: np.argmax(is_high) if is_high.any() else None]
        return history.vectors[self.drawn_rows][~is_high[self.drawn_rows]]


class Reference(NamedTuple):
    """The optimum, or else the lowest run's end."""

    params: np.ndarray
    loss: float
    is_converged: bool
    solver_result: SolverResult | None

    @property
    def name(self) -> str:
        return "optimum" if self.is_converged else "lowest point found"


class RunSet:
    def __init__(self, result: Fit | Comparison) -> None:
        if not isinstance(result, Fit | Comparison):
            raise TypeError(
                "this plot needs a Fit or a Comparison, as from fit or compare, but it was given "
                f"a {type(result).__name__}."
            )
        self.traced = result._traced
        self.traced.validate_data_unchanged()
        fits = {result.method: result} if isinstance(result, Fit) else result.fits
        names, colors = list(map(format_run_name, fits)), style.assign_colors(list(fits.values()))
        if isinstance(result, Comparison) and result.is_sweep:
            ranks = np.argsort(np.argsort(list(fits)))
            names = [f"rate {name}" for name in names]
            colors = list(colormaps["viridis"](0.9 * ranks / max(1, len(fits) - 1)))
        self.runs = [Run(*parts) for parts in zip(names, fits.values(), colors, strict=True)]

    @cached_property
    def reference(self) -> Reference:
        lowest = min((run.fit for run in self.runs), key=lambda fit: fit.loss)
        try:
            result = find_minimum(self.traced)
        except NonFiniteObjectiveError:
            result = None
        if result is not None and result.is_converged:
            is_beaten = lowest.loss < result.loss - 1e-5 * abs(result.loss)
            if get_quadratic(self.traced) or not is_beaten:
                return Reference(result.params.astype(float), result.loss, True, result)
        params = lowest.history.vectors[-1].astype(float)
        return Reference(params, lowest.loss, lowest.status == "converged", None)

    def compute_excess(self, run: Run) -> np.ndarray:
        """Return the loss above the reference's, at the run's drawn rows."""
        history, quadratic = run.fit.history, get_quadratic(self.traced)
        if quadratic is not None:
            return quadratic.compute_excess(history.vectors[run.drawn_rows])
        return history.loss[run.drawn_rows].astype(float) - self.reference.loss

    def compute_excess_floor(self) -> float:
        """Return the excess below which a log scale would show only rounding error."""
        initial_loss = max(abs(float(run.fit.history.loss[0])) for run in self.runs)
        epsilon = get_epsilon(self.traced.problem.dtype)
        return max(epsilon * abs(self.reference.loss), epsilon**2 * initial_loss, 1e-300)


def select_influential(
    traced: TracedProblem, params: np.ndarray, changes: np.ndarray, count: int
) -> np.ndarray:
    """Return, in order, the parameters whose `changes` move the predictions most."""
    if len(changes) <= count:
        return np.arange(len(changes))
    return np.sort(np.argsort(-changes / compute_parameter_scale(traced, params))[:count])


def thin_indices(count: int, max_count: int) -> np.ndarray:
    """Return indices that show the fast start and the slow end. Odd strides keep an oscillation."""
    if count <= max_count:
        return np.arange(count)
    early = np.geomspace(1, count, max_count // 2).astype(int) - 1
    return np.unique([*early, *range(0, count, 2 * count // max_count | 1), count - 1])


def pad_limits[T: (float, np.ndarray)](low: T, high: T, fraction: float = 0.08) -> tuple[T, T]:
    """Return limits with a margin, which stay apart even if the values are equal."""
    width = np.where(high > low, high - low, np.where(high == 0, 1, np.abs(high)) * 5)
    return low - fraction * width, high + fraction * width  # pyright: ignore[reportReturnType]
