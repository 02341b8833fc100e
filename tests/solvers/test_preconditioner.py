"""The general solvers and the convergence check do not depend on the features' offsets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradfit as gf

TIMESTAMP, HALF_MINUTE = 1.7e9, 30.0


def predict_clipped(w, x):
    return jnp.clip(w[0] + x @ w[1:], -100, 100)


def compute_largest_error(p, y):
    return jnp.abs(p - y).max()


ARGUMENTS = {
    "minimax": lambda scale: {"loss": compute_largest_error},
    "minimax_lasso": lambda scale: {
        "loss": compute_largest_error,
        "penalty": lambda p: 0.1 * jnp.abs(scale * p["slope"]).sum(),
    },
    "fused_penalty": lambda scale: {
        "loss": gf.losses.mae,
        "penalty": lambda p: 0.1 * jnp.abs(jnp.diff(scale * p["slope"])).sum(),
    },
    "clipped_model": lambda scale: {
        "loss": gf.losses.mae,
        "model": predict_clipped,
        "init": np.zeros(3),
    },
}


@pytest.fixture
def centered_data(rng):
    x = np.column_stack([np.linspace(-1, 1, 100), rng.randn(100)])
    return x, x @ [3, 1] + 0.1 * rng.randn(100)


@pytest.mark.parametrize("make_arguments", ARGUMENTS.values(), ids=ARGUMENTS)
def test_kinked_objective_on_timestamps_reaches_same_minimum(make_arguments, centered_data):
    (x, y), scale = centered_data, np.array([HALF_MINUTE, 1])
    expected = gf.solve(gf.Problem(x, y, **make_arguments(np.ones(2))))
    fit = gf.solve(gf.Problem(x * scale + [TIMESTAMP, 0], y, **make_arguments(scale)))
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(expected.loss, rel=1e-5)


def test_optimum_without_the_timestamp_column_is_not_converged(centered_data):
    x, y = centered_data
    partial = gf.solve(gf.Problem(x[:, 1], y, loss=compute_largest_error)).params
    problem = gf.Problem(x * [HALF_MINUTE, 1] + [TIMESTAMP, 0], y, loss=compute_largest_error)
    params = {"intercept": partial["intercept"], "slope": np.array([0, partial["slope"]])}
    assert gf.record(problem, [problem.init, params]).status == "stopped"


def test_flat_direction_on_timestamps_is_not_a_descent_direction(centered_data, rng):
    x, y = centered_data
    labels = np.eye(2)[1 * (y + 2 * rng.randn(100) > 0)]
    problem = gf.Problem(x, labels, loss=optax.softmax_cross_entropy)
    fit = gf.solve(problem.replace(x=x * [HALF_MINUTE, 1] + [TIMESTAMP, 0]))
    assert (fit.status, fit.loss) == ("converged", pytest.approx(gf.solve(problem).loss))


def test_gradient_of_a_maximum_is_finite_on_one_offset_feature(centered_data):
    x, y = 2000 + 30 * centered_data[0][:, 0], centered_data[1]
    problem = gf.Problem(x, y, loss=compute_largest_error)
    check_points = [{"intercept": -2000 * s + 0.1, "slope": s} for s in np.linspace(0.01, 0.3, 9)]
    expected = [np.hypot(*jax.grad(problem.objective)(p).values()) for p in check_points]
    np.testing.assert_allclose(gf.record(problem, check_points).history.grad_norm, expected)
    assert gf.solve(problem).status == "converged"
