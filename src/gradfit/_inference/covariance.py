"""Estimate the parameters' covariance from derivatives. Each estimate is a root L of L Lᵀ.

References: White (1980), "A heteroskedasticity-consistent covariance matrix estimator and a direct
test for heteroskedasticity", for the sandwich. MacKinnon and White (1985), "Some
heteroskedasticity-consistent covariance matrix estimators with improved finite sample properties",
for HC3. Smyth (2004), "Linear models and empirical Bayes methods for assessing differential
expression in microarray experiments", for moderated variances.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import nnls

from gradfit._inference.influence import MIN_COMPLEMENT, compute_deletion
from gradfit._inference.linearization import LinearizedFit
from gradfit._solvers.least_squares import get_quadratic

PRIOR_DEGREES_OF_FREEDOM = 20
"""A group of this many rows gets half of its variance from its own residuals, and half pooled."""
MIN_ROWS_PER_SHARED_PARAMETER = 5


class ModeratedCovariance(NamedTuple):
    root: np.ndarray
    pooled_root: np.ndarray
    """From the pooled variances alone."""
    excess_variance: float
    """A typical count's variance beyond the Poisson's, over its squared mean."""


def count_residuals(fit: LinearizedFit) -> np.ndarray:
    """Return the residual degrees of freedom of each output. It is NaN for an ignored one."""
    counts = fit.observation_counts
    return np.where(counts > 0, counts - fit.size / np.count_nonzero(counts), np.nan)


def estimate_dispersion(fit: LinearizedFit) -> np.ndarray:
    """Return Pearson's Σ slope² / curvature for each output, per degree of freedom.

    For a squared error it is s², in the objective's units.
    """
    if fit.slopes.shape[1] == 1 and (quadratic := get_quadratic(fit.traced)):
        return 2 * (quadratic.minimum - quadratic.constant) / count_residuals(fit)  # more digits
    squares = np.where(fit.curvatures > 0, fit.slopes**2 / fit.curvatures, 0)
    return np.nan_to_num(squares.sum(axis=0) / count_residuals(fit))


def compute_classical_root(fit: LinearizedFit, dispersion: np.ndarray) -> np.ndarray:
    """Estimate s²(JᵀWJ)⁻¹, with a `dispersion` for each output, and their correlation."""
    scores = fit.jacobian * np.sqrt(fit.curvatures * dispersion)
    if can_correlate_outputs(fit):
        residuals = np.nan_to_num(fit.slopes / np.sqrt(fit.curvatures), posinf=0, neginf=0)
        norms = np.hypot.reduce(residuals, axis=0)
        if norms.all():  # their triangular factor is a root of the correlation matrix
            scores = scores @ np.linalg.qr(residuals / norms, mode="r").T
    return _compute_sandwich_root(fit, fit.information, scores.reshape(fit.size, -1))


def can_correlate_outputs(fit: LinearizedFit) -> bool:
    """Parameters that the outputs share absorb part of the correlation, unless rows are many."""
    if not fit.is_separable or (output_count := fit.slopes.shape[1]) == 1:
        return False
    is_shared = fit.output_size * output_count > fit.size
    return not is_shared or fit.counts.sum() >= MIN_ROWS_PER_SHARED_PARAMETER * fit.output_size


def compute_known_error_root(fit: LinearizedFit, sigma: np.ndarray) -> np.ndarray:
    """Return a root of (JᵀJ)⁻¹ for the residuals over `sigma`, which has y's shape."""
    scores = fit.jacobian.reshape(fit.size, -1) / sigma.ravel()
    return fit.basis @ np.linalg.inv(np.linalg.qr(scores.T, mode="r"))


def compute_likelihood_root(fit: LinearizedFit) -> np.ndarray:
    """Estimate the inverse Hessian of the loss, as a sum over the rows."""
    return fit.basis @ np.linalg.inv(np.linalg.cholesky(fit.sum_factor * fit.hessian)).T


def compute_robust_root(fit: LinearizedFit, is_corrected: bool) -> np.ndarray:
    """Estimate H⁻¹(Σ gᵢgᵢᵀ)H⁻¹, where gᵢ is observation i's term of the gradient.

    A fit is drawn towards each row, which shrinks gᵢ. If `is_corrected`, it is taken at the fit
    without that observation.
    """
    slopes = compute_deletion(fit).slopes if is_corrected else fit.slopes / fit.counts
    scores = np.einsum("pnm,nm->pn", fit.jacobian, slopes * np.sqrt(fit.counts))
    return _compute_sandwich_root(fit, fit.hessian, scores)


def compute_moderated_root(fit: LinearizedFit) -> ModeratedCovariance:
    """Estimate the sandwich, with each row's variance shrunk towards one pooled from all rows.

    For leverage h and prior degrees of freedom k, it is (slope² + k·h·pooled) / (1 − h + k·h). A
    rare group borrows its variance, and a large one speaks for itself.
    """
    leverage = compute_deletion(fit).leverage.clip(0, 1)
    unit = fit.sum_factor * fit.counts.mean() / fit.weights.values.mean()  # curvatures become means
    slopes, means = unit * fit.slopes / fit.counts, unit * fit.curvatures / fit.counts
    columns = zip(slopes.T, means.T, leverage.T, strict=True)
    pooled = np.column_stack([_pool_variances(*column, fit.counts[:, 0]) for column in columns])
    prior = PRIOR_DEGREES_OF_FREEDOM * leverage
    factors = np.sqrt(fit.counts / (1 - leverage + prior)) / unit
    own = np.einsum("pnm,nm->pn", fit.jacobian, slopes * factors)
    borrowed = (fit.jacobian * (np.sqrt(prior * pooled) * factors)).reshape(fit.size, -1)
    excess = np.sum(fit.counts * (pooled - means)) / np.sum(fit.counts * means**2)
    root = _compute_sandwich_root(fit, fit.hessian, own, borrowed)
    scores = (fit.jacobian * np.sqrt(fit.counts * pooled) / unit).reshape(fit.size, -1)
    pooled_root = _compute_sandwich_root(fit, fit.hessian, scores)
    return ModeratedCovariance(root, pooled_root, max(float(excess), 0))


def _pool_variances(
    slopes: np.ndarray, means: np.ndarray, leverage: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Fit the variance a·mean + b·mean², as for quasi-Poisson and negative binomial counts."""
    is_used = (1 - leverage > MIN_COMPLEMENT) & (means > 0)
    if not is_used.any():
        return means.clip(0)
    terms, variances = np.column_stack([means, means**2 / means.max()]), means
    for _ in range(3):  # a count's squared deviation has a variance of about 2v² + v
        roots = np.sqrt(counts * (1 - leverage) / (2 * variances**2 + means))[is_used]
        targets = (slopes**2 / (1 - leverage))[is_used]
        variances = terms @ nnls(terms[is_used] * roots[:, None], targets * roots)[0]
    return variances.clip(0)


def _compute_sandwich_root(
    fit: LinearizedFit, hessian: np.ndarray, *scores: np.ndarray
) -> np.ndarray:
    values, vectors = np.linalg.eigh(np.sum([part @ part.T for part in scores], axis=0))
    return fit.basis @ np.linalg.solve(hessian, vectors * np.sqrt(np.maximum(values, 0)))
