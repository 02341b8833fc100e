"""Xᵀr keeps its digits where it cancels, against rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg.design import BLOCK_ROWS, Block, Design
from gradfit._linalg.refinement import MAX_CONDITION_NUMBER, compute_accurate_sums
from tests.oracles import add_intercept_column, solve_lstsq

SINGLE_SPLIT, DOUBLE_SPLIT = MAX_CONDITION_NUMBER / 2, 2 * MAX_CONDITION_NUMBER

convert_to_fractions = np.frompyfunc(Fraction, 1, 1)


def build_design(x, y, weights=None, ridge=0.0):
    rows, size = Block(np.ones((len(x), 1)), x, y, weights), x.shape[1]
    return Design(rows, np.full(size, ridge), 1.0, 0.0, np.arange(1 + size), FLOAT64_EPSILON)


def compute_rational_sums(x, y, coefficients):
    """Return Xᵀr and rᵀr, each rounded once, and the size of the terms of Xᵀr."""
    matrix, y, coefficients = map(convert_to_fractions, (add_intercept_column(x), y, coefficients))
    residuals = y - matrix @ coefficients
    sizes = abs(matrix.T.astype(float)) @ abs(residuals.astype(float))
    return (matrix.T @ residuals).astype(float), (residuals**2).sum(axis=0).astype(float), sizes


@pytest.mark.parametrize("condition_number", [SINGLE_SPLIT, DOUBLE_SPLIT], ids=["single", "double"])
@pytest.mark.parametrize("row_count", [50, BLOCK_ROWS + 100])
def test_sums_at_the_solution_have_20_digits(row_count, condition_number, rng):
    x = rng.randn(row_count, 2) * [1e-6, 1e6]
    y = x @ [[1e6], [1e-6]] + 1e3 + rng.randn(row_count, 1)
    coefficients = solve_lstsq(x / [1e-6, 1e6], y) / [[1], [1e-6], [1e6]]
    xtr, rtr = compute_accurate_sums(build_design(x, y), coefficients, condition_number)
    expected_xtr, expected_rtr, sizes = compute_rational_sums(x, y, coefficients)
    assert_allclose((xtr - expected_xtr) / sizes, 0, atol=1e-20)
    assert_allclose(rtr, expected_rtr, rtol=1e-13)


def test_double_split_has_26_digits_where_the_residuals_are_exact(rng):
    x, noise = rng.randn(50, 2), rng.randn(50, 2)
    y, zeros = noise - add_intercept_column(x) @ solve_lstsq(x, noise), np.zeros((3, 2))
    expected, _, sizes = compute_rational_sums(x, y, zeros)
    single_error, double_error = (
        abs((compute_accurate_sums(build_design(x, y), zeros, split)[0] - expected) / sizes).max()
        for split in (SINGLE_SPLIT, DOUBLE_SPLIT)
    )
    assert double_error < 1e-26 < single_error < 1e-20


def test_residuals_at_rounding_level_keep_several_digits(rng):
    x, coefficients = rng.randn(50, 2), rng.randn(3, 1)
    y = add_intercept_column(x) @ coefficients
    xtr, rtr = compute_accurate_sums(build_design(x, y), coefficients, SINGLE_SPLIT)
    expected_xtr, expected_rtr, _ = compute_rational_sums(x, y, coefficients)
    assert_allclose(xtr, expected_xtr, rtol=1e-4)
    assert_allclose(rtr, expected_rtr, rtol=1e-4)


def test_sums_include_the_shift_the_weights_and_the_ridge(rng):
    x, y, weights = 1e6 + rng.randn(50, 2), rng.randn(50, 2), rng.rand(50)
    design, coefficients = build_design(x, y, weights, ridge=3.0), rng.randn(3, 2)
    xtr, rtr = compute_accurate_sums(design, coefficients, SINGLE_SPLIT)
    matrix, ridge = add_intercept_column(x - design.shift), np.array([0, 3.0, 3.0])
    residuals = y - matrix @ coefficients
    assert_allclose(xtr, weights * matrix.T @ residuals - ridge[:, None] * coefficients, rtol=1e-12)
    assert_allclose(rtr, weights @ residuals**2 + ridge @ coefficients**2, rtol=1e-12)
