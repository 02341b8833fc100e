"""Choose where to compare gradients. A start at zero, or the optimum, hides most mistakes."""

from typing import NamedTuple

import numpy as np

from gradfit._checks.functions import CheckedFunction
from gradfit._pytree import FlatLayout

MAX_ATTEMPTS = 40
MAX_SCALED_GROUPS = 16
MAX_VALUE_GROWTH = 1e6
"""Where the function has grown by more than this, its rounding error hides any mistake."""


class Point(NamedTuple):
    vector: np.ndarray
    radius: np.ndarray
    """A moderate change for each parameter here."""
    is_near: bool
    """Whether it is close enough to the given point for an overflow there to count."""


def generate_points(function: CheckedFunction, dtype: np.dtype) -> list[Point]:
    """Return the given point, then seeded ones at several distances, inside the domain."""
    rng, start = np.random.RandomState(0), function.start
    scale = _estimate_scale(function, rng)
    magnitudes = np.where(np.abs(start) > 1e-6 * scale, np.abs(start), scale)
    moderate = np.minimum(magnitudes, scale)
    radii = [0.1 * moderate, moderate, 0.5 * magnitudes, scale, 2 * magnitudes + scale, 10 * scale]
    radii.append(np.ones_like(start))

    points, near_value = [Point(start, moderate, True)], abs(function.value(start))
    for index, radius in enumerate(radii):
        noise, is_near = rng.standard_normal(len(start)), index < 2
        limit = MAX_VALUE_GROWTH * near_value if near_value and not is_near else np.finfo(dtype).max
        for attempt in range(MAX_ATTEMPTS):
            vector = start + radius * noise
            if attempt % 2:  # the usual domain is that some parameters keep their sign
                vector = np.where(start < 0, -1, 1) * np.abs(vector)
            with np.errstate(over="ignore"):
                vector = vector.astype(dtype).astype(float)
            if (value := abs(function.value(vector))) <= limit:
                near_value = max(near_value, value) if is_near else near_value
                points.append(Point(vector, np.minimum(radius, moderate), is_near))
                break
            radius = radius / 4 if attempt % 2 else radius
    return points


def group_leaves(layout: FlatLayout, max_count: int) -> list[slice]:
    """Join neighbouring leaves, so that the number of evaluations does not grow with them."""
    parts = list(layout.slices.values())
    groups = np.array_split(np.arange(len(parts)), min(max_count, len(parts)))
    return [slice(parts[group[0]].start, parts[group[-1]].stop) for group in groups]


def _estimate_scale(function: CheckedFunction, rng: np.random.RandomState) -> np.ndarray:
    """For each leaf, return the change that moves the function by about its own size, or else 1.

    A weight on a feature of size 1e6 must move by 1e-6, or it would only ever be seen saturated.
    """
    start, scale = function.start, np.ones_like(function.start)
    value = function.value(start)

    def is_large_step(step: np.ndarray) -> bool:
        for offset in (step, -step):
            other, nearer = function.value(start + offset), function.value(start + 0.618 * offset)
            # A bounded function, such as a sine, shows a long step by how far it is from straight.
            error = 4 * np.nan_to_num(nearer - value - 0.618 * (other - value))
            if not max(abs(other - value), abs(error)) < 0.3 * abs(value):
                return True
        return False

    for part in group_leaves(function.layout, MAX_SCALED_GROUPS):
        direction, low, high = np.zeros_like(start), -20, 20
        direction[part] = rng.standard_normal(part.stop - part.start)
        if is_large_step(4.0**low * direction) or not is_large_step(4.0**high * direction):
            continue
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_large_step(4.0**middle * direction) else (middle, high)
        # Near a perfect fit the function's own size gives no scale, but the parameters' does.
        scale[part] = np.maximum(4.0**high, 1e-2 * np.abs(start[part]))
    return scale
