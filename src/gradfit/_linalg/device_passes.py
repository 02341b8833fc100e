"""Make the two passes over resident rows. Each device reduces its own rows, in blocks."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradfit._dtypes import get_matmul_precision, get_widest_float
from gradfit._linalg.design import Design

CPU_BLOCK_VALUES = 2**22
GPU_BLOCK_VALUES = 2**25  # a GPU is idle between blocks, so it gets fewer

type _Fold = Callable[[jax.Array, jax.Array], jax.Array]
type _Rows = tuple[jax.Array, jax.Array, jax.Array | None]


def compute_cross_products(
    design: Design, shift: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return AᵀA, for the weighted rows A = [ones, features − shift, residuals]."""
    return _fold_on_each_device(_add_gram_matrix, design, shift, coefficients).sum(axis=0)


def compute_triangles(design: Design) -> np.ndarray:
    """Return each device's R from QR, stacked: a few rows with the design's XᵀX."""
    size, zeros = len(design.order), np.zeros(design.coefficient_shape)
    triangles = _fold_on_each_device(_update_triangle, design, design.shift, zeros)
    return triangles[..., :size].reshape(-1, size)


def _add_gram_matrix(total: jax.Array, rows: jax.Array) -> jax.Array:
    return total + rows.T @ rows


def _update_triangle(triangle: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.linalg.qr(jnp.vstack([triangle, rows]), mode="r")


def _fold_on_each_device(
    fold: _Fold, design: Design, shift: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    sharding = getattr(design.rows.features, "sharding", None)
    is_sharded = isinstance(sharding, NamedSharding) and any(sharding.spec[:1])
    partition = (sharding.mesh, sharding.spec[0]) if sharding and is_sharded else None
    with jax.default_matmul_precision(get_matmul_precision()):
        return np.asarray(
            _fold_shards(fold, partition, design.rows[1:], shift, coefficients), float
        )


@partial(jax.jit, static_argnums=(0, 1))
def _fold_shards(
    fold: _Fold, partition: tuple[Mesh, str] | None, rows: _Rows, *replicated: jax.Array
) -> jax.Array:
    if partition is None:
        return _fold_blocks(fold, rows, *replicated)[None]
    mesh, axis = partition

    def fold_and_gather(rows: _Rows, *replicated: jax.Array) -> jax.Array:
        return jax.lax.all_gather(_fold_blocks(fold, rows, *replicated), axis)

    specs = PartitionSpec(axis), PartitionSpec(), PartitionSpec()
    return jax.shard_map(
        fold_and_gather, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )(rows, *replicated)


def _fold_blocks(fold: _Fold, rows: _Rows, shift: jax.Array, coefficients: jax.Array) -> jax.Array:
    row_count, width = len(rows[0]), sum(coefficients.shape)
    block_values = CPU_BLOCK_VALUES if jax.default_backend() == "cpu" else GPU_BLOCK_VALUES
    size = min(row_count, max(width, block_values // width))

    def fold_block(index: jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, row_count - size)  # the last block may overlap another
        features, targets, weights = jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, start, size).astype(total.dtype), rows
        )
        x = jnp.hstack([jnp.ones((size, len(shift)), total.dtype), features - shift.sum(axis=0)])
        is_new = start + jnp.arange(size) >= index * size
        roots = is_new * (1 if weights is None else weights**0.5)
        return fold(total, jnp.hstack([x, targets - x @ coefficients]) * roots[:, None])

    zeros = jnp.zeros((width, width), get_widest_float())
    return jax.lax.fori_loop(0, -(-row_count // size), fold_block, zeros)
