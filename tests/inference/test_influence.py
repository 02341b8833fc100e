"""Fit statistics, bands, error propagation and influence, against statsmodels and refits."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import gradfit as gf
from tests.coverage_scenarios import gamma_loss
from tests.oracles import add_intercept_column

X, Y = gf.datasets.stackloss()
DESIGN = add_intercept_column(X)


def summarize(x=X, y=Y, **arguments):
    return gf.summary(gf.solve(gf.Problem(x, y, **arguments)))


@pytest.mark.parametrize("weights", [np.ones(21), 1 + np.arange(21) % 3], ids=["ols", "wls"])
def test_least_squares_figures_match_statsmodels(weights):
    summary, expected = summarize(weights=weights), sm.WLS(Y, DESIGN, weights).fit()
    assert_allclose(
        [summary.adjusted_r2, summary.f_statistic, summary.f_pvalue, summary.residual_stderr],
        [expected.rsquared_adj, expected.fvalue, expected.f_pvalue, np.sqrt(expected.scale)],
    )
    band = summary.prediction_band(X[:4], 0.8, weights=2.5)
    reference = expected.get_prediction(DESIGN[:4], weights=2.5)
    assert_allclose(np.transpose(band), reference.conf_int(obs=True, alpha=0.2))
    influence = sm.OLS(expected.model.wendog, expected.model.wexog).fit().get_influence()
    assert_allclose(summary.leverage, influence.hat_matrix_diag)
    assert_allclose(summary.studentized_residuals, influence.resid_studentized_internal)
    assert_allclose(summary.cooks_distance, influence.cooks_distance[0])
    assert summary.parameter_names == ["intercept", "slope[0]", "slope[1]", "slope[2]"]


def test_each_output_has_its_own_figures():
    summary, second = summarize(y=np.column_stack([Y, np.log(Y)])), summarize(y=np.log(Y))
    assert summary.residual_stderr[1] == pytest.approx(second.residual_stderr)
    assert_allclose(summary.cooks_distance[:, 1], second.cooks_distance)
    assert_allclose(summary.prediction_band(X)[0][:, 1], second.prediction_band(X)[0])
    assert summary.f_statistic is None


@pytest.mark.parametrize(
    ("loss", "family", "y"),
    [
        (gf.losses.poisson, sm.families.Poisson(), Y),
        (gf.losses.logistic, sm.families.Binomial(), 1.0 * (np.arange(21) % 3 == 0)),
    ],
    ids=["poisson", "logistic"],
)
def test_likelihood_influence_matches_statsmodels(loss, family, y):
    summary = summarize(y=y, loss=loss)
    influence = sm.GLM(y, DESIGN, family).fit(tol=1e-14).get_influence()
    assert_allclose(summary.leverage, influence.hat_matrix_diag, rtol=1e-6)
    assert_allclose(summary.studentized_residuals, influence.resid_studentized, rtol=1e-6)
    assert_allclose(summary.cooks_distance, influence.cooks_distance[0], rtol=1e-6)


def test_influence_of_own_loss_and_model_predicts_refits(rng):
    x = rng.uniform(0.5, 3, 40)
    y = rng.gamma(20, 2 * x / (1 + x) / 20)

    def model(p, x):
        return jnp.log(p[0] * x / (p[1] + x))

    problem = gf.Problem(x, y, model=model, loss=gamma_loss, init=np.array([2.0, 1.0]))
    summary = gf.summary(fit := gf.solve(problem), cov="likelihood")
    refits = [gf.solve(problem.replace(weights=np.arange(40) != row)) for row in range(40)]
    changes = np.array([refit.params - fit.params for refit in refits])
    expected = np.sum(changes @ np.linalg.inv(summary.covariance) * changes, axis=1) / 2
    assert_allclose(summary.cooks_distance, expected, rtol=0.2)
    assert_allclose(np.sign(summary.studentized_residuals), np.sign(y - np.exp(fit.predict(x))))


def test_own_gamma_loss_has_pearson_residuals():
    summary = summarize(loss=gamma_loss)
    expected = sm.GLM(Y, DESIGN, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-14)
    pearson = summary.studentized_residuals * np.sqrt(1 - summary.leverage)
    assert_allclose(pearson, expected.resid_pearson / np.sqrt(expected.scale), rtol=1e-6)


def test_robust_loss_shows_its_outlier(rng):
    x = rng.randn(200)
    y = x + rng.randn(200) + 30 * (np.arange(200) == 7)
    assert summarize(x, y, loss=gf.losses.huber()).studentized_residuals[7] > 20


def test_dropped_and_exactly_fitted_rows_have_no_residual():
    summary = summarize(np.column_stack([X, np.arange(21) == 1]), weights=np.arange(21) != 0)
    assert_allclose(summary.leverage[:2], [0, 1])
    assert np.isnan(summary.studentized_residuals).tolist() == [True] * 2 + [False] * 19


def test_influence_is_omitted_at_a_kink():
    summary = gf.summary(gf.solve(gf.Problem(X, Y, loss=gf.losses.mae)), resamples=5)
    assert summary.leverage is None
    with pytest.raises(ValueError, match="curvature"):
        gf.plot.diagnostics(summary)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"fixed": "intercept"}, "no intercept"),
        ({"model": lambda p, x: p[0] + p[1] * x[:, 0] + x[:, 1], "init": np.zeros(2)}, "offset"),
        ({"model": lambda p, x: jnp.exp(p[0] + p[1] * x[:, 0]), "init": np.zeros(2)}, "linear"),
        ({"loss": gf.losses.log_cosh}, "not a squared error"),
    ],
)
def test_f_statistic_is_omitted_where_models_are_not_nested(arguments, reason):
    summary = summarize(**arguments)
    assert summary.f_statistic is None
    assert reason in summary.omitted["f_statistic"]


def test_prediction_band_uses_known_sigma():
    summary = summarize(sigma=2.0)
    (lower, upper), (inner, outer) = summary.prediction_band(X), summary.confidence_band(X)
    assert_allclose((upper - lower) ** 2 - (outer - inner) ** 2, (2 * 1.959964 * 2) ** 2, 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigma": Y}, "sigma differs"),
        ({"loss": gf.losses.poisson}, "not a squared error"),
        ({"loss": lambda p, y: (p / y - 1) ** 2}, "no single size"),
    ],
)
def test_prediction_band_is_refused_without_a_noise_size(arguments, message):
    with pytest.raises(ValueError, match=message):
        summarize(**arguments).prediction_band(X)


def test_propagated_error_matches_the_formula_for_a_ratio():
    summary = summarize()
    value, stderr = summary.propagate_error(lambda p: {"ratio": p["slope"][0] / p["slope"][1]})
    a, b = summary.fit.params["slope"][:2]
    gradient = np.array([0, 1 / b, -a / b**2, 0])
    assert value["ratio"] == pytest.approx(a / b)
    assert stderr["ratio"] == pytest.approx(np.sqrt(gradient @ summary.covariance @ gradient))
    with pytest.raises(ValueError, match="NaN or infinite"):
        summary.propagate_error(lambda p: jnp.log(p["intercept"]))


def test_propagated_error_is_omitted_at_a_bound():
    summary = summarize(bounds={"slope": (0, None)})
    with pytest.warns(UserWarning, match="at a bound"):
        _, stderr = summary.propagate_error(lambda p: p["slope"])
    assert np.isnan(stderr).tolist() == [False, False, True]


def test_diagnostics_draws_the_summary():
    summary = summarize()
    axes = gf.plot.diagnostics(summary).axes
    residuals, quantiles, _, leverage = (ax.collections[0].get_offsets().data for ax in axes)
    assert_allclose(residuals[:, 1], Y - summary.fit.predict(X))
    assert (quantiles[:, 0].argsort() == summary.studentized_residuals.argsort()).all()
    assert_allclose(leverage.T, [summary.leverage, summary.studentized_residuals])
    assert "20" in [text.get_text() for text in axes[3].texts]
    (contour,) = (line for line in axes[3].lines if line.get_label() == "Cook's distance 0.5")
    h, residual = contour.get_xydata()[50]
    assert residual**2 * h / (1 - h) / 4 == pytest.approx(0.5)
