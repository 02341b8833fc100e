"""The core's objective, against formulas evaluated by NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit.core.objective import Data, Objective, compute_row_losses, reduce_loss

PARAMS = {"intercept": 0.5, "slope": np.array([1.0, -2.0, 3.0])}


def predict_linear(params, x):
    return params["intercept"] + x @ params["slope"]


def compute_squared_errors(predictions, targets):
    return (predictions - targets) ** 2


def compute_ridge(params):
    return 0.3 * params["slope"] @ params["slope"]


@pytest.mark.parametrize("reduce", [np.mean, np.sum])
def test_objective_keeps_the_reduction_of_a_scalar_loss(reduce, regression_data):
    x, y = regression_data
    objective = Objective(predict_linear, lambda p, y: reduce((p - y) ** 2))
    expected = reduce((0.5 + x @ PARAMS["slope"] - y) ** 2)
    assert_allclose(objective(PARAMS, Data(x, y)), expected, rtol=1e-13)


@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
def test_penalized_value_and_gradient_match_algebra(is_weighted, regression_data, rng):
    x, y = regression_data
    weights = rng.rand(200) if is_weighted else np.full(200, 1 / 200)
    objective = Objective(predict_linear, compute_squared_errors, compute_ridge)
    data = Data(x, y, weights if is_weighted else None)
    value, grads = jax.jit(jax.value_and_grad(objective))(PARAMS, data)

    residuals = 0.5 + x @ PARAMS["slope"] - y
    expected_grads = {
        "intercept": 2 * weights @ residuals,
        "slope": 2 * (weights * residuals) @ x + 0.6 * PARAMS["slope"],
    }
    assert_allclose(value, weights @ residuals**2 + 0.3 * 14, rtol=1e-13)
    chex.assert_trees_all_close(grads, expected_grads, rtol=1e-12)


def test_row_loss_averages_outputs_and_receives_one_row_of_each_target(rng):
    predictions, targets = rng.randn(5, 2), {"value": rng.randn(5, 2), "scale": rng.rand(5, 1)}

    def compute_scaled_errors(predictions, targets):
        chex.assert_shape([predictions, targets["value"]], (1, 2))
        return targets["scale"] * (predictions - targets["value"]) ** 2

    row_losses = jax.jit(compute_row_losses, static_argnums=0)(
        compute_scaled_errors, predictions, targets
    )
    expected = (targets["scale"] * (predictions - targets["value"]) ** 2).mean(axis=1)
    assert_allclose(row_losses, expected, rtol=1e-14)


def test_integer_weights_equal_repeated_rows(rng):
    (predictions, targets), counts = rng.randn(2, 5), np.array([2, 0, 1, 3, 1])
    value = jax.jit(reduce_loss, static_argnums=0)(
        lambda p, y: jnp.sum(jnp.abs(p - y)), predictions, targets, counts
    )
    assert_allclose(value, np.abs(np.repeat(predictions - targets, counts)).sum(), rtol=1e-14)
