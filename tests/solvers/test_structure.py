"""Functions that look like a simpler one over most of their domain are solved as what they are."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import get_coefficients, solve_lstsq


def assert_loss_is_real_objective(fit):
    assert fit.loss == pytest.approx(float(fit.problem.objective(fit.params)), rel=1e-9, abs=1e-18)


def minimize_nelder_mead(problem, start):
    objective = jax.jit(
        lambda w: problem.objective(
            {"intercept": w[0], "slope": w[1:].reshape(problem.x.shape[1:])}
        )
    )
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxfev": 10_000}
    return scipy.optimize.minimize(objective, start, method="Nelder-Mead", options=options).fun


@pytest.mark.parametrize(
    ("row_count", "column_count", "rank"), [(10, 3000, 10), (30, 10_000, 30), (2000, 800, 20)]
)
def test_wide_or_low_rank_data_get_least_norm_slopes(row_count, column_count, rank, rng):
    x, y = rng.randn(row_count, rank) @ rng.randn(rank, column_count), rng.randn(row_count)
    with pytest.warns(gf.SingularWarning):
        fit = gf.solve(gf.Problem(x, y))
    expected, _, centered_rank, _ = np.linalg.lstsq(x - x.mean(axis=0), y - y.mean())
    assert (fit.status, fit.rank) == ("converged", centered_rank + 1)
    assert_allclose(fit.params["slope"], expected, atol=1e-9 * np.abs(expected).max())
    assert_loss_is_real_objective(fit)


def make_ordering_problem(row_count, rng):
    """The penalty is zero wherever |slope[1]| ≤ |slope[0]|, which the true slopes violate."""
    x = rng.randn(row_count, 3)
    return gf.Problem(
        x,
        x @ [1, 3, 0] + 0.1 * rng.randn(row_count),
        penalty=lambda p: 100 * jnp.maximum(0, abs(p["slope"][1]) - abs(p["slope"][0])) ** 2,
    )


def test_solve_keeps_penalty_that_is_zero_on_a_cone(rng):
    fit = gf.solve(problem := make_ordering_problem(500, rng))
    assert_loss_is_real_objective(fit)
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(minimize_nelder_mead(problem, [0, 2, 2, 0.1]), rel=1e-6)


def test_descent_on_many_rows_keeps_penalty_that_is_zero_on_a_cone(rng):
    fit = gf.fit(make_ordering_problem(40_000, rng), gf.sgd(0.003), steps=1000)
    assert_loss_is_real_objective(fit)
    assert fit.loss == pytest.approx(2, rel=0.05)


def test_maximum_of_group_losses_is_not_weighted_least_squares(rng):
    x, in_group = rng.randn(200), np.arange(200) < 60
    y = np.where(in_group, 1 + 3 * x, -2 + x) + 0.3 * rng.randn(200)

    def compute_worst_group_loss(predictions, targets):
        squares = (predictions - targets) ** 2
        return jnp.maximum(squares[in_group].mean(), squares[~in_group].mean())

    fit = gf.solve(problem := gf.Problem(x, y, loss=compute_worst_group_loss))
    assert_loss_is_real_objective(fit)
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(minimize_nelder_mead(problem, [0.1, 2]), rel=1e-6)


@pytest.mark.filterwarnings("ignore::gradfit.ConvergenceWarning")
def test_loss_with_window_of_residuals_reports_real_objective(rng):
    def compute_loss(predictions, targets):
        r = predictions - targets
        return jnp.where((abs(r) > 5) & (abs(r) < 40), 0.1, 1) * r**2

    x, y = gf.datasets.line()
    fit = gf.solve(problem := gf.Problem(x, y + 1000, loss=compute_loss))
    assert_loss_is_real_objective(fit)
    assert fit.loss < 40
    offsets = 1 + 1e-6 * rng.randn(2, 100)
    nearby = {name: value * offsets[i] for i, (name, value) in enumerate(fit.params.items())}
    is_beaten = jax.vmap(problem.objective)(nearby).min() < fit.loss * (1 - 1e-5)
    assert fit.status == "stopped" or not is_beaten


@pytest.mark.parametrize("row_count", [200, 2000])
def test_loss_with_group_means_refuses_weights_and_minibatches(row_count, rng):
    def compute_loss(predictions, targets):
        r = (predictions - targets).reshape(-1, min(4, len(targets)))
        return jnp.mean((r - 0.9 * r.mean(axis=1, keepdims=True)) ** 2)

    problem = gf.Problem(rng.randn(row_count), rng.randn(row_count), loss=compute_loss)
    with pytest.raises(ValueError, match="weights need a loss that is a sum or a mean"):
        problem.replace(weights=np.ones(row_count))
    with pytest.raises(ValueError, match="a loss that is a sum or a mean"):
        gf.fit(problem, gf.sgd(0.1), batch_size=32)


def test_triangular_peak_far_from_zero_is_not_linear():
    def predict(p, x):
        return p["base"] + p["height"] * jnp.maximum(0, 1 - abs(x - p["center"]) / 30)

    x, expected = np.linspace(400, 700, 120), {"base": 1.0, "height": 5.0, "center": 550.0}
    init = {"base": 0.5, "height": 3.0, "center": 545.0}
    fit = gf.solve(gf.Problem(x, predict(expected, x), model=predict, init=init))
    assert fit.status == "converged"
    assert jax.tree.map(float, fit.params) == pytest.approx(expected)


def test_relu_unit_at_zero_is_a_saddle():
    def predict(w, t):
        return w[0] + w[1] * jax.nn.relu(w[2] * t)

    t = np.linspace(0, 10, 50)
    problem = gf.Problem(t, 1 + t, model=predict, init=np.zeros(3))
    assert gf.fit(problem, gf.sgd(0.1), steps=200).status == "stopped"
    assert gf.solve(problem).loss < 1e-12


def test_gaussian_likelihood_in_mean_and_log_scale_is_not_called_convex(rng):
    def compute_loss(p, y):
        return p["log_scale"] + ((p["mean"] - y) * jnp.exp(-p["log_scale"])) ** 2 / 2

    predictions = {"mean": rng.randn(9), "log_scale": 0.1 * rng.randn(9)}
    assert gf.check_loss(compute_loss, predictions, rng.randn(9)).convex is not True


@pytest.mark.parametrize(
    ("loss", "method"),
    [
        pytest.param(lambda p, y: jnp.nanmean((p - y) ** 2), "normal equation", id="nanmean"),
        pytest.param(
            lambda p, y: jnp.trace(jnp.outer(p - y, p - y)), "normal equation", id="trace"
        ),
        pytest.param(lambda p, y: jnp.real((p - y + 0j) ** 2), "normal equation", id="complex"),
        pytest.param(lambda p, y: jnp.sqrt((p - y) ** 2), "interior point", id="root_of_square"),
        pytest.param(
            lambda p, y: jnp.linalg.norm((p - y)[:, None], axis=1), "interior point", id="row_norm"
        ),
        pytest.param(
            lambda p, y: (p - y) * (jnp.heaviside(p - y, 0.5) - 0.3), "interior point", id="step"
        ),
    ],
)
def test_unusual_spelling_gets_specialized_solver(loss, method, line_problem):
    fit = gf.solve(line_problem.replace(loss=loss))
    assert (fit.method, fit.status) == (method, "converged")
    assert_loss_is_real_objective(fit)


def make_linear_models():
    flax_layer = nn.Dense(1, param_dtype=float)
    return {
        "polyval": (lambda w, x: jnp.polyval(w, x[:, 0]), np.zeros(2)),
        "equinox": (
            lambda layer, x: jax.vmap(layer)(x),
            eqx.nn.Linear(1, "scalar", key=jax.random.key(0)),
        ),
        "flax": (
            lambda p, x: flax_layer.apply(p, x)[:, 0],
            flax_layer.init(jax.random.key(0), np.ones((1, 1))),
        ),
    }


@pytest.mark.parametrize("library", ["polyval", "equinox", "flax"])
def test_library_model_with_optax_loss_gets_specialized_solvers(library):
    (model, init), (x, y) = make_linear_models()[library], gf.datasets.line()
    problem = gf.Problem(x[:, None], y, model=model, init=init, loss=optax.l2_loss)
    exact = gf.solve(problem)
    assert exact.method == "normal equation"
    assert_allclose(exact.predict([[0], [1]]), np.cumsum(solve_lstsq(x, y)))

    robust = gf.solve(problem.replace(loss=optax.huber_loss))
    assert (robust.method, robust.notes) == ("damped Newton", ())
    expected = gf.solve(gf.Problem(x, y, loss=gf.losses.huber(1.0)))
    assert_allclose(robust.predict([[0], [1]]), np.cumsum(get_coefficients(expected)))
