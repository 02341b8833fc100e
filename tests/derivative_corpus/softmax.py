"""Softmax regression."""

import jax.numpy as jnp
import numpy as np

from .schema import Model, Slip


def compute_plain_loss_jax(params, x, y, l2):
    scores = x @ params["w"]  # step: product
    scores = scores + params["b"]  # step: bias
    exponentials = jnp.exp(scores)  # step: exp
    totals = jnp.sum(exponentials, axis=1, keepdims=True)  # step: total
    p = exponentials / totals  # step: normalize
    losses = -jnp.sum(y * jnp.log(p), axis=1)  # step: entropy
    loss = jnp.mean(losses)  # step: mean
    penalty = l2 * jnp.sum(params["w"] ** 2)  # step: penalty
    return loss + penalty


def compute_plain_loss_numpy(params, x, y, l2):
    p = np.exp(x @ params["w"] + params["b"])
    p /= p.sum(axis=1, keepdims=True)
    return -np.sum(y * np.log(p)) / len(x) + l2 * np.sum(params["w"] ** 2)


def compute_plain_gradient(xp, params, x, y, l2):
    w, b = params["w"], params["b"]
    scores = x @ w + b
    exponentials = xp.exp(scores)
    p = exponentials / exponentials.sum(axis=1, keepdims=True)
    d_scores = (p - y) / len(x)
    dw = x.T @ d_scores + 2 * l2 * w
    db = d_scores.sum(axis=0)
    return {"w": dw, "b": db}


PLAIN_SLIPS = (
    Slip("softmax normalised over the wrong axis", "total normalize", "axis=1", "axis=0"),
    Slip("reversed sign of the cross-entropy gradient", "entropy", "p - y", "y - p"),
    Slip("diagonal of the softmax Jacobian only", "total normalize", "(p - y)", "y * (p - 1)"),
    Slip("scores used in place of probabilities", "exp total normalize", "p - y", "scores - y"),
    Slip("missing 1/n", "mean", " / len(x)", ""),
    Slip("divided by the class count instead of the row count", "mean", "len(x)", "len(b)"),
    Slip("halved L2 term", "penalty", "2 * l2", "l2"),
    Slip("missing L2 term", "penalty", " + 2 * l2 * w", ""),
    Slip("penalised bias", "penalty", "sum(axis=0)", "sum(axis=0) + 2 * l2 * b"),
    Slip("bias gradient averaged twice", "bias", "d_scores.sum", "d_scores.mean"),
    Slip("bias omitted from the recomputed scores", "bias", "x @ w + b", "x @ w"),
    Slip(
        "softmax derivative applied twice",
        "exp normalize entropy",
        "(p - y)",
        "(p - y) * p * (1 - p)",
    ),
)


def compute_weighted_loss_jax(w, x, y, weights, temperature, l2):
    scores = x @ w.T  # step: product
    scores = scores / temperature  # step: temperature
    scores = scores - jnp.max(scores, axis=1, keepdims=True)
    log_p = scores - jnp.log(jnp.sum(jnp.exp(scores), axis=1, keepdims=True))
    smoothed = 0.9 * y + 0.1 / y.shape[1]  # step: smoothing
    losses = -jnp.sum(smoothed * log_p, axis=1)  # step: entropy
    weighted = weights * losses  # step: weights
    loss = jnp.sum(weighted) / jnp.sum(weights)  # step: mean
    penalty = 0.5 * l2 * jnp.sum(w**2)  # step: penalty
    return loss + penalty


def compute_weighted_loss_numpy(w, x, y, weights, temperature, l2):
    scores = x @ w.T / temperature
    log_p = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    losses = -np.sum((0.9 * y + 0.1 / y.shape[1]) * log_p, axis=1)
    return np.average(losses, weights=weights) + 0.5 * l2 * np.sum(w**2)


def compute_weighted_gradient(xp, w, x, y, weights, temperature, l2):
    scores = x @ w.T / temperature
    exponentials = xp.exp(scores - scores.max(axis=1, keepdims=True))
    p = exponentials / exponentials.sum(axis=1, keepdims=True)
    smoothed = 0.9 * y + 0.1 / y.shape[1]
    d_scores = (p - smoothed) * weights[:, None] / weights.sum()
    d_product = d_scores / temperature
    return d_product.T @ x + l2 * w


WEIGHTED_SLIPS = (
    Slip("missing 1/temperature", "temperature", "d_scores / temperature", "d_scores"),
    Slip("multiplied by the temperature", "temperature", "d_scores /", "d_scores *"),
    Slip("missing row weights", "weights", " * weights[:, None]", ""),
    Slip("divided by the row count instead of the total weight", "mean", "weights.sum()", "len(x)"),
    Slip("label smoothing omitted", "smoothing entropy", "p - smoothed", "p - y"),
    Slip("transposed square weight gradient", "product", "d_product.T @ x", "x.T @ d_product"),
    Slip("doubled L2 term", "penalty", "l2 * w", "2 * l2 * w"),
    Slip("L1 derivative used for an L2 term", "penalty", "l2 * w", "l2 * xp.sign(w)"),
)


def make_plain_inputs(sampler):
    params = {"w": sampler.draw_weights(5, 3), "b": sampler.draw_weights(3)}
    y = np.eye(3)[sampler.draw_labels(20, 3)]
    return (params, sampler.draw_features(20, 5), y), {"l2": 0.02}


def make_weighted_inputs(sampler):
    y = np.eye(4)[sampler.draw_labels(14, 4)]
    weights = sampler.rng.uniform(0.5, 3, 14)
    args = (sampler.draw_weights(4, 4), sampler.draw_features(14, 4), y, weights)
    return args, {"temperature": 1.5, "l2": 0.01}


MODELS = (
    Model(
        "softmax",
        "softmax",
        compute_plain_loss_jax,
        compute_plain_loss_numpy,
        compute_plain_gradient,
        make_plain_inputs,
        PLAIN_SLIPS,
    ),
    Model(
        "weighted_softmax",
        "softmax",
        compute_weighted_loss_jax,
        compute_weighted_loss_numpy,
        compute_weighted_gradient,
        make_weighted_inputs,
        WEIGHTED_SLIPS,
    ),
)
