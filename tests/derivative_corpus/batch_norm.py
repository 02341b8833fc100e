"""Scalar losses through a batch normalisation layer, with gradients for x, gamma and beta."""

import jax.numpy as jnp
import numpy as np

from .schema import Model, Slip


def compute_staged_loss_jax(params, targets, eps):
    x, gamma, beta = params["x"], params["gamma"], params["beta"]
    mean = jnp.mean(x, axis=0)  # step: mean
    centered = x - mean  # step: center
    squares = centered**2  # step: square
    variance = jnp.mean(squares, axis=0)  # step: variance
    std = jnp.sqrt(variance + eps)  # step: sqrt
    normalized = centered / std  # step: normalize
    scaled = gamma * normalized  # step: scale
    output = scaled + beta  # step: shift
    return 0.5 * jnp.sum((output - targets) ** 2)


def compute_staged_loss_numpy(params, targets, eps):
    x = params["x"]
    normalized = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + eps)
    return 0.5 * np.sum((params["gamma"] * normalized + params["beta"] - targets) ** 2)


def compute_staged_gradient(xp, params, targets, eps):
    x, gamma, beta = params["x"], params["gamma"], params["beta"]
    n = len(x)
    centered = x - x.mean(axis=0)
    variance = (centered**2).mean(axis=0)
    std = xp.sqrt(variance + eps)
    normalized = centered / std
    d_output = gamma * normalized + beta - targets
    d_normalized = d_output * gamma
    d_std = -(d_normalized * centered).sum(axis=0) / std**2
    d_variance = 0.5 * d_std / std
    d_squares = d_variance / n
    d_centered = d_normalized / std + 2 * centered * d_squares
    d_mean = -d_centered.sum(axis=0)
    return {
        "x": d_centered + d_mean / n,
        "gamma": (d_output * normalized).sum(axis=0),
        "beta": d_output.sum(axis=0),
    }


STAGED_SLIPS = (
    Slip("missing path through the mean", "mean center", " + d_mean / n", ""),
    Slip(
        "missing path through the variance",
        "square variance sqrt normalize",
        " + 2 * centered * d_squares",
        "",
    ),
    Slip("missing 1/n of the batch mean", "mean", "d_mean / n", "d_mean"),
    Slip("missing 1/n of the batch variance", "variance", "d_variance / n", "d_variance"),
    Slip(
        "derivative of the unbiased variance", "variance", "d_variance / n", "d_variance / (n - 1)"
    ),
    Slip("missing factor 1/2 of the square root", "sqrt", "0.5 * d_std", "d_std"),
    Slip("missing factor 2 of the squared deviations", "square", "2 * centered", "centered"),
    Slip("wrong sign in the quotient rule", "normalize", "d_std = -", "d_std = "),
    Slip("missing square in the quotient rule", "normalize", "std**2", "std"),
    Slip("wrong sign of the mean path", "center", "d_mean = -", "d_mean = "),
    Slip("missing gamma in the input gradient", "scale", "d_output * gamma", "d_output"),
    Slip("gamma gradient uses the raw input", "scale", "d_output * normalized", "d_output * x"),
    Slip("beta gradient averaged instead of summed", "shift", "d_output.sum", "d_output.mean"),
    Slip("variance in place of its square root", "sqrt", "d_std / std", "d_std / variance"),
)


def compute_compact_loss_jax(params, upstream, eps):
    x, gamma, beta = params
    mean = jnp.mean(x, axis=0)  # step: mean
    variance = jnp.var(x, axis=0)  # step: variance
    inverse_std = 1 / jnp.sqrt(variance + eps)  # step: inverse
    normalized = (x - mean) * inverse_std  # step: normalize
    output = gamma * normalized + beta  # step: affine
    activation = jnp.tanh(output)  # step: activation
    return jnp.sum(activation * upstream)


def compute_compact_loss_numpy(params, upstream, eps):
    x, gamma, beta = params
    output = x - x.mean(axis=0)
    output /= np.sqrt(x.var(axis=0) + eps)
    return np.sum(np.tanh(gamma * output + beta) * upstream)


def compute_compact_gradient(xp, params, upstream, eps):
    x, gamma, beta = params
    inverse_std = 1 / xp.sqrt(x.var(axis=0) + eps)
    normalized = (x - x.mean(axis=0)) * inverse_std
    output = gamma * normalized + beta
    d_output = upstream * (1 - xp.tanh(output) ** 2)
    d_normalized = d_output * gamma
    mean_path = d_normalized.mean(axis=0)
    variance_path = normalized * (d_normalized * normalized).mean(axis=0)
    dx = inverse_std * (d_normalized - mean_path - variance_path)
    return dx, (d_output * normalized).sum(axis=0), d_output.sum(axis=0)


COMPACT_SLIPS = (
    Slip(
        "beta gradient summed over the wrong axis",
        "affine",
        "d_output.sum(axis=0)",
        "d_output.sum(axis=1)",
    ),
    Slip("gamma gradient summed over the wrong axis", "affine", ").sum(axis=0)", ").sum(axis=1)"),
    Slip(
        "mean path reduced over the wrong axis",
        "mean normalize",
        "d_normalized.mean(axis=0)",
        "d_normalized.mean(axis=1, keepdims=True)",
    ),
    Slip("missing path through the mean", "mean normalize", " - mean_path", ""),
    Slip("missing path through the variance", "variance inverse normalize", " - variance_path", ""),
    Slip(
        "wrong sign of the variance path", "variance inverse", "- variance_path", "+ variance_path"
    ),
    Slip(
        "input gradient divided by the variance",
        "inverse normalize",
        "dx = inverse_std",
        "dx = inverse_std**2",
    ),
    Slip(
        "gamma gradient uses the layer output",
        "affine",
        "d_output * normalized",
        "d_output * output",
    ),
    Slip(
        "tanh derivative evaluated before the affine step",
        "activation",
        "tanh(output)",
        "tanh(normalized)",
    ),
)


def make_staged_inputs(sampler):
    params = {
        "x": sampler.draw_features(8, 3) + 1,
        "gamma": sampler.draw_weights(3),
        "beta": sampler.draw_weights(3),
    }
    return (params, sampler.rng.normal(size=(8, 3))), {"eps": 1e-5}


def make_compact_inputs(sampler):
    """Return a square batch, for which a reduction over the wrong axis has a valid shape."""
    params = (sampler.draw_features(5, 5), 1 + sampler.draw_weights(5), sampler.draw_weights(5))
    return (params, sampler.rng.normal(size=(5, 5))), {"eps": 1e-5}


MODELS = (
    Model(
        "staged_batch_norm",
        "batch_norm",
        compute_staged_loss_jax,
        compute_staged_loss_numpy,
        compute_staged_gradient,
        make_staged_inputs,
        STAGED_SLIPS,
    ),
    Model(
        "compact_batch_norm",
        "batch_norm",
        compute_compact_loss_jax,
        compute_compact_loss_numpy,
        compute_compact_gradient,
        make_compact_inputs,
        COMPACT_SLIPS,
    ),
)
