"""Solve a ridge with far more columns than rows. Its slopes lie in the span of the rows."""

from dataclasses import dataclass

import numpy as np

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg.design import Design


@dataclass(frozen=True)
class WideFactors:
    """The matrix rowsᵀ rows + diag(ridge), which is never formed."""

    rows: np.ndarray
    ridge: np.ndarray
    condition_number: float

    dependent_columns = ()

    @property
    def rank(self) -> int:
        return len(self.ridge)

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        return self.rows.T @ (self.rows @ coefficients) + self.ridge[:, None] * coefficients


def compute_rank_cutoff(singular_values: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return the rounding error of a factorisation. It is `numpy.linalg.lstsq`'s default cutoff."""
    return FLOAT64_EPSILON * max(shape) * float(singular_values[0])


def solve_wide_ridge(design: Design) -> tuple[WideFactors, np.ndarray, np.ndarray]:
    """Return the factors, the coefficients of the shifted features, and each target's minimum."""
    ones, features, targets, weights = design.rows.take_rows(slice(None))
    roots = np.ones((1, 1)) if weights is None else np.sqrt(weights)[:, None]
    ones, features, targets = (
        roots * ones,
        roots * (features - ones @ design.shift),
        roots * targets,
    )
    averaging = np.linalg.pinv(ones)
    centered, centered_targets = (part - ones @ (averaging @ part) for part in (features, targets))

    # In these units the penalty is ‖w‖², and each singular direction is shrunk independently.
    scales = np.sqrt(design.ridge)
    scaled = centered / scales
    left, values, _ = np.linalg.svd(np.asarray(np.linalg.qr(scaled.T, mode="r")).T)
    values[values < compute_rank_cutoff(values, left.shape)] = 0
    components, shrinkage = left.T @ centered_targets, 1 / (1 + values[:, None] ** 2)
    slopes = scaled.T @ (left @ (components * shrinkage * (values > 0)[:, None])) / scales[:, None]
    coefficients = np.vstack([averaging @ (targets - features @ slopes), slopes])
    ridge = np.append(np.zeros(design.intercept_count), design.ridge)
    factors = WideFactors(np.hstack([ones, features]), ridge, float(np.hypot(1, values[0])))
    return factors, coefficients, np.sum(components**2 * shrinkage, axis=0)
