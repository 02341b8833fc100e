"""The change of coordinates that centres, scales or whitens the features."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AffineTransform:
    """Maps flat parameters to the coordinates that give the same predictions on new features.

    Each step is skipped where its field is None. All methods accept leading batch axes.

    1. View the parameters as a table with a row for each column of the design matrix, and a column
       for each output. Put its rows in `order`: the k intercepts first, then the d slopes.
    2. Subtracting `shift`, of shape (k, d), from the features adds `shift @ slopes` to the
       intercepts.
    3. Multiply by `matrix`. It and its pseudo-inverse may be vectors, which stand for diagonals.
    """

    order: np.ndarray | None = None
    shift: np.ndarray | None = None
    matrix: np.ndarray | None = None
    inverse_matrix: np.ndarray | None = None

    @staticmethod
    def from_scale(scale: np.ndarray, shift: np.ndarray | None = None) -> AffineTransform:
        return AffineTransform(None, shift, scale, 1 / scale)

    @property
    def is_identity(self) -> bool:
        return self.shift is None and self.matrix is None

    def transform(self, params: np.ndarray) -> np.ndarray:
        """Return the coordinates of these parameters."""
        return _multiply(self._shift_intercepts(self._permute(params), 1), self.matrix)

    def inverse_transform(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the parameters at these coordinates."""
        shifted = _multiply(coordinates, self.inverse_matrix)
        return self._permute(self._shift_intercepts(shifted, -1), invert=True)

    def transform_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Convert a gradient by the parameters, or a row of the design matrix, to coordinates."""
        shifted = self._shift_slopes(self._permute(gradient), -1)
        return _multiply(shifted, self.inverse_matrix, transpose=True)

    def inverse_transform_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Convert a gradient by the coordinates, or a transformed row, to the parameters."""
        shifted = _multiply(gradient, self.matrix, transpose=True)
        return self._permute(self._shift_slopes(shifted, 1), invert=True)

    def _permute(self, vectors: np.ndarray, invert: bool = False) -> np.ndarray:
        if self.order is None:
            return vectors
        tables = vectors.reshape(*vectors.shape[:-1], len(self.order), -1)
        return tables[..., self.order.argsort() if invert else self.order, :].reshape(vectors.shape)

    def _shift_intercepts(self, vectors: np.ndarray, sign: int) -> np.ndarray:
        if self.shift is None:
            return vectors
        intercepts, slopes = self._split(vectors, self.shift)
        return _join(intercepts + sign * (self.shift @ slopes), slopes, vectors.shape)

    def _shift_slopes(self, vectors: np.ndarray, sign: int) -> np.ndarray:
        if self.shift is None:
            return vectors
        intercepts, slopes = self._split(vectors, self.shift)
        return _join(intercepts, slopes + sign * (self.shift.T @ intercepts), vectors.shape)

    @staticmethod
    def _split(vectors: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tables = vectors.reshape(*vectors.shape[:-1], sum(shift.shape), -1)
        return tables[..., : len(shift), :], tables[..., len(shift) :, :]


def _join(intercepts: np.ndarray, slopes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    xp = np if isinstance(intercepts, np.ndarray) and isinstance(slopes, np.ndarray) else jnp
    return xp.concatenate([intercepts, slopes], axis=-2).reshape(shape)  # pyright: ignore[reportReturnType]


def _multiply(
    vectors: np.ndarray, matrix: np.ndarray | None, transpose: bool = False
) -> np.ndarray:
    if matrix is None:
        return vectors
    return vectors * matrix if matrix.ndim == 1 else vectors @ (matrix if transpose else matrix.T)
