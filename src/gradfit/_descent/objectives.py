"""The objective as a run sees it: in its coordinates and its dtype, and possibly compressed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from gradfit._bounds import Bounds
from gradfit._descent import chunks, compression
from gradfit._descent.history import pack_rows
from gradfit._descent.standardization import (
    get_transform,
    transform_bounds,
    transform_data,
    transform_objective,
)
from gradfit._dtypes import get_widest_float, move_to_device, promote_dtypes
from gradfit._pytree import FlatLayout
from gradfit._scope import cache_during_call
from gradfit._solvers.objectives import get_autodiff_objective
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import AutodiffObjective, PytreeFunction, evaluate_in_dtype
from gradfit.core.descent import Record

MAX_EVALUATION_CHUNK_ROWS = 256


def select_objective(
    traced: TracedProblem, standardize: bool, dtype: np.dtype, pass_count: int
) -> AutodiffObjective:
    """Return the whole objective, compressed if it will be evaluated often enough."""
    if compression.should_compress(traced, pass_count) and (
        compressed := _get_compressed_objective(traced, standardize, dtype)
    ):
        return compressed
    return get_transformed_objective(traced, standardize, dtype)


def is_compressed(objective: AutodiffObjective) -> bool:
    return isinstance(objective.data, compression.CompressedRows)


@cache_during_call
def get_transformed_objective(
    traced: TracedProblem, standardize: bool, dtype: np.dtype
) -> AutodiffObjective:
    """Return the user's own objective, as a function of a run's coordinates."""
    if not standardize and dtype == get_widest_float():
        return get_autodiff_objective(traced)
    transform = get_transform(traced, standardize)
    function = transform_objective(traced.get_objective(dtype), transform, traced.layout)
    data = move_to_device(transform_data(traced.data, transform), dtype)
    return AutodiffObjective(function, data, traced.layout, dtype, repairs_derivatives=True)


def evaluate_path(traced: TracedProblem, vectors: np.ndarray) -> np.ndarray:
    """Return the history rows for flat parameters in the user's units."""
    dtype = promote_dtypes(vectors.dtype, traced.problem.dtype)
    objective = select_objective(traced, False, dtype, len(vectors))
    return evaluate_rows(objective, transform_bounds(traced, False, dtype), vectors)


def evaluate_rows(
    objective: AutodiffObjective, bounds: Bounds | None, vectors: np.ndarray
) -> np.ndarray:
    """Return the history rows for these flat coordinates."""
    size = objective.layout.size
    if not len(vectors):
        return np.empty((0, 2 + size), objective.dtype)
    capacity = min(MAX_EVALUATION_CHUNK_ROWS, chunks.compute_capacity(size))
    run = objective.compile(_evaluate_chunk)

    def run_chunk(start: int, count: int) -> tuple[np.ndarray, bool]:
        padded = np.zeros((capacity, size), objective.dtype)
        padded[:count] = vectors[start : start + count]
        return np.asarray(run(padded, count, bounds))[:count], False

    return np.concatenate(list(chunks.run_in_chunks(run_chunk, len(vectors), capacity)))


@cache_during_call
def _get_compressed_objective(
    traced: TracedProblem, standardize: bool, dtype: np.dtype
) -> AutodiffObjective | None:
    if (rows := compression.compress_for_descent(traced, standardize)) is None:
        return None
    function = Partial(compression.compute_compressed_objective)
    return AutodiffObjective(function, move_to_device(rows, dtype), traced.layout, dtype)


def _evaluate_chunk(
    layout: FlatLayout,
    function: PytreeFunction,
    data: object,
    vectors: jax.Array,
    count: int,
    bounds: Bounds | None,
) -> jax.Array:
    def evaluate_row(index: jax.Array, rows: jax.Array) -> jax.Array:
        params = layout.unflatten(vectors[index])
        loss, grads = jax.value_and_grad(evaluate_in_dtype, 3)(
            function, data, vectors.dtype, params
        )
        if bounds is not None:
            grads = bounds.project_gradient(layout.flatten(params), layout.flatten(grads))
        return rows.at[index].set(pack_rows(Record(params, loss, optax.tree.norm(grads)), layout))

    empty = jnp.zeros((len(vectors), 2 + layout.size), vectors.dtype)
    return jax.lax.fori_loop(0, count, evaluate_row, empty)
