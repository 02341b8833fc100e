"""Choose which of a run's steps go into its history."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._pytree import FlatLayout
from gradfit.core.descent import Record

# The columns of a history row: the objective, the gradient's norm, then the flat parameters.
LOSS, GRAD_NORM, PARAMS = 0, 1, slice(2, None)

HISTORY_LIMIT_BYTES = 256 * 10**6
MAX_REQUESTED_BYTES = 4 * 10**9


def pack_rows(record: Record, layout: FlatLayout) -> jax.Array:
    """Convert a record, or a history of records, to history rows."""
    scalars = jnp.stack([record.loss, record.grad_norm], axis=-1)
    return jnp.concatenate([scalars, layout.flatten(record.params)], axis=-1)


def validate_history_size(row_count: int, parameter_count: int, dtype: np.dtype) -> None:
    if (size := row_count * (parameter_count + 2) * dtype.itemsize) > MAX_REQUESTED_BYTES:
        raise ValueError(
            f"a history of {row_count:,} rows of {parameter_count:,} parameters would take "
            f"{size / 1e9:,.0f} GB. Raise record_every, or leave it out to have the history "
            "thinned to 256 MB."
        )


class HistoryRecorder:
    """Keeps every `stride`-th row and the last finite one.

    Args:
        stride: The initial interval between recorded steps.
        may_thin: Whether to double `stride` as needed to stay within the limit on memory.
        tol: Finish at the first recorded row whose gradient norm is this small.
        evaluate_rows: For minibatches, gives the whole objective's rows for some parameters.
    """

    def __init__(
        self,
        stride: int,
        may_thin: bool,
        tol: float | None,
        evaluate_rows: Callable[[np.ndarray], np.ndarray] | None,
    ) -> None:
        self._stride, self._may_thin, self._evaluate_rows = stride, may_thin, evaluate_rows
        self._tol = -1 if tol is None else tol
        self._chunks: list[tuple[np.ndarray, np.ndarray]] = []
        self._recent_rows: np.ndarray | None = None
        self._row_count = self._byte_count = 0
        self.is_finished = False
        self.failed_at: np.ndarray | None = None

    def add_rows(self, chunk: np.ndarray) -> None:
        """Take the next rows of the run."""
        offset = -self._row_count % self._stride
        steps = np.arange(self._row_count + offset, self._row_count + len(chunk), self._stride)
        rows = self._get_whole_rows(chunk[offset :: self._stride])
        ends = np.flatnonzero(~_is_finite(rows) | (rows[:, GRAD_NORM] <= self._tol))
        if ends.size:
            self.is_finished = True
            steps, rows = steps[: ends[0] + 1], rows[: ends[0] + 1]
            chunk = chunk[: steps[-1] - self._row_count + 1]
        self._row_count += len(chunk)
        # A batch's loss overflows a few steps later than the whole objective, so keep several.
        recent_count = 16 if self._evaluate_rows else 2
        earlier = chunk[:0] if self._recent_rows is None else self._recent_rows
        self._recent_rows = np.concatenate([earlier, chunk[-recent_count:]])[-recent_count:]
        self._store_chunk(steps, rows.copy())
        while (
            self._may_thin
            and self._byte_count > HISTORY_LIMIT_BYTES
            and self._stride < self._row_count
        ):
            self._stride *= 2
            chunks, self._chunks, self._byte_count = self._chunks, [], 0
            for steps, rows in chunks:
                self._store_chunk(steps[steps % self._stride == 0], rows[steps % self._stride == 0])

    def build_history(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps and their rows. The first is there even if it is not finite."""
        recent = self._recent_rows
        assert recent is not None
        steps, rows = (np.concatenate(parts) for parts in zip(*self._chunks, strict=True))
        last = rows[-1:] if steps[-1] == self._row_count - 1 else self._get_whole_rows(recent[-1:])
        if not (_is_finite(last)[0] and _is_finite(recent)[-1]):
            self.failed_at = recent[-1, PARAMS]
            if len(steps) > 1 and not _is_finite(rows[-1:])[0]:
                steps, rows = steps[:-1], rows[:-1]
            last = self._get_whole_rows(recent)
        for index in np.flatnonzero(_is_finite(last))[-1:]:
            if (step := self._row_count - len(last) + index) > steps[-1]:
                return np.append(steps, step), np.vstack([rows, last[index]])
        return steps, rows

    def _get_whole_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._evaluate_rows(rows[:, PARAMS]) if self._evaluate_rows else rows

    def _store_chunk(self, steps: np.ndarray, rows: np.ndarray) -> None:
        if len(steps):
            self._chunks.append((steps, rows))
            self._byte_count += steps.nbytes + rows.nbytes


def _is_finite(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(rows).all(axis=1))
