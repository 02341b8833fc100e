"""Leverage, studentised residuals and Cook's distance, for any smooth loss and model.

Deleting row i moves the parameters by about (H − JᵢᵀCᵢJᵢ)⁻¹gᵢ: one Newton step, where gᵢ and Cᵢ are
that row's gradient and the loss's curvature there. For linear least squares it is exact.

Reference: Pregibon (1981), "Logistic regression diagnostics".
"""

from typing import NamedTuple

import numpy as np

from gradfit._inference import loss_shape
from gradfit._inference.linearization import LinearizedFit
from gradfit._loss_declarations import get_target_domain

MIN_COMPLEMENT = 1e-7
"""Where 1 − leverage is below this, the row is fitted exactly, and its residual is roundoff."""
MAD_TO_STANDARD_DEVIATION = 1.482602218505602
"""1 / Φ⁻¹(3/4), for normal errors."""


class Deletion(NamedTuple):
    """For one observation of each row."""

    leverage: np.ndarray
    """For each prediction if the loss is separable, and else one column: the block's trace."""
    slopes: np.ndarray
    """The loss's slopes at the predictions that a fit without that observation would make."""
    variances: np.ndarray
    """J H⁻¹ Jᵀ: its diagonal if the loss is separable, and else each row's block."""


class Influence(NamedTuple):
    """Tables, with a row for each row of non-zero weight."""

    leverage: np.ndarray
    studentized_residuals: np.ndarray | None
    cooks_distance: np.ndarray | None


def compute_deletion(fit: LinearizedFit) -> Deletion:
    """For a squared error the leverage is that of the tangent plane, so it sums to the size."""
    root = np.linalg.cholesky(fit.information if fit.squares else fit.hessian)
    whitened = np.tensordot(np.linalg.inv(root), fit.jacobian, 1)
    slopes = fit.slopes / fit.counts
    if fit.is_separable:
        variances = np.einsum("pnm,pnm->nm", whitened, whitened)
        leverage = variances * fit.curvatures / fit.counts
        is_exact = np.abs(1 - leverage) < MIN_COMPLEMENT
        return Deletion(leverage, slopes / np.where(is_exact, np.inf, 1 - leverage), variances)
    variances = np.einsum("pna,pnb->nab", whitened, whitened, optimize=True)
    blocks = fit.curvatures.swapaxes(0, 1) @ variances / fit.counts[..., None]
    complement = (1 + MIN_COMPLEMENT) * np.eye(slopes.shape[1]) - blocks
    deleted = np.linalg.solve(complement, slopes[..., None])[..., 0]
    return Deletion(np.einsum("naa->n", blocks)[:, None], deleted, variances)


def compute_influence(fit: LinearizedFit, dispersion: np.ndarray | None) -> Influence:
    """`dispersion` is a slope's variance over its curvature, if the loss or the fit gives that."""
    leverage, deleted, variances = compute_deletion(fit)
    slopes, counts = fit.slopes / fit.counts, fit.counts
    if not fit.is_separable:
        distances = np.einsum("na,nab,nb->n", deleted, variances, deleted)[:, None]
        if dispersion is None:
            trace = np.einsum("n,na,nab,nb->", counts[:, 0], slopes, variances, deleted)
            dispersion = np.asarray(trace / fit.size)
        return Influence(leverage, None, distances / (fit.size * dispersion))

    sizes, errors = np.sum(counts * leverage, axis=0), loss_shape.compute_residuals(fit)
    is_defined = fit.is_active & (np.abs(1 - leverage) >= MIN_COMPLEMENT)
    roots = np.sqrt(np.where(is_defined & (leverage < 1), 1 - leverage, np.nan))
    expected = fit.curvatures if fit.squares or get_target_domain(fit.traced.problem.loss) else None
    if expected is None and errors is None:
        expected = loss_shape.compute_expected_curvatures(fit)
    residuals = -slopes / np.sqrt(1 if expected is None else expected / counts)
    mean_square = np.nansum(counts * residuals**2, axis=0) / (fit.observation_counts - sizes)
    if dispersion is None:  # without Pearson's, the scale at which H⁻¹ has the sandwich's trace
        trace = np.sum(counts * variances * slopes * deleted, axis=0)
        dispersion = np.asarray(trace / sizes if expected is None else mean_square)
    if expected is None and errors is not None:
        residuals = _scale_robustly(errors * np.sqrt(fit.weights.values[:, None] / counts), fit)
    else:
        residuals = residuals / np.sqrt(mean_square if expected is None else dispersion)
    distances = np.where(is_defined, variances * deleted**2 / (sizes * dispersion), np.nan)
    return Influence(leverage, residuals / roots, np.where(fit.is_active, distances, 0))


def _scale_robustly(residuals: np.ndarray, fit: LinearizedFit) -> np.ndarray:
    """A robust loss clips its slopes, which would hide the outliers. So use the residuals."""
    weights = fit.counts * fit.is_active
    medians = np.quantile(np.abs(residuals), 0.5, 0, method="inverted_cdf", weights=weights)
    return residuals / np.where(medians > 0, MAD_TO_STANDARD_DEVIATION * medians, np.nan)
