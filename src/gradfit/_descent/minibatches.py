"""Draw shuffled batches of rows. NumPy gathers them, which on a CPU is faster than XLA."""

import jax
import numpy as np

from gradfit import _sharding
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.traced_function import to_abstract
from gradfit.core.objective import Data


class Minibatches:
    """An endless stream of batches. Every epoch is shuffled anew and holds each row once.

    A batch's sample weights make its loss an unbiased estimate of the whole loss. The last batch
    of an epoch may be short, and is padded with rows of weight zero.
    """

    def __init__(
        self, data: Data, batch_size: int, seed: int, reduction: Reduction, dtype: np.dtype
    ) -> None:
        self._data: Data = jax.tree.map(_sharding.view_as_numpy, data)
        self._row_count, self._batch_size, self._dtype = len(data.x), batch_size, dtype
        self._uniform_weight = 1 / self._row_count if reduction is Reduction.MEAN else 1.0
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._taken_count = 0
        self._pending_indices = np.empty((0, batch_size), int)
        self.batches_per_epoch = -(-self._row_count // batch_size)
        leaves = jax.tree.leaves(self._data)
        self.values_per_batch = batch_size * sum(leaf.size // len(leaf) for leaf in leaves)

    def describe_batch(self) -> Data:
        """Return the shapes and the dtype of one batch."""
        data = self._data._replace(sample_weights=np.empty(0))
        return to_abstract(data, self._dtype, self._batch_size)

    def take_batches(self, count: int, capacity: int) -> Data:
        """Return the next `count` batches, at the start of arrays with room for `capacity`."""
        size, per_epoch, pending = self._batch_size, self.batches_per_epoch, self._pending_indices
        if epoch_count := max(0, -(-(count - len(pending)) // per_epoch)):
            pending = np.concatenate(
                [pending, *(self._shuffle_epoch() for _ in range(epoch_count))]
            )
        indices, self._pending_indices = pending[:count], pending[count:]

        is_last = (self._taken_count + np.arange(count)) % per_epoch == per_epoch - 1
        self._taken_count += count
        sizes = np.where(is_last, self._row_count - (per_epoch - 1) * size, size)[:, None]
        row_weights = self._uniform_weight
        if self._data.sample_weights is not None:
            row_weights = _sharding.gather_rows(self._data.sample_weights, indices)
        weights = np.zeros((capacity, size), self._dtype)
        weights[:count] = (np.arange(size) < sizes) * (self._row_count / sizes * row_weights)

        def gather_batches(values: np.ndarray) -> _sharding.Array:
            if _sharding.is_resident(values):
                padded = np.resize(indices, (capacity, size))
                return _sharding.take_rows(values, padded).astype(self._dtype)
            batches = _allocate_aligned((capacity, size, *values.shape[1:]), self._dtype)
            if values.flags.c_contiguous and values.dtype == self._dtype:
                values.take(indices, axis=0, out=batches[:count], mode="clip")  # "raise" copies
            else:
                batches[:count] = values[indices]
            return batches

        return Data._make((*jax.tree.map(gather_batches, self._data[:2]), weights))

    def _shuffle_epoch(self) -> np.ndarray:
        indices = np.arange(self.batches_per_epoch * self._batch_size)
        self._rng.shuffle(indices[: self._row_count])
        indices[self._row_count :] = indices[self._row_count - 1]
        return indices.reshape(-1, self._batch_size)


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an empty array on a 64-byte boundary, which JAX can use without a copy."""
    byte_count = int(np.prod(shape)) * dtype.itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)
