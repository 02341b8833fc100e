"""Handle resident arrays: those on an accelerator, or sharded over several devices.

NumPy reads an array on one CPU device without a copy. It would have to gather a resident array,
so every pass over resident rows runs in JAX.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from gradfit._dtypes import get_widest_float

type Array = np.ndarray | jax.Array


def is_resident(tree: object) -> bool:
    """Return whether any leaf is on an accelerator or on several devices."""
    if isinstance(tree, np.ndarray):
        return False
    return any(
        isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and not _is_on_one_cpu(leaf)
        for leaf in jax.tree.leaves(tree)
    )


def is_pinned_to_cpu(array: jax.Array) -> bool:
    """Return whether it is committed to one CPU device, and so cannot meet another device's."""
    return not isinstance(array, Tracer) and array.committed and _is_on_one_cpu(array)


def _is_on_one_cpu(array: jax.Array) -> bool:
    return [device.platform for device in array.sharding.device_set] == ["cpu"]


def get_namespace(tree: object) -> ModuleType:
    """Return `jax.numpy` for resident arrays, and `numpy` for any others."""
    return jnp if is_resident(tree) else np


def view_as_numpy(array: Array, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return a NumPy view. A resident array, which has the same methods, is returned as it is."""
    return get_namespace(array).asarray(array, dtype)


def get_widest_float_for(array: Array) -> np.dtype:
    """Return the widest float for arithmetic on `array`. NumPy always has float64."""
    return get_widest_float() if is_resident(array) else np.dtype(np.float64)


def convert_to_auto_axes(array: jax.Array) -> jax.Array:
    """Return the same shards on a mesh without explicit axes, so that any reduction is allowed."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, NamedSharding(mesh, sharding.spec), shards
    )


def shard_like[T](values: T, reference: Array) -> T:
    """Put `values`, which have one entry for each row of `reference`, on those rows' devices."""
    if not (isinstance(reference, jax.Array) and is_resident(reference)):
        return jax.device_get(values) if is_resident(values) else values
    sharding = reference.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    return jax.device_put(values, sharding)


def take_rows(array: Array, indices: np.ndarray | slice) -> Array:
    """Return some rows. Those of a sharded array are replicated on its devices."""
    if not (isinstance(array, jax.Array) and is_resident(array)):
        return np.asarray(array)[indices]
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    if isinstance(indices, slice):
        indices = np.arange(*indices.indices(len(array)))
    return jax.jit(_index_rows, out_shardings=sharding)(array, indices)


def gather_rows[T](tree: T, indices: np.ndarray | slice) -> T:
    """Return some rows of each leaf, as NumPy arrays."""
    return jax.tree.map(lambda array: np.asarray(take_rows(array, indices)), tree)


def select_sample_indices(row_count: int, sample_size: int) -> np.ndarray:
    """Return sorted row indices at golden-ratio strides, which alias with no period in the data."""
    golden_ratio = (1 + 5**0.5) / 2
    return np.sort((np.arange(sample_size) * (golden_ratio - 1) % 1 * row_count).astype(int))


def _index_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array[indices]
