"""What each primitive does to its operands: the rules that the analyses share.

A primitive that is in none of these tables is unknown, and no property is proved through it.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from gradfit._tracing.jaxprs import (
    get_called_jaxpr,
    get_library_function_name,
    get_shape,
    get_type,
    iterate_equations,
)

# JAX's functions that are analysed as primitives: their bodies branch only to avoid overflow.
SMOOTH_LIBRARY_FUNCTIONS = {"logaddexp", "hypot", "_logsumexp_impl", "log_softmax"}
LIBRARY_FUNCTIONS = {*SMOOTH_LIBRARY_FUNCTIONS, "_interp"}
_REQUIRED_PRIMITIVES = {"logaddexp": "log1p", "hypot": "sqrt"}  # their pullbacks lack these

COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
SMOOTH_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "sqrt", "rsqrt", "cbrt", "pow"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "polygamma", "igamma", "igammac"),
    *("integer_pow", "square", "one_minus_square", "div", "polynomial", "logaddexp", "hypot"),
}
_COMPLEX_PARTS = {"real", "imag", "conj", "complex"}
ELEMENTWISE = {
    *_COMPLEX_PARTS,
    *SMOOTH_FUNCTIONS,
    *COMPARISONS,
    *("add", "add_any", "sub", "neg", "mul", "fma", "fmuladd", "abs", "sign", "max", "min"),
    *("clamp", "select_n", "floor", "ceil", "round", "rem", "atan2", "is_finite", "and", "or"),
    *("not", "xor", "convert_element_type", "reduce_precision", "nextafter", "bessel_i0e"),
}
REARRANGEMENTS = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "concatenate"),
    *("stack", "unstack", "split", "tile", "pad", "gather", "dynamic_slice"),
    *("dynamic_update_slice", "scatter"),
}
"""Each output element is a copy of one input element."""
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
REDUCTIONS = {
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("argmax", "argmin"),
}
_CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_SUMS = {
    "add",
    "add_any",
    "sub",
    "neg",
    "reduce_sum",
    "cumsum",
    "reduce_window_sum",
    "fft",
    *_COMPLEX_PARTS,
}

# For these primitives, the operands that must be constant for the rest to enter linearly.
_CONSTANT_OPERANDS = {
    "div": slice(1, None),
    "gather": slice(1, None),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
    "select_n": slice(1),
    "polynomial": slice(1),
    "triangular_solve": slice(1),
}


def get_operation_name(equation: JaxprEqn) -> str:
    """Return the primitive's name, or that of a library function that is analysed as one."""
    name = get_library_function_name(equation)
    if name and name in LIBRARY_FUNCTIONS and _is_untransformed(equation, name):
        return name
    return equation.primitive.name


def get_exponent(equation: JaxprEqn) -> float | None:
    """Return the exponent of a power, if it is known."""
    name = equation.primitive.name
    if name == "pow" and isinstance(exponent := equation.invars[1], Literal):
        return float(exponent.val)
    return {"square": 2, "integer_pow": equation.params.get("y")}.get(name)


def is_linear(equation: JaxprEqn, is_variable: Sequence[bool]) -> bool:
    """Return whether the outputs are affine in the operands marked by `is_variable`."""
    name = get_operation_name(equation)
    if name in _CONSTANT_OPERANDS:
        applies_function = name == "scatter" and equation.params["update_jaxpr"] is not None
        return not applies_function and not any(is_variable[_CONSTANT_OPERANDS[name]])
    if name == "_interp":  # the operands are x, xp, fp, and then any of left, right and period
        return not any((*is_variable[:2], *is_variable[3:]))
    if name in PRODUCTS or name in ("fma", "fmuladd"):
        return sum(is_variable[:2]) <= 1
    if name == "convert_element_type":  # a narrower type rounds
        source, target = get_type(equation.invars[0]).dtype, equation.params["new_dtype"]
        return bool(jnp.issubdtype(target, jnp.inexact)) and _get_bits(target) >= _get_bits(source)
    return name in _SUMS or name in REARRANGEMENTS


def map_axis(equation: JaxprEqn, operand_index: int, axis: int) -> int | None:
    """Follow one axis of an operand through an equation.

    Returns the output axis whose i-th slice reads only the i-th slice along `axis`. A negative
    number means that the axis is summed over, and is the same for two axes that a product
    contracts with each other. None means that the slices may be mixed in any other way.
    """
    name, params = get_operation_name(equation), equation.params
    shape, output_shape = get_shape(equation.invars[operand_index]), get_shape(equation.outvars[0])
    if name in ELEMENTWISE or (name == "_interp" and operand_index == 0):
        return axis + len(output_shape) - len(shape)
    if name in REDUCTIONS or name in ("squeeze", "unstack"):
        removed = params.get("axes", params.get("dimensions", [params.get("axis")]))
        if axis in removed:
            return -1 if name == "reduce_sum" else None
        return axis - sum(other < axis for other in removed)
    match name:
        case "broadcast_in_dim":
            return int(params["broadcast_dimensions"][axis])
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "stack":
            return axis + (axis >= params["axis"])
        case "reshape" if params["dimensions"] is None:
            return _map_reshaped_axis(shape, output_shape, axis)
        case "dot_general":
            return _map_product_axis(equation, operand_index, axis)
        case "gather":
            return _map_gathered_axis(equation, operand_index, axis)
        case "slice" | "dynamic_slice" | "concatenate" | "split" | "tile":
            is_unchanged = all(get_shape(var)[axis] == shape[axis] for var in equation.outvars)
        case "pad":
            is_unchanged = not any(params["padding_config"][axis])
        case "rev":
            is_unchanged = axis not in params["dimensions"]
        case "sort":
            is_unchanged = axis != params["dimension"]
        case _:
            is_unchanged = name in _CUMULATIVE and axis != params["axis"]
    return axis if is_unchanged else None


def _get_bits(dtype: np.dtype) -> int:
    """Return the width of a number, or of each part of a complex one."""
    return dtype.itemsize * (4 if dtype.kind == "c" else 8)


def _is_untransformed(equation: JaxprEqn, name: str) -> bool:
    """Return False if `vmap` or `grad` may have changed the function, which keeps its name."""
    shapes, output_shape = list(map(get_shape, equation.invars)), get_shape(equation.outvars[0])
    if len(equation.outvars) > 1:
        return False
    if name == "_interp":
        return len(shapes[1]) == len(shapes[2]) == 1 and shapes[0] == output_shape
    if name not in _REQUIRED_PRIMITIVES:
        return len(shapes) == 1
    body = get_called_jaxpr(equation)
    names = {e.primitive.name for e in iterate_equations(body)} if body else set()
    return (
        len(shapes) == 2
        and all(len(shape) == len(output_shape) or math.prod(shape) == 1 for shape in shapes)
        and _REQUIRED_PRIMITIVES[name] in names
        and "transpose" not in names
    )


def _map_reshaped_axis(shape: Sequence[int], new_shape: Sequence[int], axis: int) -> int | None:
    for new_axis, size in enumerate(new_shape):
        if size == shape[axis] and math.prod(new_shape[:new_axis]) == math.prod(shape[:axis]):
            return new_axis
    return None


def _map_product_axis(equation: JaxprEqn, operand_index: int, axis: int) -> int:
    """The output of dot_general has the batch axes, then each operand's free axes."""
    contracted, batch = equation.params["dimension_numbers"]
    if axis in contracted[operand_index]:
        return -1 - list(contracted[operand_index]).index(axis)
    if axis in batch[operand_index]:
        return list(batch[operand_index]).index(axis)
    free_axes = [
        (index, other)
        for index, operand in enumerate(equation.invars)
        for other in range(len(get_shape(operand)))
        if other not in (*contracted[index], *batch[index])
    ]
    return len(batch[0]) + free_axes.index((operand_index, axis))


def _map_gathered_axis(equation: JaxprEqn, operand_index: int, axis: int) -> int | None:
    """The output of gather has the slices' axes at `offset_dims`, and the indices' elsewhere."""
    numbers, shape = equation.params["dimension_numbers"], get_shape(equation.invars[0])
    output_axes = range(len(get_shape(equation.outvars[0])))
    index_axes = [other for other in output_axes if other not in numbers.offset_dims]
    if operand_index == 1:
        return index_axes[axis] if axis < len(index_axes) else None
    if axis in numbers.operand_batching_dims:
        pair = numbers.operand_batching_dims.index(axis)
        return index_axes[numbers.start_indices_batching_dims[pair]]
    if axis in numbers.start_index_map or equation.params["slice_sizes"][axis] != shape[axis]:
        return None
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return numbers.offset_dims[axis - sum(other < axis for other in dropped)]
