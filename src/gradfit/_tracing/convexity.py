"""Prove convexity by the composition rules of disciplined convex programming.

Each value carries its curvature in the argument, that of its logarithm, and an interval that
contains it. The rules depend on the signs of constants and targets, so the result is not cached.
They are sufficient and not necessary: a function that they do not cover may still be convex.

Reference: Grant, Boyd and Ye (2006), "Disciplined convex programming".
"""

import math
from collections.abc import Sequence
from enum import Flag
from functools import reduce
from operator import and_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gradfit._sharding import get_namespace
from gradfit._tracing import primitives
from gradfit._tracing.inlining import interpret_jaxpr
from gradfit._tracing.jaxprs import get_shape, get_type
from gradfit._tracing.traced_function import TracedFunction


class _Curvature(Flag):
    UNKNOWN = 0
    CONVEX = 1
    CONCAVE = 2
    AFFINE = 3

    def scale(self, lower: float, upper: float) -> _Curvature:
        """Return the curvature after multiplication by a constant in this interval."""
        flipped = {CONVEX: CONCAVE, CONCAVE: CONVEX}.get(self, self)
        return self if lower >= 0 else flipped if upper <= 0 else self & flipped


UNKNOWN, CONVEX = _Curvature.UNKNOWN, _Curvature.CONVEX
CONCAVE, AFFINE = _Curvature.CONCAVE, _Curvature.AFFINE


class _Value(NamedTuple):
    curvature: _Curvature = UNKNOWN
    lower: float = -math.inf
    upper: float = math.inf
    log_curvature: _Curvature = UNKNOWN
    """That of the logarithm, for a value that is not negative."""
    has_convex_root: bool = False
    """Whether the square root is convex, as that of a sum of squares is."""
    is_constant: bool = False

    @property
    def bounds(self) -> tuple[float, float]:
        return self.lower, self.upper


def prove_convexity(traced: TracedFunction, *other_args: object) -> bool:
    """Return True if the function is proved convex in its first argument, given the others."""
    argument = traced.program.input_slices[0]
    inputs = [
        *map(_read_constant, traced.constants),
        *[_Value(AFFINE)] * (argument.stop - argument.start),
        *map(_read_constant, jax.tree.leaves(other_args)),
    ]
    with np.errstate(all="ignore"):
        outputs = interpret_jaxpr(
            traced.program.jaxpr, inputs, _apply_rule, lambda _, array: _read_constant(array)
        )
    return all(CONVEX in value.curvature for value in outputs)


def _read_constant(array: object) -> _Value:
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    if (
        is_key
        or not (values := get_namespace(array).asarray(array)).size
        or values.dtype.kind == "c"
    ):
        return _make_constant(-math.inf, math.inf)
    lower, upper = float(values.min()), float(values.max())
    return _make_constant(*((-math.inf, math.inf) if math.isnan(lower) else (lower, upper)))


def _make_constant(lower: float, upper: float) -> _Value:
    return _Value(AFFINE, lower, upper, AFFINE if lower >= 0 else UNKNOWN, lower >= 0, True)


def _apply_rule(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    value = _compute_value(equation, operands) if _has_real_arithmetic(equation) else _Value()
    lower = -math.inf if math.isnan(value.lower) else value.lower
    upper = math.inf if math.isnan(value.upper) else value.upper
    if get_type(equation.outvars[0]).dtype == np.bool_:
        lower, upper = 0, 1
    if all(operand.is_constant for operand in operands):
        value = _make_constant(lower, upper)
    else:
        # A log-convex function is convex, and so is one whose square root is convex.
        is_convex = CONVEX in value.log_curvature or value.has_convex_root
        curvature = value.curvature | (CONVEX if is_convex else UNKNOWN)
        value = value._replace(curvature=curvature, lower=lower, upper=upper, is_constant=False)
    return [value] * len(equation.outvars)


def _has_real_arithmetic(equation: JaxprEqn) -> bool:
    """Return False for complex numbers, and for integers that round or may wrap around."""
    dtype = get_type(equation.outvars[0]).dtype
    if jnp.issubdtype(dtype, jnp.integer):
        is_wide = jnp.issubdtype(dtype, jnp.signedinteger) and dtype.itemsize >= 4
        return is_wide and equation.primitive.name != "div"
    return not jnp.issubdtype(dtype, jnp.complexfloating)


def _compute_value(equation: JaxprEqn, operands: list[_Value]) -> _Value:
    name = primitives.get_operation_name(equation)
    if not operands:
        return _Value()
    first, last = operands[0], operands[-1]
    if (exponent := primitives.get_exponent(equation)) is not None:
        return _raise_to_power(first, exponent)
    if name in ("select_n", "convert_element_type", *primitives.REARRANGEMENTS):
        is_exact = name == "convert_element_type" and first.is_constant and first.lower >= 0
        if primitives.is_linear(equation, [not value.is_constant for value in operands]):
            copied = {"select_n": operands[1:], "gather": [first], "dynamic_slice": [first]}
            fill = equation.params.get("fill_value")  # for an index that is out of bounds
            fills = [] if fill is None or math.isnan(fill) else [_make_constant(fill, fill)]
            return _join([*copied.get(name, operands), *fills])
        return _Value(lower=0) if is_exact else _Value()
    match name:
        case "add" | "add_any":
            return _add(first, last)
        case "sub":
            return _add(first, _negate(last))
        case "neg":
            return _negate(first)
        case "reduce_sum" | "cumsum":
            return _sum(first)
        case "mul":
            return _multiply(first, last)
        case "dot_general" if equation.invars[0] is equation.invars[1]:
            is_norm = (
                len(get_shape(equation.invars[0]))
                == 1
                == len(equation.params["dimension_numbers"][0][0])
            )
            return _sum(_raise_to_power(first, 2)) if is_norm else _Value()
        case "dot_general":
            return _sum(_multiply(first, last))
        case "div":
            return _multiply(first, _raise_to_power(last, -1))
        case "abs":
            return _take_abs(first)
        case "max" | "reduce_max":
            return _take_max(first, last)
        case "min" | "reduce_min":
            return _negate(_take_max(_negate(first), _negate(last)))
        case "sqrt":
            return _raise_to_power(first, 0.5)
        case "hypot":
            return _raise_to_power(_add(_raise_to_power(first, 2), _raise_to_power(last, 2)), 0.5)
        case "exp":
            return _exponentiate(first)
        case "expm1":
            return _add(_exponentiate(first), _make_constant(-1, -1))
        case "cosh":
            return _add(_exponentiate(first), _exponentiate(_negate(first)))._replace(
                lower=1, upper=math.inf
            )
        case "log":
            return _take_log(first)
        case "log1p":
            return _take_log(_add(first, _make_constant(1, 1)))
        case "logaddexp":
            return _take_log(_add(_exponentiate(first), _exponentiate(last)))
        case "logistic":
            return _Value(lower=0, upper=1, log_curvature=first.curvature & CONCAVE)
        case "_logsumexp_impl" if len(operands) == len(equation.outvars) == 1:
            return _Value(first.curvature & CONVEX)
        case "log_softmax" if len(operands) == 1 and first.curvature == AFFINE:
            return _Value(CONCAVE, upper=0)
    return _Value()


def _join(values: Sequence[_Value]) -> _Value:
    return _Value(
        reduce(and_, (value.curvature for value in values)),
        min(value.lower for value in values),
        max(value.upper for value in values),
        reduce(and_, (value.log_curvature for value in values)),
        all(value.has_convex_root for value in values),
    )


def _negate(value: _Value) -> _Value:
    if value.is_constant:
        return _make_constant(-value.upper, -value.lower)
    return _Value(value.curvature.scale(-1, -1), -value.upper, -value.lower)


def _add(first: _Value, second: _Value) -> _Value:
    joined = _join([first, second])
    return joined._replace(
        lower=first.lower + second.lower,
        upper=first.upper + second.upper,
        log_curvature=joined.log_curvature & CONVEX,
    )


def _sum(value: _Value) -> _Value:
    """Sum any number of elements."""
    return value._replace(
        lower=0 if value.lower >= 0 else -math.inf,
        upper=0 if value.upper <= 0 else math.inf,
        log_curvature=value.log_curvature & CONVEX,
    )


def _multiply(first: _Value, second: _Value) -> _Value:
    products = [a * b if a and b else 0 for a in first.bounds for b in second.bounds]
    product = _Value(
        UNKNOWN, min(products), max(products), first.log_curvature & second.log_curvature
    )
    factor, other = (first, second) if first.is_constant else (second, first)
    if not factor.is_constant:
        return product
    return product._replace(
        curvature=other.curvature.scale(*factor.bounds),
        has_convex_root=other.has_convex_root and factor.lower >= 0,
    )


def _take_abs(value: _Value) -> _Value:
    return _Value(
        value.curvature.scale(*value.bounds) & CONVEX,
        max(value.lower, -value.upper, 0),
        max(-value.lower, value.upper),
    )


def _take_max(first: _Value, second: _Value) -> _Value:
    return _Value(
        first.curvature & second.curvature & CONVEX,
        max(first.lower, second.lower),
        max(first.upper, second.upper),
    )


def _exponentiate(value: _Value) -> _Value:
    lower, upper = map(float, np.exp(value.bounds))
    return _Value(value.curvature & CONVEX, lower, upper, value.curvature)


def _take_log(value: _Value) -> _Value:
    lower, upper = map(float, np.log(np.maximum(value.bounds, 0)))
    return _Value(value.log_curvature | (value.curvature & CONCAVE), lower, upper)


def _raise_to_power(base: _Value, exponent: float) -> _Value:
    is_integer = float(exponent).is_integer()
    if exponent == 1:
        return base
    if is_integer and exponent > 0 and exponent % 2 == 0 and base.lower < 0:
        base = _take_abs(base)
    if is_integer and base.lower < 0:  # an odd or a negative power of either sign
        is_negative_constant = base.is_constant and base.upper < 0 and exponent == -1
        return _make_constant(1 / base.upper, 1 / base.lower) if is_negative_constant else _Value()

    # Any other power is defined only where the base is not negative.
    lower, upper = sorted(map(float, np.maximum(base.bounds, 0.0) ** float(exponent)))
    if base.is_constant:
        return _make_constant(lower, upper)
    is_convex_base = base.curvature == AFFINE or (CONVEX in base.curvature and base.lower >= 0)
    if exponent > 1:
        curvature = CONVEX if is_convex_base else UNKNOWN
    elif exponent >= 0.5 and base.has_convex_root:
        curvature = CONVEX
    else:
        curvature = (base.curvature & CONCAVE).scale(exponent, exponent)
    log_curvature = base.log_curvature.scale(exponent, exponent)
    return _Value(curvature, lower, upper, log_curvature, exponent >= 2 and is_convex_base)
