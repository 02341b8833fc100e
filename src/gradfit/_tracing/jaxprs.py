"""Inspect a jaxpr, and compute a key that is equal for jaxprs that compute the same thing."""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import cast
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

type Atom = Var | Literal

_JAX_DIRECTORY = str(Path(jax.__file__).parent / "_src")
# Keyed by the derivative order, since a custom_jvp rule usually calls its own function again.
_nested_keys: dict[int, WeakKeyDictionary[Jaxpr, Hashable]] = {
    order: WeakKeyDictionary() for order in range(3)
}


def get_type(atom: Atom) -> ShapedArray:
    return cast("ShapedArray", atom.aval)


def get_shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # a token has no shape


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation, those of nested jaxprs included."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in jaxprs_in_params(equation.params):
            yield from iterate_equations(nested)


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """Return the body of an equation that only calls a function, as `jit` does."""
    if equation.primitive.name in ("jit", "remat2"):
        return equation.params["jaxpr"]
    return equation.params.get("call_jaxpr")


def get_library_function_name(equation: JaxprEqn) -> str | None:
    """Return the name of the function that an equation calls, if JAX itself defines it."""
    body = get_called_jaxpr(equation)
    if body is None or not _is_defined_by_jax(body.debug_info):
        return None
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params.get("bwd")
    return body.debug_info.func_name if not rule or _is_defined_by_jax(rule.debug_info) else None


def map_nested_jaxprs(function: Callable[[Jaxpr], Jaxpr], equation: JaxprEqn) -> JaxprEqn:
    """Return the equation with `function` applied to each jaxpr among its parameters."""

    def map_leaf(leaf: object) -> object:
        return function(leaf) if isinstance(leaf, Jaxpr) else leaf

    params = {
        name: jax.tree.map(map_leaf, value) if any(jaxprs_in_params({name: value})) else value
        for name, value in equation.params.items()
    }
    return equation.replace(params=params)


def replace_with_call(equation: JaxprEqn, function: Callable[..., object]) -> JaxprEqn:
    """Return an equation that computes the same variables by calling `function`."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*map(get_type, equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def copy_nested_constants(jaxpr: Jaxpr) -> Jaxpr:
    """Copy the NumPy arrays that an inner `jit` closes over, since the user may edit them."""
    equations = [
        map_nested_jaxprs(copy_nested_constants, equation)
        if any(map(_has_numpy_constant, jaxprs_in_params(equation.params)))
        else equation
        for equation in jaxpr.eqns
    ]
    constants = [c.copy() if isinstance(c, np.ndarray) else c for c in jaxpr.consts]
    return jaxpr.replace(eqns=equations, consts=constants)


def compute_jaxpr_key(jaxpr: Jaxpr, derivative_order: int = 2) -> Hashable:
    """Return a hashable form of the operations, and of custom_jvp rules up to this order."""
    indices: dict[Var, int] = {}

    def compute_atom_key(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return compute_array_key(np.asarray(atom.val, get_type(atom).dtype))
        return indices.setdefault(atom, len(indices))

    inputs = tuple((compute_atom_key(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (
            equation.primitive,
            tuple(map(compute_atom_key, (*equation.invars, *equation.outvars))),
            compute_params_key(equation, derivative_order),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equations, tuple(map(compute_atom_key, jaxpr.outvars))


def compute_params_key(equation: JaxprEqn, derivative_order: int = 2) -> Hashable:
    """Return a hashable form of an equation's static parameters."""
    params, name = equation.params, equation.primitive.name
    if name not in ("custom_jvp_call", "custom_vjp_call"):
        return _compute_value_key(tuple(params.items()), derivative_order)
    # The rules are new objects at every trace, so they are keyed by what they compute.
    key = _compute_value_key(params["call_jaxpr"], derivative_order)
    if name == "custom_vjp_call" or not derivative_order:
        return key  # a TracedFunction holds the pullback of a custom_vjp
    rule = params["jvp_jaxpr_fun"]
    if get_library_function_name(equation) and rule.debug_info.func_name != "jvp":
        return key, rule.debug_info.func_src_info  # "jvp" is any rule made by defjvps
    is_zero = [False] * (len(equation.invars) - params["num_consts"])
    rule_jaxpr, rule_constants, _ = rule.call_wrapped(*is_zero)
    return (
        key,
        _compute_value_key(rule_jaxpr, derivative_order - 1),
        tuple(map(compute_array_key, rule_constants)),
    )


def compute_array_key(array: np.ndarray | jax.Array) -> Hashable:
    """Return a hashable form of an array's values."""
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def _compute_value_key(value: object, derivative_order: int) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(_compute_value_key(item, derivative_order) for item in value)
    if isinstance(value, Jaxpr):
        keys = _nested_keys[derivative_order]
        if value not in keys:
            constants = tuple(map(compute_array_key, value.consts))
            keys[value] = compute_jaxpr_key(value, derivative_order), constants
        return keys[value]
    return compute_array_key(value) if isinstance(value, np.ndarray) else value


def _has_numpy_constant(jaxpr: Jaxpr) -> bool:
    nested = (inner for equation in jaxpr.eqns for inner in jaxprs_in_params(equation.params))
    return any(isinstance(c, np.ndarray) for c in jaxpr.consts) or any(
        map(_has_numpy_constant, nested)
    )


def _is_defined_by_jax(debug_info: DebugInfo) -> bool:
    return (debug_info.func_filename or "").startswith(_JAX_DIRECTORY)
