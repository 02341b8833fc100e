"""The coefficients of quadratic and piecewise forms, against those that algebra gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradfit._tracing.forms import MAX_SWEEP_EVALUATIONS, read_piecewise_form, read_quadratic_form
from gradfit._tracing.traced_function import trace

TARGETS = np.array([-3.0, 0.0, 50.0])


def read_squares(function):
    return read_quadratic_form(trace(function, TARGETS, TARGETS), TARGETS, TARGETS)


def read_pieces(function, targets=(0.0,)):
    targets = np.array(targets)
    return read_piecewise_form(trace(function, targets, targets), targets, targets)


def build_quadratic(weights, slopes):
    """Return a function whose traces share one compilation, whatever the coefficients."""
    weights, slopes = np.array([weights, slopes], float)
    return lambda p, y: jnp.sum(weights * (p - y) ** 2 + slopes * p)


def build_hinges(kinks, heights):
    """Return Σ heights·max(r − kinks, 0), for the residual r."""
    kinks, heights = np.array([kinks, heights], float)
    return lambda p, y: jnp.maximum((p - y)[:, None] - kinks, 0) @ heights


def test_mean_of_terms_has_one_weight_and_the_targets_as_center():
    form = read_squares(lambda p, y: 6 * (p - y) ** 2 + 5)
    assert_array_equal(form.center, TARGETS)
    assert_allclose(form.weights, [2.0], rtol=1e-15, strict=True)
    assert form.constant == pytest.approx(5, rel=1e-15)


def test_square_is_completed():
    weights, slopes = np.array([1, 2, 0.25]), np.array([4, -1, 3])
    form = read_squares(build_quadratic(weights, slopes))
    assert_allclose(form.center, TARGETS - slopes / (2 * weights), rtol=1e-15)
    assert_allclose(form.weights, weights, rtol=1e-15)
    assert form.constant == pytest.approx(slopes @ TARGETS - np.sum(slopes**2 / weights) / 4)


@pytest.mark.parametrize("weights", [[1, 0, 2], [1, 1 + 1e-10, 1]], ids=["zero", "nearly_equal"])
def test_each_weight_is_kept(weights):
    assert_allclose(read_squares(build_quadratic(weights, [0, 0, 0])).weights, weights, rtol=1e-15)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(build_quadratic([1, -1e-9, 1], [0, 0, 0]), id="negative_weight"),
        pytest.param(build_quadratic([1, 0, 1], [0, 1, 0]), id="linear_element"),
        pytest.param(lambda p, y: jnp.sum(p - y) ** 2, id="coupled"),
        pytest.param(lambda p, y: (p - y) ** 2 + 1e-30 * p**4, id="tiny_quartic"),
        pytest.param(lambda p, y: optax.huber_loss(p, y, delta=1e30), id="distant_piece"),
    ],
)
def test_other_function_has_no_quadratic_form(function):
    assert read_squares(function) is None


def test_quadratic_form_describes_values_and_ignores_custom_derivatives():
    form = read_squares(lambda p, y: jnp.sum((p - y) * jax.lax.stop_gradient(p - y)))
    assert_allclose(form.weights, [1], rtol=1e-15)


def test_pinball_loss_has_a_kink_at_each_target():
    form = read_pieces(lambda p, y: jnp.sum(jnp.maximum(0.9 * (y - p), 0.1 * (p - y))) + 2, TARGETS)
    assert_array_equal(form.breakpoints, [TARGETS])
    assert_allclose(form.left_slopes, np.full((1, 3), -0.9))
    assert_allclose(form.slope_jumps, np.ones((1, 3)))
    assert form.origin_value == 2
    assert form.is_convex_at_breakpoints
    assert not form.is_smooth


@pytest.mark.parametrize("delta", [1e-4, 1.35, 1e6])
def test_huber_loss_is_smooth_and_convex(delta):
    form = read_pieces(lambda p, y: optax.huber_loss(p, y, delta=delta), TARGETS)
    assert_allclose(form.breakpoints, TARGETS + delta * np.array([[-1], [0], [1]]), rtol=1e-12)
    assert_allclose(3 * form.left_curvatures, np.outer([0, 1, 1], np.ones(3)), atol=1e-12)
    assert_allclose(3 * form.right_curvatures, np.outer([1, 1, 0], np.ones(3)), atol=1e-12)
    assert form.is_smooth
    assert form.is_convex_at_breakpoints


def test_fourth_power_has_no_jump():
    form = read_pieces(lambda p, y: (p - y) ** 4, TARGETS)
    assert_array_equal(form.slope_jumps, np.zeros((1, 3)))
    assert form.is_smooth


@pytest.mark.parametrize(
    "kinks",
    [
        pytest.param([-2, 1, 3], id="ordinary"),
        pytest.param([1, 1 + 1e-9, 1 + 2e-9], id="narrow"),
        pytest.param([-1e-40, 1e-40, 1], id="near_origin"),
        pytest.param([-1e12, 1, 1e15], id="distant"),
    ],
)
def test_sweep_finds_every_kink(kinks):
    form = read_pieces(build_hinges(kinks, [1, -0.5, 2]))
    has_jump = form.slope_jumps != 0
    assert_allclose(form.breakpoints[has_jump], kinks, rtol=1e-13)
    assert_allclose(form.slope_jumps[has_jump], [1, -0.5, 2])
    assert form.is_continuous
    assert not form.is_convex_at_breakpoints


def test_small_concave_kink_is_not_rounding_error():
    assert read_pieces(build_hinges([-2, 1, 3], [1, 1e-9, 2])).is_convex_at_breakpoints
    assert not read_pieces(build_hinges([-2, 1, 3], [1, -1e-9, 2])).is_convex_at_breakpoints


def test_element_with_fewer_breakpoints_is_padded_with_zero_jumps():
    form = read_pieces(lambda p, y: jnp.sum(jnp.maximum(0, 1 - y * p)), [2.0, 0.0, -1.0])
    assert_allclose(form.slope_jumps, [[2, 0, 1], [0, 0, 0]])
    assert_allclose(form.breakpoints[0], [0.5, 0, -1])
    assert form.is_convex_at_breakpoints


def test_concave_piece_is_not_convex():
    form = read_pieces(lambda p, y: (p - y) * jnp.abs(p - y))
    assert form.is_smooth
    assert not form.is_convex_at_breakpoints


@pytest.mark.parametrize(
    ("heights", "is_continuous"),
    [([0, 0, 0], True), ([0, 0, 1], False), ([0, -1e-8, 0], False), ([1, -1, 0], False)],
    ids=["none", "one", "small", "opposite"],
)
def test_jump_in_value_is_found(heights, is_continuous):
    heights = np.array(heights, float)
    form = read_pieces(lambda p, y: (p - y) ** 2 + heights * (p - y > -1), TARGETS)
    assert form.is_continuous == form.is_smooth == form.is_convex_at_breakpoints == is_continuous


@pytest.mark.parametrize(
    ("function", "targets"),
    [
        pytest.param(lambda p, y: ((p - y) / 1e-4) ** 4 - abs(p - y), [0.0], id="steep_power"),
        pytest.param(lambda p, y: jnp.exp(40 * (p - y)) + (p > y), [0.0], id="steep_exponential"),
        pytest.param(lambda p, y: (p - y) ** 4 - abs(p - y), [1e5], id="large_target"),
        pytest.param(lambda p, y: np.array([1.0, -1]) * (p - y > 1), [0.0, 0.0], id="opposite"),
    ],
)
def test_kink_or_jump_is_not_hidden_by_other_terms(function, targets):
    assert not read_pieces(function, targets).is_smooth


@pytest.mark.parametrize(("row", "column"), [(0, 0), (0, 1), (2, 1), (0, 2)])
def test_matrix_form_is_a_sum_of_squares_only_if_diagonal(row, column):
    matrix = np.diag([1.0, 2, 3])
    matrix[row, column] += 1e-12
    form = read_squares(lambda p, y: (p - y) @ matrix @ (p - y))
    assert (form is not None) == (row == column)


def test_jump_at_a_single_point_is_found():
    assert not read_pieces(lambda p, y: (p - y) ** 2 - (p - y == 0.25)).is_continuous


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda p, y: jnp.max(jnp.abs(p - y)), id="coupled"),
        pytest.param(lambda p, y: jnp.minimum((p - y) ** 2, 1), id="quadratic_switch"),
        pytest.param(lambda p, y: jnp.floor(p - y), id="floor"),
        pytest.param(lambda p, y: jnp.log(p - y), id="not_finite"),
        pytest.param(
            build_hinges(*[np.arange(1, MAX_SWEEP_EVALUATIONS + 2)] * 2), id="too_many_pieces"
        ),
    ],
)
def test_other_function_has_no_piecewise_form(function):
    assert read_pieces(function, TARGETS) is None
