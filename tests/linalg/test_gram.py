"""Blockwise sums match one matrix product, and only a well-conditioned XᵀX is accepted."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg import gram
from gradfit._linalg.design import BLOCK_ROWS, Block, Design
from tests.oracles import add_intercept_column, solve_lstsq, solve_rational_least_squares


def build_design(x, y, weights=None, ridge=0.0):
    rows, size = Block(np.ones((len(x), 1)), x, y.reshape(len(x), -1), weights), x.shape[1]
    return Design(rows, ridge * np.ones(size), 1.0, 0.0, np.arange(1 + size), FLOAT64_EPSILON)


def factorize_design(design):
    return gram.factorize(design, gram.accumulate_sums(design, design.shift, None).xtx)


@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("row_count", [10, 2 * BLOCK_ROWS + 7])
def test_sums_match_matrix_products(row_count, is_weighted, rng):
    x, y, coefficients = rng.randn(row_count, 2), rng.randn(row_count, 2), rng.randn(3, 2)
    weights = rng.rand(row_count) if is_weighted else np.ones(row_count)
    shift, ridge = np.array([[0.0, 5.0]]), np.array([0.0, 0.0, 3.0])
    design = build_design(x, y, weights if is_weighted else None, ridge[1:])
    xtx, xtr, rtr = gram.accumulate_sums(design, shift, coefficients)

    matrix = add_intercept_column(x - shift)
    residuals, weighted = y - matrix @ coefficients, weights * matrix.T
    assert_allclose(xtx, weighted @ matrix + np.diag(ridge), rtol=1e-10)
    assert_allclose(xtr, weighted @ residuals - ridge[:, None] * coefficients, rtol=1e-10)
    assert_allclose(rtr, weights @ residuals**2 + ridge @ coefficients**2, rtol=1e-10)


def test_weights_may_be_negative_without_coefficients(regression_data, rng):
    (x, y), weights = regression_data, rng.randn(200)
    xtx = gram.accumulate_sums(build_design(x, y, weights), np.zeros((1, 3)), None).xtx
    matrix = add_intercept_column(x)
    assert_allclose(xtx, weights * matrix.T @ matrix, rtol=1e-10)


def test_factors_describe_the_gram_matrix(regression_data):
    x, y = regression_data
    matrix, factors = add_intercept_column(x), factorize_design(build_design(x, y))
    root = factors.compute_root()
    assert factors.rank == 4
    assert_allclose(root.T @ root, matrix.T @ matrix, rtol=1e-12)
    assert_allclose(factors.multiply(np.eye(4)), matrix.T @ matrix, rtol=1e-12)
    assert_allclose(factors.column_norms, np.linalg.norm(matrix, axis=0))
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    assert factors.condition_number == pytest.approx(np.linalg.cond(standardized))


@pytest.mark.parametrize("separation", [1e-1, 1e-3])
def test_solution_is_within_its_error_bound(separation, regression_data):
    x, y = regression_data
    x[:, 1] = x[:, 0] + separation * x[:, 1]
    factors = factorize_design(build_design(x, y))
    solution = factors.solve(add_intercept_column(x).T @ y[:, None])[:, 0]
    expected, norms = solve_rational_least_squares(x, y), factors.column_norms
    error = np.linalg.norm(norms * (solution - expected)) / np.linalg.norm(norms * expected)
    assert error < 10 * factors.relative_error < 1e-7


@pytest.mark.parametrize(
    "build_column",
    [
        pytest.param(lambda x: x[:, 0] - x[:, 1], id="dependent"),
        pytest.param(lambda x: x[:, 0] + 1e-5 * x[:, 2], id="ill_conditioned"),
        pytest.param(lambda x: 3.0, id="constant"),
        pytest.param(lambda x: 1e140 * x[:, 2], id="near_overflow"),
        pytest.param(lambda x: 1e-140 * x[:, 2], id="near_underflow"),
    ],
)
def test_unreliable_gram_matrix_is_rejected(build_column, regression_data):
    x, y = regression_data
    x[:, 2] = build_column(x)
    assert factorize_design(build_design(x, y)) is None


def test_spread_within_the_rounding_of_float32_is_rejected(regression_data):
    x, y = regression_data
    design = build_design((1 + 1e-7 * x).astype(np.float32).astype(float), y)
    assert factorize_design(design) is not None
    assert factorize_design(replace(design, input_epsilons=2.0**-23)) is None


@pytest.mark.parametrize("has_zero_column", [False, True], ids=["full_rank", "singular"])
def test_estimate_from_a_sample_is_near_the_solution(has_zero_column, rng):
    x = rng.randn(5000, 2) * [1, not has_zero_column]
    y = 4 + x @ [2, -3] + 0.1 * rng.randn(5000)
    estimate = gram.estimate_coefficients(build_design(x, y))
    assert_allclose(estimate[:, 0], solve_lstsq(x, y), atol=0.02)
