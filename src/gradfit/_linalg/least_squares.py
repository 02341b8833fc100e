"""Minimise a least-squares problem, and keep the factors that describe it around its minimum."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg import gram, qr, svd
from gradfit._linalg.affine_transform import AffineTransform
from gradfit._linalg.design import Design
from gradfit._linalg.gram import GramFactors, GramSums
from gradfit._linalg.qr import QRFactors
from gradfit._linalg.refinement import compute_accurate_sums
from gradfit._linalg.svd import WideFactors
from gradfit._threads import limit_blas_threads_for

MAX_ALWAYS_REFINED_VALUES = 50_000
"""Below this size of the design matrix, refinement takes no noticeable time."""


class Refinement(Enum):
    """When a solution of the normal equations is refined. One by QR always is."""

    NEVER = "for a result that is only a start"
    IF_NEEDED = "where it would otherwise be less accurate than QR"
    IF_CHEAP = "there, and on any small problem"


@dataclass(frozen=True)
class FactoredQuadratic:
    """The objective `minimum + ‖root (θ − θ*)‖²`, where θ = `transform(params)`.

    θ* is `estimate + correction`. The two parts together hold more digits than one float.
    """

    factors: GramFactors | QRFactors | WideFactors
    estimate: np.ndarray
    correction: np.ndarray
    minimum: float
    factor: float
    constant: float
    """The part of `minimum` that is not a sum of squares."""
    transform: AffineTransform

    @cached_property
    def minimizer(self) -> np.ndarray:
        """The user's flat parameters at the minimum."""
        parts = np.array([self.estimate.ravel(), self.correction.ravel()])
        return self.transform.inverse_transform(parts).sum(axis=0)

    @cached_property
    def root(self) -> np.ndarray:
        assert not isinstance(self.factors, WideFactors), "its root would be too large"
        return np.sqrt(self.factor) * self.factors.compute_root()

    def compute_excess(self, vectors: np.ndarray) -> np.ndarray:
        """Return each row of parameters' objective above the minimum, without cancellation."""
        with np.errstate(all="ignore"):
            errors = self._subtract_minimizer(vectors)
            if not isinstance(self.factors, WideFactors):
                return np.sum(np.tensordot(errors, self.root, (1, 1)) ** 2, axis=(1, 2))
            data_term = np.sum(np.tensordot(errors, self.factors.rows, (1, 1)) ** 2, axis=(1, 2))
            return self.factor * (data_term + np.sum(errors**2, axis=2) @ self.factors.ridge)

    def estimate_excess_from(self, errors: np.ndarray) -> float:
        """Return the expected excess from independent errors of these sizes in the parameters."""
        factors = self.factors
        rows = self.factor**0.5 * factors.rows if isinstance(factors, WideFactors) else self.root
        norms = np.hypot.reduce(self.transform.inverse_transform_gradient(rows), axis=0)
        return float(np.sum((norms[:, None] * errors.reshape(len(norms), -1)) ** 2))

    def compute_gradient(self, vector: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            product = self.factors.multiply(self._subtract_minimizer(vector[None])[0])
            return self.transform.inverse_transform_gradient(2 * self.factor * product.ravel())

    def compress_rows(self, center: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return a few rows x and y for which the objective is `minimum + ‖x params − y‖²`.

        With `center`, the parameters are those of features from which it has been subtracted.
        """
        assert self.transform.shift is not None
        transform = replace(self.transform, shift=self.transform.shift - center)
        y = self.root @ (self.estimate + self.correction)
        return transform.inverse_transform_gradient(self.root), y

    def _subtract_minimizer(self, vectors: np.ndarray) -> np.ndarray:
        coefficients = self.transform.transform(vectors.astype(float))
        return coefficients.reshape(-1, *self.estimate.shape) - self.estimate - self.correction


def minimize_squares(
    design: Design, refinement: Refinement = Refinement.IF_CHEAP
) -> FactoredQuadratic:
    """Use the normal equations if they keep enough digits and QR if not, then refine."""
    size = len(design.order)
    with np.errstate(all="ignore"), limit_blas_threads_for(design.row_count, size):
        zeros, factors, sums = np.zeros(design.coefficient_shape), None, None
        estimate, is_wide = zeros, design.is_wide_ridge
        if not is_wide and design.row_count + np.count_nonzero(design.ridge) >= size:
            estimate = gram.estimate_coefficients(design)
            sums = gram.accumulate_sums(design, design.shift, estimate)
            factors = gram.factorize(design, sums.xtx)
        if is_wide:
            (factors, estimate, minima), correction = svd.solve_wide_ridge(design), zeros
        elif factors is None or sums is None:
            factors = qr.factorize(design)
            estimate, correction, minima = _refine_solution(design, factors, zeros)
        else:
            correction = factors.solve(sums.xtr)
            minima = sums.rtr - np.sum(correction * sums.xtr, axis=0)
            is_cheap = design.row_count * size < MAX_ALWAYS_REFINED_VALUES
            if (refinement is Refinement.IF_CHEAP and is_cheap) or not (
                refinement is Refinement.NEVER
                or _is_as_accurate_as_qr(factors, estimate, correction, sums, minima)
            ):
                estimate, correction, minima = _refine_solution(
                    design, factors, estimate + correction
                )
        minimum = design.factor * float(np.maximum(minima, 0).sum()) + design.constant
        quadratic = FactoredQuadratic(
            factors, estimate, correction, minimum, design.factor, design.constant, design.transform
        )
        if not (np.isfinite(minimum) and np.isfinite(quadratic.minimizer).all()):
            raise ValueError(
                "the squared errors or the slopes are too large for floating point. "
                "Rescale x and y, to bring them nearer to 1."
            )
    return quadratic


def _is_as_accurate_as_qr(
    factors: GramFactors,
    estimate: np.ndarray,
    correction: np.ndarray,
    sums: GramSums,
    minima: np.ndarray,
) -> bool:
    """Compare one pass's error bound with QR's, which is a multiple of ε(κ‖θ‖ + κ²‖r‖)."""
    kappa, residual_norms = factors.condition_number, np.sqrt(np.maximum(minima, 0))
    norms = _compute_scaled_norms(factors, estimate + correction)
    qr_error = FLOAT64_EPSILON * kappa * (norms + kappa * residual_norms)
    is_accurate = (
        factors.relative_error * _compute_scaled_norms(factors, correction) <= 30 * qr_error
    )
    return bool(
        np.all(is_accurate & (sums.rtr <= 100 * minima))
    )  # and the minimum keeps its digits


def _refine_solution(
    design: Design, factors: GramFactors | QRFactors, estimate: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve for the remaining residuals repeatedly, until that no longer reduces them."""
    previous_reduction = np.inf
    while True:
        if design.is_resident:
            _, xtr, rtr = gram.accumulate_sums(design, design.shift, estimate)
        else:
            xtr, rtr = compute_accurate_sums(design, estimate, factors.condition_number)
        correction: np.ndarray = factors.solve(xtr)
        reduction: np.ndarray = np.sum(correction * xtr, axis=0)
        step = _compute_scaled_norms(factors, correction)
        size = _compute_scaled_norms(factors, estimate)
        is_exact = factors.relative_error * step <= 1e-3 * FLOAT64_EPSILON * size
        is_improving = (
            ~(is_exact & (reduction <= rtr / 2))
            & (np.abs(reduction) < previous_reduction / 4)
            & (step > FLOAT64_EPSILON**2 * size)
        )
        if not is_improving.any() or np.array_equal(estimate + correction, estimate):
            return estimate, correction, rtr - reduction
        estimate = estimate + correction
        previous_reduction = np.minimum(previous_reduction, np.abs(reduction))


def _compute_scaled_norms(factors: GramFactors | QRFactors, coefficients: np.ndarray) -> np.ndarray:
    """Return the norm of each target's coefficients, each weighted by the norm of its column."""
    return np.linalg.norm(factors.column_norms[:, None] * coefficients, axis=0)
