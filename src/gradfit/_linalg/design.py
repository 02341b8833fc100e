"""A least-squares problem as a design matrix, read a block of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradfit import _sharding
from gradfit._dtypes import get_epsilon
from gradfit._linalg.affine_transform import AffineTransform

BLOCK_ROWS = 4096
INSPECTED_ROWS = 256
"""The size of the sample from which a feature's offset and rounding are estimated."""


class Block(NamedTuple):
    """Some rows. `ones` holds the intercepts' columns."""

    ones: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None

    def take_rows(self, indices: slice | np.ndarray) -> Block:
        return Block._make(
            None if part is None else np.asarray(_sharding.take_rows(part, indices), float)
            for part in self
        )

    def compute_residuals(self, coefficients: np.ndarray) -> np.ndarray:
        k = self.ones.shape[1]
        # The intercept goes first, since it may be far larger than the rest.
        centered = self.targets - np.dot(self.ones, coefficients[:k])
        return centered - self.features @ coefficients[k:]


@dataclass(frozen=True)
class Design:
    """factor·(Σ weights·(targets − [ones, features] θ)² + Σ ridge·slopes²) + constant.

    θ has a row for each intercept, then one for each feature, and a column for each target.
    `order` holds the index of each of its rows in the user's flat parameters.
    """

    rows: Block
    ridge: np.ndarray
    factor: float
    constant: float
    order: np.ndarray
    input_epsilons: np.ndarray | float
    """The relative rounding error of the dtype that each feature was passed in."""
    offsets: np.ndarray | float = 0.0
    """The predictions at θ = 0, which have been subtracted from the targets."""

    @property
    def row_count(self) -> int:
        return len(self.rows.targets)

    @property
    def intercept_count(self) -> int:
        return self.rows.ones.shape[1]

    @property
    def coefficient_shape(self) -> tuple[int, int]:
        return len(self.order), self.rows.targets.shape[1]

    @property
    def is_resident(self) -> bool:
        """Whether the rows stay on their devices. There is then at most one intercept."""
        return _sharding.is_resident(self.rows.features)

    @property
    def is_wide_ridge(self) -> bool:
        """Whether every slope is penalised, and there are far more slopes than rows."""
        return 100 + 2 * self.row_count < len(self.order) and bool(self.ridge.all())

    @cached_property
    def shift(self) -> np.ndarray:
        """What to subtract from each feature that lies far from zero, for each intercept's rows.

        Subtracting a number within a factor of two is exact, so no digit of the data is lost.
        """
        ones, features, _, _ = self.sample_rows(INSPECTED_ROWS).rows
        shift = np.zeros((self.intercept_count, features.shape[1]))
        for index, is_selected in enumerate(ones.T != 0):
            if is_selected.any():
                ranked = np.sort(features[is_selected], axis=0).astype(float)
                median = ranked[len(ranked) // 2]
                radius = np.maximum(ranked[-1] - median, median - ranked[0])
                shift[index] = np.where(np.abs(median) / 2 > radius, median, 0)
        return shift

    @property
    def transform(self) -> AffineTransform:
        """From the user's flat parameters to θ for the shifted features."""
        return AffineTransform(self.order, self.shift)

    @cached_property
    def feature_epsilons(self) -> np.ndarray | float:
        """Each feature's relative rounding error. float32's applies only where it has rounded."""
        if np.all(self.input_epsilons <= get_epsilon()):
            return self.input_epsilons
        features = np.asarray(self.sample_rows(INSPECTED_ROWS).rows.features, float)
        is_integer = (features == np.round(features)) & (np.abs(features) * self.input_epsilons < 1)
        is_computed = features != features.astype(np.float32)  # by the model, in float64
        is_exact = is_integer.all(axis=0) | is_computed.any(axis=0)
        return np.where(is_exact, get_epsilon(), self.input_epsilons)

    def iterate_blocks(self, shift: np.ndarray) -> Iterator[Block]:
        """Yield all the shifted rows, then the ridge penalty as rows."""
        yield from self.iterate_row_blocks(shift, slice(0, self.row_count), BLOCK_ROWS)
        yield from self.iterate_ridge_blocks()

    def iterate_row_blocks(self, shift: np.ndarray, rows: slice, max_rows: int) -> Iterator[Block]:
        """Yield a range of the shifted rows, in blocks that fit the cache."""
        size = min(max(2**21 // len(self.order), 1024), max_rows, self.row_count)
        is_shifted, tiled = shift.any(), None
        is_tiled = is_shifted and self.intercept_count == 1 and size < self.row_count
        if is_tiled and np.all(self.rows.ones[:size] == 1):
            # NumPy subtracts a whole block several times faster than it broadcasts a short row.
            tiled = np.tile(shift, (size, 1))
            if not self.is_resident and self.rows.features[:, :2].flags.fnc:
                tiled = np.asfortranarray(tiled)  # as a data frame's values are
        for start in range(rows.start, rows.stop, size):
            block = self.rows.take_rows(slice(start, min(start + size, rows.stop)))
            if is_shifted:
                offsets = block.ones @ shift if tiled is None else tiled[: len(block.ones)]
                block = block._replace(features=block.features - offsets)
            yield block

    def iterate_ridge_blocks(self) -> Iterator[Block]:
        if (penalized := np.flatnonzero(self.ridge)).size:
            zeros = np.zeros((len(penalized), self.intercept_count + self.coefficient_shape[1]))
            ones, targets = np.hsplit(zeros, [self.intercept_count])
            yield Block(ones, np.eye(len(self.ridge))[penalized], targets, self.ridge[penalized])

    def sample_rows(self, size: int) -> Design:
        """Return about the same problem, on at most `size` rows on the host."""
        if self.row_count <= size:
            return (
                replace(self, rows=self.rows.take_rows(slice(None))) if self.is_resident else self
            )
        rows = self.rows.take_rows(_sharding.select_sample_indices(self.row_count, size))
        return replace(self, rows=rows, ridge=self.ridge * size / self.row_count)
