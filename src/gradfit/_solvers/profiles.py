"""Tell an isolated minimum from a flat valley, and from a limit that is only approached.

The derivatives vanish in all three cases. So a parameter that they leave undetermined is held at
multiples of its value while the others are fitted again, which gives its profile:

- It rises on both sides of a minimum, even a singular one such as that of p⁴.
- It is flat on both sides if the minimum is not unique.
- It is flat on one side only if the infimum is not attained. A smooth function cannot be constant
  on half a line, so there it still falls, by less than its rounding error.

Reference: Raue et al. (2009), "Structural and practical identifiability analysis of partially
observed dynamical models by exploiting the profile likelihood".
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradfit._linalg.eigenvalues import MAX_DENSE_SIZE
from gradfit._solvers import structure
from gradfit._solvers.local_minimum import Neighborhood
from gradfit._solvers.newton import minimize_newton
from gradfit._solvers.objectives import (
    compute_parameter_scale,
    get_autodiff_objective,
    get_objective,
    split_objective,
)
from gradfit._solvers.result import Recession
from gradfit._solvers.tolerance import measure_value_noise
from gradfit._traced_problem import TracedProblem

MAX_REFITTED_PARAMETERS = 20
"""With more, the other parameters follow a straight line in place of being fitted again."""
MAX_PROFILES = 8
MAX_REFIT_STEPS = 40
WEAK_CURVATURE = 1e-2
"""A parameter is profiled if doubling it is predicted to cost less than this part of the loss."""
OUTWARD_FACTORS = np.array([1.1, 1.5, 2, 4, 10, 30, 100])
INWARD_FACTORS = np.array([0.9, 0.5, 0.25, 0.1, 0.03, 0.01])
EXTREME_FACTORS = 10.0 ** np.arange(3, 42, 2)
MAX_BISECTIONS = 12
FLAT_TOLERANCE = 1e-10
"""Relative to the loss's scale. A parameter that is only weakly determined rises by more."""


class LocalShape(NamedTuple):
    """What the profiles show around a point where the derivatives vanish."""

    is_flat: np.ndarray
    """For each parameter, whether other values of it give the same objective."""
    recession: Recession | None = None
    has_lower_point: bool = False


class _Trend(Enum):
    FLAT = auto()
    RISING = auto()
    FALLING = auto()
    UNDEFINED = auto()
    BLOCKED = auto()
    """It is flat as far as a bound."""


def find_local_shape(
    traced: TracedProblem, neighborhood: Neighborhood, loss_scale: float, allowed_excess: float
) -> LocalShape:
    """Profile the parameters that the Hessian does not determine."""
    params, shape = (
        neighborhood.params.astype(float),
        LocalShape(np.zeros(traced.layout.size, bool)),
    )
    if len(params) > MAX_DENSE_SIZE:
        return shape
    values, vectors = neighborhood.eigenpairs
    directions = neighborhood.convert_offset(vectors.T)
    floor = neighborhood.compute_curvature_floor(0)
    inverse_hessian = directions.T / np.maximum(values, floor) @ directions
    doubling_costs = params**2 / inverse_hessian.diagonal() / 2
    is_small = values < neighborhood.compute_curvature_floor(loss_scale)
    relative = np.abs(directions[is_small]) / np.linalg.norm(directions, axis=0)
    is_singular = (relative > 1e-3).any(axis=0)
    newton_step = inverse_hessian @ get_objective(traced).value_and_grad(params)[1]
    is_weak = (neighborhood.scale > 0) & (
        is_singular
        | (doubling_costs < WEAK_CURVATURE * loss_scale + 1e4 * allowed_excess)
        | (np.abs(newton_step) > 1e-3 * np.abs(params))
    )
    profile_count = 0
    for index in sorted(
        np.flatnonzero(is_weak), key=lambda k: (~is_singular[k], doubling_costs[k])
    ):
        tangent = inverse_hessian[index] / inverse_hessian[index, index]
        profile = _Profile(traced, neighborhood, int(index), tangent, 2 * allowed_excess)
        if profile.matches_parabola(1 / inverse_hessian[index, index]):
            continue
        if (profile_count := profile_count + 1) > MAX_PROFILES:
            break
        recession, trends = profile.find_recession()
        if recession or _Trend.FALLING in trends:
            return LocalShape(shape.is_flat, recession, has_lower_point=True)
        if not shape.is_flat[index] and (is_singular[index] or trends != {_Trend.RISING}):
            tolerance = FLAT_TOLERANCE * loss_scale + neighborhood.estimate_roundoff_excess()
            is_flat = replace(profile, tolerance=tolerance).find_flat(2 * allowed_excess)
            if is_flat is None:
                return LocalShape(shape.is_flat, has_lower_point=True)
            shape = LocalShape(shape.is_flat | is_flat)
    return shape


@dataclass(frozen=True, eq=False)
class _Profile:
    traced: TracedProblem
    neighborhood: Neighborhood
    index: int
    tangent: np.ndarray
    """How the Hessian predicts that the other parameters follow this one."""
    tolerance: float

    @property
    def origin(self) -> np.ndarray:
        return self.neighborhood.params.astype(float)

    @property
    def _axis(self) -> np.ndarray:
        return np.arange(len(self.tangent)) == self.index

    @cached_property
    def _noise(self) -> float:
        return measure_value_noise(self.traced, self.origin)

    def matches_parabola(self, curvature: float) -> bool:
        """Return whether the objective rises as predicted on both sides, as at a true minimum."""
        expected = max(curvature * self.origin[self.index] ** 2 / 8, 300 * self.tolerance)
        offset = np.sqrt(2 * expected / curvature) * self.tangent
        rises = (self._compute_rise(self.origin + sign * offset) for sign in (1, -1))
        return all(abs(rise / expected - 1) < 0.3 for rise in rises)

    def find_recession(self) -> tuple[Recession | None, set[_Trend]]:
        """Follow the profile away from zero and towards it. Also return what it does each way."""
        value, is_level = self.origin[self.index], (_Trend.FLAT, _Trend.FALLING, _Trend.UNDEFINED)
        if value == 0:
            return None, {_Trend.FLAT}
        if self._is_lost_in_rounding():
            return Recession(value * self._axis), {_Trend.UNDEFINED}
        outward, far = self._follow(value * OUTWARD_FACTORS)
        # A rise may begin only many decades away, if a solver has gone far along the flat side.
        factors = np.append(INWARD_FACTORS, 1 / EXTREME_FACTORS if outward in is_level else [])
        inward, near = self._follow(value * factors, locates_rise=outward in is_level)
        # A flat direction, as for softmax, may end where another parameter is held at its bound.
        if (
            outward is _Trend.FLAT
            and self.traced.bounds.find_touched(near).any()
            and near[self.index] == value
        ):
            return None, {outward, inward}
        if outward in is_level and inward is _Trend.RISING and self._is_asymptotic(near, 1.1):
            direction = far - self.origin if far[self.index] != value else value * self.tangent
            return Recession(direction), {outward, inward}
        if inward in is_level and self._is_singular_at_zero(near):
            factors = np.append(OUTWARD_FACTORS, EXTREME_FACTORS)
            outward, far = self._follow(value * factors, locates_rise=True)
            if outward is _Trend.RISING and self._is_asymptotic(far, 1 / 1.1):
                return Recession(-value * self._axis, is_towards_zero=True), {outward, inward}
        return None, {outward, inward}

    def find_flat(self, significant_fall: float) -> np.ndarray | None:
        """Return the parameters that change along a long flat stretch, or None if it falls."""
        magnitudes, origin = np.abs(self.origin), self.origin
        doubled = self.traced.bounds.project(origin * (1 + self._axis))
        is_tiny = magnitudes[self.index] < 1e-6 * self.neighborhood.scale[self.index]
        if is_tiny or abs(self._compute_rise(doubled)) <= 1e4 * self.tolerance:  # as good as zero
            magnitudes = self.traced.compute_magnitudes(origin)
        for offsets in magnitudes[self.index] * np.array([[0.03, 0.1], [-0.03, -0.1]]):
            trend, end = self._follow(origin[self.index] + offsets)
            if trend is _Trend.FALLING and self._compute_rise(end) < -significant_fall:
                return None
            if trend is _Trend.FLAT:
                return np.abs(end - origin) > 1e-4 * magnitudes
        return np.zeros(len(origin), bool)

    def _follow(self, targets: np.ndarray, locates_rise: bool = False) -> tuple[_Trend, np.ndarray]:
        """Return the first change along these values, and the last point that is not higher.

        If it `locates_rise`, only a rise that sets in gradually counts as one.
        """
        bounds, index, pending = self.traced.bounds, self.index, list(targets[::-1])
        point, has_fallen, bisection_count, end = self.origin, False, 0, _Trend.FLAT
        previous = point - 1e-6 * point[index] * self.tangent
        while pending and end is _Trend.FLAT:
            if not bounds.lower[index] <= pending[-1] <= bounds.upper[index]:
                end = _Trend.BLOCKED
                break
            trial, rise = self._fit_others(self._extrapolate(previous, point, pending[-1]))
            tolerance = self.tolerance
            if np.isfinite(rise) and abs(rise) > tolerance:
                tolerance += self._noise + measure_value_noise(self.traced, trial)
            if abs(rise) <= tolerance and tolerance > 1e6 * (self.tolerance + self._noise):
                end = _Trend.UNDEFINED  # from here on, rounding error swamps the values
            elif rise <= tolerance:
                previous, point, has_fallen = point, trial, has_fallen or rise < -tolerance
                pending.pop()
            elif not np.isfinite(rise) or (not locates_rise and self._is_near_overflow(point)):
                end = _Trend.UNDEFINED
            elif (bounds.find_touched(trial) & (trial != self.origin)).any():
                end = _Trend.BLOCKED
            elif rise < 1e4 * tolerance or not locates_rise:
                end = _Trend.RISING
            elif (bisection_count := bisection_count + 1) > MAX_BISECTIONS:
                end = _Trend.BLOCKED
            else:  # the step may have been too long for the others to follow
                pending.append(point[index] * np.sqrt(pending[-1] / point[index]))
        return _Trend.FALLING if has_fallen else end, point

    def _is_near_overflow(self, point: np.ndarray) -> bool:
        """Return whether another parameter has followed so far that it may be unable to go on."""
        decades = np.abs(np.log10(np.abs(np.delete(point / self.origin, self.index))))
        return bool((decades[np.isfinite(decades)] > 30).any())

    def _extrapolate(self, previous: np.ndarray, point: np.ndarray, target: float) -> np.ndarray:
        """Guess that the others stay, or follow a line, logarithm, power or exponential of it."""
        index = self.index
        change = point - previous if point[index] != previous[index] else self.tangent
        exponent = np.log(target / point[index]) / np.log(point[index] / previous[index])
        multiple = (target - point[index]) / change[index]
        ratios = np.where(point * previous > 0, point / previous, 1)
        linear, logarithmic = point + change * multiple, point + change * exponent
        # Accepted points drift off a straight valley within the tolerance. This guess does not.
        on_tangent = self.origin + (target - self.origin[index]) * self.tangent
        powers = point * ratios ** [[exponent], [multiple]]
        guesses = np.array([point, linear, logarithmic, *powers, on_tangent])
        guesses[:, index] = target
        return self.traced.bounds.project(guesses[np.isfinite(guesses).all(axis=1)])

    def _fit_others(self, guesses: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the first guess that is not higher, or else refit from the lowest."""
        traced, size, rises = self.traced, len(self.origin), []
        for guess in guesses:
            if (rise := self._compute_rise(guess)) <= self.tolerance:
                return guess, rise
            rises.append(np.fmin(rise, np.inf))
        best = guesses[np.argmin(rises)]
        can_refit = 1 < size <= MAX_REFITTED_PARAMETERS and not structure.has_hinge_loss(traced)
        if can_refit and np.isfinite(min(rises)):
            best = minimize_newton(
                *split_objective(traced),
                best,
                compute_parameter_scale(traced, best),
                radius=0.3,
                max_steps=MAX_REFIT_STEPS,
                tolerance=1e-13,
                bounds=traced.bounds.fix(self._axis, best),
            ).params
        return best, self._compute_rise(best)

    def _compute_rise(self, params: np.ndarray) -> float:
        if not self.traced.bounds.contains(params):
            return np.nan
        return get_objective(self.traced).value(params) - self.neighborhood.loss

    def _is_lost_in_rounding(self) -> bool:
        """Return whether this parameter is so large that cancellation swamps the objective."""
        if self._noise < 1e3 * self.tolerance:
            return False
        smaller = self.origin * np.where(self._axis, 1e-6, 1)
        return self._noise > 1e4 * (
            measure_value_noise(self.traced, smaller) + self.neighborhood.value_error
        )

    def _is_asymptotic(self, edge: np.ndarray, factor: float) -> bool:
        """Return False if the flat side is exactly constant up to its `edge`, as a hinge's is."""
        if structure.is_smooth(self.traced):
            return True
        has_moved = np.abs(edge - self.origin) > 0.01 * np.abs(self.origin)
        inside = edge * np.where(has_moved | self._axis, factor, 1)
        points = self.traced.bounds.project(np.array([edge, inside]))
        return all(
            get_objective(self.traced).value_and_grad(point)[1][self.index] != 0 for point in points
        )

    def _is_singular_at_zero(self, near: np.ndarray) -> bool:
        """Return whether zero is a pole or an edge of the domain, and not an ordinary value."""
        zero = np.where(self._axis, 0, near)
        if not self.traced.bounds.contains(zero):
            return False
        objective = replace(get_autodiff_objective(self.traced), repairs_derivatives=False)
        value, gradient = objective.value_and_grad(zero)
        return not np.isfinite(value + gradient[self.index])
