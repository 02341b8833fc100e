"""The seed, the data scales and the data that every generated function receives."""

import os
import zlib
from typing import NamedTuple, Self

import numpy as np

SEED = int(os.environ.get("GRADFIT_TEST_SEED", "0"))

# All cases share one shape, so a function is compiled once for all scales.
ROW_COUNT = 200
COLUMN_COUNT = 3


def create_rng(*keys: str) -> np.random.Generator:
    """Return a generator that depends only on `SEED` and `keys`, and not on the test order."""
    return np.random.default_rng([SEED, *(zlib.crc32(key.encode()) for key in keys)])


class Scale(NamedTuple):
    """The affine map `unit * value + offset`, applied to values of order 1."""

    name: str
    unit: float
    offset: float


MILLI_SCALE = Scale("scale_1e-3", 1e-3, 0.0)
UNIT_SCALE = Scale("scale_1", 1.0, 0.0)
KILO_SCALE = Scale("scale_1e3", 1e3, 0.0)
OFFSET_SCALE = Scale("offset_1000", 1.0, 1000.0)
SCALES = (MILLI_SCALE, UNIT_SCALE, KILO_SCALE, OFFSET_SCALE)


class Data(NamedTuple):
    """The rows of a case, and the constants that its functions close over."""

    x: np.ndarray
    y: np.ndarray
    mask: np.ndarray
    element_weights: np.ndarray
    unit: float
    threshold: float  # In the units of y, near the median absolute residual.
    strength: float  # Dimensionless, from 0.1 to 0.4.

    def take_rows(self, indices: np.ndarray) -> Self:
        """Index every array that has one value per row."""
        return self._replace(
            x=self.x[indices],
            y=self.y[indices],
            mask=self.mask[indices],
            element_weights=self.element_weights[indices],
        )


def get_group_mask(row_count: int) -> np.ndarray:
    """Select the rows whose targets follow a different line from the other rows' targets."""
    return np.arange(row_count) % 3 == 0
