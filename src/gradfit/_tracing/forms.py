"""Read the coefficients of a function whose form `analyze_jaxpr` has proved.

A separable function is a sum of one-dimensional functions, so one evaluation gives the derivatives
of all of them. If it branches only where piecewise-affine values change sign, that evaluation also
gives both ends of the current piece, and a sweep visits every piece, however narrow or distant.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from gradfit._dtypes import get_epsilon, get_widest_float, move_to_device
from gradfit._pytree import FlatLayout
from gradfit._sharding import get_namespace, view_as_numpy
from gradfit._tracing.analysis import FunctionProperties, analyze_jaxpr
from gradfit._tracing.inlining import inline_jaxpr
from gradfit._tracing.jaxprs import get_type
from gradfit._tracing.traced_function import SMALL_ARRAY_SIZE, TracedFunction, compile_function

MAX_SWEEP_EVALUATIONS = 48
"""In each direction. A piece takes one evaluation, or a few if it is very narrow."""
ROUNDING_ULPS = 256
"""The rounding error, in units of epsilon, to allow in a short elementwise computation."""


class QuadraticForm(NamedTuple):
    """The function constant + Σ weights·(argument − center)². The weights broadcast."""

    center: np.ndarray
    weights: np.ndarray
    constant: float

    @property
    def element_weights(self) -> np.ndarray:
        """The weights in the shape of `center`."""
        return np.broadcast_to(self.weights, self.center.shape)


class PiecewiseForm(NamedTuple):
    """A separable function at its breakpoints: arrays of shape (breakpoints, elements).

    Each column is ascending. A column with fewer breakpoints is padded with zero jumps.
    """

    breakpoints: np.ndarray
    left_slopes: np.ndarray
    slope_jumps: np.ndarray
    left_curvatures: np.ndarray
    right_curvatures: np.ndarray
    is_continuous: bool
    origin_value: float

    @property
    def is_smooth(self) -> bool:
        return self.is_continuous and not self.slope_jumps.any()

    @property
    def is_convex_at_breakpoints(self) -> bool:
        """If no piece has a degree above 2, this is convexity everywhere."""
        arrays = self.slope_jumps, self.left_curvatures, self.right_curvatures
        return self.is_continuous and all(np.all(array >= 0) for array in arrays)


class _Expansion(NamedTuple):
    """A separable function near one point."""

    value: float
    slopes: np.ndarray
    curvatures: np.ndarray
    distances_down: np.ndarray
    """For each element, the distance to the nearest branch below it."""
    distances_up: np.ndarray


class _Side(NamedTuple):
    """A separable function on one side of a breakpoint of each element."""

    local: _Expansion
    slopes: np.ndarray
    """Their limits at the breakpoints."""
    error: np.ndarray
    rise: np.ndarray
    """The change in value from the breakpoints to `local`, if there is no jump."""


class _Expand(Protocol):
    def __call__(self, point: np.ndarray, direction: np.ndarray | None = None) -> _Expansion:
        """With a direction, `curvatures` is the Hessian's product with it."""
        ...


def read_quadratic_form(
    traced: TracedFunction, origin: np.ndarray, *other_args: object
) -> QuadraticForm | None:
    """Return None unless the function is a sum of squares. `origin` is the expected center."""
    properties = analyze_jaxpr(traced.program)
    if not properties.is_polynomial(2):
        return None
    expand, xp = _bind_expansion(traced, other_args), get_namespace(origin)
    if not (properties.is_separable or (xp is np and _has_diagonal_hessian(expand, origin.size))):
        return None
    center, tolerance = origin.ravel(), ROUNDING_ULPS * get_epsilon()
    with np.errstate(all="ignore"):
        step_count = 0
        while True:  # a Newton step finds the center, and a second removes its rounding
            local = expand(center)
            step = xp.where(local.slopes == 0, 0, -local.slopes / local.curvatures)
            if step_count == 2 or bool(xp.all(abs(step) <= tolerance * abs(center))):
                break
            center, step_count = center + step, step_count + 1
        weights = local.curvatures / 2
        total = float(weights.sum()) + float(step.sum()) + local.value
    if not (np.isfinite(total) and weights.min() >= 0):
        return None
    if weights.min() >= (1 - tolerance) * (largest := float(weights.max())):
        return QuadraticForm(
            center.reshape(origin.shape), np.full([1] * origin.ndim, largest), local.value
        )
    return QuadraticForm(center.reshape(origin.shape), weights.reshape(origin.shape), local.value)


def read_piecewise_form(
    traced: TracedFunction, origin: np.ndarray, *other_args: object
) -> PiecewiseForm | None:
    """Return None unless every breakpoint can be found. `origin` is always one of them."""
    properties = analyze_jaxpr(traced.program)
    if properties.branches is None or not (properties.is_separable or properties.is_polynomial(2)):
        return None
    expand, origin = _bind_expansion(traced, other_args), np.asarray(origin, float).ravel()
    if not (properties.is_separable or _has_diagonal_hessian(expand, len(origin))):
        return None
    with np.errstate(all="ignore"):
        sweeps = [_sweep(expand, origin, direction) for direction in (-1, 1)]
        if any(sweep is None for sweep in sweeps):
            return None
        breakpoints = np.sort([origin, *(row for sweep in sweeps for row in sweep or ())], axis=0)
        breakpoints = breakpoints[~np.isnan(breakpoints).all(axis=1)]
        form = _measure_breakpoints(expand, origin, breakpoints, properties)
    return form if all(np.isfinite(array).all() for array in form) else None


def _has_diagonal_hessian(expand: _Expand, size: int) -> bool:
    """Read which entries of a proved quadratic's Hessian are zero, as those of `r @ diag(w) @ r`.

    Two indices differ in some bit. So each entry off the diagonal shows in the product with a
    vector that is zero wherever that bit is clear. Unequal weights keep entries from cancelling.
    """
    weights, indices = np.random.default_rng(0).uniform(1, 2, size), np.arange(size)
    masks = ((indices >> bit) % 2 == 1 for bit in range((size - 1).bit_length()))
    return not any(expand(0 * weights, weights * mask).curvatures[~mask].any() for mask in masks)


def _compute_offsets(points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return steps from `points` that are far above rounding, and small beside them."""
    epsilon = get_epsilon()
    return epsilon**0.5 * (abs(points) + abs(origin) + abs(origin).mean()) + epsilon**2


def _sweep(expand: _Expand, origin: np.ndarray, direction: int) -> list[np.ndarray] | None:
    """Return the breakpoints on one side of `origin`. NaN stands where an element has none."""
    edges, is_active, found = origin, np.ones(len(origin), bool), []
    offsets = _compute_offsets(edges, origin)
    for _ in range(MAX_SWEEP_EVALUATIONS):
        points = edges + direction * offsets
        local = expand(points)
        behind, ahead = (local.distances_down, local.distances_up)[::direction]
        gaps = abs(points - edges) - behind  # from the last breakpoint to the start of this piece
        rounding = abs(points) + abs(origin) + abs(origin).mean()
        has_skipped = is_active & (gaps > ROUNDING_ULPS * get_epsilon() * rounding)
        has_next = is_active & ~has_skipped & np.isfinite(ahead)
        if has_next.any():
            edges = np.where(has_next, points + direction * ahead, edges)
            found.append(np.where(has_next, edges, np.nan))
        offsets = np.where(has_skipped, gaps / 2, _compute_offsets(edges, origin))
        if not (is_active := has_skipped | has_next).any():
            return found
    return None


def _measure_side(expand: _Expand, points: np.ndarray, offsets: np.ndarray) -> _Side:
    """Extrapolate the slopes back from `points + offsets`, and again from half as far."""
    local, closer = expand(points + offsets), expand(points + offsets / 2)
    slopes = local.slopes - local.curvatures * offsets
    # Halving the step changes the result by a good part of its error, whether that is truncation
    # or the formula's own cancellation.
    error = 4 * abs(slopes - (closer.slopes - closer.curvatures * offsets / 2))
    error += ROUNDING_ULPS * get_epsilon() * (abs(local.slopes) + abs(local.curvatures * points))
    return _Side(local, slopes, error, (slopes + local.slopes) * offsets / 2)


def _measure_breakpoints(
    expand: _Expand, origin: np.ndarray, breakpoints: np.ndarray, properties: FunctionProperties
) -> PiecewiseForm:
    rounding, is_padding = ROUNDING_ULPS * get_epsilon(), np.isnan(breakpoints)
    gaps = np.diff(breakpoints, axis=0, prepend=-np.inf, append=np.inf)
    half_widths = np.fmin(gaps[:-1], gaps[1:]) / 2
    breakpoints = np.where(is_padding, origin, breakpoints)
    offsets = np.fmin(_compute_offsets(breakpoints, origin), half_widths)
    offsets = np.where(is_padding, 0, (breakpoints + offsets) - breakpoints)
    sides = [
        (_measure_side(expand, points, -offset), _measure_side(expand, points, offset))
        for points, offset in zip(breakpoints, offsets, strict=True)
    ]
    # A slope may be the difference of terms as large as the slopes at the other breakpoints.
    shared_error = 4 * get_epsilon() * np.max([abs(left.slopes) for left, _ in sides], axis=0)

    columns, is_continuous = [], True
    for points, offset, is_absent, (left, right) in zip(
        breakpoints, offsets, is_padding, sides, strict=True
    ):
        errors, jumps = left.error + right.error + shared_error, right.slopes - left.slopes
        term_sizes = 0 * errors
        if properties.degree > 2:  # terms may cancel at the breakpoint, as in exp(r) − 1 − r
            term_sizes = sum(abs(s.slopes) + abs(s.local.curvatures) for s in (left, right))
        jumps = np.where(abs(jumps) <= errors + rounding * term_sizes, 0, jumps)
        measured = left.slopes, jumps, left.local.curvatures, right.local.curvatures
        columns.append([np.where(is_absent, 0, array) for array in measured])

        if properties.may_have_jump and is_continuous:
            sizes = (abs(left.slopes) + abs(right.slopes)) * abs(points) + term_sizes
            tolerance = rounding * np.sum(sizes, where=~is_absent) + errors @ offset
            is_continuous = _is_continuous(expand, points, offset, (left, right), tolerance)
    left_slopes, jumps, left_curvatures, right_curvatures = map(
        np.array, zip(*columns, strict=True)
    )
    return PiecewiseForm(
        breakpoints,
        left_slopes,
        jumps,
        left_curvatures,
        right_curvatures,
        is_continuous,
        expand(origin).value,
    )


def _is_continuous(
    expand: _Expand,
    points: np.ndarray,
    offsets: np.ndarray,
    sides: tuple[_Side, _Side],
    tolerance: float,
) -> bool:
    """Only the total is visible, so try subsets too: jumps of opposite signs cancel in a total."""
    (left, right), value = sides, expand(points).value
    misses = [side.local.value - value - side.rise.sum() for side in sides]
    subset_count = 0 if len(points) == 1 else 12 if len(points) < SMALL_ARRAY_SIZE else 2
    for is_right in np.random.default_rng(0).random((subset_count, len(points))) < 0.5:
        mixed = expand(points + np.where(is_right, offsets, -offsets)).value
        misses.append(mixed - value - np.where(is_right, right.rise, left.rise).sum())
    return bool(np.max(np.abs(misses)) <= tolerance + ROUNDING_ULPS * get_epsilon() * abs(value))


def _bind_expansion(traced: TracedFunction, other_args: Sequence[object]) -> _Expand:
    dtype = get_widest_float()
    run = partial(
        compile_function(_expand, traced),
        traced,
        move_to_device(jax.tree.leaves(other_args), dtype),
    )

    def expand(point: np.ndarray, direction: np.ndarray | None = None) -> _Expansion:
        vector = get_namespace(point).ones_like(point) if direction is None else direction
        value, *arrays = run(point.astype(dtype), vector.astype(dtype))
        if get_namespace(point) is np:
            return _Expansion(float(value), *(np.asarray(array, float) for array in arrays))
        return _Expansion(float(value), *map(view_as_numpy, arrays))

    return expand


def _expand(
    traced: TracedFunction, other_leaves: list[jax.Array], point: jax.Array, direction: jax.Array
) -> list[jax.Array]:
    program = traced.program
    jaxpr, branches = inline_jaxpr(program.jaxpr), analyze_jaxpr(program).branches or ()
    types = list(map(get_type, jaxpr.invars[program.input_slices[0]]))
    layout = FlatLayout.from_pytree(types)
    atoms = [atom for equation in branches for atom in (*equation.invars, *equation.outvars)]
    run = jaxpr_as_fun(jaxpr.replace(outvars=[*jaxpr.outvars, *atoms]))

    def evaluate(point: jax.Array) -> list[jax.Array]:
        leaves = zip(jax.tree.leaves(layout.unflatten(point)), types, strict=True)
        return run(*traced.constants, *(a.astype(t.dtype) for a, t in leaves), *other_leaves)

    def compute_value(point: jax.Array) -> jax.Array:
        return jnp.mean(evaluate(point)[0]).astype(point.dtype)

    def compute_switches(point: jax.Array) -> jax.Array:
        values, switches = iter(evaluate(point)[1:]), []
        for equation in branches:
            operands = [jnp.asarray(next(values), point.dtype) for _ in equation.invars]
            switches += _compute_switches(equation, operands, next(values))
        return jnp.concatenate([switch.ravel() for switch in switches])

    # The product of a diagonal Hessian with a vector of ones is its diagonal.
    differentiate_value = jax.value_and_grad(compute_value)
    (value, slopes), (_, curvatures) = jax.jvp(differentiate_value, (point,), (direction,))
    if not branches:
        return [value, slopes, curvatures, jnp.array(jnp.inf), jnp.array(jnp.inf)]

    # Each switch depends on one element. The ratio of two directional derivatives is its index.
    switches, differentiate = jax.linearize(compute_switches, point)
    rates = differentiate(jnp.ones_like(point))
    indices = differentiate(jnp.arange(len(point), dtype=point.dtype)) / rates
    indices = jnp.round(jnp.where(rates == 0, 0, indices)).astype(int)
    roots = jnp.where(rates == 0, jnp.nan, -switches / rates)
    distances = [
        jnp.full_like(point, jnp.inf).at[indices].min(jnp.where(side >= 0, side, jnp.inf))
        for side in (-roots, roots)
    ]
    return [value, slopes, curvatures, *distances]


def _compute_switches(
    equation: JaxprEqn, operands: list[jax.Array], output: jax.Array
) -> list[jax.Array]:
    """Return the values whose signs decide which branch an equation takes."""
    if equation.primitive.name in ("reduce_max", "reduce_min"):
        return [operands[0] - jnp.expand_dims(output, equation.params["axes"])]
    if len(operands) == 1:
        return operands
    return [a - b for index, a in enumerate(operands) for b in operands[index + 1 :]]
