"""Find the operation at which a function's value or gradient stops being finite."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from gradfit._formatting import format_list, format_number
from gradfit._tracing import jaxprs
from gradfit._tracing.primitives import SMOOTH_FUNCTIONS

_OVERFLOWING = {"exp", "exp2", "expm1", "sinh", "cosh", "mul", "square"}
_OPERAND_NAMES = {"pow": ("base", 0), "div": ("divisor", 1)}
_SAFE_INPUTS = {"acos": 0, "asin": 0, "atanh": 0, "log1p": 0, "acosh": 2}


class NonFiniteOperation(NamedTuple):
    """An operation whose output, or else whose derivative, is not finite at finite inputs."""

    name: str
    is_nan: bool
    operand: float
    """The value that causes it, at the first such element."""
    is_affected: np.ndarray
    """For each element of the output."""
    is_derivative: bool
    caller: str | None
    """The function of JAX's that it is part of, such as norm."""

    @property
    def is_overflow(self) -> bool:
        can_overflow = self.name in _OVERFLOWING or (self.name == "pow" and self.operand != 0)
        return can_overflow and not (self.is_nan or self.is_derivative)

    def describe(self, is_row_used: np.ndarray | None = None) -> str:
        """Return a phrase such as "pow has base 0 at rows 0 and 1"."""
        value, location = format_number(self.operand + 0.0, 4), ""
        if is_row_used is not None and self.is_affected.shape[:1] == is_row_used.shape:
            is_affected = self.is_affected.reshape(len(is_row_used), -1).any(axis=1)
            rows = list(map(str, np.flatnonzero(is_affected & is_row_used)))
            location = f" at row{'s' * (len(rows) > 1)} {format_list(rows, 5)}" * bool(rows)
        if self.is_overflow:
            return f"{self.name} overflows{location}, with an argument of {value}"
        if self.caller == "norm":
            return f"norm is {value}{location}"
        operand_name = _OPERAND_NAMES.get(self.name, ("argument",))[0]
        return f"{self.name} has {operand_name} {value}{location}"


def find_nonfinite_operation(
    function: Callable[..., object], *args: object
) -> NonFiniteOperation | None:
    """Evaluate a traced function, and return the first operation whose output is not finite."""
    return next((found for found in _search(function, args) if not found.is_derivative), None)


def list_operation_names(function: Callable[..., object], *args: object) -> set[str]:
    """Return the primitives that a traced function uses, and the JAX functions that it calls."""
    equations = list(jaxprs.iterate_equations(jax.make_jaxpr(lambda *a: function(*a))(*args)))
    called = {name.lstrip("_") for e in equations if (name := jaxprs.get_library_function_name(e))}
    return called | {equation.primitive.name for equation in equations}


def describe_nan_gradient(
    function: Callable[..., object], *args: object, is_row_used: np.ndarray | None = None
) -> str:
    """Return the cause and the remedy, for a finite function whose gradient is not finite.

    The gradient is by the first argument. With `is_row_used`, a mask of the data's rows, it names
    the rows at fault.
    """
    candidates = list(_search(function, args))
    if not candidates:
        return (
            "No single operation is singular there, so look for an infinite constant, a derivative "
            "that overflows, or a derivative rule of your own that fails."
        )
    found = candidates[0]
    has_where = "where" in list_operation_names(function, *args)
    cause, rewrite = found.describe(is_row_used), _format_safe_rewrite(found, has_where)
    if found.is_overflow:
        return (
            f"{cause}. The result is still finite, but its derivative is 0 × ∞. Choose an init "
            f"that keeps the argument moderate, or cap it: {rewrite}."
        )
    if found.is_derivative:
        remedy = f"Keep that value out of it: {rewrite}."
        if found.name == "sqrt" and found.is_affected.size == 1:
            remedy = (
                "Leave out a root around the whole objective, which keeps the same minimum. Smooth "
                "any other, as in jnp.sqrt(jnp.sum(r**2) + 1e-12)."
            )
        return f"{cause}. Its derivative is infinite there, and 0 × ∞ is NaN. {remedy}"
    outcome = "NaN" if found.is_nan else "infinity"
    if has_where:
        return (
            f"{cause}, and gives {outcome} in a part whose value is not used, such as the other "
            "branch of a where. That part is still differentiated, and 0 × NaN is NaN. Add a "
            f"second where that gives the branch a safe input: {rewrite}."
        )
    return (
        f"{cause}, and gives {outcome}. The result is still finite, but its derivative is 0 × ∞. "
        f"Keep that value out of it: {rewrite}."
    )


def _format_safe_rewrite(found: NonFiniteOperation, has_where: bool) -> str:
    name = found.name
    if found.is_overflow:
        is_exponential = name.startswith(("exp", "sinh", "cosh"))
        return (
            f"jnp.{name}(jnp.clip(z, -80, 80))" if is_exponential else "jnp.clip(z, -limit, limit)"
        )
    if not (found.is_derivative or has_where):  # the infinity itself must not be computed
        return (
            "jnp.where(is_regular, f(jnp.where(is_regular, x, 1)), limit), for the whole function "
            "f and its limit at the other rows"
        )
    if name == "pow":
        return "jnp.where(base > 0, jnp.where(base > 0, base, 1) ** exponent, " + (
            "0)" if found.is_derivative else "other)"
        )
    if name == "div":
        return "jnp.where(d != 0, n / jnp.where(d != 0, d, 1), other)"
    if found.caller == "norm":
        return "jnp.sqrt(jnp.sum(r**2, axis=-1) + 1e-12)"
    condition, safe_input = (
        ("is_valid", _SAFE_INPUTS[name])
        if name in _SAFE_INPUTS
        else ("z != 0" if name == "cbrt" else "z > 0", 1)
    )
    function = f"jnp.{name}" if hasattr(jnp, name) else f"jax.lax.{name}"
    return f"jnp.where({condition}, {function}(jnp.where({condition}, z, {safe_input})), other)"


def _search(
    function: Callable[..., object], args: Sequence[object]
) -> Iterator[NonFiniteOperation]:
    """Yield the operations that depend on the first argument, and last those that do not."""
    inputs, variable_count = jax.tree.leaves(args), len(jax.tree.leaves(args[0]))
    jaxpr = jax.make_jaxpr(lambda *a: function(*a))(*args)
    found = list(
        _search_jaxpr(jaxpr, inputs, [k < variable_count for k in range(len(inputs))], None)
    )
    return (operation for _, operation in sorted(found, key=lambda pair: not pair[0]))


def _search_jaxpr(
    jaxpr: Jaxpr, inputs: Sequence[jax.Array], is_variable: Sequence[bool], caller: str | None
) -> Iterator[tuple[bool, NonFiniteOperation]]:
    intermediates = [var for equation in jaxpr.eqns for var in equation.outvars]
    computed = jaxpr_as_fun(jaxpr.replace(outvars=intermediates))(*inputs)
    variables = [*jaxpr.constvars, *jaxpr.invars, *intermediates]
    values: dict[Var, jax.Array] = dict(
        zip(variables, [*jaxpr.consts, *inputs, *computed], strict=True)
    )
    dependent = {var for var, flag in zip(jaxpr.invars, is_variable, strict=True) if flag}
    for equation in jaxpr.eqns:
        operands = [a.val if isinstance(a, Literal) else values[a] for a in equation.invars]
        flags = [isinstance(atom, Var) and atom in dependent for atom in equation.invars]
        dependent.update(equation.outvars if any(flags) else ())
        if equation.primitive.name == "jit":
            name = jaxprs.get_library_function_name(equation)
            yield from _search_jaxpr(equation.params["jaxpr"], operands, flags, caller or name)
        elif found := _examine_equation(equation, operands, flags, values, caller):
            yield any(flags), found


def _examine_equation(
    equation: JaxprEqn,
    operands: Sequence[jax.Array],
    is_variable: Sequence[bool],
    values: dict[Var, jax.Array],
    caller: str | None,
) -> NonFiniteOperation | None:
    name, floats = equation.primitive.name, [np.asarray(a) for a in operands if _is_float(a)]
    outputs = [np.asarray(values[var]) for var in equation.outvars if _is_float(values[var])]
    if not (floats and outputs) or not all(np.isfinite(a).all() for a in floats):
        return None
    output = next((a for a in outputs if not np.isfinite(a).all()), None)
    if (is_derivative := output is None) and (name in SMOOTH_FUNCTIONS or name == "atan2"):
        output = _sum_derivatives(equation, operands, is_variable)
    if output is None or np.isfinite(output).all():
        return None
    name, is_affected = name.removeprefix("integer_"), ~np.isfinite(output)
    operand = floats[min(_OPERAND_NAMES.get(name, ("", 0))[1], len(floats) - 1)]
    value = operand[is_affected].flat[0] if operand.shape == output.shape else operand.flat[0]
    is_nan = bool(np.isnan(output).any())
    return NonFiniteOperation(name, is_nan, float(value), is_affected, is_derivative, caller)


def _sum_derivatives(
    equation: JaxprEqn, operands: Sequence[jax.Array], is_variable: Sequence[bool]
) -> np.ndarray:
    """Return an elementwise operation's derivatives by its variable operands, added up."""

    def apply(index: int, operand: jax.Array) -> jax.Array:
        arguments = [*operands[:index], operand, *operands[index + 1 :]]
        return cast("jax.Array", equation.primitive.bind(*arguments, **equation.params))

    total = np.zeros(jaxprs.get_shape(equation.outvars[0]))
    for index, operand in enumerate(map(jnp.asarray, operands)):
        if is_variable[index] and _is_float(operand):
            total += np.abs(jax.jvp(partial(apply, index), [operand], [jnp.ones_like(operand)])[1])
    return total


def _is_float(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.floating))
