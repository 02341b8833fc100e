"""The scikit-learn estimator."""

import pickle

import numpy as np
import optax
import pandas as pd
import pytest
from sklearn import config_context, datasets, exceptions, linear_model
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gradfit as gf
from gradfit.sklearn import LinearRegression

X, Y = datasets.load_diabetes(return_X_y=True, scaled=False, as_frame=True)


@pytest.mark.filterwarnings("ignore::gradfit.SingularWarning")  # Some checks use dependent columns.
@parametrize_with_checks([LinearRegression(), LinearRegression(penalty=gf.penalties.lasso(0.01))])
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "y", [Y, Y.to_frame(), np.column_stack([Y, np.log(Y)])], ids=["series", "frame", "two_outputs"]
)
def test_attributes_and_predictions_match_scikit_learn(y, fit_intercept, rng):
    weights = rng.rand(len(X))
    estimator, reference = (
        make_estimator(fit_intercept=fit_intercept).fit(X, y, sample_weight=weights)
        for make_estimator in (LinearRegression, linear_model.LinearRegression)
    )
    for name in ("coef_", "intercept_"):
        np.testing.assert_allclose(getattr(estimator, name), getattr(reference, name), strict=True)
    np.testing.assert_allclose(estimator.predict(X), reference.predict(X), strict=True)


@pytest.mark.slow
def test_parallel_grid_search_over_pipeline_matches_ridge():
    param_grid = {
        "linearregression__penalty": [
            gf.penalties.ridge(100),
            lambda p: p["slope"] @ p["slope"] / 99,
        ],
        "linearregression__optimizer": [None, optax.lbfgs()],
    }
    pipeline = make_pipeline(StandardScaler(), LinearRegression(steps=100))
    search = GridSearchCV(pipeline, param_grid, n_jobs=2, cv=2, error_score="raise").fit(X, Y)
    reference = make_pipeline(StandardScaler(), linear_model.Ridge(len(X) / 99)).fit(X, Y)
    np.testing.assert_allclose(search.predict(X), reference.predict(X))


def test_unconverged_fit_warns_and_stores_history_without_data():
    with pytest.warns(gf.ConvergenceWarning, match="standardize"):
        estimator = LinearRegression(optimizer=optax.adam(0.1), steps=7).fit(X, Y)
    assert "slope[age]" in str(estimator.history_)
    np.testing.assert_array_equal(estimator.history_.params["slope"][7], estimator.coef_)
    assert len(pickle.dumps(estimator.history_)) < X.to_numpy().nbytes / 4


def test_poisson_predictions_apply_inverse_link():
    reference = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(
        X, Y
    )
    estimator = LinearRegression(loss=gf.losses.poisson).fit(X, Y)
    np.testing.assert_allclose(estimator.predict(X), reference.predict(X))


def test_shuffled_rows_in_transformed_target_regressor_pair_by_position():
    x, y = X.sample(frac=1, random_state=0), Y.sample(frac=1, random_state=0)
    with config_context(transform_output="pandas"):
        actual, expected = (
            TransformedTargetRegressor(regressor, transformer=StandardScaler()).fit(x, y).predict(x)
            for regressor in (LinearRegression(), linear_model.LinearRegression())
        )
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("optimizer", [None, gf.sgd(1e-6)], ids=["solve", "descent"])
@pytest.mark.parametrize("category", [gf.ConvergenceWarning, exceptions.ConvergenceWarning])
def test_convergence_warning_has_both_classes(optimizer, category):
    with pytest.warns(category):
        LinearRegression(gf.losses.logistic, optimizer=optimizer, steps=2).fit([[0], [1]], [0, 1])


def test_constants_are_searched_by_name():
    loss, penalty = gf.losses.huber(), gf.penalties.lasso(0, skip=())
    by_name = {"loss__delta": [1, 90], "penalty__strength": [0, 0.1]}
    by_value = {
        "loss": [gf.losses.huber(delta) for delta in (1, 90)],
        "penalty": [gf.penalties.lasso(strength, skip=()) for strength in (0, 0.1)],
    }
    actual, expected = (
        GridSearchCV(LinearRegression(loss, penalty), grid, cv=2).fit(X, Y).cv_results_
        for grid in (by_name, by_value)
    )
    np.testing.assert_array_equal(actual["mean_test_score"], expected["mean_test_score"])
    assert (loss, penalty) == (by_value["loss"][0], by_value["penalty"][0])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"penalty__strength": 1}, "penalty is None"),
        ({"loss": gf.losses.quantile(), "loss__delta": 1}, "It has loss__q"),
        ({"loss": gf.losses.quantile(), "loss__q": 2}, "between 0 and 1"),
    ],
)
def test_invalid_constant_is_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        LinearRegression().set_params(**params)


def test_softmax_predicts_probabilities():
    labels = np.digitize(Y, np.quantile(Y, [0.3, 0.6]))
    estimator = LinearRegression(gf.losses.softmax).fit(X, labels)
    probabilities, shares = estimator.predict(X), np.bincount(labels) / len(Y)
    explained = 1 + estimator.history_.loss[-1] / (shares @ np.log(shares))
    assert estimator.score(X, labels) == pytest.approx(explained)
    np.testing.assert_allclose(probabilities.mean(axis=0), shares)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("output_count", [1, 2])
def test_positive_matches_scikit_learn(output_count, fit_intercept, regression_data):
    X, y = regression_data
    y = y if output_count == 1 else np.column_stack([y, -y])
    actual, expected = (
        make_estimator(positive=True, fit_intercept=fit_intercept).fit(X, y)
        for make_estimator in (LinearRegression, linear_model.LinearRegression)
    )
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-10)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-10)


def test_bounds_and_fixed_use_column_names(regression_data):
    X, y = pd.DataFrame(regression_data[0], columns=["a", "b", "c"]), regression_data[1]
    arguments = {"bounds": {"slope[a]": (2.5, 3)}, "fixed": ["intercept"], "init": {"intercept": 4}}
    estimator = LinearRegression(positive=True, **arguments).fit(X, y)
    assert (estimator.intercept_, *estimator.coef_[:2]) == (4, 2.5, 0)
