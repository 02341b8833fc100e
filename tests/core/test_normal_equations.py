"""The core's normal equations, against `np.linalg.lstsq` and rational arithmetic."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from gradfit.core import normal_equations
from tests.oracles import add_intercept_column, solve_lstsq, solve_rational_least_squares

# One compilation is faster than dispatching each operation.
solve_least_squares = jax.jit(normal_equations.solve_least_squares)
solve_normal_equations = jax.jit(normal_equations.solve_normal_equations, static_argnames="k")


def test_solution_matches_lstsq(regression_data):
    x, y = regression_data
    assert_allclose(solve_least_squares(x, y), solve_lstsq(x, y), rtol=1e-12, strict=True)


def test_each_target_column_is_solved(regression_data, rng):
    x, y = regression_data[0], rng.randn(200, 2)
    assert_allclose(solve_least_squares(x, y), solve_lstsq(x, y), rtol=1e-11, strict=True)


def test_accuracy_does_not_depend_on_units(regression_data):
    x, y = regression_data[0] * [1e-60, 1, 1e60], regression_data[1]
    assert_allclose(solve_least_squares(x, y), solve_rational_least_squares(x, y), rtol=1e-12)


def test_solution_without_an_intercept_matches_lstsq(regression_data):
    x, y = regression_data[0], regression_data[1][:, None]
    solution = solve_normal_equations(x.T @ x, x.T @ y, k=0)
    assert_allclose(solution, np.linalg.lstsq(x, y)[0], rtol=1e-12)


def test_solution_with_an_intercept_for_each_group_matches_lstsq(regression_data):
    (x, y), is_first = regression_data, np.arange(200) < 60
    design = np.column_stack([is_first, ~is_first, x])
    solution = solve_normal_equations(design.T @ design, design.T @ y[:, None], k=2)
    assert_allclose(solution, np.linalg.lstsq(design, y[:, None])[0], rtol=1e-12)


def test_centered_gram_matrix_is_the_scaled_covariance(regression_data):
    x, _ = regression_data
    design = add_intercept_column(x)
    means, centered = normal_equations.center_gram_matrix(design.T @ design, k=1)
    assert_allclose(means, [x.mean(axis=0)], rtol=1e-12)
    assert_allclose(centered, 199 * np.cov(x.T), rtol=1e-11)
