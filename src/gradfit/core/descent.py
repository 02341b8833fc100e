"""The descent loop: differentiate the objective, update the parameters, record them, repeat."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

type ObjectiveFunction = Callable[[optax.Params], jax.Array]
type Carry = tuple[State, Record, jax.Array, jax.Array]  # state, history, index, is_done


class State(NamedTuple):
    """What one step passes to the next."""

    params: optax.Params
    optimizer_state: optax.OptState


class Record(NamedTuple):
    """Where a step started. A history is a `Record` with a leading axis of steps on each leaf."""

    params: optax.Params
    loss: jax.Array
    grad_norm: jax.Array


def take_step(
    objective: ObjectiveFunction, update: optax.TransformUpdateExtraArgsFn, state: State
) -> tuple[State, Record]:
    """Compute the gradient, and let the optimiser's `update` turn it into a parameter change."""
    params, optimizer_state = state
    loss, grads = jax.value_and_grad(objective)(params)
    # Most optimisers need only the gradient. A line search also evaluates the objective.
    updates, optimizer_state = update(
        grads, optimizer_state, params, value=loss, grad=grads, value_fn=objective
    )
    next_state = State(optax.apply_updates(params, updates), optimizer_state)
    return next_state, Record(params, loss, optax.tree.norm(grads))


def run_loop(
    step: Callable[[State, jax.Array], tuple[State, Record]],
    state: State,
    step_count: int | jax.Array,
    capacity: int,
    tol: float | jax.Array = -1.0,
) -> tuple[State, Record, jax.Array]:
    """Call `step(state, index)` up to `step_count` times, and record each call.

    The loop ends early on a NaN, an infinity, or a gradient norm within `tol`. It returns the last
    state, a history with room for `capacity` records, and the number of records written.

    Under `jit` a Python loop would be unrolled. `while_loop` compiles the step once, and unlike
    `scan` it can end early and take another `step_count` without being compiled again.
    """

    def should_continue(carry: Carry) -> jax.Array:
        _, _, index, is_done = carry
        return (index < step_count) & ~is_done

    def advance(carry: Carry) -> Carry:
        state, history, index, _ = carry
        state, record = step(state, index)
        write = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        is_done = ~jnp.isfinite(record.loss + record.grad_norm) | (record.grad_norm <= tol)
        return state, jax.tree.map(write, history, record), index + 1, is_done

    scalar = jnp.zeros((), jax.tree.leaves(state.params)[0].dtype)
    empty_history = jax.tree.map(
        lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype),
        Record(state.params, scalar, scalar),
    )
    first_carry = state, empty_history, jnp.uint32(0), jnp.bool_(False)
    return jax.lax.while_loop(should_continue, advance, first_carry)[:3]


def descend(
    objective: ObjectiveFunction,
    optimizer: optax.GradientTransformation,
    params: optax.Params,
    steps: int,
) -> Record:
    """Run an optimiser from `params`, and return the history. Its row 0 is the start."""
    params = jax.tree.map(jnp.asarray, params)
    update = optax.with_extra_args_support(optimizer).update
    state = State(params, optimizer.init(params))
    # A step records where it started, so the last parameters need one step more.
    _, history, count = run_loop(
        lambda state, _: take_step(objective, update, state), state, steps + 1, steps + 1
    )
    return jax.tree.map(lambda column: column[:count], history)
