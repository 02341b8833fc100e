"""Give reverse mode to a function that has only forward mode, as one with `lax.while_loop` does.

Reverse mode cannot run a loop of unknown length backwards. But forward mode can compute the whole
Jacobian, and a product with that matrix is easy to transpose.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

type FlatFunction = Callable[..., Sequence[jax.Array]]
"""Maps arrays to a list of arrays."""


def lacks_reverse_mode(
    function: FlatFunction, types: Sequence[object], variables_slice: slice
) -> bool:
    """Return whether differentiating by the arguments in this slice works in forward mode alone."""

    def bind_others(args: Sequence[jax.Array]) -> Callable[[list[jax.Array]], object]:
        before, after = args[: variables_slice.start], args[variables_slice.stop :]
        return lambda variables: function(*before, *variables, *after)

    def pull_back(*args: jax.Array) -> object:
        outputs, transposed = jax.vjp(bind_others(args), list(args[variables_slice]))
        return transposed(outputs)

    try:
        jax.eval_shape(pull_back, *types)
    except ValueError as error:
        return "Reverse-mode differentiation does not work" in str(error)
    except NotImplementedError as error:
        return "ranspose rule" in str(error)
    except TypeError:
        pass  # it has integer outputs, or fails in a way that its real use will report
    return False


def add_reverse_mode(function: FlatFunction) -> FlatFunction:
    """Return the same function, differentiable in both modes and to any order."""
    wrapped = jax.custom_jvp(lambda *args: list(function(*args)))

    def push_forward(
        args: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        indices = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        outputs = wrapped(*args)
        floats = [
            k for k, output in enumerate(outputs) if jnp.issubdtype(output.dtype, jnp.inexact)
        ]

        def select_floats(*args: jax.Array) -> list[jax.Array]:
            return [output for k, output in enumerate(function(*args)) if k in floats]

        def compute_jacobians(*args: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(jax.jacfwd(select_floats, indices)(*args))

        jacobians = iter(add_reverse_mode(compute_jacobians)(*args))
        results = [cast("jax.Array", zero_from_primal(output)) for output in outputs]
        for k in floats:
            terms = (jnp.tensordot(next(jacobians), tangents[i], tangents[i].ndim) for i in indices)
            results[k] = sum(terms, jnp.zeros_like(outputs[k])).astype(outputs[k].dtype)
        return outputs, results

    wrapped.defjvp(push_forward, symbolic_zeros=True)
    return wrapped
