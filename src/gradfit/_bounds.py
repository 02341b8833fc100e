"""Lower and upper bounds on a flat parameter vector."""

from typing import NamedTuple

import numpy as np

from gradfit._dtypes import get_epsilon

SNAP_ULPS = 8
"""A bound that is scaled to other coordinates and back is within this many roundings of itself."""


class Bounds(NamedTuple):
    """The box lower ≤ params ≤ upper. A side without a bound is infinite.

    `project`, `find_active` and `project_gradient` also work under `jit`.
    """

    lower: np.ndarray
    upper: np.ndarray

    @staticmethod
    def make_infinite(size: int) -> Bounds:
        return Bounds(np.full(size, -np.inf), np.full(size, np.inf))

    @property
    def is_bounded(self) -> np.ndarray:
        """For each parameter, whether it has a bound on either side."""
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def contains(self, params: np.ndarray) -> bool:
        return not ((params < self.lower) | (params > self.upper)).any()

    def project(self, params: np.ndarray) -> np.ndarray:
        """Return the nearest point within the bounds."""
        return params.clip(self.lower, self.upper)

    def find_touched(self, params: np.ndarray) -> np.ndarray:
        """Return which parameters are at a bound."""
        return (params <= self.lower) | (params >= self.upper)

    def find_active(self, params: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return which parameters are at a bound that keeps them from descending."""
        is_held_above = (params <= self.lower) & (gradient > 0)
        return is_held_above | (params >= self.upper) & (gradient < 0) | (self.lower == self.upper)

    def project_gradient(self, params: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Drop the components that a bound blocks. The rest is zero at a constrained minimum."""
        return gradient.__array_namespace__().where(self.find_active(params, gradient), 0, gradient)

    def snap(self, params: np.ndarray, distance: np.ndarray | float = 0.0) -> np.ndarray:
        """Project, and put on its bound a parameter within `distance` or rounding error of it."""
        distance = distance + SNAP_ULPS * get_epsilon(params.dtype) * np.abs(params)
        snapped = np.where(params <= self.lower + distance, self.lower, params)
        snapped = np.where(params >= self.upper - distance, self.upper, snapped)
        return np.where(np.isfinite(params), snapped, params).astype(params.dtype)

    def fix(self, is_fixed: np.ndarray, params: np.ndarray) -> Bounds:
        """Return bounds that hold some parameters at their values in `params`."""
        return Bounds(*(np.where(is_fixed, params, side) for side in self))

    def select(self, indices: np.ndarray) -> Bounds:
        return Bounds(self.lower[indices], self.upper[indices])

    def rescale(self, factors: np.ndarray) -> Bounds:
        """Return the bounds on `factors * params`, for positive factors."""
        return Bounds(self.lower * factors, self.upper * factors)

    def round_inwards(self, dtype: np.dtype) -> Bounds:
        """Return the bounds in `dtype`, with nothing admitted that was outside them."""
        with np.errstate(over="ignore"):
            lower, upper = self.lower.astype(dtype), self.upper.astype(dtype)
        inner_lower = np.where(lower < self.lower, np.nextafter(lower, np.inf), lower)
        inner_upper = np.where(upper > self.upper, np.nextafter(upper, -np.inf), upper)
        is_empty = inner_lower > inner_upper  # equal bounds that `dtype` cannot represent
        return Bounds(
            np.where(is_empty, lower, inner_lower), np.where(is_empty, lower, inner_upper)
        )
