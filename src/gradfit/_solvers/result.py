"""The interface of a solver, and its result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import NamedTuple, Protocol

import numpy as np

from gradfit._exceptions import SingularWarning
from gradfit._traced_problem import TracedProblem

type _LinearMap = Callable[[np.ndarray], np.ndarray]


class Method(StrEnum):
    """The values appear in `Fit.method`."""

    NORMAL_EQUATION = "normal equation"
    QR = "QR"
    LEAST_NORM_QR = "QR, with least-norm slopes"
    ROW_SVD = "SVD of the rows"
    INTERIOR_POINT = "interior point"
    DAMPED_NEWTON = "damped Newton"
    ACTIVE_SET_NEWTON = "active-set Newton"
    LEVENBERG_MARQUARDT = "Levenberg-Marquardt"
    BFGS = "BFGS"
    LBFGS = "L-BFGS"
    NEIGHBORHOOD_SEARCH = "neighbourhood search"


class Termination(Enum):
    CONVERGED = auto()
    """`check_convergence` has accepted the result. A solver never sets this itself."""
    STOPPED = auto()
    """The method makes no more progress, or has reached its limit on steps."""


class Recession(NamedTuple):
    """The objective keeps falling along `direction`, so it has no minimum there."""

    direction: np.ndarray
    is_towards_zero: bool = False
    """Whether a parameter tends to a pole at zero, as a width can, and not to infinity."""

    def find_runaways(self, params: np.ndarray) -> np.ndarray:
        """Return the parameters that tend to the limit, and not those that only adjust to it."""
        rates = np.divide(self.direction, params, out=np.zeros(len(params)), where=params != 0)
        rates *= -1 if self.is_towards_zero else 1
        return rates > max(1e-4, 0.1 * rates.max())


class Iterate(NamedTuple):
    """A point on a solver's path. A loss and a gradient that are missing are evaluated later."""

    params: np.ndarray
    loss: float = np.nan
    gradient: np.ndarray | None = None
    step_count: int = 1
    """Since the previous iterate. It is more than 1 where a long path has been thinned."""


@dataclass(frozen=True, eq=False)
class SolverResult:
    params: np.ndarray
    loss: float
    step_count: int
    methods: tuple[Method, ...]
    """The methods that lowered the objective, in order."""
    termination: Termination = Termination.STOPPED
    excess_bound: float = np.inf
    """How far `loss` can be above the minimum: a duality gap, or half the Newton decrement."""
    recession: Recession | None = None
    singular_warning: SingularWarning | None = None
    iterates: tuple[Iterate, ...] = ()
    """From the solver's start to its end. A direct method has none."""
    is_isolated: bool = False
    """Whether the Hessian at the end is positive definite, so that no direction is flat."""
    is_flat: np.ndarray | None = None
    """For each parameter, whether other values of it are as good. None if that was not tested."""
    is_centered: np.ndarray | None = None
    """The parameters that were shifted to sum to zero over the outputs, which changes no loss."""
    restart_note: str | None = None
    """Why other starts were tried and what came of them, if they were."""

    @property
    def is_converged(self) -> bool:
        return self.termination is Termination.CONVERGED

    @property
    def is_unbounded(self) -> bool:
        return self.recession is not None

    def convert_coordinates(
        self, convert: _LinearMap, convert_gradient: _LinearMap
    ) -> SolverResult:
        """Apply a linear change of coordinates. Both maps accept a leading batch axis."""
        recession = self.recession and Recession(convert(self.recession.direction))
        iterates, missing = self.iterates, np.full(len(self.params), np.nan)
        if iterates:
            points = convert(np.array([iterate.params for iterate in iterates]))
            gradients = [missing if it.gradient is None else it.gradient for it in iterates]
            iterates = tuple(
                Iterate(point, iterate.loss, gradient, iterate.step_count)
                for iterate, point, gradient in zip(
                    iterates, points, convert_gradient(np.array(gradients)), strict=True
                )
            )
        return replace(self, params=convert(self.params), recession=recession, iterates=iterates)

    def is_lower_than(self, other: SolverResult) -> bool:
        """Return whether the loss is lower by more than the rounding error of a long sum."""
        return other.loss == np.inf or self.loss < other.loss - 1e-12 * abs(other.loss)


class Solver(Protocol):
    def supports_problem(self, traced: TracedProblem) -> bool:
        """Return whether the problem is proved to have the structure that this solver requires."""
        ...

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        """Search from the flat parameters `start`. A solver for convex problems may ignore them."""
        ...
