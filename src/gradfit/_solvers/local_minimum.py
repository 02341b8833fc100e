"""Estimate from derivatives how much lower an objective can go from a point.

A small gradient proves nothing, since an ill-conditioned objective has one far from its minimum.
The excess is estimated as ½gᵀH⁻¹g, and then the directions are tried where that could be wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import get_epsilon, get_widest_float
from gradfit._linalg.eigenvalues import MAX_DENSE_SIZE, compute_eigenpairs
from gradfit._solvers.preconditioner import Preconditioner
from gradfit._solvers.subgradients import is_zero_a_subgradient
from gradfit._solvers.tolerance import get_relative_roundoff
from gradfit._tracing.flat_objective import FlatObjective

MAX_FLAT_DIRECTIONS = 12
FLAT_MIXTURE_COUNT = 6


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """An objective as a function of the offset from `params`, in units of `scale`.

    The tests therefore do not depend on the parameters' units. One of scale zero is held fixed.
    """

    objective: FlatObjective
    params: np.ndarray
    scale: np.ndarray
    preconditioner: Preconditioner | None = None
    """If there is one, `scale` and the offsets are in its coordinates."""
    bounds: Bounds | None = None
    """An offset that crosses one gives the value at the nearest point within them."""
    has_kinked_bounds: bool = False
    """Whether that value then also rises with the distance, as it does for `minimize_bfgs`."""

    def evaluate(self, offset: np.ndarray) -> tuple[float, np.ndarray]:
        point = self.params + self.convert_offset(offset)
        if self.bounds is None:
            value, gradient = self.objective.value_and_grad(point)
            return value, self._convert_gradient(gradient)
        inside = self.bounds.project(point)
        value, gradient = self.objective.value_and_grad(inside)
        slopes = np.sign(point - inside) * (self._outside_slopes if self.has_kinked_bounds else 0)
        gradient = np.where(point == inside, gradient, slopes)
        return value + slopes @ (point - inside), self._convert_gradient(gradient)

    @cached_property
    def loss(self) -> float:
        return self._at_origin[0]

    @cached_property
    def gradient(self) -> np.ndarray:
        return self._at_origin[1]

    @cached_property
    def value_error(self) -> float:
        """The rounding error of the objective's value, which any constant in it adds to."""
        return get_relative_roundoff(get_widest_float()) * abs(self.loss)

    @cached_property
    def eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's. A point without a second derivative is treated as a kink."""
        values, vectors = compute_eigenpairs(self.multiply_hessian, len(self.scale), self.gradient)
        return np.nan_to_num(values), vectors

    def compute_curvature_floor(self, loss_scale: float) -> float:
        """Below this an eigenvalue is rounding error, or negligible over a step of size 1."""
        epsilon, largest = get_epsilon(), np.abs(self.eigenpairs[0]).max()
        terms = 100 * largest, loss_scale / epsilon**0.5, np.abs(self.gradient).sum()
        return max(epsilon * max(terms), 1e-300)

    def hold_active_bounds(self, allowed_excess: float) -> Neighborhood:
        """Hold each parameter that the gradient presses against a bound, or almost against it."""
        assert self.bounds is not None
        params, (lower, upper) = self.params.astype(float), self.bounds
        gradient = self.objective.value_and_grad(params)[1]
        if self.preconditioner is not None:  # let the intercept follow each slope
            basis = self.preconditioner.basis
            gradient = np.nan_to_num(gradient) @ basis / basis.diagonal()
        rounding = get_relative_roundoff(self.params.dtype) * np.abs(params)
        distances = np.where(gradient > 0, params - lower, upper - params) - rounding
        slopes, units = np.abs(gradient), self._units
        is_close = (distances < 1e-4 * units) & (slopes * distances <= allowed_excess / len(params))
        is_held = (is_close | (distances <= 0)) & (slopes * units > allowed_excess) | (
            lower == upper
        )
        held = replace(self, scale=np.where(is_held, 0, self.scale))
        if not is_held.any() or is_held.all():
            return held
        # The gradient may point the other way once the free parameters reach their own optimum.
        values, vectors = held.eigenpairs
        step = vectors @ (
            held.gradient @ vectors / np.maximum(values, held.compute_curvature_floor(0))
        )
        predicted = self.gradient - self.multiply_hessian(step * ~is_held)
        is_released = is_held & (predicted * gradient < 0) & (lower < upper)
        return (
            replace(self, scale=np.where(is_held & ~is_released, 0, self.scale))
            if is_released.any()
            else held
        )

    def multiply_hessian(self, offset: np.ndarray) -> np.ndarray:
        params, change = self.params.astype(float), self.convert_offset(offset)
        return self._convert_gradient(self.objective.hessian_vector_product(params, change))

    @property
    def roundoff_error(self) -> np.ndarray:
        """The rounding error of each parameter, in its own dtype."""
        error = get_relative_roundoff(self.params.dtype) * np.abs(self.params, dtype=float)
        if self.preconditioner is not None:
            error = np.abs(self.preconditioner.inverse) @ error
        return error / np.where(self.scale > 0, self.scale, 1)

    def estimate_roundoff_excess(self) -> float:
        """Return the excess that rounding the parameters alone would cause."""
        offsets = self.roundoff_error * np.random.default_rng(0).standard_normal(
            (4, len(self.scale))
        )
        mean = np.mean([offset @ self.multiply_hessian(offset) / 2 for offset in offsets])
        excess = float(np.nan_to_num(abs(mean), posinf=0))
        if excess > 1e-6 * abs(self.loss):  # beside a kink, as for a norm, the curvature misleads
            rises = [abs(self.evaluate(offset)[0] - self.loss) for offset in offsets]
            excess = float(np.fmin(excess, 10 * np.max(rises) + self.value_error))
        return excess

    def convert_offset(self, offset: np.ndarray) -> np.ndarray:
        change = self.scale * offset
        return change if self.preconditioner is None else change @ self.preconditioner.basis.T

    def _convert_gradient(self, gradient: np.ndarray) -> np.ndarray:
        if self.preconditioner is not None:
            gradient = gradient @ self.preconditioner.basis
        return np.where(self.scale > 0, self.scale * gradient, 0)

    @cached_property
    def _at_origin(self) -> tuple[float, np.ndarray]:
        return self.evaluate(np.zeros(len(self.scale)))

    @cached_property
    def _outside_slopes(self) -> np.ndarray:
        gradient = self._convert_gradient(self.objective.value_and_grad(self.params)[1])
        return np.linalg.norm(gradient) / np.where(self._units > 0, self._units, np.inf)

    @property
    def _units(self) -> np.ndarray:
        """How far an offset of 1 moves a bounded parameter, which has a coordinate of its own."""
        return self.scale * (self.preconditioner.basis.diagonal() if self.preconditioner else 1)


def is_local_minimum(
    neighborhood: Neighborhood, allowed_excess: float, loss_scale: float, is_smooth: bool = False
) -> bool:
    """Return whether no nearby point is lower by more than about `allowed_excess`.

    If the objective `is_smooth`, its derivatives stand in for the values at the shortest offsets.
    """
    evaluate, scale, size = neighborhood.evaluate, neighborhood.scale, len(neighborhood.scale)
    loss, gradient, rng = neighborhood.loss, neighborhood.gradient, np.random.default_rng(0)
    if not np.isfinite(loss + gradient.sum()):
        return False
    if not gradient.any() and scale.all() and loss_scale:
        offsets = np.geomspace(0.03, 1e3, 10)[:, None] * rng.choice([-1, 1], (10, size))
        if not any(evaluate(offset)[1].any() for offset in (*offsets, *-offsets)):
            return False  # the gradient of a piecewise constant is zero everywhere

    # One short gradient step refutes most points that are not minima, without the Hessian.
    step = 4 * allowed_excess / max(gradient @ gradient, np.finfo(float).tiny) * gradient
    tolerance = 2 * allowed_excess + neighborhood.value_error
    margin = tolerance + np.abs(gradient) @ neighborhood.roundoff_error
    if np.abs(step).max() < 1 and evaluate(-step)[0] < loss - margin:
        return False

    values, vectors = neighborhood.eigenpairs
    largest, floor = np.abs(values).max(), neighborhood.compute_curvature_floor(loss_scale)
    newton_step = vectors @ (gradient @ vectors / np.maximum(values, floor))
    excess, lowest_vector = gradient @ newton_step / 2, vectors[:, 0]

    if not np.isfinite(excess):
        return False
    if size > MAX_DENSE_SIZE:
        # Add what the Lanczos subspace missed, and look for negative curvature outside it.
        residual = neighborhood.multiply_hessian(newton_step) - gradient
        if excess + residual @ residual / (2 * max(values[0], floor)) > allowed_excess:
            return False
        lowest_vector = compute_eigenpairs(neighborhood.multiply_hessian, size)[1][:, 0]
    elif excess > allowed_excess:
        whitening = vectors.T / np.sqrt(np.maximum(values, floor))[:, None]
        error = neighborhood.roundoff_error
        if not is_smooth:  # a kink at zero is located only to the rounding of the other terms
            error = error + get_relative_roundoff(neighborhood.params.dtype)
        return is_zero_a_subgradient(
            evaluate, whitening, allowed_excess, error, neighborhood.value_error
        )

    flat = vectors[:, values < floor]
    # At a kink, the objective may fall in only a sector of the flat directions.
    mixture_count = FLAT_MIXTURE_COUNT if flat.shape[1] > 1 else 0
    mixtures = flat @ (flat.T @ gradient), *rng.normal(size=(mixture_count, flat.shape[1])) @ flat.T
    noise = get_relative_roundoff(get_widest_float()) * (np.sqrt(largest * loss_scale) + abs(loss))
    if neighborhood.preconditioner is not None:
        noise *= max(1, neighborhood.preconditioner.cancellation / 100)  # it allows 100 ulps
    shortest = (
        min(np.sqrt(tolerance / largest), tolerance / np.abs(gradient).sum(), 1e-3)
        if is_smooth
        else 0
    )
    return not any(
        _is_descent_direction(
            lambda offset: evaluate(offset)[0] - loss, sign * direction, tolerance, noise, shortest
        )
        for direction in [newton_step, lowest_vector, *mixtures, *flat.T[:MAX_FLAT_DIRECTIONS]]
        if np.isfinite(direction).all() and _moves_free_parameters(direction, scale)
        for sign in (1, -1)
    )


def _moves_free_parameters(direction: np.ndarray, scale: np.ndarray) -> bool:
    return bool(np.abs(direction[scale > 0]).max(initial=0) > 1e-10 * np.abs(direction).max())


def _is_descent_direction(
    compute_change: Callable[[np.ndarray], float],
    direction: np.ndarray,
    tolerance: float,
    noise: float,
    shortest: float,
) -> bool:
    """Return whether the first significant change along `direction` is a decrease."""
    unit = direction / np.abs(direction).max()

    def classify_change(length: float) -> bool | None:
        change = compute_change(length * unit)
        return None if abs(change) <= tolerance + noise * length else change < 0

    for low, high in pairwise(10.0 ** np.arange(-12, 10)):
        if high < shortest or (is_decrease := classify_change(high)) is None:
            continue
        # A large increase may lie beyond a decrease, so bisect until the increase is small.
        for _ in range(40):
            if is_decrease or compute_change(high * unit) < 1e3 * (tolerance + noise * high):
                break
            middle = (low + high) / 2
            is_decrease = classify_change(middle)
            low, high = (middle, high) if is_decrease is None else (low, middle)
        return bool(is_decrease)
    return False
