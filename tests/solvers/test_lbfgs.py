"""L-BFGS-B with a split lasso, against known minima and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der
from sklearn.linear_model import Lasso

from gradfit._solvers.lbfgs import minimize_lbfgs
from gradfit._solvers.result import Method
from tests.oracles import add_intercept_column
from tests.solvers.objectives import FirstOrderObjective


def run_lbfgs(objective, start, l1=0.0, scale=1.0, max_steps=500):
    ones = np.ones(len(start))
    return minimize_lbfgs(objective, l1 * ones, np.array(start, float), scale * ones, max_steps)


@pytest.mark.parametrize(
    ("units", "factor"),
    [([1, 1], 1), ([1e-9, 1e9], 1), ([1, 1], 1e-100)],
    ids=["unit", "scaled", "tiny"],
)
def test_rosenbrock_is_minimized_in_any_units(units, factor):
    objective = FirstOrderObjective(
        lambda w: factor * rosen(w / units), lambda w: factor * rosen_der(w / units) / units
    )
    result = run_lbfgs(objective, np.multiply([-1.2, 1], units), scale=np.array(units))
    assert_allclose(result.params, units, rtol=1e-9)
    assert result.methods == (Method.LBFGS,)


def test_lasso_with_an_intercept_matches_scikit_learn(rng):
    x, l1 = rng.randn(40, 8), np.append(0, np.full(8, 0.2))
    y, design = x[:, :3] @ [2, -1, 1] - 4 + 0.3 * rng.randn(40), add_intercept_column(x)
    objective = FirstOrderObjective(
        lambda w: np.mean((design @ w - y) ** 2) / 2, lambda w: (design @ w - y) @ design / 40
    )
    result = run_lbfgs(objective, rng.randn(9), l1, scale=0.5 + rng.rand(9))
    reference = Lasso(0.2, tol=1e-13).fit(x, y)
    expected = np.append(reference.intercept_, reference.coef_)
    assert_array_equal(result.params == 0, expected == 0)
    assert_allclose(result.params, expected, atol=1e-7)
    assert result.loss == pytest.approx(objective.value(expected) + l1 @ abs(expected), rel=1e-12)


def test_line_search_stays_in_the_domain():
    objective = FirstOrderObjective(
        lambda w: w[0] - np.log(w[0]) if w[0] > 0 else np.nan, lambda w: 1 - 1 / w
    )
    assert_allclose(run_lbfgs(objective, [9], scale=100.0).params, [1], rtol=1e-7)


def test_start_at_a_stationary_point_is_returned():
    result = run_lbfgs(FirstOrderObjective(rosen, rosen_der), [1, 1])
    assert (*result.params, result.loss, result.step_count) == (1, 1, 0, 0)


def test_step_limit_is_respected():
    result = run_lbfgs(FirstOrderObjective(rosen, rosen_der), [-1.2, 1], max_steps=3)
    assert result.step_count == 3
    assert result.loss == rosen(result.params) < rosen([-1.2, 1])
