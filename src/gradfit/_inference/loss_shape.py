"""What a user's loss says about its predictions, measured on the rows of a fit.

These choose how a figure is scaled, or whether it is shown. No estimate depends on them.
"""

import jax
import numpy as np

from gradfit._dtypes import get_epsilon
from gradfit._inference.linearization import LinearizedFit
from gradfit._solvers import structure

RELATIVE_TOLERANCE = 1e-4
ROUNDING_ULPS = 20


def compute_residuals(fit: LinearizedFit) -> np.ndarray | None:
    """Return target − prediction, if the loss is a function of that. It is 0 where it is masked."""
    if fit.squares is None and not is_residual_loss(fit):
        return None
    y = fit.squares.center if fit.squares else np.asarray(fit.traced.data.y, float)
    return np.where(fit.is_active, (y - fit.predictions).reshape(fit.is_active.shape), 0)


def is_perfect_fit(fit: LinearizedFit) -> bool:
    """Return whether the residuals are rounding error, which says nothing about any noise."""
    if (residuals := compute_residuals(fit)) is None:
        return False
    sizes = np.abs(np.reshape(jax.tree.leaves(fit.predictions)[0], residuals.shape)) * fit.is_active
    return bool((np.abs(residuals) <= ROUNDING_ULPS * get_epsilon() * sizes.max(axis=0)).all())


def is_residual_loss(fit: LinearizedFit) -> bool:
    """Return whether every row that is not masked has the same function of its residual."""
    if not (fit.is_separable and structure.has_matching_targets(fit.traced)):
        return False
    if structure.analyze_loss(fit.traced).is_function_of_residual:
        return True
    slopes = _compute_slopes_beside_targets(fit, _get_residual_size(fit))
    spreads = np.fmax.reduce(slopes, axis=1) - np.fmin.reduce(slopes, axis=1)
    is_uniform = spreads <= RELATIVE_TOLERANCE * np.fmax.reduce(np.abs(slopes), axis=1)
    return bool(is_uniform.all() and (slopes[0] < 0).any() and (slopes[1] > 0).any())


def is_asymmetric(fit: LinearizedFit) -> bool:
    """Return whether a loss of the residual aims at a quantile, say, and not at the centre."""
    below, above = _compute_slopes_beside_targets(fit, _get_residual_size(fit))
    return bool((np.abs(above + below) > RELATIVE_TOLERANCE * np.abs(above - below)).any())


def is_lowest_at_targets(fit: LinearizedFit) -> bool:
    """Return whether each prediction's loss falls towards its target, from both sides."""
    y = np.asarray(fit.traced.data.y, float)
    offsets = get_epsilon() ** (1 / 3) * np.where(y == 0, np.abs(y).mean(), np.abs(y))
    below, above = _compute_slopes_beside_targets(fit, offsets)
    is_zero = (y == 0).reshape(below.shape)  # which a rate cannot go below
    is_lowest = (above > 0) & ((below < 0) | is_zero) | ~fit.is_active
    return bool(is_lowest.all() and (below < 0).any())


def compute_expected_curvatures(fit: LinearizedFit) -> np.ndarray | None:
    """Return Fisher's information: the curvature for the target at which the slope is zero.

    That needs derivatives that are linear in y, as an exponential family's are. Otherwise None.
    """
    if not structure.has_matching_targets(fit.traced):
        return None
    y = np.asarray(fit.traced.data.y, float)
    step = 0.01 * np.where(y == 0, np.abs(y).mean(), np.abs(y))
    origin = np.array([fit.slopes, fit.curvatures])
    near, far = (np.array(fit.compute_terms(y + k * step)) - origin for k in (1, 2))
    errors = np.abs(far - 2 * near) - RELATIVE_TOLERANCE * np.abs(far) - 1e-9 * np.abs(origin)
    expected = np.where(fit.is_active, fit.curvatures - fit.slopes * near[1] / near[0], 0)
    is_valid = (errors <= 0).all(axis=0) & (expected > 0)
    return expected if is_valid[fit.is_active].all() else None


def compute_hinge_kurtosis(fit: LinearizedFit) -> float:
    """Return that of slopes which take only their two extreme values, and average zero.

    The rows themselves understate it when none lies beyond a high quantile.
    """
    low, high = (np.sum(slopes * fit.is_active, axis=0) for slopes in fit.compute_far_slopes())
    kurtosis = (high**2 + high * low + low**2) / -(high * low)
    return float(np.max(kurtosis, initial=1, where=(low < 0) & (high > 0)))


def _get_residual_size(fit: LinearizedFit) -> float:
    differences = (np.asarray(fit.traced.data.y) - fit.predictions).reshape(fit.is_active.shape)
    return float(np.abs(differences[fit.is_active]).mean())


def _compute_slopes_beside_targets(fit: LinearizedFit, offsets: np.ndarray | float) -> np.ndarray:
    """Return the slopes below and above the targets, without the weights. NaN where masked."""
    y = np.asarray(fit.traced.data.y, float)
    slopes = np.array([fit.compute_slopes(y + sign * offsets) for sign in (-1, 1)])
    return np.where(fit.is_active, slopes / fit.row_scales[:, None], np.nan)
