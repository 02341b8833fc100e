"""Choose the covariance that suits a fit, or refuse where any would be wrong."""

import numpy as np
lazy from scipy.special import chdtrc

from gradfit import losses
from gradfit._formatting import get_function_name
from gradfit._inference import bootstrap, covariance, loss_shape, refusals
from gradfit._inference.degrees_of_freedom import DegreesOfFreedom, EffectiveRows, compute_kurtosis
from gradfit._inference.delta_method import Uncertainty
from gradfit._inference.estimates import Summary
from gradfit._inference.fit_statistics import compute_fit_statistics
from gradfit._inference.linearization import LinearizedFit, linearize_fit
from gradfit._inference.report import COVARIANCE_DESCRIPTIONS
from gradfit._inference.weights import (
    WeightType,
    has_binomial_likelihood,
    interpret_weights,
    is_classification,
)
from gradfit._loss_declarations import get_target_domain
from gradfit._scope import open_call_scope
from gradfit._solvers import structure
from gradfit._solvers.linear_objective import has_sparse_curvature
from gradfit._solvers.objectives import compute_parameter_scale, get_objective
from gradfit._solvers.subgradients import is_on_kink
from gradfit._validation.arguments import validate_integer
from gradfit.results import Fit, get_traced_problem

OVERDISPERSION_LEVEL = 0.02

# The effective rows below which simulated intervals missed their level. See docs/uncertainty.md.
MIN_SANDWICH_ROWS = 0.5
MIN_CURVED_ROWS = 1.8
MIN_BOOTSTRAP_ROWS = 2.8
MIN_ROWS_PER_EXCESS_VARIANCE = 3
# HC3, and the bootstrap at a kink, overstate a small group's variance. These degrees of freedom
# offset that.
SANDWICH_OFFSET = 0.3
BOOTSTRAP_OFFSET = 3


@open_call_scope
def summary(
    fit: Fit,
    *,
    cov: str | None = None,
    weight_type: WeightType | None = None,
    resamples: int = 200,
    seed: int = 0,
) -> Summary:
    """Compute standard errors, tests and intervals, for any loss and model.

    It refuses where they would be wrong: away from the optimum, with a penalty, or with dependent
    columns. A figure that has no meaning is left out, and `Summary.omitted` says why.

    Args:
        fit: A converged fit.
        cov: The default is "classical", s²(JᵀJ)⁻¹, for a squared error; "likelihood", the inverse
            Hessian, for `logistic` and `softmax`; "moderated" for `poisson`; "hc3", the
            leverage-corrected sandwich, for other smooth losses; and "bootstrap" at kinks.
            "robust" is White's sandwich H⁻¹(Σ gᵢgᵢᵀ)H⁻¹, without a correction.
        weight_type: "frequency" if a weight counts identical observations, and "precision" if its
            row is one observation. Whole-number weights need it unless the loss is a squared
            error (precisions), or `logistic` or `softmax` (counts).
        resamples: How many times the bootstrap refits.
        seed: For the bootstrap.

    Returns:
        The table, with its figures as attributes.

    >>> import gradfit as gf
    >>> result = gf.summary(gf.solve(gf.Problem(*gf.datasets.line())))
    >>> round(float(result.stderr["slope"]), 4), round(result.r2, 3)
    (0.0527, 0.886)
    """
    traced = get_traced_problem(fit)
    traced.problem._require_rows("standard errors need")
    if cov is not None and cov not in list(COVARIANCE_DESCRIPTIONS):
        choices = ", ".join(map(repr, COVARIANCE_DESCRIPTIONS))
        raise ValueError(f"cov must be one of {choices}, but it is {cov!r}.")
    resamples = validate_integer(resamples, "resamples", minimum=2)
    seed = validate_integer(seed, "seed", minimum=0)
    refusals.validate_fit(traced, fit)
    weights = interpret_weights(traced, weight_type, is_needed=cov != "likelihood")

    with np.errstate(all="ignore"):
        linearized = linearize_fit(fit, weights)
        is_kinked = linearized.squares is None and _is_kinked(linearized)
        is_sparse = _has_sparse_curvature(linearized)
        cov = cov or _choose_covariance(linearized, is_kinked or is_sparse)
        refusals.validate_residual_count(linearized, cov)
        if cov == "bootstrap":
            uncertainty = _estimate_by_bootstrap(linearized, is_kinked, resamples, seed)
        else:
            refusals.validate_curvature(linearized, cov, is_kinked)
            uncertainty = _estimate_from_derivatives(linearized, cov)
        return Summary(
            fit,
            cov,
            weights,
            linearized.params,
            uncertainty,
            compute_fit_statistics(linearized, cov),
            _is_centered=linearized.is_centered,
            _is_smooth=not (is_kinked or is_sparse),
            _is_separable=linearized.is_separable,
            _has_plain_residuals=linearized.squares is None
            or structure.analyze_loss(traced).is_function_of_residual,
        )


def _choose_covariance(fit: LinearizedFit, is_kinked: bool) -> str:
    if fit.squares is not None:
        return "classical"
    if is_kinked:
        return "bootstrap"
    if fit.traced.problem.loss is losses.poisson:
        return "hc3" if _refutes_pooled_variance(fit) else "moderated"
    if not (is_classification(fit.traced) and has_binomial_likelihood(fit.traced, fit.weights)):
        return "hc3"
    if not fit.weights.is_trials or (count := covariance.count_residuals(fit).sum()) < 1:
        return "likelihood"
    # Unlike single labels, proportions can vary more than the binomial allows.
    chi_square = fit.sum_factor * covariance.estimate_dispersion(fit).mean() * count
    return "hc3" if chdtrc(count, chi_square) < OVERDISPERSION_LEVEL else "likelihood"


def _refutes_pooled_variance(fit: LinearizedFit) -> bool:
    """Return whether a small group's residuals are too large for the variance it would borrow."""
    if not (fit.has_curvature and np.nanmin(covariance.count_residuals(fit)) > 0):
        return False
    counts = EffectiveRows.from_fit(fit, fit.curvatures).count(np.eye(len(fit.params)))
    is_small = (counts > MIN_SANDWICH_ROWS) & (counts < covariance.PRIOR_DEGREES_OF_FREEDOM)
    if not is_small.any():
        return False
    roots = (
        covariance.compute_robust_root(fit, True),
        covariance.compute_moderated_root(fit).pooled_root,
    )
    own, pooled, counts = (
        *(np.sum(root[is_small] ** 2, axis=1) for root in roots),
        counts[is_small],
    )
    chi_squares = own / pooled * counts**2 / (counts + 1)  # HC3 overstates by g / (g − 1)
    return bool(chdtrc(counts, chi_squares).min() * len(counts) < OVERDISPERSION_LEVEL)


def _estimate_from_derivatives(fit: LinearizedFit, cov: str) -> Uncertainty:
    problem = fit.traced.problem
    if cov in ("robust", "hc3", "moderated"):
        fit.traced.require_reduction("robust standard errors need", fit.params)
    if cov == "robust":
        return Uncertainty(covariance.compute_robust_root(fit, is_corrected=False))
    if cov == "hc3":
        return _estimate_by_hc3(fit)
    if cov == "moderated":
        if not (fit.is_separable and (fit.curvatures[fit.is_active] > 0).all()):
            raise ValueError(
                'cov="moderated" needs a loss with a positive curvature for each prediction, but '
                f'{get_function_name(problem.loss)} has none for some. Use cov="hc3".'
            )
        root, _, excess = covariance.compute_moderated_root(fit)
        degrees = DegreesOfFreedom(
            maximum=float(np.nanmin(covariance.count_residuals(fit))),
            rows=EffectiveRows.from_fit(fit, fit.curvatures),
            offset=covariance.PRIOR_DEGREES_OF_FREEDOM,
            min_rows=MIN_ROWS_PER_EXCESS_VARIANCE * excess - 1,
        )
        return Uncertainty(root, degrees)
    if (sigma := problem._element_sigma) is not None:
        return Uncertainty(covariance.compute_known_error_root(fit, sigma))
    if cov == "likelihood" and not (problem.loss is losses.mse or problem.loss is losses.sse):
        refusals.validate_likelihood_scale(fit)
        if problem.loss is losses.logistic and covariance.can_correlate_outputs(fit):
            return Uncertainty(covariance.compute_classical_root(fit, np.array(1 / fit.sum_factor)))
        return Uncertainty(covariance.compute_likelihood_root(fit))
    if fit.squares is None:
        raise ValueError(
            f'cov="classical" holds only for squared errors, but the loss is '
            f'{get_function_name(problem.loss)}. Use "hc3", or "likelihood" if it is one.'
        )
    dispersion, counts = covariance.estimate_dispersion(fit), covariance.count_residuals(fit)
    if cov == "likelihood":  # the Gaussian's, at its own estimate of the variance
        dispersion = dispersion * counts / fit.observation_counts
    degrees = DegreesOfFreedom(float(np.nanmin(counts)) if cov == "classical" else np.inf)
    return Uncertainty(covariance.compute_classical_root(fit, dispersion), degrees)


def _estimate_by_hc3(fit: LinearizedFit) -> Uncertainty:
    precisions = fit.curvatures if fit.squares else fit.row_scales[:, None]
    rows, curved_fraction = EffectiveRows.from_fit(fit, precisions), 1.0
    if fit.squares is None and loss_shape.is_residual_loss(fit):
        # Where a robust loss is nearly straight, a row tells nothing about the Hessian.
        curvatures, counts = fit.curvatures / fit.row_scales[:, None], fit.counts * fit.is_active
        curved_fraction = (
            np.sum(counts * curvatures) ** 2 / np.sum(counts * curvatures**2) / counts.sum()
        )
    degrees = DegreesOfFreedom(
        rows=rows,
        factor=min(2 / max(compute_kurtosis(fit, precisions) - 1, 2), curved_fraction),
        offset=SANDWICH_OFFSET,
        min_rows=max(MIN_SANDWICH_ROWS, MIN_CURVED_ROWS / curved_fraction - 1),
    )
    is_tied = None if loss_shape.is_perfect_fit(fit) else rows.find_tied()
    return Uncertainty(covariance.compute_robust_root(fit, is_corrected=True), degrees, is_tied)


def _estimate_by_bootstrap(
    fit: LinearizedFit, is_kinked: bool, resample_count: int, seed: int
) -> Uncertainty:
    estimates = bootstrap.draw_estimates(fit, is_kinked, resample_count, seed)
    root = (estimates - estimates.mean(axis=0)).T / np.sqrt(resample_count - 1)
    precisions = fit.row_scales[:, None]
    kurtosis = compute_kurtosis(fit, precisions**2 / fit.counts)
    if is_kinked and fit.is_separable:
        kurtosis = max(kurtosis, loss_shape.compute_hinge_kurtosis(fit))
    degrees = DegreesOfFreedom(
        maximum=resample_count - 1,
        rows=EffectiveRows.from_fit(fit, precisions),
        factor=1 / kurtosis if is_kinked else 2 / max(kurtosis - 1, 2),
        offset=BOOTSTRAP_OFFSET * is_kinked,
        min_rows=MIN_BOOTSTRAP_ROWS * (kurtosis if is_kinked else 1),
    )
    can_tie = is_kinked and not loss_shape.is_perfect_fit(fit)
    return Uncertainty(root, degrees, bootstrap.find_tied(fit, estimates) if can_tie else None)


def _is_kinked(fit: LinearizedFit) -> bool:
    """Return whether the fit lies on a kink, or between two where there is no curvature."""
    traced, params = fit.traced, fit.params
    if structure.has_hinge_loss(traced):
        return True
    if structure.is_smooth(traced) or (
        get_target_domain(traced.problem.loss) and structure.is_linear_model(traced)
    ):
        return False
    objective, scale = get_objective(traced), compute_parameter_scale(traced, params)
    scale[traced.bounds.find_touched(params)] = 0
    return not objective.hessian_vector_product(params, scale).any() or is_on_kink(
        objective, params, scale
    )


def _has_sparse_curvature(fit: LinearizedFit) -> bool:
    """Return whether the loss's curvature comes from too few rows to be estimated."""
    if fit.squares or get_target_domain(fit.traced.problem.loss) or not fit.is_separable:
        return False
    curvatures = fit.curvatures[fit.is_active]
    if not curvatures.all() and not fit.has_curvature:
        return True
    counts = np.broadcast_to(fit.counts, fit.curvatures.shape)[fit.is_active]
    per_copy = (fit.curvatures / fit.row_scales[:, None])[fit.is_active]
    copies = np.repeat(per_copy, np.minimum(counts, 3 * fit.size).astype(int))
    return has_sparse_curvature(copies, fit.size)
