"""The working set reaches the lasso's solution on all columns, from subproblems on a few."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

from gradfit._solvers.newton import minimize_newton
from gradfit._solvers.result import Recession
from gradfit._solvers.working_set import minimize_on_working_set
from gradfit._tracing.flat_objective import ElasticNet, FlatObjective

COLUMN_COUNT = 400


class SquaredError(FlatObjective):
    """Half the mean squared error, as in scikit-learn. It records each subproblem's result."""

    def __init__(self, x, y):
        self.x, self.y, self.results = x, y, []

    def value_and_grad(self, params):
        residuals = self.x @ params - self.y
        return np.mean(residuals**2) / 2, residuals @ self.x / len(self.y)

    def hessian_vector_product(self, params, vector):
        return self.x @ vector @ self.x / len(self.y)

    def minimize_subset(self, is_free, penalty, start):
        objective = penalty.add_ridge_to(SquaredError(self.x[:, is_free], self.y))
        options = {"radius": 100.0, "max_steps": 50, "is_convex": True}
        result = minimize_newton(objective, penalty.l1, start, np.ones(len(start)), **options)
        self.results.append(result)
        return result


@pytest.fixture
def loss(rng):
    x = rng.randn(40, COLUMN_COUNT)
    return SquaredError(x, x[:, :4] @ [3, -2, 2, 1] + 0.3 * rng.randn(40))


def build_penalty(l1, l2=0.0, constant=0.0):
    return ElasticNet(np.full(COLUMN_COUNT, l1), np.full(COLUMN_COUNT, l2), constant)


def test_lasso_matches_scikit_learn_from_small_subproblems(loss):
    result = minimize_on_working_set(loss, build_penalty(0.1), loss.minimize_subset, 1000)
    reference = Lasso(0.1, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(loss.x, loss.y)
    assert_array_equal(result.params == 0, reference.coef_ == 0)
    assert_allclose(result.params, reference.coef_, atol=1e-9)
    assert result.excess_bound < 1e-15
    assert len(loss.results) > 1
    assert max(len(subset.params) for subset in loss.results) < COLUMN_COUNT / 2
    assert result.step_count == len(result.iterates) == len(loss.results)


def test_elastic_net_with_an_unpenalized_column_meets_the_kkt_conditions(loss):
    penalty = build_penalty(0.2, 0.1, constant=5.0)
    penalty.l1[-1] = penalty.l2[-1] = 0
    result = minimize_on_working_set(loss, penalty, loss.minimize_subset, 1000)
    params, is_zero = result.params, result.params == 0
    gradient = loss.value_and_grad(params)[1] + 2 * penalty.l2 * params
    assert_allclose(gradient[~is_zero], -(penalty.l1 * np.sign(params))[~is_zero], atol=1e-9)
    assert np.all(abs(gradient[is_zero]) <= penalty.l1[is_zero])
    assert result.loss == pytest.approx(loss.value(params) + penalty.value(params))


def test_strong_lasso_gives_zero_with_its_loss(loss):
    result = minimize_on_working_set(loss, build_penalty(100.0), loss.minimize_subset, 1000)
    assert_array_equal(result.params, np.zeros(COLUMN_COUNT))
    assert result.loss == pytest.approx(np.mean(loss.y**2) / 2)


def test_size_limit_ends_without_a_bound(loss):
    result = minimize_on_working_set(loss, build_penalty(0.01), loss.minimize_subset, 60)
    assert [len(subset.params) for subset in loss.results] == [50]
    assert (result.loss, result.excess_bound) == (loss.results[0].loss, np.inf)


def test_subproblem_without_progress_ends_without_a_bound(loss):
    def minimize_once(*args):
        return loss.results[0] if loss.results else loss.minimize_subset(*args)

    result = minimize_on_working_set(loss, build_penalty(0.01), minimize_once, 1000)
    assert (result.loss, result.excess_bound) == (loss.results[0].loss, np.inf)


def test_recession_direction_is_expanded_to_all_parameters(loss):
    masks = []

    def report_unbounded(is_free, penalty, start):
        masks.append(is_free)
        result, direction = loss.minimize_subset(is_free, penalty, start), np.ones(len(start))
        return replace(result, recession=Recession(direction))

    result = minimize_on_working_set(loss, build_penalty(0.01), report_unbounded, 1000)
    assert result.is_unbounded
    assert_array_equal([result.recession.direction], masks)
