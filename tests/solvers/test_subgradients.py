"""Kinks are told from high curvature, and the subgradient test matches convex analysis."""

import numpy as np
import pytest

from gradfit._solvers.subgradients import is_on_kink, is_zero_a_subgradient
from tests.solvers.objectives import FirstOrderObjective


def is_stationary_at_zero(slopes, offsets=0.0):
    """Test the maximum of the affine functions `slopes @ w + offsets`."""
    slopes = np.array(slopes, float)

    def evaluate(params):
        values = slopes @ params + offsets
        return values.max(), slopes[values.argmax()]

    size = slopes.shape[1]
    return is_zero_a_subgradient(evaluate, np.eye(size), 1e-10, np.full(size, 1e-16))


@pytest.mark.parametrize(("distance", "expected"), [(0, True), (1e-12, True), (1e-4, False)])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_kink_is_found_only_at_the_point(distance, expected, unit):
    objective = FirstOrderObjective(
        lambda w: abs(w[0] / unit) + w[1] ** 2, lambda w: np.array([np.sign(w[0]) / unit, 2 * w[1]])
    )
    assert is_on_kink(objective, np.array([distance * unit, 1]), np.array([unit, 1])) == expected


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        pytest.param(lambda w: 1e12 * w @ w, lambda w: 2e12 * w, id="steep"),
        pytest.param(np.sum, np.ones_like, id="linear"),
        pytest.param(
            lambda w: np.hypot(w, 1e-5).sum(), lambda w: w / np.hypot(w, 1e-5), id="smoothed_kink"
        ),
    ],
)
def test_smooth_function_has_no_kink(function, gradient):
    assert not is_on_kink(FirstOrderObjective(function, gradient), np.zeros(2), np.ones(2))


@pytest.mark.parametrize(
    ("slopes", "expected"),
    [
        pytest.param([[1], [-3]], True, id="opposite_signs"),
        pytest.param([[1], [3]], False, id="equal_signs"),
        pytest.param([[1, 0], [-1, 1], [-1, -2]], True, id="inside_hull"),
        pytest.param([[1, 0], [-1, 0], [0, 1]], True, id="on_hull"),
        pytest.param([[1, 0.01], [-1, 0.01]], False, id="descent_along_kink"),
        pytest.param([*np.eye(8), -np.ones(8)], True, id="simplex"),
        pytest.param(np.eye(8), False, id="simplex_facet"),
    ],
)
def test_zero_is_a_subgradient_only_in_the_hull_of_the_slopes(slopes, expected):
    assert is_stationary_at_zero(slopes) == expected


@pytest.mark.parametrize(("offset", "expected"), [(-1e-11, True), (-1e-6, False)])
def test_inactive_piece_counts_only_within_the_allowed_excess(offset, expected):
    assert is_stationary_at_zero([[1], [-1]], np.array([0, offset])) == expected


def test_gradient_that_is_not_finite_is_rejected():
    def evaluate(params):
        return 0.0, np.array([np.nan])

    assert not is_zero_a_subgradient(evaluate, np.eye(1), 1e-10, np.full(1, 1e-16))
