"""`solve` with a penalty, against scikit-learn and SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, linear_model

import gradfit as gf
from tests.solvers.assertions import assert_loss_matches_reference, solve_and_verify

DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)
ignore_convergence_warning = pytest.mark.filterwarnings("ignore::gradfit.ConvergenceWarning")


def get_estimator_coefficients(estimator):
    return np.append(estimator.intercept_, estimator.coef_)


def test_quantile_with_lasso_matches_scikit_learn():
    reference = linear_model.QuantileRegressor(quantile=0.3, alpha=0.5).fit(*DIABETES)
    fit = solve_and_verify(*DIABETES, loss=gf.losses.quantile(0.3), penalty=gf.penalties.lasso(0.5))
    assert_loss_matches_reference(fit, get_estimator_coefficients(reference))
    assert_array_equal(fit.params["slope"] == 0, np.abs(reference.coef_) < 1e-10)


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(20, 1), (0.01, 1), (10, 0.5)])
@pytest.mark.parametrize("row_count", [442, 8])
def test_elastic_net_matches_scikit_learn(alpha, l1_ratio, row_count):
    x, y = (array[:row_count] for array in DIABETES)
    reference = linear_model.ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**7)
    reference.fit(x, y)
    penalty = gf.penalties.elastic_net(2 * alpha * l1_ratio, alpha * (1 - l1_ratio))
    fit = solve_and_verify(x, y, penalty=penalty)
    assert_loss_matches_reference(fit, get_estimator_coefficients(reference))
    assert_array_equal(fit.params["slope"] == 0, reference.coef_ == 0)


def test_lasso_on_very_wide_data_matches_scikit_learn(rng):
    x = rng.randn(60, 30_000) + 3
    y = x[:, :4].sum(axis=1) + rng.randn(60)
    fit = solve_and_verify(x, y, penalty=gf.penalties.lasso(0.6))
    expected = linear_model.Lasso(0.3, tol=1e-12, max_iter=10**5).fit(x, y).coef_
    assert_allclose(fit.params["slope"], expected, atol=1e-8)
    assert_array_equal(fit.params["slope"] == 0, expected == 0)


@pytest.mark.parametrize(
    "penalty",
    [gf.penalties.lasso(0.3), lambda p: 0.3 * jnp.abs(p["slope"]).sum()],
    ids=["builtin", "custom"],
)
def test_lasso_with_multiple_outputs_matches_scikit_learn(penalty, regression_data, rng):
    x, y = regression_data[0], np.column_stack([regression_data[1], rng.randn(200)])
    expected = linear_model.Lasso(0.3, tol=1e-14).fit(x, y).coef_.T
    assert_allclose(solve_and_verify(x, y, penalty=penalty).params["slope"], expected, rtol=1e-8)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # Older scikit-learn has no alternative.
def test_wide_ridge_logistic_uses_lbfgs_and_matches_scikit_learn(rng):
    x = rng.randn(60, 1200)
    y = 1.0 * (x[:, 0] > 0)
    reference = linear_model.LogisticRegression(C=1 / 12, tol=1e-12).fit(x, y)
    fit = solve_and_verify(x, y, loss=gf.losses.logistic, penalty=gf.penalties.ridge(0.1))
    assert fit.method == "L-BFGS"
    assert_loss_matches_reference(fit, get_estimator_coefficients(reference))


def test_large_group_lasso_gives_intercept_only_model(regression_data):
    x, y = regression_data
    fit = solve_and_verify(x, y, penalty=lambda p: 1e3 * jnp.linalg.norm(p["slope"]))
    assert fit.loss == pytest.approx(y.var(), rel=1e-6)


@ignore_convergence_warning
def test_indicator_penalty_gives_feasible_point_below_initial_objective():
    problem = gf.Problem(
        *gf.datasets.stackloss(), penalty=lambda p: jnp.where(jnp.all(p["slope"] >= 0), 0, jnp.inf)
    )
    fit = gf.solve(problem)
    # `init` is feasible too, so a finite objective alone would not show any progress.
    assert problem.objective(fit.params) < problem.objective(problem.init)
    assert fit.loss == pytest.approx(float(problem.objective(fit.params)))


@ignore_convergence_warning
def test_l0_penalty_reports_local_optimum():
    problem = gf.Problem(*gf.datasets.stackloss(), penalty=lambda p: 5.0 * jnp.sum(p["slope"] != 0))
    assert "local" in str(gf.solve(problem))


@ignore_convergence_warning
def test_square_root_penalty_is_no_worse_than_unpenalized_optimum():
    unpenalized = gf.Problem(*gf.datasets.stackloss())
    problem = unpenalized.replace(penalty=lambda p: jnp.sqrt(jnp.abs(p["slope"])).sum())
    assert gf.solve(problem).loss <= problem.objective(gf.solve(unpenalized).params)
