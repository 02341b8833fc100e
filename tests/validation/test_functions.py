"""Validation of `model`, `loss`, `penalty` and `init`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradfit as gf

X, Y = [1.0, 2.0, 4.0], [1.0, 3.0, 2.0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"init": {"intercept": 0, "slope": np.nan}}, r"init\['slope'\] is nan"),
        ({"init": {"intercept": 0, "slope": 1j}}, "complex"),
        ({"init": {"m": 0, "b": 0}}, "init must have the shapes"),
        ({"init": {"intercept": 0, "slope": [1, 2]}}, "init must have the shapes"),
        ({"model": lambda p, x: p * x}, "init is missing"),
        ({"model": lambda p, x: x, "init": {"a": "text"}}, "nothing to fit"),
    ],
)
def test_invalid_init_is_rejected(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.Problem(X, Y, **overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": lambda p, x: p * x[:, None], "init": 1}, r"\(3, 1\), but y has shape \(3,\)"),
        (
            {"model": lambda p, x: p * x, "init": 1, "y": np.ones((3, 1))},
            r"\(3,\), but .* \(3, 1\)",
        ),
        ({"model": lambda p, x: None, "init": 1}, "returned None"),
        ({"model": lambda p, x: np.exp(p * x), "init": 1}, "the model calls NumPy"),
        ({"model": lambda p, x: math.exp(p) * x, "init": 1}, "jnp.exp for math.exp"),
        ({"model": lambda x, a, b: a * x + b, "init": 1}, "cannot be called with 2 arguments"),
        ({"model": lambda p, x: {"mean": p * x}, "init": 1}, "needs one array"),
        ({"model": lambda p, x: p * x["age"], "init": 1}, "arrives as an array"),
        ({"loss": lambda p, y: p - y if p[0] > 0 else y}, "the loss uses a Python if"),
        ({"loss": lambda p, y: p[:, None] - y}, r"the loss returned shape \(3, 3\)"),
        ({"loss": gf.losses.huber}, r"Call it: huber\("),
        ({"loss": "mse"}, "loss must be a function"),
        (
            {
                "y": {"v": np.ones((3, 1))},
                "model": jnp.multiply,
                "init": 1,
                "loss": lambda p, y: jnp.mean(p - y["v"]),
            },
            "broadcasts",
        ),
        (
            {
                "model": lambda p, x: {"m": p * x[:, None]},
                "init": 1,
                "loss": lambda p, y: jnp.mean(p["m"] - y),
            },
            "broadcasts",
        ),
        ({"penalty": gf.penalties.ridge}, r"Call it: ridge\("),
        ({"penalty": 0.1}, "penalties.ridge"),
        ({"penalty": lambda p: jnp.ones(2) * p["slope"]}, "not a scalar"),
    ],
)
def test_invalid_function_is_rejected(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.Problem(**{"x": X, "y": Y, **overrides})


def test_function_that_runs_only_in_float32_is_explained():
    def predict(w, x):
        return jax.lax.fori_loop(0, 2, lambda _, total: total + w * x, jnp.zeros(3, jnp.float32))

    with pytest.raises(TypeError, match="run in float32, but not in float64"):
        gf.Problem(*np.ones((2, 3), np.float32) * np.float32([[1], [2]]), model=predict, init=1.0)


def test_annotations_are_not_evaluated(line_problem):
    def compute_loss(predictions: UndefinedType, targets):  # noqa: F821
        return (predictions - targets) ** 2

    assert line_problem.replace(loss=compute_loss).loss is compute_loss
