"""The derivative test accepts minima, and rejects points that only have a small gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._linalg.eigenvalues import MAX_DENSE_SIZE
from gradfit._solvers.local_minimum import Neighborhood, is_local_minimum
from gradfit._tracing.flat_objective import FlatObjective

ALLOWED_EXCESS = 1e-8


class SeparableObjective(FlatObjective):
    """1 + Σ function(w), with the elementwise first and second derivatives of `function`."""

    def __init__(self, function, slope, curvature):
        self.function, self.slope, self.curvature = function, slope, curvature

    def value_and_grad(self, params):
        return 1 + float(np.sum(self.function(params))), self.slope(params)

    def hessian_vector_product(self, params, vector):
        return self.curvature(params) * vector


def build_powers(factors, exponents=2):
    factors, k = np.array(factors, float), np.array(exponents)
    return SeparableObjective(
        lambda w: factors * w**k,
        lambda w: factors * k * w ** (k - 1),
        lambda w: factors * k * (k - 1) * w ** (k - 2),
    )


def is_minimum_at(objective, params, scale=1.0):
    params = np.array(params, float)
    neighborhood = Neighborhood(objective, params, scale * np.ones(len(params)))
    return is_local_minimum(neighborhood, ALLOWED_EXCESS, abs(neighborhood.loss))


@pytest.mark.parametrize("size", [2, MAX_DENSE_SIZE + 1], ids=["dense", "lanczos"])
@pytest.mark.parametrize("curvature", [1.0, 1e-6])
@pytest.mark.parametrize(("multiple", "expected"), [(0.5, True), (3, False)])
def test_excess_decides_whatever_the_gradient(multiple, expected, curvature, size):
    factors, params = np.ones(size), np.zeros(size)
    factors[0], params[0] = curvature, np.sqrt(multiple * ALLOWED_EXCESS / curvature)
    params[1] = np.sqrt(ALLOWED_EXCESS / 10)  # dominates the gradient if `curvature` is small
    assert is_minimum_at(build_powers(factors), params) == expected


@pytest.mark.parametrize(
    ("factors", "exponents", "expected"),
    [
        pytest.param([1, 1], [2, 2], True, id="minimum"),
        pytest.param([1, 0], [2, 2], True, id="unused_parameter"),
        pytest.param([1, 1], [2, 4], True, id="quartic_minimum"),
        pytest.param([1, -1e-3], [2, 2], False, id="saddle"),
        pytest.param([1, 1], [2, 3], False, id="inflection"),
        pytest.param([1, -1], [2, 4], False, id="quartic_saddle"),
    ],
)
def test_stationary_point_is_classified(factors, exponents, expected):
    assert is_minimum_at(build_powers(factors, exponents), [0, 0]) == expected


def test_large_saddle_is_rejected_although_the_gradient_is_orthogonal_to_it():
    factors, params = np.ones(MAX_DENSE_SIZE + 1), np.zeros(MAX_DENSE_SIZE + 1)
    factors[-1], params[0] = -1, 1e-6
    assert not is_minimum_at(build_powers(factors), params)


def test_parameter_with_zero_scale_is_held_fixed():
    objective = build_powers([1, 1])
    assert is_minimum_at(objective, [0, 5], scale=np.array([1, 0]))
    assert not is_minimum_at(objective, [5, 0], scale=np.array([1, 0]))


def test_plateau_with_a_distant_minimum_is_rejected():
    # The slope is 2e-12, and the minimum at zero is lower by 1e-6.
    assert not is_minimum_at(build_powers([1, 1e-18]), [0, 1e6])


def test_piecewise_constant_objective_is_rejected():
    objective = SeparableObjective(lambda w: np.floor(abs(w)), np.zeros_like, np.zeros_like)
    assert not is_minimum_at(objective, [0.5])


def test_nan_objective_is_rejected():
    assert not is_minimum_at(SeparableObjective(lambda w: np.nan, np.sin, np.cos), [0])


@pytest.mark.parametrize(("left_slope", "expected"), [(-2, True), (0.5, False)])
def test_kink_is_a_minimum_only_if_the_slope_changes_sign(left_slope, expected):
    def compute_slopes(w):
        return np.where(w >= 0, 1.0, left_slope)

    objective = SeparableObjective(lambda w: compute_slopes(w) * w, compute_slopes, np.zeros_like)
    assert is_minimum_at(objective, [0, 0]) == expected


def test_neighborhood_measures_offsets_in_units_of_scale():
    neighborhood = Neighborhood(build_powers([1, 3]), np.array([1.0, 2.0]), np.array([10, 0.5]))
    value, gradient = neighborhood.evaluate(np.array([0.1, 2]))
    assert value == 1 + 2**2 + 3 * 3**2
    assert_allclose(gradient, [10 * 4, 0.5 * 18])
    assert_allclose(neighborhood.multiply_hessian(np.ones(2)), [10**2 * 2, 0.5**2 * 6])


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 3), (np.float64, 100)])
def test_roundoff_excess_follows_the_dtype_of_the_parameters(dtype, ulps):
    neighborhood = Neighborhood(build_powers([1]), np.full(200, 5, dtype), np.full(200, 7.0))
    expected = 200 * (5 * ulps * float(np.finfo(dtype).eps)) ** 2
    assert_allclose(neighborhood.estimate_roundoff_excess(), expected, rtol=0.2)
