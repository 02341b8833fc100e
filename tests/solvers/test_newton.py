"""Damped Newton on NumPy objectives whose minima are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der, rosen_hess
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from gradfit._solvers.newton import minimize_newton
from gradfit._solvers.result import Method, Termination
from gradfit._tracing.flat_objective import FlatObjective


class NumpyObjective(FlatObjective):
    def __init__(self, function, gradient, hessian):
        self.function, self.gradient, self.compute_hessian = function, gradient, hessian

    def value_and_grad(self, params):
        return float(self.function(params)), self.gradient(params)

    def hessian_vector_product(self, params, vector):
        return self.compute_hessian(params) @ vector


ROSENBROCK = NumpyObjective(rosen, rosen_der, rosen_hess)
BARRIER = NumpyObjective(
    lambda w: w[0] - np.log(w[0]) if w[0] > 0 else np.nan,
    lambda w: 1 - 1 / w,
    lambda w: np.diag(w**-2),
)


def build_quadratic(hessian, center):
    return NumpyObjective(
        lambda w: 1 + (w - center) @ hessian @ (w - center) / 2,
        lambda w: hessian @ (w - center),
        lambda w: hessian,
    )


def build_logistic_loss(x, labels):
    return NumpyObjective(
        lambda w: np.sum(np.logaddexp(0, (1 - 2 * labels) * (x @ w))),
        lambda w: ((1 - 2 * labels) * expit((1 - 2 * labels) * (x @ w))) @ x,
        lambda w: expit(x @ w) * expit(-x @ w) * x.T @ x,
    )


def run_newton(objective, start, l1=0.0, scale=1.0, **options):
    ones, options = np.ones(len(start)), {"radius": 10.0, "max_steps": 500} | options
    return minimize_newton(objective, l1 * ones, np.array(start, float), scale * ones, **options)


def test_quadratic_takes_one_step():
    result = run_newton(build_quadratic(np.array([[2.0, 1], [1, 3]]), np.array([1, -2])), [0, 0])
    assert_allclose(result.params, [1, -2], rtol=1e-14)
    assert (result.step_count, result.methods) == (1, (Method.DAMPED_NEWTON,))
    assert result.termination is Termination.STOPPED
    assert result.loss == 1
    assert result.excess_bound < 1e-25


def test_rosenbrock_is_minimized_to_rounding_error():
    result = run_newton(ROSENBROCK, [-1.2, 1])
    assert_allclose(result.params, [1, 1], rtol=1e-13)
    assert result.step_count < 40


def test_scale_removes_the_units():
    units = np.array([1e-9, 1e9])
    result = run_newton(build_quadratic(np.diag(units**-2), units), [0, 0], scale=units)
    assert_allclose(result.params, units, rtol=1e-13)
    assert result.step_count == 1


def test_large_constant_does_not_hide_the_minimum():
    objective = NumpyObjective(lambda w: 1e8 + rosen(w), rosen_der, rosen_hess)
    assert_allclose(run_newton(objective, [-1.2, 1]).params, [1, 1], rtol=1e-6)


def test_negative_curvature_leads_away_from_a_saddle_point():
    objective = NumpyObjective(
        lambda w: (w[0] ** 2 - 1) ** 2 + w[1] ** 2,
        lambda w: np.array([4 * w[0] * (w[0] ** 2 - 1), 2 * w[1]]),
        lambda w: np.diag([12 * w[0] ** 2 - 4, 2]),
    )
    assert_allclose(abs(run_newton(objective, [0, 0]).params), [1, 0], atol=1e-12)


def test_step_outside_the_domain_is_shortened():
    assert_allclose(run_newton(BARRIER, [9], radius=100.0).params, [1], rtol=1e-10)


def test_start_outside_the_domain_is_returned_with_an_infinite_loss():
    result = run_newton(BARRIER, [-1])
    assert (result.params[0], result.loss, result.step_count) == (-1, np.inf, 0)


def test_step_limit_is_respected():
    result = run_newton(ROSENBROCK, [-1.2, 1], max_steps=5)
    assert 0 < result.step_count <= 5
    assert 1 < result.loss == rosen(result.params) < rosen([-1.2, 1])


def test_tolerance_stops_early_with_an_estimate_of_the_excess():
    result = run_newton(BARRIER, [0.3], tolerance=1e-3, is_convex=True)
    assert 1e-10 < result.loss - 1 < 1e-3
    assert result.excess_bound == pytest.approx(result.loss - 1, rel=0.1)


def test_lasso_logistic_regression_matches_scikit_learn(rng):
    x = rng.randn(80, 6)
    labels = (x[:, 0] - x[:, 1] + rng.randn(80) > 0).astype(float)
    result = run_newton(build_logistic_loss(x, labels), np.ones(6), l1=5.0, is_convex=True)
    reference = LogisticRegression(
        alpha=5, l1_ratio=1, solver="newton-cd", fit_intercept=False, tol=1e-10, random_state=0
    )
    expected = reference.fit(x, labels).coef_[0]
    assert 0 < np.count_nonzero(expected) < 6
    assert_array_equal(result.params == 0, expected == 0)
    assert_allclose(result.params, expected, rtol=1e-6)
    assert result.methods == (Method.ACTIVE_SET_NEWTON,)


def test_separable_classes_give_a_recession_direction(rng):
    x = rng.randn(30, 2)
    labels = (x @ [1, -1] > 0).astype(float)
    result = run_newton(build_logistic_loss(x, labels), [0, 0], is_convex=True)
    assert result.is_unbounded
    assert result.excess_bound == np.inf
    assert_array_equal(x @ result.recession.direction > 0, labels)


def test_concave_objective_is_unbounded():
    result = run_newton(build_quadratic(np.diag([1.0, -1.0]), np.zeros(2)), [1, 1])
    assert result.is_unbounded
    direction = result.recession.direction
    assert_allclose(direction / np.linalg.norm(direction), [0, 1], atol=1e-6)
