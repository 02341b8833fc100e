"""`normal_equation` on full-rank problems: its accuracy, and which problems it accepts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, Ridge

import gradfit as gf
from tests.helpers import measure_peak_memory
from tests.oracles import (
    add_intercept_column,
    get_coefficients,
    solve_lstsq,
    solve_rational_least_squares,
)


def solve_normal_equation(x, y, **arguments):
    return gf.normal_equation(gf.Problem(x, y, **arguments))


def test_plane_matches_scikit_learn():
    x, y = gf.datasets.plane()
    reference, actual = LinearRegression().fit(x, y), get_coefficients(solve_normal_equation(x, y))
    assert_allclose(actual, [3.9916141, 1.9978685, 3.00014788], atol=5e-8)
    assert_allclose(actual, [reference.intercept_, *reference.coef_], rtol=1e-13)


def test_line_matches_polyfit_and_closed_form():
    x, y = gf.datasets.line()
    fit = solve_normal_equation(x, y)
    slope = np.sum((x - x.mean()) * (y - y.mean())) / np.sum((x - x.mean()) ** 2)
    assert_allclose(get_coefficients(fit), np.polyfit(x, y, 1)[::-1], rtol=1e-12)
    assert_allclose(get_coefficients(fit), [y.mean() - slope * x.mean(), slope], rtol=1e-12)
    assert round(float(fit.params["intercept"]), 3) == 3.127
    assert (fit.status, fit.method, fit.rank) == ("converged", "normal equation", 2)
    assert fit.loss == pytest.approx(float(fit.problem.objective(fit.params)), rel=1e-14)


@pytest.mark.parametrize("name", ["longley", "stackloss", "engel"])
def test_real_dataset_matches_rational_arithmetic(name):
    x, y = getattr(gf.datasets, name)()
    fit = solve_normal_equation(x, y)
    assert_allclose(get_coefficients(fit), solve_rational_least_squares(x, y), rtol=1e-14)


@pytest.mark.parametrize(("degree", "method"), [(3, "normal equation"), (12, "QR")])
def test_polynomial_design_is_accurate_and_selects_method(degree, method, rng):
    x = rng.uniform(1, 3, (60, 1)) ** np.arange(1, degree + 1)
    y = rng.randn(60)
    fit = solve_normal_equation(x, y)
    assert fit.method == method
    # At degree 12, permuting the rows gives errors of up to 4e-8. Unrefined QR gives 5e-6.
    assert_allclose(get_coefficients(fit), solve_rational_least_squares(x, y), rtol=1e-7)
    standardized_x = (x - x.mean(0)) / x.std(0)
    assert fit.condition_number == pytest.approx(np.linalg.cond(standardized_x), rel=1e-3)


@pytest.mark.parametrize("common_scale", [0, 1e3, 1e6])
@pytest.mark.parametrize("noise_scale", [0, 1e-7, 1])
def test_multiple_row_blocks_are_at_least_as_accurate_as_lstsq(common_scale, noise_scale, rng):
    x = (rng.randn(13_001, 3) + common_scale * rng.randn(13_001, 1)) * [1, 1e4, 1e-3] + 50
    y = x @ [1, 2e-4, 3e3] + 1e4 + noise_scale * rng.randn(len(x))
    fit, expected = solve_normal_equation(x, y), solve_rational_least_squares(x, y)
    lstsq_error = np.abs(solve_lstsq(x, y) / expected - 1).max()
    # At common_scale = 1e3, other seeds or another BLAS give errors of 2e-12 to 2e-11.
    assert_allclose(get_coefficients(fit), expected, rtol=min(1e-10, max(1e-14, lstsq_error)))
    residuals = add_intercept_column(x) @ expected - y
    assert fit.loss == pytest.approx(np.mean(residuals**2), rel=1e-3, abs=1e-17)


@pytest.mark.parametrize("offset", [1e6, 1e12])
@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1, 1e30, 1e200])
def test_extreme_offsets_and_scales_are_accurate(offset, scale, regression_data):
    x, y = regression_data
    x, y = (x + np.array([offset, 0, 0])) * [scale, 1, 1 / scale], y + offset
    fit = solve_normal_equation(x, y)
    assert_allclose(get_coefficients(fit), solve_rational_least_squares(x, y), rtol=1e-12)


def test_overflow_of_squared_targets_raises(regression_data):
    x, y = regression_data
    with pytest.raises(ValueError, match="Rescale"):
        solve_normal_equation(x, y * 1e200)


def test_uncentered_float32_data_are_solved_exactly_in_float64():
    x = np.arange(2000, 2021, dtype=np.float32)
    fit = solve_normal_equation(x, 3 * x + 1)
    assert get_coefficients(fit).tolist() == [1, 3]
    assert fit.params["slope"].dtype == np.float64


def test_weighted_multiple_outputs_match_scikit_learn(regression_data, rng):
    x, y, weights = regression_data[0], rng.randn(200, 2), rng.rand(200)
    fit = solve_normal_equation(x, y, weights=weights)
    reference = LinearRegression().fit(x, y, weights)
    assert_allclose(fit.params["slope"], reference.coef_.T, rtol=1e-11)
    assert_allclose(fit.params["intercept"], reference.intercept_, rtol=1e-11)
    row_losses = ((reference.predict(x) - y) ** 2).mean(1)
    assert fit.loss == pytest.approx(np.average(row_losses, weights=weights))


def test_row_with_zero_weight_is_excluded(regression_data):
    x, y = regression_data
    fit = solve_normal_equation(
        np.vstack([[1e200] * 3, x]), np.append(1e12, y), weights=np.arange(201) > 0
    )
    assert_allclose(get_coefficients(fit), solve_lstsq(x, y), rtol=1e-12)
    expected_loss = solve_normal_equation(x, y).loss
    assert float(fit.problem.objective(fit.params)) == pytest.approx(expected_loss)


@pytest.mark.parametrize("shape", [(50, 4), (5, 12)], ids=["tall", "wide"])
@pytest.mark.parametrize("output_shape", [(), (2,)], ids=["one_output", "two_outputs"])
def test_sse_with_ridge_matches_scikit_learn(shape, output_shape, rng):
    x, y, weights = rng.randn(*shape) + 3, rng.randn(shape[0], *output_shape), rng.rand(shape[0])
    fit = solve_normal_equation(
        x, y, loss=gf.losses.sse, penalty=gf.penalties.ridge(2.5), weights=weights
    )
    reference = Ridge(2.5).fit(x, y, weights)
    assert_allclose(fit.params["slope"], reference.coef_.T, rtol=1e-10)
    assert_allclose(fit.params["intercept"], reference.intercept_, rtol=1e-10)
    assert fit.loss == pytest.approx(float(fit.problem.objective(fit.params)))
    assert "ridge(2.5) on slope" in repr(fit)


@pytest.mark.parametrize("strength", [1e-9, 1.0])
def test_ridge_on_very_wide_data_matches_scikit_learn(strength, rng):
    x, y, weights = 50 + rng.randn(30, 20_000), rng.randn(30, 2), 0.5 + rng.rand(30)
    problem = gf.Problem(
        x, y, loss=gf.losses.sse, penalty=gf.penalties.ridge(strength), weights=weights
    )
    fit, reference = gf.normal_equation(problem), Ridge(strength, solver="svd").fit(x, y, weights)
    assert fit.status == "converged"
    assert_allclose(fit.params["slope"], reference.coef_.T, atol=1e-12)
    assert fit.loss == pytest.approx(float(problem.objective(fit.params)))
    (record,) = gf.compare(problem, {"sgd": gf.sgd(1e-10)}, steps=3).to_records()
    assert record["excess"] == pytest.approx(record["loss"] - fit.loss)


@pytest.mark.parametrize(
    "penalty",
    [gf.penalties.ridge(3, skip=()), lambda p: 3 * optax.tree.norm(p, squared=True)],
    ids=["builtin", "custom"],
)
def test_penalized_intercept_matches_closed_form(penalty, regression_data):
    x, y = regression_data
    design = add_intercept_column(x)
    expected = np.linalg.solve(design.T @ design + 3 * np.eye(4), design.T @ y)
    fit = solve_normal_equation(x, y, loss=gf.losses.sse, penalty=penalty)
    assert_allclose(get_coefficients(fit), expected)


# Name: (loss, its ratio to the mean squared error on 100 rows).
SQUARED_ERRORS = {
    "mean": (lambda p, y: jnp.mean((p - y) ** 2), 1),
    "abs_squared": (lambda p, y: jnp.abs(y - p) ** 2.0, 1),
    "dot_product": (lambda p, y: (p - y) @ (p - y), 100),
    "expanded": (lambda p, y: p * p - 2 * p * y + y * y, 1),
    "norm_squared": (lambda p, y: jnp.linalg.norm(p - y) ** 2, 100),
    "optax_l2": (optax.l2_loss, 0.5),
}


@pytest.mark.parametrize(("loss", "ratio"), SQUARED_ERRORS.values(), ids=SQUARED_ERRORS)
def test_custom_linear_model_and_squared_error_are_recognized(loss, ratio, line_problem):
    problem = line_problem.replace(
        model=lambda p, x: p["m"] * x + p["b"], init={"m": 0, "b": 0}, loss=loss
    )
    fit, expected = gf.solve(problem), gf.solve(line_problem)
    assert fit.method == "normal equation"
    assert_allclose([fit.params["b"], fit.params["m"]], get_coefficients(expected), rtol=1e-14)
    assert fit.loss == pytest.approx(ratio * expected.loss, rel=1e-13)


def test_linear_model_may_have_constant_term_and_couple_rows():
    def predict(p, x):
        return p["a"] * jnp.sin(x) + p["b"] * (x - x.mean()) + jnp.sqrt(x)

    x, y = gf.datasets.line()
    fit = solve_normal_equation(x, y, model=predict, init={"a": 1, "b": 1, "label": "static"})
    expected = np.linalg.lstsq(np.column_stack([np.sin(x), x - x.mean()]), y - np.sqrt(x))[0]
    assert_allclose([fit.params["a"], fit.params["b"]], expected, rtol=1e-12)
    assert fit.params["label"] == "static"


def test_squared_relative_error_matches_weighted_least_squares():
    x, y = gf.datasets.engel()
    fit = solve_normal_equation(x, y, loss=lambda p, y: ((p - y) / y) ** 2)
    expected = sm.WLS(y, add_intercept_column(x), y**-2).fit().params
    assert_allclose(get_coefficients(fit), expected, rtol=1e-10)


NONLINEARITIES = {
    "clip": lambda b: jnp.clip(b, -1e9, 1e9),
    "relu": jax.nn.relu,
    "abs": jnp.abs,
    "floor": jnp.floor,
    "stop_gradient": jax.lax.stop_gradient,
    "integer_cast": lambda b: b.astype(int),
    "small_quadratic": lambda b: b + 1e-9 * b**2,
    "round": lambda b: b + jnp.round(b),
    "tanh": jnp.tanh,
}


@pytest.mark.parametrize("nonlinearity", NONLINEARITIES.values(), ids=NONLINEARITIES)
def test_model_nonlinear_in_one_parameter_is_rejected(nonlinearity, line_problem):
    problem = line_problem.replace(
        model=lambda p, x: 1e6 * p[0] * x + nonlinearity(p[1]), init=np.ones(2)
    )
    with pytest.raises(ValueError, match="not linear in its parameters"):
        gf.normal_equation(problem)


NEARLY_SQUARED_ERRORS = {
    "huber_large_delta": lambda p, y: optax.huber_loss(p, y, delta=1e9),
    "root_mean_square": lambda p, y: jnp.sqrt(jnp.mean((p - y) ** 2)),
    "asymmetric": lambda p, y: jnp.where(p > y, 1.001, 1) * (p - y) ** 2,
    "epsilon_insensitive": lambda p, y: jnp.maximum(jnp.abs(p - y) - 1e-4, 0) ** 2,
    "clipped_predictions": lambda p, y: (jnp.maximum(p, -1e4) - y) ** 2,
    "variance": lambda p, y: jnp.var(p - y),
    "negated": lambda p, y: -((p - y) ** 2),
}


@pytest.mark.parametrize("loss", NEARLY_SQUARED_ERRORS.values(), ids=NEARLY_SQUARED_ERRORS)
def test_loss_other_than_squared_error_is_rejected(loss, line_problem):
    with pytest.raises(ValueError, match="not a squared error"):
        gf.normal_equation(line_problem.replace(loss=loss))


def test_squared_error_around_transformed_targets_is_solved(line_problem):
    fit = gf.normal_equation(line_problem.replace(loss=lambda p, y: (p - 2 * y) ** 2))
    assert_allclose(get_coefficients(fit), solve_lstsq(line_problem.x, 2 * line_problem.y))


def test_penalty_other_than_ridge_is_rejected(line_problem):
    with pytest.raises(ValueError, match="not a ridge"):
        gf.normal_equation(line_problem.replace(penalty=lambda p: jnp.abs(p["slope"])))


def test_nonfinite_design_is_reported_as_nonfinite(line_problem):
    with pytest.raises(ValueError, match="NaN or infinite at row 0"):
        gf.normal_equation(line_problem.replace(model=lambda p, x: p * jnp.log(x), init=1))


def test_column_count_over_limit_is_rejected():
    x = np.broadcast_to(np.float64(1), (12_000, 12_000))
    with pytest.raises(ValueError, match=r"12,001 columns.*solve"):
        solve_normal_equation(x, np.ones(12_000))


def test_memory_mapped_features_are_not_copied(tmp_path, rng):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (600_000, 10))
    x[:] = rng.rand(*x.shape) + 100
    y = x @ np.arange(10.0)
    solve_normal_equation(x[:10_000], y[:10_000])  # Excludes one-time allocations from the peak.
    fit, peak_bytes = measure_peak_memory(lambda: solve_normal_equation(x, y))
    assert peak_bytes < x.nbytes / 4
    assert_allclose(fit.params["slope"], np.arange(10), atol=1e-12)
