"""Run an optimiser that cannot be traced: the gradient is compiled, and the update is not."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradfit._bounds import Bounds
from gradfit._descent import chunks
from gradfit._descent.history import GRAD_NORM
from gradfit._descent.minibatches import Minibatches
from gradfit._descent.side_effects import SideEffects
from gradfit._pytree import FlatLayout, Params
from gradfit._tracing.flat_objective import AutodiffObjective, evaluate_in_dtype

CAPACITY = 64


def generate_rows_in_python(
    objective: AutodiffObjective,
    optimizer: optax.GradientTransformationExtraArgs,
    effects: SideEffects,
    start: np.ndarray,
    step_count: int,
    tol: float | None,
    batches: Minibatches | None,
    bounds: Bounds | None,
) -> Iterator[np.ndarray]:
    """As `generate_history_rows`. The update is called exactly once for each step."""
    layout, dtype, vector = objective.layout, objective.dtype, start.astype(objective.dtype)
    convert = partial(convert_to_tree, layout, effects)
    state = optimizer.init(convert(vector))

    def run_chunk(first: int, count: int) -> tuple[np.ndarray, bool]:
        nonlocal vector, state
        rows, data = [], batches and batches.take_batches(count, CAPACITY)
        for index in range(count):
            current = objective
            if data is not None:
                current = replace(objective, data=jax.tree.map(lambda a, k=index: a[k], data))
            value, gradient = current.value_and_grad(vector)
            free = gradient if bounds is None else bounds.project_gradient(vector, gradient)
            with np.errstate(all="ignore"):
                rows.append(np.concatenate([[value, np.linalg.norm(free)], vector], dtype=dtype))
                if not np.isfinite(rows[-1]).all() or (
                    tol is not None and rows[-1][GRAD_NORM] <= tol
                ):
                    return np.array(rows), True
                if first + index == step_count:
                    break
                grads = convert(gradient.astype(dtype))
                value_fn = partial(evaluate_in_dtype, current.function, current.data, dtype)
                updates, state = optimizer.update(
                    grads, state, convert(vector), value=value, grad=grads, value_fn=value_fn
                )
                vector = (vector + flatten_updates(layout, updates)).astype(dtype)
            vector = vector if bounds is None else bounds.project(vector)
        return np.array(rows), False

    return chunks.run_in_chunks(run_chunk, step_count + 1, CAPACITY)


def convert_to_tree(layout: FlatLayout, effects: SideEffects, vector: np.ndarray) -> Params:
    """Return copies, as NumPy arrays if the optimiser can take those."""
    return jax.tree.map(
        jnp.array if effects.needs_jax_arrays else np.array, layout.unflatten(vector)
    )


def flatten_updates(layout: FlatLayout, updates: Params) -> np.ndarray:
    if tuple(map(np.shape, jax.tree.leaves(updates))) != layout.shapes:
        expected = jax.tree.map(np.shape, layout.unflatten(np.zeros(layout.size)))
        raise ValueError(
            f"the optimiser's update must return (updates, state), with updates of the shapes "
            f"{expected}, but they have {jax.tree.map(np.shape, updates)}."
        )
    return layout.flatten(updates)
