"""Refuse a summary whose figures would all be wrong, with the cause and the remedy."""

import jax
import numpy as np
lazy from scipy.special import chdtrc

from gradfit._formatting import format_count, format_number, get_function_name
from gradfit._inference import covariance
from gradfit._inference.linearization import LinearizedFit, find_free_parameters
from gradfit._solvers import structure
from gradfit._solvers.notes import describe_bounds_reached
from gradfit._traced_problem import TracedProblem
from gradfit.results import Fit

MAX_JACOBIAN_VALUES = 2**29
SIGNIFICANCE = 1e-3
"""The level at which the residuals refute the noise that a likelihood assumes."""


def validate_fit(traced: TracedProblem, fit: Fit) -> None:
    penalty, size = structure.get_elastic_net(traced), int(find_free_parameters(fit).sum())
    if penalty is None or penalty.strengths.any():
        raise ValueError(
            f"the penalty {get_function_name(fit.problem.penalty)} biases the estimates, so the "
            "usual standard errors and p-values would be wrong. Summarise "
            "solve(problem.replace(penalty=None))."
        )
    count = sum(leaf.size for leaf in jax.tree.leaves(traced.widest_traces.model.all_rows.output))
    if count < size:
        raise _build_saturation_error(size, count)
    if size * count > MAX_JACOBIAN_VALUES:
        raise ValueError(
            f"standard errors for {size:,} parameters and {count:,} predictions need a Jacobian "
            f"of {8 * size * count / 2**30:.0f} GB. Summarise a fit to a sample of the rows."
        )
    if fit.status != "converged":
        remedy = " ".join(fit.notes) or "Summarise solve(problem), or see explain(fit)."
        raise ValueError(
            f'standard errors hold only at the optimum, but this fit is "{fit.status}". {remedy}'
        )
    if not size:
        raise ValueError(
            "no parameter is free, so there are no standard errors to compute. "
            f"{describe_bounds_reached(traced, fit.history.vectors[-1])}"
        )


def validate_residual_count(fit: LinearizedFit, cov: str) -> None:
    is_absolute = cov in ("classical", "likelihood") and (
        fit.squares is None or fit.traced.problem.sigma is not None
    )
    if not is_absolute and not np.nanmin(covariance.count_residuals(fit)) > 0:
        raise _build_saturation_error(fit.size, int(fit.observation_counts.sum()), cov)


def _build_saturation_error(size: int, count: int, cov: str = "") -> ValueError:
    remedy = ', or cov="likelihood" if the counts are exactly Poisson' * (cov == "moderated")
    return ValueError(
        f"{format_count(size, 'parameter')} and {format_count(count, 'target')} leave no "
        f"residuals to estimate the noise from. Add rows, or use fewer parameters{remedy}."
    )


def validate_curvature(fit: LinearizedFit, cov: str, is_kinked: bool) -> None:
    if is_kinked:
        raise ValueError(
            f"cov={cov!r} needs the loss's curvature, but this optimum lies on a kink, where there "
            'is none. Use cov="bootstrap".'
        )
    if not (fit.squares and cov in ("classical", "likelihood")) and not fit.has_curvature:
        raise ValueError(
            "the loss has no curvature in some direction at this fit, so the data do not "
            "determine the parameters there. Drop redundant parameters, or, if the loss is "
            'linear for most residuals, use cov="bootstrap".'
        )


def validate_likelihood_scale(fit: LinearizedFit) -> None:
    """A loss of the residual fixes the size of the noise. Refuse it if the residuals disagree."""
    if not fit.is_separable or not (
        fit.squares or structure.analyze_loss(fit.traced).is_function_of_residual
    ):
        return
    count = float(np.nansum(covariance.count_residuals(fit)))
    if fit.squares:
        ratio = fit.sum_factor * float(covariance.estimate_dispersion(fit).mean())
    else:  # for a likelihood, the slopes' variance equals their mean curvature
        squares = np.sum(fit.slopes**2 / fit.counts)
        ratio = fit.sum_factor * squares / fit.curvatures.sum()
        ratio *= fit.observation_counts.sum() / count
    if count >= 1 and not SIGNIFICANCE / 2 < chdtrc(count, count * ratio) < 1 - SIGNIFICANCE / 2:
        raise ValueError(
            f'cov="likelihood" needs the loss to be the negative log-likelihood, scale included, '
            f"but the residuals show that {get_function_name(fit.traced.problem.loss)} is not: the "
            f"standard errors would be {format_number(ratio**-0.5, 2)} times the right ones. Leave "
            "out cov, fit the scale as a parameter, or pass known errors as sigma."
        )
