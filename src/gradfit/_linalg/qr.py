"""Factorise X = QR, which does not square the condition number, and find the numerical rank."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg import device_passes
from gradfit._linalg.design import Design
from gradfit._linalg.svd import compute_rank_cutoff
from gradfit._threads import limit_blas_threads


@dataclass(frozen=True)
class QRFactors:
    """R, and a matrix P for which P Pᵀ inverts XᵀX on the subspace of least-norm solutions."""

    r: np.ndarray
    inverse_root: np.ndarray
    condition_number: float
    relative_error: float
    """An estimate of the relative error of a solution."""
    dependent_columns: tuple[int, ...]

    @property
    def rank(self) -> int:
        return self.inverse_root.shape[1]

    @cached_property
    def column_norms(self) -> np.ndarray:
        return _compute_column_norms(self.r)

    def compute_root(self) -> np.ndarray:
        return self.r

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        return self.r.T @ (self.r @ coefficients)

    def solve(self, xtr: np.ndarray) -> np.ndarray:
        return self.inverse_root @ (self.inverse_root.T @ xtr)


class _SlopeSpace(NamedTuple):
    basis: np.ndarray
    """Its columns span the least-norm slopes."""
    is_dependent: np.ndarray
    condition_number: float


def factorize(design: Design) -> QRFactors:
    """Fold each block of rows into R, then find which columns are independent."""
    k, size = design.intercept_count, len(design.order)
    r: np.ndarray = np.zeros((k, size))
    if design.is_resident:
        r = np.asarray(np.linalg.qr(device_passes.compute_triangles(design), mode="r"))
    blocks = (
        design.iterate_ridge_blocks() if design.is_resident else design.iterate_blocks(design.shift)
    )
    for block in blocks:
        rows = np.hstack([block.ones, block.features])
        if block.weights is not None:
            rows *= np.sqrt(block.weights)[:, None]
        r = np.asarray(np.linalg.qr(np.vstack([r, rows]), mode="r"))
    if not np.isfinite(r).all():
        raise ValueError("x is too large to add up in floating point. Rescale it.")

    # Below the intercepts' rows, R describes the centred features.
    centered, norms = r[k:, k:], _compute_column_norms(r[k:, k:])
    unshifted_norms: np.ndarray = _compute_column_norms(r[:, k:] + r[:, :k] @ design.shift)
    summation_error = 4 * FLOAT64_EPSILON * np.log2(2 + design.row_count)
    errors: np.ndarray = (
        design.feature_epsilons * unshifted_norms
        + summation_error * _compute_column_norms(r[:, k:])
    )
    varying = np.flatnonzero(norms > errors)
    slopes = _find_slope_space(centered[:, varying], norms[varying], errors[varying])

    basis = np.zeros((size, k + slopes.basis.shape[1]))
    basis[:k, :k] = np.diag(np.abs(r.diagonal()[:k]) > 0)
    basis[k + varying, k:] = slopes.basis
    basis = basis[:, basis.any(axis=0)]
    triangle = np.linalg.qr(r @ basis, mode="r")
    with limit_blas_threads():
        inverse_root = scipy.linalg.solve_triangular(triangle, basis.T, trans=1).T

    independent = {*np.flatnonzero(basis[:k].any(axis=1)), *(k + varying[~slopes.is_dependent])}
    dependent = tuple(column for column in range(size) if column not in independent)
    condition = slopes.condition_number
    relative_error = 100 * FLOAT64_EPSILON * condition
    return QRFactors(r, inverse_root, np.inf if dependent else condition, relative_error, dependent)


def _find_slope_space(r: np.ndarray, norms: np.ndarray, errors: np.ndarray) -> _SlopeSpace:
    """Find the rank of centred columns with these norms and these rounding errors.

    A singular value counts as zero below the sum of two errors. One is the rounding of the columns
    in its direction: a fixed cutoff would miss a dependence in float32, or under a large offset.
    The other is that of the factorisation itself.
    """
    size = len(norms)
    if size == 0:
        return _SlopeSpace(np.zeros((0, 0)), np.zeros(0, bool), 1.0)
    right, values, _ = np.linalg.svd((r / norms).T, full_matrices=False)
    # The spectral norm of independent errors grows with the columns, once those outnumber the rows.
    input_errors: np.ndarray = np.linalg.norm(right.T * (errors / norms), axis=1)
    cutoffs: np.ndarray = input_errors * math.sqrt(size / len(values)) + compute_rank_cutoff(
        values, r.shape
    )
    is_kept: np.ndarray = values > cutoffs
    rank = int(is_kept.sum())
    condition_number = float(values[0] / values[is_kept].min(initial=values[0]))
    if rank == size:
        return _SlopeSpace(np.diag(1 / norms), np.zeros(size, bool), condition_number)

    # Leave independent columns out of the least-norm choice, or their rounding would affect it.
    row_space: np.ndarray = right[:, is_kept]
    largest_cutoff = cutoffs[~is_kept].max(initial=FLOAT64_EPSILON)
    uncertainty: np.ndarray = (
        3 * largest_cutoff * np.linalg.norm(row_space / values[is_kept], axis=1)
    )
    null_space_parts: np.ndarray = 1 - np.sum(row_space**2, axis=1)
    is_dependent: np.ndarray = (
        null_space_parts > np.clip(uncertainty, 1e-6, 0.1 / np.sqrt(size)) ** 2
    )
    independent_count = size - int(is_dependent.sum())
    shared: np.ndarray = row_space
    if independent_count:
        shared = np.linalg.svd(row_space[is_dependent], full_matrices=False)[0]
        shared = shared[:, : rank - independent_count]

    # Least-norm slopes lie in the row space of X, in the user's units. Sorting and pivoting keep
    # its basis accurate where those units differ by many powers of ten.
    indices = np.flatnonzero(is_dependent)
    order = np.argsort(-norms[indices])
    graded = (shared * norms[indices, None])[order]
    basis = np.zeros((size, rank))
    basis[~is_dependent, np.arange(independent_count)] = 1 / norms[~is_dependent]
    with limit_blas_threads():
        orthogonal = scipy.linalg.qr(graded, mode="economic", pivoting=True)[0]
    basis[indices[order], independent_count:] = orthogonal
    return _SlopeSpace(basis, is_dependent, condition_number)


def _compute_column_norms(matrix: np.ndarray) -> np.ndarray:
    """Scale each column first, so that its squares do not overflow."""
    scales = np.abs(matrix).max(axis=0, initial=0)
    return scales * np.linalg.norm(matrix / np.where(scales > 0, scales, 1), axis=0)
