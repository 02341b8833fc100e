"""Make a `while_loop` give NaN in place of running for ever.

A loop that ends at a tolerance may never end at the distant parameters that a search tries, as
Kepler's equation need not for an eccentricity above 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun

from gradfit._tracing import jaxprs
from gradfit._tracing.traced_function import Program, TracedFunction


def has_while_loop(functions: object) -> bool:
    nodes = jax.tree.leaves(functions, is_leaf=_is_traced)
    return any("while" in node.program.primitive_names for node in nodes if _is_traced(node))


def limit_loops[T](functions: T, max_iterations: int) -> T:
    """Apply the limit to every `TracedFunction` in a pytree."""

    def limit_function(node: object) -> object:
        if not isinstance(node, TracedFunction) or "while" not in node.program.primitive_names:
            return node
        programs = node.program.variants
        if max_iterations not in programs:
            jaxpr = _rewrite_jaxpr(max_iterations, node.program.jaxpr)
            programs[max_iterations] = Program(
                jaxpr, node.program.input_tree, node.program.output_tree
            )
        return replace(node, program=programs[max_iterations])

    return jax.tree.map(limit_function, functions, is_leaf=_is_traced)


def _is_traced(node: object) -> bool:
    return isinstance(node, TracedFunction)


def _rewrite_jaxpr(max_iterations: int, jaxpr: Jaxpr) -> Jaxpr:
    def rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
        if jaxprs.get_library_function_name(equation):  # JAX's own loops end
            return equation
        equation = jaxprs.map_nested_jaxprs(partial(_rewrite_jaxpr, max_iterations), equation)
        if equation.primitive.name != "while":
            return equation
        return jaxprs.replace_with_call(equation, partial(_run_loop, equation, max_iterations))

    return jaxpr.replace(eqns=list(map(rewrite_equation, jaxpr.eqns)))


def _run_loop(equation: JaxprEqn, max_iterations: int, *operands: jax.Array) -> list[jax.Array]:
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def is_unfinished(carry: Sequence[jax.Array]) -> jax.Array:
        return jaxpr_as_fun(params["cond_jaxpr"])(*operands[:body_start], *carry)[0]

    def select(mask: jax.Array, first: jax.Array, second: jax.Array | float) -> jax.Array:
        """After `vmap` the condition is an array, and each of its elements ends on its own."""
        return jnp.where(mask.reshape(mask.shape + (1,) * (first.ndim - mask.ndim)), first, second)

    def should_continue(state: tuple[jax.Array, Sequence[jax.Array]]) -> jax.Array:
        return is_unfinished(state[1]).any() & (state[0] < max_iterations)

    def advance(state: tuple[jax.Array, Sequence[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        carry = jaxpr_as_fun(params["body_jaxpr"])(*operands[body_start:carry_start], *state[1])
        return state[0] + 1, list(
            map(partial(select, is_unfinished(state[1])), carry, state[1], strict=True)
        )

    first = jnp.int32(0), list(operands[carry_start:])
    carry = jax.lax.while_loop(should_continue, advance, first)[1]
    has_ended = ~is_unfinished(carry)
    return [
        select(has_ended, a, jnp.nan) if jnp.issubdtype(a.dtype, jnp.inexact) else a for a in carry
    ]
