"""How well a model fits: R², the residual standard error, F and χ²."""

from typing import NamedTuple, cast

import jax
import numpy as np
lazy from scipy.special import chdtrc, fdtrc

from gradfit._dtypes import get_comparison_tolerance, get_epsilon
from gradfit._inference import loss_shape
from gradfit._inference.covariance import count_residuals, estimate_dispersion
from gradfit._inference.linearization import LinearizedFit
from gradfit._inference.refusals import SIGNIFICANCE
from gradfit._loss_declarations import apply_inverse_link, get_declaration
from gradfit._solvers import structure

PERFECT_FIT_REASON = "the fit is perfect, so its residuals are only rounding error"


class FTest(NamedTuple):
    statistic: float
    pvalue: float
    model_count: int
    residual_count: float


class FitStatistics(NamedTuple):
    """Each is a string, the reason, where it has no meaning."""

    r2: float | str
    adjusted_r2: float | str
    residual_stderr: float | np.ndarray | str
    f_test: FTest | str
    chi_square: float | str
    residual_count: float
    is_perfect: bool
    """Whether the noise would be estimated from residuals that are only rounding error."""
    has_uneven_noise: bool = False


def compute_fit_statistics(fit: LinearizedFit, cov: str) -> FitStatistics:
    r2, sigma = _compute_r2(fit), fit.traced.problem._element_sigma
    chi_square = "the problem has no sigma"
    if sigma is not None:
        chi_square = float(np.sum(((np.asarray(fit.predictions) - fit.traced.data.y) / sigma) ** 2))
    residual_count = float(fit.observation_counts.sum()) - fit.size
    is_perfect = sigma is None and loss_shape.is_perfect_fit(fit)
    if fit.squares is None or residual_count <= 0:
        reason = "the loss is not a squared error" if fit.squares is None else "no residual is free"
        return FitStatistics(r2, reason, reason, reason, chi_square, residual_count, is_perfect)
    adjusted_r2 = r2
    if not isinstance(r2, str):
        total_count = fit.observation_counts.sum() - np.count_nonzero(fit.observation_counts)
        adjusted_r2 = float(1 - (1 - r2) * total_count / residual_count)
    stderr = "the noise is taken from sigma" if sigma is not None else _compute_residual_stderr(fit)
    f_test = (
        PERFECT_FIT_REASON if is_perfect else _test_constant_model(fit, cov, r2, residual_count)
    )
    is_uneven = cov == "classical" and sigma is None and not is_perfect and _has_uneven_noise(fit)
    return FitStatistics(
        r2, adjusted_r2, stderr, f_test, chi_square, residual_count, is_perfect, is_uneven
    )


def _compute_r2(fit: LinearizedFit) -> float | str:
    predictions, y = fit.predictions, fit.traced.data.y
    if fit.squares is not None:  # it may compare the predictions with log(y)
        y, weights = fit.squares.center, fit.curvatures
    elif not structure.has_matching_targets(fit.traced):
        return "the predictions do not have the shape of y"
    elif (is_residual := loss_shape.is_residual_loss(fit)) and loss_shape.is_asymmetric(fit):
        return "the loss is asymmetric, so it does not aim at the centre of y"
    elif not (
        is_residual
        or get_declaration(fit.traced.problem.loss)
        or loss_shape.is_lowest_at_targets(fit)
    ):
        return "the loss is not lowest where predictions equal y, so their scale is unknown"
    else:
        predictions = apply_inverse_link(fit.traced.problem.loss, np.asarray(predictions))
        weights = fit.weights.values[:, None] * fit.is_active
    y = np.where(weights > 0, np.asarray(y, float).reshape(weights.shape), 0)
    residuals = np.where(weights > 0, np.reshape(cast("np.ndarray", predictions), y.shape) - y, 0)
    shifted = y - np.take_along_axis(y, weights.argmax(axis=0)[None], 0)
    means = np.nan_to_num(np.sum(weights * shifted, axis=0) / weights.sum(axis=0))
    total = np.sum(weights * (shifted - means) ** 2)
    return float(1 - np.sum(weights * residuals**2) / total) if total else "y is constant"


def _has_uneven_noise(fit: LinearizedFit) -> bool:
    """Koenker's (1981) test: do the squared residuals follow the predictions?"""
    if fit.slopes.shape[1] > 1 or (count := int(fit.is_active.sum())) < 3:
        return False
    squares = (fit.slopes**2 / fit.curvatures / fit.counts)[fit.is_active]
    correlation = np.corrcoef(
        squares, np.ravel(jax.tree.leaves(fit.predictions)[0])[fit.is_active[:, 0]]
    )[0, 1]
    return bool(chdtrc(1, count * correlation**2) < SIGNIFICANCE)


def _compute_residual_stderr(fit: LinearizedFit) -> float | np.ndarray | str:
    """Return the standard deviation of an observation of weight 1, for each output."""
    factors = np.where(fit.is_active, fit.curvatures / fit.weights.values[:, None], np.nan)
    lowest, highest = np.fmin.reduce(factors, axis=0), np.fmax.reduce(factors, axis=0)
    if (highest - lowest > get_comparison_tolerance() * highest).any():
        return "the loss gives each row a weight of its own, so the noise has no single size"
    stderr = np.sqrt(estimate_dispersion(fit) / highest)
    return (
        stderr.reshape(np.shape(cast("np.ndarray", fit.predictions))[1:])
        if len(stderr) > 1
        else float(stderr[0])
    )


def _test_constant_model(
    fit: LinearizedFit, cov: str, r2: float | str, residual_count: float
) -> FTest | str:
    """The test holds only if the model is a linear space that contains the constants."""
    if cov != "classical" or fit.traced.problem.sigma is not None:
        return "it needs the classical estimate of the noise"
    if not structure.is_linear_model(fit.traced) or len(count_residuals(fit)) > 1:
        return "it needs a linear model with one output"
    if fit.traced.parameters.find_bounds_reached(fit.params):
        return "a parameter is at a bound"
    if isinstance(r2, str) or fit.size == 1:
        return r2 if isinstance(r2, str) else "the model has only one parameter"
    columns, is_active = fit.jacobian[..., 0], fit.is_active[:, 0]
    for values, reason in (
        (np.ones(len(is_active)), "the model has no intercept"),
        (
            np.ravel(cast("np.ndarray", fit.predictions)),
            "the model has an offset that is not fitted",
        ),
    ):
        values = values * is_active
        remainder = values - (columns @ values / len(values)) @ columns
        if np.linalg.norm(remainder) > get_epsilon() ** 0.4 * np.linalg.norm(values):
            return reason
    explained = np.average(fit.curvatures[:, 0] * _center(fit) ** 2) * len(is_active)
    statistic = float(explained / (fit.size - 1) / estimate_dispersion(fit)[0])
    pvalue = float(fdtrc(fit.size - 1, residual_count, statistic))
    return FTest(statistic, pvalue, fit.size - 1, residual_count)


def _center(fit: LinearizedFit) -> np.ndarray:
    predictions = np.where(fit.is_active[:, 0], np.ravel(cast("np.ndarray", fit.predictions)), 0)
    return predictions - np.average(predictions, weights=fit.curvatures[:, 0])
