"""Derivatives by finite differences, which depend on nothing except the function's values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradfit._checks.functions import CheckedFunction
from gradfit._checks.points import Point

STEP_SIZES = 4.0 ** -np.arange(14)
FIRST_STEP_SIZE = 1e-4
MIN_TOLERANCE = 1e-6


class Estimate(NamedTuple):
    """A derivative, and what the other step sizes say about it."""

    value: float
    error: float
    alternatives: np.ndarray
    """A row of estimates, and a row of their errors."""

    def refutes(self, expected: float) -> bool:
        difference = abs(self.value - expected) if np.isfinite(expected) else np.inf
        values, errors = self.alternatives
        is_supported = np.any(np.abs(values - expected) + errors < difference / 3)
        return difference > 10 * self.error and not is_supported


class Discrepancy(NamedTuple):
    """At this point and for this parameter, the derivative is not the expected one."""

    point_index: int
    parameter_index: int
    derivative: float
    error: float


class Differences:
    """Finite differences at one point, with the function's rounding error there."""

    def __init__(self, function: CheckedFunction, point: Point) -> None:
        self._function, self.point = function, point
        self.noise = 4 * function.epsilon * abs(function.base_value(point.vector))
        self._tolerance = max(MIN_TOLERANCE, 1e4 * function.epsilon * function.has_autodiff)
        if not function.has_autodiff:
            self.noise = max(self.noise, self._measure_noise())

    def bisect(self, group: np.ndarray, gradient: np.ndarray) -> Iterator[tuple[int, Estimate]]:
        """Perturb a group of parameters at once, and halve it for as long as it disagrees."""
        direction, radius = np.zeros_like(self.point.vector), self.point.radius
        direction[group] = radius[group] * np.random.RandomState(len(group)).choice(
            [-1, 1], len(group)
        )
        expected = float(gradient[group] @ direction[group])
        if self._agrees_at_first_step(direction, expected):
            return
        if not (estimate := self.estimate(direction)).refutes(expected):
            return
        if len(group) == 1:
            yield int(group[0]), _divide(estimate, float(direction[group[0]]))
        else:
            for half in np.array_split(group, 2):
                yield from self.bisect(half, gradient)

    def estimate_element(self, index: int) -> Estimate:
        length = float(self.point.radius[index])
        return _divide(self.estimate(length * (np.arange(len(self.point.vector)) == index)), length)

    def estimate(self, direction: np.ndarray) -> Estimate:
        """No one step suits every function, so try many, and use those that agree."""
        function, steps = self._function, STEP_SIZES
        ahead, behind = np.transpose([self._evaluate_both_sides(direction, h) for h in steps])
        centers = [
            function.value_for_step(self.point.vector, h)
            for h in steps[: None if function.order > 1 else 1]
        ]
        central = (ahead - behind) / (2 * steps)
        estimates = (16 * central[1:] - central[:-1]) / 15  # Richardson: the h² errors cancel
        second_differences = np.abs(ahead + behind - 2 * np.array(centers))
        noise = (second_differences * steps ** (function.order - 1))[-3:].max() + self.noise
        # The one-sided derivatives differ in proportion to the step, and at a kink by a constant.
        gaps = second_differences / steps
        jumps = np.abs(4 * gaps[1:] - gaps[:-1])[1:-1] / 3
        changes = np.abs(np.diff(estimates))
        errors = np.maximum(changes[:-1], changes[1:]) + noise / steps[2:-1] ** function.order
        estimates, errors = estimates[1:-1], np.nan_to_num(errors + jumps / 3, nan=np.inf)
        value = float(estimates[errors.argmin()])
        error = float(errors.min()) + self._tolerance * abs(value)
        return Estimate(value, error, np.array([estimates, errors]))

    def _agrees_at_first_step(self, direction: np.ndarray, expected: float) -> bool:
        ahead, behind = self._evaluate_both_sides(direction, FIRST_STEP_SIZE)
        difference = abs((ahead - behind) / (2 * FIRST_STEP_SIZE) - expected)
        return difference <= self._tolerance * abs(expected) < np.inf

    def _evaluate_both_sides(self, direction: np.ndarray, step: float) -> list[float]:
        vectors = (self.point.vector + sign * step * direction for sign in (1, -1))
        return [self._function.value_for_step(vector, step) for vector in vectors]

    def _measure_noise(self) -> float:
        """Third differences over tiny steps are rounding error, even that of a hidden float32."""
        vector, noises = self.point.vector, []
        sizes = np.abs(vector) + self.point.radius
        for seed in range(2):  # one line may cross a kink
            direction = sizes * np.random.RandomState(seed).standard_normal(len(vector))
            values = [self._function.base_value(vector + k * 3e-7 * direction) for k in range(1, 9)]
            noises.append(np.abs(np.diff(values, 3)).max())
        return float(np.nan_to_num(np.fmin.reduce(noises)))


def _divide(estimate: Estimate, length: float) -> Estimate:
    value, error, alternatives = estimate
    size = abs(length)
    return Estimate(value / length, error / size, alternatives / [[length], [size]])
