"""Whether a loss is convex, kinked and symmetric. None stands for unknown.

Convexity is claimed only with a proof. The other two are measured along rays, at fixed distances
and on both sides of every breakpoint that the jaxpr shows.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradfit._dtypes import get_epsilon, is_close
from gradfit._tracing.analysis import analyze_jaxpr
from gradfit._tracing.convexity import prove_convexity
from gradfit._tracing.forms import read_piecewise_form
from gradfit._tracing.loss_probe import LossProbe, Ray
from gradfit._tracing.traced_function import TracedFunction

DISTANCES = 1.037 * np.logspace(-6, 6, 37)
"""They avoid round numbers, which are the likeliest places for a kink."""
MAX_BREAKPOINT_DISTANCES = 64


class LossProperties(NamedTuple):
    is_symmetric: bool | None
    is_convex: bool | None
    is_kinked: bool | None


def measure_properties(
    loss: TracedFunction, probe: LossProbe, is_declared_convex: bool
) -> LossProperties:
    """`probe` evaluates `loss`, in the widest float."""
    structure, distances = analyze_jaxpr(loss.program), DISTANCES
    pieces = read_piecewise_form(loss, probe.origin, probe.targets)
    if pieces is not None:
        offsets = np.unique(np.abs(pieces.breakpoints - probe.origin))[1:][
            :MAX_BREAKPOINT_DISTANCES
        ]
        midpoints = (offsets[1:] + offsets[:-1]) / 2
        distances = np.unique([*distances, *midpoints, *offsets * 0.999, *offsets * 1.001])
    signed_distances = np.concatenate([-distances[::-1], distances])

    is_symmetric = _is_symmetric(probe, distances) if probe.has_residuals else None
    if pieces is not None and structure.degree <= 2:  # the form is exact
        return LossProperties(is_symmetric, pieces.is_convex_at_breakpoints, not pieces.is_smooth)
    is_convex = is_declared_convex or prove_convexity(loss, probe.targets) or None
    if not is_convex and _refutes_convexity(probe, signed_distances):
        is_convex = False
    has_jump = structure.is_piecewise and pieces is not None and not pieces.is_continuous
    is_kinked = has_jump or _finds_kink(probe, signed_distances)
    if not is_kinked and structure.is_piecewise and pieces is None:
        is_kinked = None  # it branches at points that cannot be listed
    return LossProperties(is_symmetric, is_convex, is_kinked)


def _generate_random_rays(probe: LossProbe) -> list[Ray]:
    directions = np.random.default_rng(0).standard_normal((4, len(probe.origin)))
    return [Ray(probe.origin, direction, "") for direction in directions]


def _is_symmetric(probe: LossProbe, distances: np.ndarray) -> bool:
    """Return whether residuals and their negatives give the same loss at every point tried."""
    size = np.abs(probe.origin).max()
    for ray in (next(probe.generate_rays()), *_generate_random_rays(probe)[:1]):
        for distance in distances:
            (above, gradient), below = (
                probe.value_and_grad(ray.get_point(distance)),
                probe.value(ray.get_point(-distance)),
            )
            with np.errstate(all="ignore"):  # forming a residual rounds at the size of the targets
                scale = (
                    abs(above)
                    + abs(probe.value(probe.predictions)) * 1e-4
                    + size * np.abs(gradient).sum()
                )
            if above != below and not is_close(above, below, np.nan_to_num(scale)):
                return False
    return True


def _refutes_convexity(probe: LossProbe, signed_distances: np.ndarray) -> bool:
    """Return whether a tangent rises above the loss at a neighbouring point, along some ray."""
    flat_slope = 1e-3 * np.abs(np.nan_to_num(probe.value_and_grad(probe.predictions)[1])).sum()
    distances = np.sort(np.append(signed_distances, 0))
    for ray in (
        *probe.generate_rays(),
        _get_first_element_ray(probe),
        *_generate_random_rays(probe),
    ):
        values, slopes = np.array([_compute_tangent(probe, ray, d) for d in distances]).T
        is_finite = np.isfinite(slopes)
        values, slopes, widths = values[is_finite], slopes[is_finite], np.diff(distances[is_finite])
        slope_scale = (
            np.abs(slopes[1:]) + flat_slope + (np.median(np.abs(slopes)) if slopes.size else 0)
        )
        if not is_close(np.minimum(np.diff(slopes), 0), 0, slope_scale):
            return True
        # A jump in the value does not show in the slopes.
        with np.errstate(all="ignore"):
            rises = np.diff(values)
            gaps = np.minimum(rises - slopes[:-1] * widths, slopes[1:] * widths - rises)
            scale = (
                np.abs(values[1:])
                + np.abs(values[:-1])
                + slope_scale * (widths + np.abs(ray.origin).max())
            )
        if not is_close(np.minimum(gaps, 0)[np.isfinite(scale)], 0, scale[np.isfinite(scale)]):
            return True
    return False


def _finds_kink(probe: LossProbe, signed_distances: np.ndarray) -> bool:
    """Return whether some change in the slope survives every bisection of its interval."""
    ray, bisection_count = (
        _get_first_element_ray(probe),
        int(-0.6 * np.log2(get_epsilon(probe.dtype))),
    )
    points = [
        (distance, _compute_tangent(probe, ray, distance)[1]) for distance in signed_distances
    ]
    slope_floor = 1e-6 * np.nanmedian([abs(slope) for _, slope in points] + [0])
    for (low, left_slope), (high, right_slope) in pairwise(points):
        threshold = max(0.01 * abs(right_slope - left_slope), 1e-4 * abs(left_slope), slope_floor)
        for _ in range(bisection_count):
            if not np.inf > abs(right_slope - left_slope) > threshold:
                break
            middle = (low + high) / 2 + (high - low) / 64  # off centre, to miss a kink at 0
            slope = _compute_tangent(probe, ray, middle)[1]
            if abs(slope - left_slope) > abs(right_slope - slope):
                high, right_slope = middle, slope
            else:
                low, left_slope = middle, slope
        else:
            return True
    return False


def _get_first_element_ray(probe: LossProbe) -> Ray:
    return Ray(probe.origin, np.eye(1, len(probe.origin))[0], "")


def _compute_tangent(probe: LossProbe, ray: Ray, distance: float) -> tuple[float, float]:
    """Return the value and the slope along the ray. The slope is NaN unless both are finite."""
    value, gradient = probe.value_and_grad(ray.get_point(distance))
    is_moved = ray.direction != 0
    with np.errstate(all="ignore"):
        slope = float(gradient[is_moved] @ ray.direction[is_moved])
    return value, slope if np.isfinite(value + slope) else np.nan
