"""BFGS on smooth and nonsmooth NumPy objectives whose minima are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der

from gradfit._solvers.bfgs import minimize_bfgs
from gradfit._solvers.result import Method
from tests.solvers.objectives import FirstOrderObjective

ROSENBROCK = FirstOrderObjective(rosen, rosen_der)


def run_bfgs(objective, start, l1=0.0, scale=1.0, max_steps=200):
    ones = np.ones(len(start))
    return minimize_bfgs(objective, l1 * ones, np.array(start, float), scale * ones, max_steps)


@pytest.mark.parametrize("units", [[1, 1], [1e-9, 1e9]], ids=["unit", "scaled"])
def test_rosenbrock_is_minimized_in_any_units(units):
    objective = FirstOrderObjective(
        lambda w: rosen(w / units), lambda w: rosen_der(w / units) / units
    )
    result = run_bfgs(objective, np.multiply([-1.2, 1], units), scale=np.array(units))
    assert_allclose(result.params, units, rtol=1e-10)
    assert result.step_count < 60
    assert result.methods == (Method.BFGS,)


def test_minimum_on_a_curved_kink_is_reached():
    def compute_gradient(w):
        return np.array([2 * (w[0] - 1), 0]) + np.sign(w[1] - w[0] ** 2) * np.array([-2 * w[0], 1])

    objective = FirstOrderObjective(
        lambda w: (1 - w[0]) ** 2 + abs(w[1] - w[0] ** 2), compute_gradient
    )
    assert_allclose(run_bfgs(objective, [-1.2, 0.5]).params, [1, 1], rtol=1e-5)


def test_lasso_gives_soft_thresholding_with_exact_zeros():
    center = np.array([3, -2, 0.4, 0.4])
    objective = FirstOrderObjective(lambda w: np.sum((w - center) ** 2), lambda w: 2 * (w - center))
    result = run_bfgs(objective, [1, 1, 1, 1], l1=np.array([2, 2, 2, 0]))
    assert_allclose(result.params, [2, -1, 0, 0.4], rtol=1e-6)
    assert result.loss == pytest.approx(2.16 + 6, rel=1e-12)


def test_line_search_stays_in_the_domain():
    objective = FirstOrderObjective(
        lambda w: w[0] - np.log(w[0]) if w[0] > 0 else -np.inf, lambda w: 1 - 1 / w
    )
    assert_allclose(run_bfgs(objective, [9], scale=1e4).params, [1], rtol=1e-7)


def test_start_at_a_stationary_point_is_returned():
    result = run_bfgs(ROSENBROCK, [1, 1])
    assert (*result.params, result.loss, result.step_count) == (1, 1, 0, 0)


def test_step_limit_is_respected():
    result = run_bfgs(ROSENBROCK, [-1.2, 1], max_steps=3)
    assert result.step_count == 3
    assert result.loss == rosen(result.params) < rosen([-1.2, 1])
