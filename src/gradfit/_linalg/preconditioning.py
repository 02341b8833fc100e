"""Choose coordinates in which a design matrix is well conditioned."""

from dataclasses import replace

import numpy as np

from gradfit._linalg.affine_transform import AffineTransform
from gradfit._linalg.design import Design
from gradfit._linalg.gram import GramFactors
from gradfit._linalg.least_squares import FactoredQuadratic
from gradfit._linalg.qr import QRFactors
from gradfit._linalg.svd import WideFactors


def compute_whitening(design: Design, quadratic: FactoredQuadratic) -> AffineTransform:
    """Return coordinates in which the columns are orthogonal, with a mean square of 1.

    `quadratic` is that of `design`. Dependent columns leave fewer coordinates, which map to the
    slopes of least norm.
    """
    factors, weights = quadratic.factors, design.rows.weights
    assert not isinstance(factors, WideFactors)
    root = factors.compute_root()
    inverse_root = factors.inverse_root if isinstance(factors, QRFactors) else np.linalg.inv(root)
    norm = np.sqrt(design.row_count if weights is None else weights.sum())
    matrix = (root @ inverse_root).T @ root / norm
    return replace(quadratic.transform, matrix=matrix, inverse_matrix=norm * inverse_root)


def compute_scaling(design: Design) -> AffineTransform:
    """Return centred, scaled coordinates. Each slope keeps one of its own, as a penalty needs."""
    ones, features, _, _ = design.rows
    counts = np.sum(ones**2, axis=0)
    means = np.asarray(ones.T @ features / counts[:, None], float)
    squares = sum(np.einsum("ij,ij->j", x, x) for _, x, _, _ in design.iterate_blocks(means))
    is_varying = squares > 1e-28 * counts @ means**2  # above the rounding of the means
    scales = np.sqrt(np.append(counts, np.where(is_varying, squares, len(ones))) / len(ones))
    return AffineTransform(design.order, means, scales, np.append(counts > 0, is_varying) / scales)


def transform_design_matrix(design: Design, transform: AffineTransform) -> np.ndarray:
    """Return the matrix M for which the predictions are `coordinates @ M + design.offsets`."""
    assert transform.shift is not None
    assert transform.matrix is not None
    unshifted = replace(transform, order=None, shift=None)
    matrix, start = np.empty((len(transform.matrix), design.row_count)), 0
    for ones, features, _, _ in design.iterate_blocks(transform.shift):
        rows = unshifted.transform_gradient(np.hstack([ones, features]))
        matrix[:, start : (start := start + len(rows))] = rows.T
    return matrix


def is_well_conditioned(quadratic: FactoredQuadratic) -> bool:
    """Return whether products with the raw columns lose only a few digits."""
    factors, shift = quadratic.factors, quadratic.transform.shift
    if not isinstance(factors, GramFactors) or shift is None:
        return False
    norms = factors.column_norms
    spreads = norms[len(shift) :] / norms[: len(shift), None]
    return factors.relative_error < 1e-10 and bool(np.all(np.abs(shift) < 1e3 * spreads))
