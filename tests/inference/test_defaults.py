"""The default covariance of each loss, the meaning of weights, and the figures that are omitted."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import gradfit as gf
from gradfit._formatting import get_function_name
from tests.coverage_scenarios import SCENARIOS, gamma_loss, measure_coverage
from tests.helpers import normalize_whitespace
from tests.oracles import add_intercept_column, flatten_linear_params

QUICK_SCENARIOS = [
    "poisson, negative binomial",
    "logistic, frequencies",
    "own gamma, group of 5",
    "poisson, one overdispersed group",
    "huber, group of 5",
    "softmax",
    "own Huber, precisions",
    "logistic, sampling weights",
    "poisson, rates with exposures",
]


def summarize(x, y, cov=None, weight_type=None, **arguments):
    return gf.summary(gf.solve(gf.Problem(x, y, **arguments)), cov=cov, weight_type=weight_type)


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", QUICK_SCENARIOS)
def test_default_intervals_cover_the_truth(name):
    scenario = SCENARIOS[name]
    intervals = list(map(scenario.compute_intervals, range(300)))
    coverage, reported_share = measure_coverage(intervals, scenario.true_effects)
    assert reported_share.min() == 1
    assert 0.92 <= coverage.mean() <= 0.98
    assert coverage.min() >= 0.91


@pytest.mark.sampled(4)
@pytest.mark.parametrize("group_size", [1, 2, 3, 5])
def test_poisson_test_of_rare_dummy_holds_its_level(group_size, rng):
    x = 1.0 * (np.arange(100) < group_size)
    summaries = (summarize(x, rng.poisson(20, 100), loss=gf.losses.poisson) for _ in range(300))
    assert 0.02 <= np.mean([summary.pvalues["slope"] < 0.05 for summary in summaries]) <= 0.08


def test_logistic_table_of_counts_matches_expanded_rows():
    x, y, counts = np.array([0, 0, 1, 1]), np.array([1, 0, 1, 0]), [700, 300, 550, 450]
    expected = sm.Logit(np.repeat(y, counts), add_intercept_column(np.repeat(x, counts))).fit()
    as_labels = summarize(x, y, loss=gf.losses.logistic, weights=counts)
    as_proportions = summarize([0, 1], [0.7, 0.55], loss=gf.losses.logistic, weights=[1000, 1000])
    for summary in (as_labels, as_proportions):
        assert_allclose(flatten_linear_params(summary.pvalues), expected.pvalues, rtol=1e-6)


def test_logistic_uses_sandwich_where_it_is_not_the_likelihood(rng):
    x, loss = rng.randn(60), gf.losses.logistic
    overdispersed = rng.binomial(50, rng.beta(2, 2, 60)) / 50
    assert summarize(x, overdispersed, loss=loss, weights=np.full(60, 50)).cov == "hc3"
    assert summarize(x, rng.rand(60), loss=loss).cov == "hc3"
    assert summarize(x, rng.rand(60) < 0.5, loss=loss, weights=rng.rand(60)).cov == "hc3"


def test_hc3_matches_statsmodels(regression_data, rng):
    x, y = regression_data
    weights = rng.uniform(0.2, 3, len(y))
    expected = sm.WLS(y, add_intercept_column(x), weights).fit(cov_type="HC3")
    assert_allclose(summarize(x, y, "hc3", weights=weights).covariance, expected.cov_params())


def test_hc3_of_coupled_quadratic_loss_is_the_jackknife(rng):
    def loss(p, y):
        return (p - y) ** 2 + (p - y).sum(axis=1, keepdims=True) ** 2

    x, init = rng.randn(20), np.zeros(3)
    problem = gf.Problem(
        x, rng.randn(20, 2), model=lambda p, x: p[:2] + p[2] * x[:, None], loss=loss, init=init
    )
    fit = gf.solve(problem)
    deleted = [gf.solve(problem.replace(weights=np.arange(20) != row)) for row in range(20)]
    changes = np.array([other.params - fit.params for other in deleted])
    assert_allclose(gf.summary(fit).covariance, changes.T @ changes, rtol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "loss", [gf.losses.poisson, gf.losses.mse, gf.losses.huber(), gamma_loss], ids=get_function_name
)
def test_frequency_weights_match_expanded_rows(loss, rng):
    x, y, counts = rng.randn(30, 2), 1 + rng.poisson(3, 30), rng.randint(4, size=30)
    actual = summarize(x, y, weight_type="frequency", loss=loss, weights=counts)
    expected = summarize(np.repeat(x, counts, axis=0), np.repeat(y, counts), loss=loss)
    assert_allclose(actual.covariance, expected.covariance, rtol=1e-6)
    assert_allclose(*(flatten_linear_params(s.pvalues) for s in (actual, expected)), rtol=1e-6)
    for name in ("leverage", "studentized_residuals", "cooks_distance"):
        assert_allclose(np.repeat(getattr(actual, name), counts), getattr(expected, name), 1e-6)
    assert actual.f_statistic == pytest.approx(expected.f_statistic)


@pytest.mark.parametrize("loss", [gf.losses.poisson, gf.losses.huber()], ids=get_function_name)
def test_whole_number_weights_need_a_type_and_precisions_have_no_scale(loss, rng):
    x, y, weights = rng.randn(40), rng.poisson(3, 40), rng.randint(1, 5, 40)
    with pytest.raises(ValueError, match=r'weight_type="frequency".*"precision"'):
        summarize(x, y, loss=loss, weights=weights)
    whole = summarize(x, y, weight_type="precision", loss=loss, weights=weights)
    scaled = summarize(x, y, loss=loss, weights=weights / 700)
    assert_allclose(whole.covariance, scaled.covariance, rtol=1e-6)
    assert_allclose(whole.cooks_distance, scaled.cooks_distance, rtol=1e-6)
    assert summarize(x, y, loss=loss, weights=weights > 1).weight_type is None


@pytest.mark.parametrize(("weight_type", "message"), [("frequency", "row 1"), ("count", "must be")])
def test_invalid_weight_type_is_rejected(weight_type, message):
    with pytest.raises(ValueError, match=message):
        summarize([0, 1, 2, 3], [1, 2, 2, 5], weight_type=weight_type, weights=[1, 1.5, 2, 1])


@pytest.mark.parametrize("term", [jnp.square, optax.huber_loss], ids=["square", "huber"])
def test_masked_rows_are_not_observations(term, rng):
    x, is_kept = rng.randn(400), rng.rand(400) < 0.3
    y = np.where(is_kept, x + rng.randn(400), -999)
    actual = summarize(x, y, loss=lambda p, y: jnp.where(y == -999, 0, term(p - y)))
    expected = summarize(x[is_kept], y[is_kept], loss=lambda p, y: term(p - y))
    assert_allclose(actual.covariance, expected.covariance, rtol=1e-6)
    for name in ("r2", "adjusted_r2", "f_statistic", "residual_stderr", "degrees_of_freedom"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name))
    assert_allclose(actual.cooks_distance[is_kept], expected.cooks_distance, rtol=1e-6)
    assert_allclose(actual.studentized_residuals[is_kept], expected.studentized_residuals, 1e-6)
    assert not actual.leverage[~is_kept].any()


def test_median_of_ratings_names_the_ties(rng):
    fit = gf.solve(gf.Problem(np.arange(600) % 2, rng.randint(1, 6, 600), loss=gf.losses.mae))
    summary = gf.summary(fit, resamples=30)
    assert np.isnan([*summary.stderr.values(), *summary.pvalues.values()]).all()
    assert "ties" in summary.omitted["slope"]
    assert "nan" not in str(summary)


@pytest.mark.parametrize(("loss", "group_size"), [(gf.losses.log_cosh, 1), (gf.losses.mae, 3)])
def test_group_too_small_for_a_variance_is_omitted(loss, group_size, rng):
    x = np.column_stack([rng.randn(80), np.arange(80) < group_size])
    summary = gf.summary(gf.solve(gf.Problem(x, rng.randn(80), loss=loss)), resamples=30)
    assert np.isnan(summary.stderr["slope"]).tolist() == [False, True]
    assert "too few rows" in normalize_whitespace(summary)
    with pytest.warns(UserWarning, match=r"1 of 2 results are NaN, since slope\[1\]"):
        lower, _ = summary.confidence_band([[0, 0], [0, 1]])
    assert np.isnan(lower).tolist() == [False, True]


@pytest.mark.parametrize(
    "loss", [optax.sigmoid_binary_cross_entropy, lambda z, y: jnp.exp(z) - y * z]
)
def test_r2_is_omitted_where_the_scale_is_unknown(loss, rng):
    summary = summarize(rng.randn(100), rng.rand(100) < 0.3, loss=loss)
    assert summary.r2 is None
    assert "scale is unknown" in summary.omitted["r2"]


def test_r2_is_given_for_own_loss_on_the_scale_of_y(rng):
    x = rng.rand(100)
    y = rng.gamma(5, (1 + 3 * x) / 5)
    init = {"intercept": 2.0, "slope": 0.0}
    summary = summarize(x, y, loss=lambda mean, y: y / mean + jnp.log(mean), init=init)
    assert summary.r2 == pytest.approx(1 - np.mean((summary.fit.predict(x) - y) ** 2) / y.var())


def test_likelihood_of_squared_error_has_the_right_scale(rng):
    x = rng.randn(200)
    y = x + 5 * rng.randn(200)
    expected = sm.OLS(y, add_intercept_column(x)).fit()
    assert_allclose(summarize(x, y, "likelihood").covariance, expected.cov_params() * 198 / 200)
    known = summarize(x, y, "likelihood", loss=lambda p, y: ((p - y) / 5) ** 2 / 2)
    assert_allclose(known.covariance, 25 * expected.normalized_cov_params)
    for loss in (optax.l2_loss, gf.losses.huber(20)):
        with pytest.raises(ValueError, match=r"would be 0\.2 times the right ones"):
            summarize(x, y, "likelihood", loss=loss)


def test_softmax_contrasts_match_statsmodels(rng):
    x = rng.randn(200, 2) * [1, 1e4] + [0, 1e5]
    labels = (np.outer(x[:, 0], [0, 1, -1]) + rng.gumbel(size=(200, 3))).argmax(axis=1)
    expected = sm.MNLogit(labels, add_intercept_column(x)).fit(disp=False, tol=1e-12)

    def subtract_first_class(params):
        table = jnp.vstack([params["intercept"], params["slope"]])
        return table[:, 1:] - table[:, :1]

    own = {"loss": optax.softmax_cross_entropy_with_integer_labels, "cov": "likelihood"}
    first_fixed = {"fixed": ["intercept[0]", "slope[0, 0]", "slope[1, 0]"]}
    for options in ({}, own, first_fixed):
        summary = summarize(x, labels, **{"loss": gf.losses.softmax, **options})
        value, stderr = summary.propagate_error(subtract_first_class)
        assert_allclose(value, expected.params, rtol=1e-6)
        assert_allclose(stderr, expected.bse, rtol=1e-6)


def test_model_with_shared_scale_has_gaussian_errors(rng):
    x = add_intercept_column(rng.randn(150))
    y = x @ [1, 2] + 3 * rng.randn(150)
    problem = gf.Problem(
        x,
        y,
        model=lambda p, x: {"mu": x @ p["w"], "sigma": p["sigma"]},
        loss=lambda p, y: jnp.log(p["sigma"]) + ((y - p["mu"]) / p["sigma"]) ** 2 / 2,
        init={"w": np.zeros(2), "sigma": 1.0},
    )
    fit, expected = gf.solve(problem), sm.OLS(y, x).fit()
    likelihood = gf.summary(fit, cov="likelihood")
    assert_allclose(likelihood.stderr["w"], expected.bse * np.sqrt(148 / 150), rtol=1e-6)
    assert likelihood.stderr["sigma"] == pytest.approx(fit.params["sigma"] / np.sqrt(300))
    assert_allclose(gf.summary(fit, cov="robust").stderr["w"], expected.HC0_se, rtol=1e-6)
    lower, _ = gf.summary(fit).confidence_band(x[:3])
    assert (lower["mu"].shape, lower["sigma"].shape) == ((3,), ())


def test_each_condition_number_names_its_matrix():
    problem = gf.Problem(*gf.datasets.engel())
    assert "scaled features have a condition number" in normalize_whitespace(gf.solve(problem))
    assert "condition number of the Hessian" in str(gf.curvature(problem))


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e6), (86400, 1.7e9), (1e-9, 0)])
def test_softmax_summary_does_not_depend_on_units(scale, offset, rng):
    x = rng.randn(200)
    labels = np.digitize(x + rng.randn(200), [-0.5, 0.5])
    actual, expected = (
        summarize(v, labels, loss=gf.losses.softmax) for v in (scale * x + offset, x)
    )
    assert_allclose(actual.statistics["slope"], expected.statistics["slope"], rtol=1e-5)
    assert_allclose(actual.confidence_band([offset]), expected.confidence_band([0]), rtol=1e-5)


def test_softmax_whose_flat_direction_ends_at_a_bound_converges(rng):
    x = rng.randn(200)
    problem = gf.Problem(x, np.digitize(x + rng.randn(200), [-0.5, 0.5]), loss=gf.losses.softmax)
    bounded = gf.solve(problem.replace(bounds={"slope": (0, None)}))
    assert (bounded.status, bounded.loss) == ("converged", pytest.approx(gf.solve(problem).loss))


def test_frequencies_of_proportions_are_trials():
    actual, expected = (
        summarize(
            [0, 1, 2], [0.2, 0.4, 0.5], cov, weight_type, loss=gf.losses.logistic, weights=[50] * 3
        )
        for cov, weight_type in ((None, "frequency"), ("likelihood", None))
    )
    assert_allclose(actual.covariance, expected.covariance)


def test_contrast_of_correlated_outputs_matches_regression_of_their_difference(rng):
    x, noise = rng.randn(2, 50)
    y = np.column_stack([x + noise, noise + 0.3 * rng.randn(50)])
    _, stderr = summarize(x, y).propagate_error(lambda p: p["slope"][0] - p["slope"][1])
    assert stderr == pytest.approx(summarize(x, y[:, 0] - y[:, 1]).stderr["slope"])


def test_rare_group_that_refutes_the_pooled_variance_keeps_its_own(rng):
    x, y = np.arange(100) < 4, rng.poisson(20, 100)
    assert summarize(x, y, loss=gf.losses.poisson).cov == "moderated"
    y[:4] = [2, 5, 30, 60]
    assert summarize(x, y, loss=gf.losses.poisson).cov == "hc3"


def test_group_of_equal_targets_names_the_ties(rng):
    x = np.column_stack([rng.randn(200), np.arange(200) < 5])
    summary = summarize(x, np.where(x[:, 1], 1, rng.randint(1, 4, 200)), loss=gamma_loss)
    assert np.isnan(summary.stderr["slope"]).tolist() == [False, True]
    assert "ties" in summary.omitted["slope[1]"]


def test_quantile_beyond_the_rows_has_too_few_rows_and_no_r2(rng):
    fit = gf.solve(gf.Problem(*rng.randn(2, 60), loss=gf.losses.quantile(0.99)))
    omitted = gf.summary(fit, resamples=10).omitted
    assert "too few rows" in omitted["slope"]
    assert "asymmetric" in omitted["r2"]


@pytest.mark.parametrize("loss", [gf.losses.mse, gf.losses.huber()], ids=get_function_name)
def test_perfect_fit_has_no_tests(loss, rng):
    x = rng.randn(40, 2)
    summary = summarize(x, 1 + x[:, 0], loss=loss)
    assert np.isnan(summary.pvalues["slope"]).all()
    assert summary.f_statistic is summary.cooks_distance is None
    assert "rounding error" in normalize_whitespace(summary)


def test_report_notes_noise_that_grows_with_the_predictions():
    assert 'prefer cov="hc3"' in normalize_whitespace(summarize(*gf.datasets.engel()))
    assert "hc3" not in str(summarize(*gf.datasets.line()))
