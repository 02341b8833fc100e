"""The estimates of a fit, with their standard errors, tests and intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
lazy from scipy.special import stdtr

from gradfit._dtypes import get_widest_float
from gradfit._exceptions import issue_warning
from gradfit._formatting import format_list
from gradfit._inference import report
from gradfit._inference.covariance import estimate_dispersion
from gradfit._inference.delta_method import (
    Uncertainty,
    compute_critical_values,
    differentiate_function,
)
from gradfit._inference.fit_statistics import FitStatistics
from gradfit._inference.influence import Influence, compute_influence
from gradfit._inference.linearization import (
    find_free_parameters,
    linearize_at,
    linearize_fit,
)
from gradfit._inference.weights import RowWeights, WeightType
from gradfit._loss_declarations import get_target_domain
from gradfit._problem_rows import validate_new_features
from gradfit._pytree import FlatLayout, Params, UserPytree
from gradfit._reports import Printable, Report
from gradfit._scope import open_call_scope
from gradfit._solvers.structure import get_prediction_shape
from gradfit._validation.arguments import validate_function
from gradfit._validation.arrays import expand_positive
from gradfit.core.objective import Pytree
from gradfit.results import Fit


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Printable):
    """The uncertainty of a fit. Figures for the parameters come in the parameters' own shape.

    A figure that has no meaning is None, or NaN within an array, and `omitted` gives the reason.
    """

    fit: Fit
    cov: str
    _weights: RowWeights
    _estimates: np.ndarray
    _uncertainty: Uncertainty
    _fit_statistics: FitStatistics
    _is_centered: bool
    _is_smooth: bool
    _is_separable: bool
    _has_plain_residuals: bool
    """Whether y − prediction is the residual. A loss may compare predictions with log(y)."""

    @property
    def weight_type(self) -> WeightType | None:
        """What the weights were taken for. None if there are none but 0 and 1."""
        return self._weights.kind

    @property
    def parameter_names(self) -> list[str]:
        """In the order of `covariance` and `to_records`."""
        return list(map(self.fit._traced.parameters.get_name, range(len(self._estimates))))

    @property
    def covariance(self) -> np.ndarray:
        """In the order of `parameter_names`. It is NaN for a parameter without a standard error."""
        root = np.where(np.isnan(self._errors)[:, None], np.nan, self._uncertainty.root)
        return root @ root.T

    @property
    def stderr(self) -> UserPytree:
        """The roots of the covariance's diagonal. It is 0 for a fixed parameter."""
        return self._unflatten(self._errors, fixed_value=0.0)

    @property
    def statistics(self) -> UserPytree:
        """Each estimate over its standard error."""
        return self._unflatten(self._statistics, fixed_value=np.nan)

    @property
    def pvalues(self) -> UserPytree:
        """Two-sided, against a true value of zero."""
        return self._unflatten(self._pvalues, fixed_value=np.nan)

    @property
    def degrees_of_freedom(self) -> float:
        """Of the tests' t distribution, or the fewest if they differ. Infinite if it is normal."""
        return float(np.fmin.reduce(self._measures[1]))

    @property
    def r2(self) -> float | None:
        """1 − Σr² / Σ(y − mean y)², with or without an intercept."""
        return _drop_reason(self._fit_statistics.r2)

    @property
    def adjusted_r2(self) -> float | None:
        """R², with each sum divided by its degrees of freedom. For a squared error."""
        return _drop_reason(self._fit_statistics.adjusted_r2)

    @property
    def residual_stderr(self) -> float | np.ndarray | None:
        """s, the noise of an observation of weight 1, for each output. For a squared error."""
        return _drop_reason(self._fit_statistics.residual_stderr)

    @property
    def f_statistic(self) -> float | None:
        """For the test of a linear model against a constant."""
        return (test := _drop_reason(self._fit_statistics.f_test)) and test.statistic

    @property
    def f_pvalue(self) -> float | None:
        """That of `f_statistic`."""
        return (test := _drop_reason(self._fit_statistics.f_test)) and test.pvalue

    @property
    def chi_square(self) -> float | None:
        """Σ (r / sigma)², for a problem with `sigma`."""
        return _drop_reason(self._fit_statistics.chi_square)

    @property
    def leverage(self) -> np.ndarray | None:
        """How far each row draws its own prediction, from 0 to 1. None at a kink."""
        return self._expand_rows(self._influence and self._influence.leverage, 0.0)

    @property
    def studentized_residuals(self) -> np.ndarray | None:
        """Each row's target − prediction, over its standard deviation within this fit."""
        return self._expand_rows(self._influence and self._influence.studentized_residuals, np.nan)

    @property
    def cooks_distance(self) -> np.ndarray | None:
        """How far deleting each row would move the parameters, in squared standard errors."""
        return self._expand_rows(self._influence and self._influence.cooks_distance, 0.0)

    @property
    def omitted(self) -> dict[str, str]:
        """The reason for each figure that is left out, by attribute or by parameter name."""
        return report.list_omissions(self)

    def conf_int(self, level: float = 0.95) -> tuple[Params, Params]:
        """Compute each parameter's interval, estimate ± critical value × standard error.

        Args:
            level: The confidence level, between 0 and 1.

        Returns:
            The lower and the upper ends, cut off at any bounds.
        """
        lower, upper = self._compute_intervals(level)
        return self._unflatten(lower), self._unflatten(upper)

    @open_call_scope
    def confidence_band(self, x: object, level: float = 0.95) -> tuple[Pytree, Pytree]:
        """Compute an interval for each prediction, from its variance J Σ Jᵀ by the delta method.

        It is the uncertainty of the curve, to first order, and not the scatter of new data.

        Args:
            x: The rows to predict.
            level: The confidence level, between 0 and 1.

        Returns:
            The lower and the upper ends, each shaped like the predictions.
        """
        return self._compute_band(validate_new_features(self.fit.problem, x).values, level, 0.0)

    @open_call_scope
    def prediction_band(
        self, x: object, level: float = 0.95, *, weights: object = None, sigma: object = None
    ) -> tuple[Pytree, Pytree]:
        """Compute an interval for a new observation at each row, under a squared error.

        It adds the variance of the noise, which is taken to be normal, to that of the curve.

        Args:
            x: The rows to predict.
            level: The fraction of new observations that it should hold, between 0 and 1.
            weights: The new observations' precisions, on the scale of the problem's. The default
                is 1.
            sigma: Their known standard deviations. It is needed if the problem's `sigma` varies.

        Returns:
            The lower and the upper ends, each shaped like the predictions.
        """
        features = validate_new_features(self.fit.problem, x).values
        shape = (len(features), *(get_prediction_shape(self.fit._traced) or ())[1:])
        noise = self._get_noise() if sigma is None else expand_positive(sigma, "sigma", shape)
        if weights is not None:
            noise = noise / np.sqrt(expand_positive(weights, "weights", shape))
        return self._compute_band(features, level, np.broadcast_to(noise, shape).ravel())

    @open_call_scope
    def propagate_error(self, function: Callable[..., Pytree]) -> tuple[UserPytree, UserPytree]:
        """Compute a function of the parameters and its standard error, by the delta method.

        Args:
            function: A JAX function of the parameters. It returns a number, an array or a pytree.

        Returns:
            Its value at the estimates, and the standard errors √(∇f Σ ∇fᵀ) in the same shape.

        >>> import gradfit as gf
        >>> result = gf.summary(gf.solve(gf.Problem(*gf.datasets.line())))
        >>> value, stderr = result.propagate_error(lambda p: 2 * p["slope"])
        >>> round(float(stderr), 4)
        0.1054
        """
        validate_function(function, "function", "function(params)", 1)
        layout, values, jacobian = differentiate_function(
            self.fit._traced.parameters, function, self._estimates
        )
        errors = self._uncertainty.measure(jacobian)[0]
        errors[jacobian[self._is_at_bound].any(axis=0)] = np.nan
        self._warn_of_omissions(errors, jacobian)
        value, stderr = (
            jax.tree.map(lambda a: a[()], layout.unflatten(v)) for v in (values, errors)
        )
        return value, stderr

    def to_records(self, level: float = 0.95) -> list[dict[str, Any]]:
        """List the table's rows, for `pandas.DataFrame` or `polars.DataFrame`.

        Args:
            level: The confidence level of `lower` and `upper`.

        Returns:
            For each fitted parameter: `name`, `estimate`, `stderr`, `statistic`, `pvalue`,
            `lower` and `upper`.
        """
        estimates, (lower, upper) = self._estimates, self._compute_intervals(level)
        columns = {
            "name": self.parameter_names,
            "estimate": estimates.tolist(),
            "stderr": self._errors.tolist(),
            "statistic": self._statistics.tolist(),
            "pvalue": self._pvalues.tolist(),
            "lower": lower.tolist(),
            "upper": upper.tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    @property
    def _is_at_bound(self) -> np.ndarray:
        reached = self.fit._traced.parameters.find_bounds_reached(self.fit.history.vectors[-1])
        return np.isin(np.arange(len(self._estimates)), list(reached))

    @cached_property
    def _measures(self) -> tuple[np.ndarray, np.ndarray]:
        return self._uncertainty.measure(np.eye(len(self._estimates)))

    @property
    def _errors(self) -> np.ndarray:
        return np.where(self._is_at_bound, np.nan, self._measures[0])

    @property
    def _statistics(self) -> np.ndarray:
        is_tested = find_free_parameters(self.fit) & (not self._fit_statistics.is_perfect)
        with np.errstate(all="ignore"):  # one of several outputs may have errors of zero
            return np.where(is_tested, self._estimates / self._errors, np.nan)

    @property
    def _pvalues(self) -> np.ndarray:
        return 2 * stdtr(self._measures[1], -np.abs(self._statistics))

    @cached_property
    @open_call_scope
    @np.errstate(all="ignore")
    def _influence(self) -> Influence | None:
        if not self._is_smooth:
            return None
        linearized, problem, dispersion = (
            linearize_fit(self.fit, self._weights),
            self.fit.problem,
            None,
        )
        if (sigma := problem._element_sigma) is not None:
            dispersion = (linearized.curvatures * sigma.reshape(len(sigma), -1) ** 2)[0]
        elif linearized.squares is not None:
            dispersion = estimate_dispersion(linearized)
        elif self.cov == "likelihood" or (
            get_target_domain(problem.loss) and self.weight_type != "precision"
        ):
            dispersion = np.array(1 / linearized.sum_factor)
        influence = compute_influence(linearized, dispersion)
        is_perfect = self._fit_statistics.is_perfect
        return Influence(influence.leverage, None, None) if is_perfect else influence

    def _expand_rows(self, table: np.ndarray | None, fill_value: float) -> np.ndarray | None:
        """Give a table a row for each of the problem's, and the shape of its outputs."""
        if table is None:
            return None
        expanded = np.full((len(self._weights.is_kept), table.shape[1]), fill_value)
        expanded[self._weights.is_kept] = table
        shape = get_prediction_shape(self.fit._traced) or ()
        return expanded.reshape(-1, *shape[1:]) if table.shape[1] > 1 else expanded[:, 0]

    def _get_noise(self) -> np.ndarray | float:
        if (sigma := self.fit.problem._element_sigma) is not None:
            if (sigma != sigma[0]).any():
                raise ValueError(
                    "the problem's sigma differs between rows, so that of a new observation is "
                    "unknown. Pass it, as in prediction_band(x, sigma=0.5)."
                )
            return sigma[0]
        if isinstance(stderr := self._fit_statistics.residual_stderr, str):
            raise ValueError(
                f"a prediction band needs the size of the noise, but {stderr}. For the uncertainty "
                "of the curve, use confidence_band. For the scatter of new data under any noise, "
                "fit losses.quantile(0.025) and losses.quantile(0.975)."
            )
        return stderr

    def _compute_band(
        self, features: Any, level: float, noise: np.ndarray | float
    ) -> tuple[Pytree, Pytree]:
        traced = self.fit._traced
        model = traced.get_model(len(features), self._estimates, get_widest_float())
        predictions, jacobian = linearize_at(traced, model, self._estimates, features)
        jacobian, layout = np.asarray(jacobian), FlatLayout.from_pytree(predictions)
        errors, degrees = self._uncertainty.measure(jacobian)
        if self._uncertainty.degrees_of_freedom.rows is not None and np.any(noise):
            share = errors**2 / (errors**2 + noise**2)
            degrees = 1 / (
                share**2 / degrees + (1 - share) ** 2 / self._fit_statistics.residual_count
            )
        widths = compute_critical_values(level, degrees) * np.hypot(errors, noise)
        self._warn_of_omissions(errors, jacobian)
        center = layout.flatten(predictions)
        return layout.unflatten(center - widths), layout.unflatten(center + widths)

    def _warn_of_omissions(self, errors: np.ndarray, jacobian: np.ndarray) -> None:
        if (is_missing := np.isnan(errors) & np.isfinite(jacobian).all(axis=0)).any():
            is_cause = jacobian[:, is_missing].any(axis=1) & np.isnan(self._errors)
            names, omitted = self.fit._traced.parameters.list_names(is_cause), self.omitted
            cause = report.FEW_ROWS_REASON
            if names:
                cause = f"{format_list(names, 4)} has no standard error: {omitted[names[0]]}"
            issue_warning(
                UserWarning(
                    f"{is_missing.sum():,} of {len(errors):,} results are NaN, since {cause}."
                )
            )

    def _compute_intervals(self, level: float) -> np.ndarray:
        widths = compute_critical_values(level, self._measures[1]) * self._errors
        return self.fit._traced.bounds.project(self._estimates + np.outer([-1, 1], widths))

    def _unflatten(self, vector: np.ndarray, fixed_value: float | None = None) -> Params:
        parameters = self.fit._traced.parameters
        return parameters.restore_fixed(parameters.layout.unflatten(vector), fixed_value)

    def _build_report(self) -> Report:
        return report.build_report(self)


def _drop_reason[T](figure: T | str) -> T | None:
    return None if isinstance(figure, str) else figure
