"""A quadratic plus a lasso, against soft thresholding, the KKT conditions and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

from gradfit._solvers.active_set import ActiveSetModel


def assert_kkt_conditions(gradient, params, l1):
    is_zero = params == 0
    assert_allclose(gradient[~is_zero], -(l1 * np.sign(params))[~is_zero], atol=1e-8)
    assert np.all(abs(gradient[is_zero]) <= l1[is_zero] + 1e-8)


@pytest.mark.parametrize("start", [[0, 0, 0, 0], [-5, 5, 5, 5]], ids=["zero", "wrong_signs"])
def test_diagonal_hessian_gives_soft_thresholding(start):
    start, center, l1 = np.array([start, [3, -2, 0.4, 0.4], [2, 2, 2, 0]], float)
    model = ActiveSetModel(2 * np.eye(4), l1, is_convex=True)
    step, is_undamped = model.compute_step(2 * (start - center), start, 100.0)
    assert is_undamped
    assert_allclose(start + step, [2, -1, 0, 0.4], rtol=1e-9)


@pytest.mark.parametrize("strength", [0.02, 0.3])
def test_correlated_lasso_matches_scikit_learn(strength, rng):
    x, start = rng.randn(40, 12) + rng.randn(40, 1), rng.randn(12)
    y = x[:, :3] @ [2, -1, 1] + 0.3 * rng.randn(40)
    model = ActiveSetModel(x.T @ x / 40, np.full(12, strength), is_convex=True)
    params = start + model.compute_step(x.T @ (x @ start - y) / 40, start, 100.0)[0]
    expected = Lasso(strength, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(x, y).coef_
    assert_array_equal(params == 0, expected == 0)
    assert_allclose(params, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_singular_hessian_meets_the_kkt_conditions(seed):
    rng, l1 = np.random.default_rng(seed), np.full(20, 0.1)
    x, y = rng.normal(size=(6, 10))[:, np.arange(20) % 10], rng.normal(size=6)
    params, _ = ActiveSetModel(x.T @ x, l1, is_convex=True).compute_step(-y @ x, 0 * l1, 100.0)
    assert_kkt_conditions((x @ params - y) @ x, params, l1)


def test_long_step_is_damped_to_the_radius():
    gradient, l1, curvatures = np.array([[-10.0, 7.0, 0.5], [1, 1, 1], [1, 4, 1]])
    model = ActiveSetModel(np.diag(curvatures), l1, is_convex=True)
    step, is_undamped = model.compute_step(gradient, np.zeros(3), 0.5)
    assert not is_undamped
    assert 0.35 < np.linalg.norm(step) <= 0.5
    damping = 9 / step[0] - 1
    assert_kkt_conditions(gradient + (curvatures + damping) * step, step, l1)


def test_indefinite_hessian_gives_a_descent_step():
    hessian, gradient, l1 = np.diag([-2.0, 1.0]), np.array([3.0, -3.0]), np.ones(2)
    model = ActiveSetModel(hessian, l1, is_convex=False)
    step, _ = model.compute_step(gradient, np.zeros(2), 5.0)
    assert not model.is_positive_definite
    assert ActiveSetModel(abs(hessian), l1, is_convex=False).is_positive_definite
    assert_array_equal(np.sign(step), [-1, 1])
    assert np.linalg.norm(step) <= 5
