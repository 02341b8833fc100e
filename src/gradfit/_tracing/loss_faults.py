"""Look for the faults that a loss can have. `check_loss` and `fit` report them in the same words.

Each function returns the cause and the remedy if it finds a counterexample, and else None.
"""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from gradfit._formatting import format_list, format_number
from gradfit._tracing.loss_probe import LossProbe, Ray
from gradfit._tracing.nonfinite import (
    describe_nan_gradient,
    find_nonfinite_operation,
    list_operation_names,
)
from gradfit._tracing.primitives import COMPARISONS

type FaultFinder = Callable[[LossProbe], str | None]

DISTANCES = (1e-12, 1e-6, 1e-3, 0.1, 0.3, 1, 3, 10, 30, 100, 1e3, 1e4, 1e6)
DOMAIN_REMEDIES = [
    ({"sqrt"}, "Take jnp.abs(r) before a root."),
    ({"pow"}, "Take jnp.abs(r) before a power."),
    ({"log"}, "Keep a log's argument above 0. For y·log(z) at y = 0, use jax.scipy.special.xlogy."),
]
OVERFLOW_REMEDIES = [
    ({"exp", "log"}, "For log(1 + exp(z)), use jax.nn.softplus(z)."),
    ({"exp", "log1p"}, "For log1p(exp(z)), use jax.nn.softplus(z)."),
    ({"exp", "log"}, "For the log of a sum of exp, use jnp.logaddexp or jax.nn.logsumexp."),
    ({"exp", "reduce_max", "log"}, "For log(softmax(z)), use jax.nn.log_softmax(z)."),
    ({"logistic", "log"}, "For log(sigmoid(z)), use jax.nn.log_sigmoid(z)."),
    ({"erf", "log"}, "For the log of a probability, use its distribution's logcdf or logsf."),
    ({"cosh"}, "For log(cosh(r)), use losses.log_cosh."),
]
"""Each applies to a loss that has all of its operations."""


def find_nan_gradient(probe: LossProbe) -> str | None:
    # Residuals of either sign come first: a where that fails on one side is the likelier cause.
    for point, location in _generate_points(probe):
        value, gradient = probe.value_and_grad(point)
        if _is_far_from_overflow(probe, value) and not np.isfinite(gradient).all():
            arguments = probe.get_arguments(point)
            is_row_used = np.ones(len(jax.tree.leaves(probe.targets)[0]), bool)
            cause = describe_nan_gradient(probe.function, *arguments, is_row_used=is_row_used)
            return f"The loss is finite {location}, but its gradient is not: {cause}"

    # A loss may have a domain, such as positive predictions, but a tiny residual is within any.
    points = []
    if probe.has_residuals:
        is_interior = (probe.origin != 0) & (probe.origin != 1)  # the bounds of the usual domains
        for factor, location in (
            (1e-3, "at small positive residuals"),
            (-1e-3, "at small negative residuals"),
            (0, "at a perfect fit"),
        ):
            point = probe.origin + factor * np.abs(probe.origin)
            points.append((np.where(is_interior, point, probe.predictions), location))
    for point, location in [*points, (probe.predictions, "at the given predictions")]:
        if np.isnan(probe.value(point)):
            operation = find_nonfinite_operation(probe.function, *probe.get_arguments(point))
            if operation is None or operation.is_nan or point is not probe.predictions:
                return (
                    f"The loss is NaN {location}, and has no gradient there"
                    f"{f': {operation.name} is used outside its domain' if operation else ''}. "
                    f"{_select_remedies(probe, DOMAIN_REMEDIES)}If the loss needs other targets, "
                    "check it on some of your own."
                )
    return None


def find_overflow(probe: LossProbe) -> str | None:
    for ray in probe.generate_rays():
        is_finite = np.isfinite([probe.value(ray.get_point(d)) for d in _get_distances(probe)])
        if is_finite[-1]:
            continue  # at most a pole, and not a whole range
        for index in np.flatnonzero(is_finite[:-1] & ~is_finite[1:])[-1:]:
            distance = _find_last_finite(probe, ray, DISTANCES[index], DISTANCES[index + 1])
            value = probe.value(ray.get_point(distance))
            if not _is_far_from_overflow(probe, value):
                continue  # the true value overflows too
            arguments = probe.get_arguments(ray.get_point(1.5 * distance))
            operation = find_nonfinite_operation(probe.function, *arguments)
            if operation and not operation.is_nan:
                return (
                    f"In {probe.dtype} the loss overflows {ray.format_point(distance)}, where its "
                    f"true value is only about {format_number(value, 3)}: {operation.name} gives "
                    "infinity as an intermediate value. Write it in a form without that. "
                    f"{_select_remedies(probe, OVERFLOW_REMEDIES)}"
                ).strip()
    has_zero_target = probe.has_residuals and not probe.origin.all()
    if (
        has_zero_target
        and not np.isfinite(probe.value(probe.predictions))  # 0 / 0 is NaN
        and probe.value(probe.predictions + 1) == np.inf
    ):
        row = np.unravel_index(np.argmin(probe.origin != 0), probe.layout.shapes[0])[0]
        return (
            f"The loss is not finite on the given values, and the target in row {row} is 0. "
            "If the loss divides by the targets, drop such rows or add a floor to the divisor."
        )
    return None


def find_zero_gradient(probe: LossProbe) -> str | None:
    if any(probe.value_and_grad(point)[1].any() for point, _ in _generate_points(probe)):
        return None
    used = list_operation_names(probe.function, *probe.get_arguments(probe.predictions))
    return (
        "The gradient is zero everywhere, so descent cannot move. The loss depends on the "
        f"predictions only through {format_step_operations(used)}, if at all. Use a smooth "
        "surrogate, such as the squared residual or a softplus of it."
    )


def format_step_operations(used: set[str]) -> str:
    """Name those of a function's primitives whose derivative is zero."""
    names = sorted(used & {"round", "floor", "ceil", "sign", "argmax", "argmin", "stop_gradient"})
    names += ["a comparison"] * (not used.isdisjoint(COMPARISONS))
    return format_list(names) or "a conversion to integers"


def _select_remedies(probe: LossProbe, remedies: list[tuple[set[str], str]]) -> str:
    """Return the remedies whose operations the loss uses."""
    used = list_operation_names(probe.function, *probe.get_arguments(probe.predictions))
    return "".join(f"{remedy} " for operations, remedy in remedies if operations <= used)


def find_unboundedness(probe: LossProbe) -> str | None:
    remedy = (
        "so it has no lower bound and no best fit. Is a square or an absolute value missing, or "
        "the sign flipped?"
    )
    if probe.has_residuals and len(probe.layout.shapes[0]) > 1:
        remedy += " If the predictions must be probabilities, put the softmax inside the loss."
    rays = list(probe.generate_rays())
    if probe.has_residuals:  # some rows' losses may fall while the others' rise by more
        distance = max(1, np.abs(probe.origin).max()) * 1e4
        above, below = (probe.value_and_grad(probe.origin + d)[1] for d in (distance, -distance))
        if (direction := 1.0 * (above < 0) - (below > 0)).any():
            rays.append(Ray(probe.origin, direction, "at some residuals of ±{}"))
    for ray in rays:
        if observation := _describe_fall_along(probe, ray):
            return f"{observation}, {remedy}"
    if not probe.has_residuals:
        return None
    if probe.value(probe.origin) == -np.inf:
        return f"The loss is -inf at a perfect fit, {remedy} For a log, use jnp.log1p(r**2)."
    for bound, sign in ((0, 1), (1, -1)):  # the bounds of a probability
        gaps = np.finfo(probe.dtype).eps ** np.array([0.3, 0.6, 0.9])
        first, second, third = (probe.value(0 * probe.origin + bound + sign * gap) for gap in gaps)
        if first - second > 0.1 * abs(first) and second - third > 0.9 * (first - second):
            return f"The loss keeps falling as the predictions approach {bound}, {remedy}"
    return None


FAULT_FINDERS: dict[str, FaultFinder] = {
    "nan_gradient": find_nan_gradient,
    "overflow": find_overflow,
    "zero_gradient": find_zero_gradient,
    "unbounded": find_unboundedness,
}


def _describe_fall_along(probe: LossProbe, ray: Ray) -> str | None:
    distances = max(1, np.abs(ray.origin).max()) * np.array([1e2, 1e4, 1e6])
    near, middle, far = (probe.value(ray.get_point(distance)) for distance in distances)
    # A loss with a finite limit falls by less over each interval.
    if near - middle > 1e-3 * abs(near) and middle - far > (near - middle) / 2 and far > -np.inf:
        return (
            f"The loss keeps falling, to {format_number(far, 3)} {ray.format_point(distances[-1])}"
        )
    values = [probe.value(ray.get_point(distance)) for distance in _get_distances(probe)]
    for index in np.flatnonzero(np.isneginf(values))[:1]:
        # A jump to -inf from a moderate value is an underflow inside a logarithm.
        last = _find_last_finite(probe, ray, DISTANCES[index - 1], DISTANCES[index]) if index else 0
        if not (index and _is_far_from_overflow(probe, probe.value(ray.get_point(last)))):
            return f"The loss falls to -inf {ray.format_point(DISTANCES[index])}"
    return None


def _get_distances(probe: LossProbe) -> tuple[float, ...]:
    # One of several leaves may be a logarithm of a scale, for which 100 is not a realistic value.
    return DISTANCES if len(probe.layout.shapes) == 1 else DISTANCES[: DISTANCES.index(10) + 1]


def _generate_points(probe: LossProbe) -> Iterator[tuple[np.ndarray, str]]:
    def generate_at(distances: tuple[float, ...]) -> Iterator[tuple[np.ndarray, str]]:
        for distance in distances:
            for ray in probe.generate_rays():
                yield ray.get_point(distance), ray.format_point(distance)

    distances = _get_distances(probe)
    yield from generate_at(distances[distances.index(1) :])
    yield from probe.generate_special_points()
    yield from generate_at(distances[: distances.index(1)])


def _is_far_from_overflow(probe: LossProbe, value: float) -> bool:
    return bool(abs(value) < np.sqrt(np.finfo(probe.dtype).max))


def _find_last_finite(probe: LossProbe, ray: Ray, low: float, high: float) -> float:
    for _ in range(12):
        middle = np.sqrt(low * high)
        is_finite = np.isfinite(probe.value(ray.get_point(middle)))
        low, high = (middle, high) if is_finite else (low, middle)
    return float(low)
