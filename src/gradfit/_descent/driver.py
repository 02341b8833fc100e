"""Compile the core's step and loop for one optimiser and objective, and run them in chunks."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import jax
import numpy as np
import optax

from gradfit._bounds import Bounds
from gradfit._descent import chunks, optimizers
from gradfit._descent.history import GRAD_NORM, pack_rows
from gradfit._descent.minibatches import Minibatches
from gradfit._descent.projection import restrict_to_bounds, take_projected_step
from gradfit._descent.python_loop import generate_rows_in_python
from gradfit._descent.side_effects import inspect_optimizer
from gradfit._pytree import FlatLayout, Params
from gradfit._tracing.flat_objective import AutodiffObjective, PytreeFunction, evaluate_in_dtype
from gradfit._tracing.traced_function import TracedFunction, trace
from gradfit.core.descent import Record, State, run_loop, take_step


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["function", "data", "bounds"],
    meta_fields=["dtype"],
)
@dataclass(frozen=True)
class _BoundObjective:
    """A function of the parameters alone. It is a pytree, so a traced optimiser can take it."""

    function: PytreeFunction
    data: object
    dtype: np.dtype
    bounds: Bounds | None = None
    """For a line search, which must not leave them."""

    def __call__(self, params: Params) -> jax.Array:
        if self.bounds is not None:
            params = restrict_to_bounds(params, self.bounds)
        return evaluate_in_dtype(self.function, self.data, self.dtype, params)


def generate_history_rows(
    objective: AutodiffObjective,
    optimizer: optax.GradientTransformationExtraArgs,
    start: np.ndarray,
    step_count: int,
    tol: float | None = None,
    batches: Minibatches | None = None,
    bounds: Bounds | None = None,
) -> Iterator[np.ndarray]:
    """Yield chunks that hold a row for the start and for every step after it.

    They end early on a row that is not finite, or whose gradient norm is within `tol`. With
    `batches`, a row's loss and gradient are those of its batch.
    """
    layout, dtype = objective.layout, objective.dtype
    params = jax.device_put(layout.unflatten(start.astype(dtype)))
    effects, compiled = inspect_optimizer(optimizer), None
    if not (effects.keeps_state or effects.edits_in_place):
        bound = _BoundObjective(objective.function, objective.data, dtype, bounds)
        # NumPy or a Python branch fails to trace. Any real error recurs in the Python loop.
        with suppress(Exception) if effects.has_user_code else nullcontext():
            compiled = _trace_optimizer(optimizer, params, bound)
    if compiled is None:
        arguments = start, step_count, tol, batches, bounds
        return generate_rows_in_python(objective, optimizer, effects, *arguments)
    update, state = compiled
    capacity = chunks.compute_capacity(layout.size + (batches.values_per_batch if batches else 0))
    limit = np.array(-1 if tol is None else tol, dtype)
    run = partial(_run_chunk, layout, capacity, batches is not None, objective.function, update)

    def run_chunk(_start: int, count: int) -> tuple[np.ndarray, bool]:
        nonlocal state
        data = batches.take_batches(count, capacity) if batches else objective.data
        state, buffer, row_count = run(state, data, count, limit, bounds)
        rows = np.asarray(buffer)[: int(row_count)]
        is_done = not np.isfinite(rows[-1]).all() or rows[-1, GRAD_NORM] <= limit
        return rows, is_done

    # A step records where it started, so the last parameters need one step more.
    return chunks.run_in_chunks(run_chunk, step_count + 1, capacity)


def _trace_optimizer(
    optimizer: optax.GradientTransformationExtraArgs, params: Params, objective: _BoundObjective
) -> tuple[TracedFunction, State]:
    """Return the optimiser's update as it is now, and the first state with that update's dtypes."""
    optimizer_state = optimizers.limit_precision(optimizer.init(params), objective.dtype)

    def update(
        grads: Params,
        optimizer_state: optax.OptState,
        params: Params,
        extra_args: dict[str, object],
    ) -> tuple[Params, optax.OptState]:
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params, **extra_args)
        return updates, optimizers.limit_precision(optimizer_state, objective.dtype)

    extra_args = {"value": np.zeros((), objective.dtype), "grad": params, "value_fn": objective}
    traced = trace(update, params, optimizer_state, params, extra_args)
    if jax.tree.map(np.shape, traced.output) != jax.tree.map(np.shape, (params, optimizer_state)):
        raise TypeError(
            "the optimiser's update must return updates with the shapes of the parameters, and a "
            "state with the shapes of the one that it was given."
        )
    leaves, structure = jax.tree.flatten(optimizer_state)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(traced.output[1])]
    if dtypes != [leaf.dtype for leaf in leaves]:
        # Some optimisers start a statistic in a narrow dtype, and widen it at the first update.
        optimizer_state = structure.unflatten(
            a.astype(t) for a, t in zip(leaves, dtypes, strict=True)
        )
        traced = trace(update, params, optimizer_state, params, extra_args)
    return traced, State(params, optimizer_state)


@partial(jax.jit, static_argnames=("layout", "capacity", "is_batched"))
def _run_chunk(
    layout: FlatLayout,
    capacity: int,
    is_batched: bool,
    function: PytreeFunction,
    traced_update: TracedFunction,
    state: State,
    data: object,
    step_count: int,
    tol: jax.Array,
    bounds: Bounds | None,
) -> tuple[State, jax.Array, jax.Array]:
    def update(
        updates: Params, state: optax.OptState, params: Params | None = None, **extra_args: object
    ) -> tuple[Params, optax.OptState]:
        extra_args["value_fn"] = replace(
            cast("_BoundObjective", extra_args["value_fn"]), bounds=bounds
        )
        return traced_update(updates, state, params, extra_args)

    def step(state: State, index: jax.Array) -> tuple[State, Record]:
        rows = jax.tree.map(lambda batches: batches[index], data) if is_batched else data
        objective = _BoundObjective(function, rows, tol.dtype)
        if bounds is None:
            return take_step(objective, update, state)
        return take_projected_step(objective, update, state, bounds)

    state, history, row_count = run_loop(step, state, step_count, capacity, tol)
    return state, pack_rows(history, layout), row_count
