"""Runs on faulty problems, whose gradient at `init` is NaN or zero for every optimizer."""

import jax
import jax.numpy as jnp
import optax

import gradfit as gf

from .problems import ReferenceProblem, sample_features


def generate_runs(rng, x, y, faults):
    for index, (name, overrides) in enumerate(faults.items()):
        label, make_optimizer = ("adam", optax.adam) if index % 2 else ("sgd", gf.sgd)
        problem = ReferenceProblem(name, {"x": x, "y": y} | overrides)
        yield label, problem, make_optimizer(rng.uniform(0.01, 0.1)), {"steps": 200}


def generate_nan_gradient_runs(rng):
    """At `init` the loss is finite, and its gradient is NaN."""
    x, _, y, _ = sample_features(rng, "isotropic")
    y += 0.5 * rng.randn(len(y))
    y[rng.randint(len(y))] = 0  # One residual is exactly zero at init.
    faults = {
        "root_of_square": {"loss": lambda z, y: jnp.sqrt((z - y) ** 2)},
        "norm_at_zero": {"penalty": lambda p: 0.1 * jnp.sqrt(jnp.sum(p["slope"] ** 2))},
        "root_in_unused_branch": {
            "loss": lambda z, y: jnp.where(z - y > 1, 2 * jnp.sqrt(z - y) - 1, (z - y) ** 2)
        },
        "division_by_masked_zero": {"loss": lambda z, y: jnp.where(y != 0, (z / y - 1) ** 2, 0)},
        "zero_distance": {
            "model": lambda p, x: p["scale"] * jnp.sqrt(jnp.sum((x - p["center"]) ** 2, axis=1)),
            "init": {"scale": 1.0, "center": x[0]},
        },
    }
    return generate_runs(rng, x, y, faults)


def generate_zero_gradient_runs(rng):
    """At `init` the gradient is exactly zero, although the loss is far above its minimum."""
    x, _, y, _ = sample_features(rng, "isotropic")
    y += 0.5 * rng.randn(len(y))
    faults = {
        "error_rate": {"y": 1.0 * (y > 2), "loss": lambda z, y: jnp.mean(1.0 * ((z > 0) != y))},
        "rounded": {"loss": lambda z, y: (jnp.round(z) - y) ** 2},
        "indicator": {"loss": lambda z, y: jnp.where(jnp.abs(z - y) > 1, 1.0, 0.0)},
        "stop_gradient": {"loss": lambda z, y: (jax.lax.stop_gradient(z) - y) ** 2},
        "inactive_relu": {
            "model": lambda p, x: jax.nn.relu(x @ p["weight"] + p["bias"]),
            "init": {"weight": 0.1 * rng.randn(3), "bias": -5.0},
        },
    }
    return generate_runs(rng, x, y, faults)
