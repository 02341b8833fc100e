"""Least squares is equivariant under shifts, scalings, permutations and repetitions of the data."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import get_coefficients

SEEDS = st.integers(0, 2**31)
SHAPES = st.sampled_from([(8, 1), (30, 3), (5000, 4)])


def sample_data(seed, shape):
    rng = np.random.RandomState(seed)
    # All values are multiples of 1/1024, so that adding a large integer is exact.
    x = np.round(1024 * rng.randn(*shape)) / 1024
    y = np.round(1024 * (x @ rng.randn(shape[1]) + rng.randn(shape[0]))) / 1024
    return x, y, rng


def solve_coefficients(x, y, **arguments):
    return get_coefficients(gf.normal_equation(gf.Problem(x, y, **arguments)))


def compute_descent_losses(x, y, learning_rate=0.01, standardize=False, **arguments):
    problem = gf.Problem(x, y, **arguments)
    return gf.fit(problem, gf.sgd(learning_rate), steps=20, standardize=standardize).history.loss


@given(SEEDS, SHAPES, st.integers(-(10**11), 10**11), st.integers(-(10**11), 10**11))
def test_shift_changes_only_the_intercept(seed, shape, x_shift, y_shift):
    x, y, _ = sample_data(seed, shape)
    original, shifted = solve_coefficients(x, y), solve_coefficients(x + x_shift, y + y_shift)
    assert_allclose(shifted[1:], original[1:], rtol=1e-11, atol=1e-13)
    expected = original[0] + y_shift - x_shift * original[1:].sum()
    assert_allclose(shifted[0], expected, atol=1e-12 * (1 + abs(x_shift) + abs(y_shift)))


@given(SEEDS, SHAPES, st.floats(-100, 100), st.floats(-50, 50))
def test_scaling_data_scales_coefficients(seed, shape, x_exponent, y_exponent):
    x, y, rng = sample_data(seed, shape)
    x_scales, y_scale = 10.0 ** (x_exponent * rng.uniform(-1, 1, shape[1])), 10.0**y_exponent
    scaled = solve_coefficients(x * x_scales, y * y_scale)
    assert_allclose(scaled * [1, *x_scales] / y_scale, solve_coefficients(x, y), atol=1e-12)


@given(SEEDS, SHAPES, st.floats(-20, 20), st.integers(-(10**6), 10**6))
def test_standardized_descent_is_invariant_to_affine_feature_maps(seed, shape, exponent, offset):
    x, y, _ = sample_data(seed, shape)
    actual = compute_descent_losses((x + offset) * 10.0**exponent, y, 0.1, standardize=True)
    assert_allclose(actual, compute_descent_losses(x, y, 0.1, standardize=True), rtol=1e-7)


@given(SEEDS, SHAPES)
def test_results_are_invariant_to_row_and_column_order(seed, shape):
    x, y, rng = sample_data(seed, shape)
    row_order, column_order = rng.permutation(shape[0]), rng.permutation(shape[1])
    permuted = x[row_order][:, column_order], y[row_order]
    expected_slopes = solve_coefficients(x, y)[1:][column_order]
    assert_allclose(solve_coefficients(*permuted)[1:], expected_slopes, atol=1e-12)
    assert_allclose(compute_descent_losses(*permuted), compute_descent_losses(x, y), rtol=1e-12)


@given(SEEDS, SHAPES, st.sampled_from([gf.losses.mse, gf.losses.sse]))
def test_integer_weights_equal_repeated_rows(seed, shape, loss):
    x, y, rng = sample_data(seed, shape)
    counts = np.append([1, 2, 3], rng.randint(4, size=shape[0] - 3))
    repeated = np.repeat(x, counts, axis=0), np.repeat(y, counts)
    arguments = {"loss": loss, "penalty": gf.penalties.ridge(0.3)}
    assert_allclose(
        solve_coefficients(x, y, weights=counts, **arguments),
        solve_coefficients(*repeated, **arguments),
        atol=1e-12,
    )
    assert_allclose(
        compute_descent_losses(x, y, 1e-5, weights=counts, **arguments),
        compute_descent_losses(*repeated, 1e-5, **arguments),
    )
