"""Evaluate a derivative with 0 × ∞ = 0, where autodiff alone gives NaN.

The chain rule multiplies factors. For (dose / k)ʰ at a dose of 0, the power's factor is infinite
and that of dose / k is zero. The row does not depend on k, so its derivative is 0 and not NaN. The
same holds for the unused branch of a `where`, and for 1 / (1 + exp(z)) once exp overflows.

The rule is wrong only at an isolated point, such as p = 0 for sqrt(p)². The convergence check
compares values along every direction without curvature, so it does not accept such a point.
"""

from collections.abc import Callable
from functools import cache, partial, wraps

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun

from gradfit._tracing.jaxprs import get_type, map_nested_jaxprs, replace_with_call

type _Operation = Callable[[jax.Array, jax.Array], jax.Array]


@cache
def with_absorbing_zeros[**P, T](derivative: Callable[P, T]) -> Callable[P, T]:
    """Return the function with its products and quotients replaced. It must run under `jit`."""

    @wraps(derivative)
    def evaluate(*args: P.args, **kwargs: P.kwargs) -> T:
        jaxpr, output = jax.make_jaxpr(lambda: derivative(*args, **kwargs), return_shape=True)()
        return jax.tree.structure(output).unflatten(jaxpr_as_fun(_rewrite_jaxpr(jaxpr))())

    return evaluate


def _rewrite_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(eqns=list(map(_rewrite_equation, jaxpr.eqns)))


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    rule = _RULES.get(equation.primitive.name)
    if rule is None or not jnp.issubdtype(get_type(equation.outvars[0]).dtype, jnp.inexact):
        return map_nested_jaxprs(_rewrite_jaxpr, equation)
    operation = partial(equation.primitive.bind, **equation.params)
    return replace_with_call(equation, partial(rule, operation))


def _multiply(operation: _Operation, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where((first == 0) | (second == 0), 0, operation(first, second))


def _divide(operation: _Operation, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where((first == 0) | jnp.isinf(second), 0, operation(first, second))


def _contract(operation: _Operation, first: jax.Array, second: jax.Array) -> jax.Array:
    """A sum of products is NaN only if a factor that is not finite meets one that is not zero."""

    def count_pairs(left: jax.Array, right: jax.Array) -> jax.Array:
        return operation(left.astype(first.dtype), right.astype(second.dtype))

    finite = operation(*(jnp.where(jnp.isfinite(a), a, 0) for a in (first, second)))
    count = count_pairs(~jnp.isfinite(first), second != 0)
    return jnp.where(count + count_pairs(first != 0, ~jnp.isfinite(second)) == 0, finite, jnp.nan)


_RULES = {"mul": _multiply, "div": _divide, "dot_general": _contract}
