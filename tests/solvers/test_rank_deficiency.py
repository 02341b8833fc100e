"""Linearly dependent columns give a `SingularWarning` and the minimum-norm solution."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import (
    add_intercept_column,
    get_coefficients,
    solve_lstsq,
    solve_rational_least_squares,
)
from tests.solvers.assertions import solve_and_verify


@pytest.mark.parametrize(("dtype", "offset"), [(float, 0), (float, 1e6), (np.float32, 0)])
def test_sum_of_columns_is_named_and_slopes_have_minimum_norm(dtype, offset, regression_data):
    x, y = regression_data
    x = (x + offset).astype(dtype)
    frame = pd.DataFrame(x, columns=["a", "b", "c"]).assign(total=lambda frame: frame.a + frame.b)
    with pytest.warns(gf.SingularWarning, match="Columns 'a', 'b' and 'total' of x") as caught:
        fit = gf.normal_equation(gf.Problem(frame, y))
    assert caught[0].filename == __file__
    _, a, b, c = expected = solve_rational_least_squares(x, y)
    total_slope = (a + b) / 3
    expected_slopes = [a - total_slope, b - total_slope, c, total_slope]
    assert_allclose(fit.params["slope"], expected_slopes, rtol=1e-5)
    assert_allclose(fit.predict(frame), add_intercept_column(x) @ expected, atol=1e-5)
    assert (fit.rank, fit.status) == (4, "converged")


def test_slopes_of_complete_one_hot_encoding_sum_to_zero(rng):
    group, small_column, y = rng.randint(3, size=90), 1e-9 * rng.randn(90), rng.randn(90)
    x = np.column_stack([np.eye(3)[group], small_column])
    with pytest.warns(gf.SingularWarning, match="Columns 0, 1 and 2 of x"):
        fit = gf.normal_equation(gf.Problem(x, y))
    expected = add_intercept_column(x[:, 1:]) @ solve_rational_least_squares(x[:, 1:], y)
    assert_allclose(fit.predict(x), expected)
    assert abs(fit.params["slope"][:3].sum()) < 1e-13


@pytest.mark.parametrize("constant", [0.1, 0.0, 1.0])
def test_constant_column_has_zero_slope(constant, regression_data):
    x, y = regression_data
    with pytest.warns(gf.SingularWarning, match="Column 3 of x is constant"):
        fit = gf.normal_equation(gf.Problem(np.column_stack([x, np.full(200, constant)]), y))
    assert_allclose(get_coefficients(fit), [*solve_lstsq(x, y), 0], rtol=1e-12)


@pytest.mark.parametrize("row_count", [1, 2, 5])
def test_fewer_rows_than_columns_matches_pseudoinverse(row_count, rng):
    x, y = rng.randn(row_count, 8) * 10.0 ** np.arange(-4, 4), rng.randn(row_count)
    with pytest.warns(gf.SingularWarning, match=f"only {row_count} row"):
        fit = gf.normal_equation(gf.Problem(x, y))
    expected = np.linalg.pinv(x - x.mean(0), rcond=1e-12) @ (y - y.mean())
    assert_allclose(fit.params["slope"], expected, rtol=1e-6, atol=1e-14)
    assert_allclose(fit.predict(x), y, atol=1e-12)
    assert fit.status == "converged"


def test_custom_model_with_multiple_outputs_matches_builtin(regression_data, rng):
    x, _ = regression_data
    problem = gf.Problem(np.column_stack([x, x[:, 0] * 2]) + 1e5, rng.randn(200, 2))
    with pytest.warns(gf.SingularWarning):
        expected = gf.normal_equation(problem).params
    custom = problem.replace(model=lambda p, x: x @ p[0] + p[1], init=(np.ones((4, 2)), np.ones(2)))
    with pytest.warns(gf.SingularWarning, match=r"params\[0\]\[0, 0\]"):
        slope, intercept = gf.normal_equation(custom).params
    assert_allclose(slope, expected["slope"], rtol=1e-8)
    assert_allclose(intercept, expected["intercept"], rtol=1e-8)


def test_powers_of_uncentered_float32_feature_have_full_rank():
    x = np.arange(2000, 2021, dtype=np.float32)
    fit = gf.normal_equation(gf.Problem(x, (x - 2010) ** 3, model=jnp.polyval, init=np.zeros(4)))
    assert_allclose(fit.params, [1, -6030, 3 * 2010**2, -(2010**3)], rtol=1e-10)


def test_duplicate_column_under_huber_loss_warns_and_reaches_optimum(regression_data):
    x, y = regression_data
    with pytest.warns(gf.SingularWarning, match="Columns 0 and 3"):
        fit = solve_and_verify(x[:, [0, 1, 2, 0]], y, loss=gf.losses.huber())
    assert fit.loss == pytest.approx(solve_and_verify(x, y, loss=gf.losses.huber()).loss)
