"""A wide ridge, solved through its rows, matches the dense normal equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg.design import Block, Design
from gradfit._linalg.svd import compute_rank_cutoff, solve_wide_ridge
from tests.oracles import add_intercept_column


def build_design(x, y, weights, ridge, intercept_count=1):
    rows = Block(np.ones((len(x), intercept_count)), x, y, weights)
    return Design(rows, ridge, 1.0, 0.0, np.arange(intercept_count + x.shape[1]), FLOAT64_EPSILON)


@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("intercept_count", [0, 1])
def test_solution_matches_dense_normal_equations(intercept_count, is_weighted, rng):
    x, y, ridge = rng.randn(6, 20), rng.randn(6, 2), 0.1 + rng.rand(20)
    x[:, 0] += 100
    weights = rng.rand(6) if is_weighted else np.ones(6)
    design = build_design(x, y, weights if is_weighted else None, ridge, intercept_count)
    factors, coefficients, minima = solve_wide_ridge(design)

    matrix = add_intercept_column(x - design.shift.sum(axis=0))[:, 1 - intercept_count :]
    ridge = np.append(np.zeros(intercept_count), ridge)
    xtx = weights * matrix.T @ matrix + np.diag(ridge)
    expected = np.linalg.solve(xtx, weights * matrix.T @ y)
    assert_allclose(coefficients, expected, atol=1e-10)
    assert_allclose(minima, weights @ (y - matrix @ expected) ** 2 + ridge @ expected**2)
    assert_allclose(factors.multiply(np.eye(factors.rank)), xtx, atol=1e-10)


def test_vanishing_ridge_gives_least_norm_slopes_with_a_repeated_row(rng):
    x, y = rng.randn(6, 20), rng.randn(6, 1)
    x[5] = x[4]
    _, coefficients, minima = solve_wide_ridge(build_design(x, y, None, np.full(20, 1e-40)))
    expected = np.linalg.pinv(x - x.mean(axis=0), rtol=1e-10) @ (y - y.mean())
    assert_allclose(coefficients[1:], expected, atol=1e-12)
    assert_allclose(minima, (y[5] - y[4]) ** 2 / 2)


@pytest.mark.parametrize(("multiple", "rank"), [(0.9, 1), (1.1, 2)])
def test_rank_cutoff_is_that_of_lstsq(multiple, rank):
    cutoff = compute_rank_cutoff(np.array([8.0, 1.0]), (50, 2))
    matrix = np.eye(50, 2) * [8, multiple * cutoff]
    assert np.linalg.lstsq(matrix, np.ones(50))[2] == rank
