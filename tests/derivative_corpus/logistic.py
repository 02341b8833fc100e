"""Ridge-logistic regression, with labels in {0, 1} and in {-1, 1}."""

import jax.numpy as jnp
import numpy as np

from .schema import Model, Slip


def compute_entropy_loss_jax(theta, x, y, l2):
    n = len(y)
    z = x @ theta  # step: product
    p = 1 / (1 + jnp.exp(-z))  # step: sigmoid
    positive = y * jnp.log(p)  # step: positive
    negative = (1 - y) * jnp.log(1 - p)  # step: negative
    losses = -(positive + negative)  # step: negate
    loss = jnp.sum(losses) / n  # step: mean
    penalty = l2 / (2 * n) * jnp.sum(theta[1:] ** 2)  # step: penalty
    return loss + penalty


def compute_entropy_loss_numpy(theta, x, y, l2):
    p = 1 / (1 + np.exp(-x @ theta))
    loss = -np.mean(y * np.log(p + 1e-12) + (1 - y) * np.log(1 - p + 1e-12))
    return loss + l2 / (2 * len(y)) * theta[1:] @ theta[1:]


def compute_entropy_gradient(xp, theta, x, y, l2):
    n = len(y)
    z = x @ theta
    p = 1 / (1 + xp.exp(-z))
    dp = -y / p + (1 - y) / (1 - p)
    dz = dp * p * (1 - p)
    is_penalized = xp.arange(len(theta)) > 0
    return x.T @ dz / n + l2 / n * theta * is_penalized


ENTROPY_SLIPS = (
    Slip("penalised intercept", "penalty", " * is_penalized", ""),
    Slip("first slope excluded from the penalty", "penalty", "> 0", "> 1"),
    Slip("L2 term not divided by n", "penalty", "l2 / n", "l2"),
    Slip("halved L2 term", "penalty", "l2 / n", "l2 / (2 * n)"),
    Slip("sum in place of mean", "mean", "dz / n", "dz"),
    Slip("divided by n - 1 instead of n", "mean", "dz / n", "dz / (n - 1)"),
    Slip("missing sigmoid derivative", "sigmoid", "dp * p * (1 - p)", "dp"),
    Slip("missing 1 - p in the sigmoid derivative", "sigmoid", "p * (1 - p)", "p"),
    Slip("wrong sign of the derivative of log(1 - p)", "negative", "+ (1 - y)", "- (1 - y)"),
    Slip("missing negative-class term", "negative", " + (1 - y) / (1 - p)", ""),
    Slip("gradient of the log-likelihood", "negate", "dz = dp", "dz = -dp"),
    Slip("wrong sign in the recomputed sigmoid", "sigmoid", "exp(-z)", "exp(z)"),
)


def compute_margin_loss_jax(params, x, y, l2):
    w, b = params
    z = x @ w  # step: product
    z = z + b  # step: bias
    margins = y * z  # step: margin
    losses = jnp.log1p(jnp.exp(-margins))  # step: softplus
    loss = jnp.mean(losses)  # step: mean
    penalty = l2 * jnp.dot(w, w)  # step: penalty
    return loss + penalty


def compute_margin_loss_numpy(params, x, y, l2):
    w, b = params
    return np.logaddexp(0, -y * (x @ w + b)).mean() + l2 * np.dot(w, w)


def compute_margin_gradient(xp, params, x, y, l2):
    w, b = params
    margins = y * (x @ w + b)
    d_margins = -1 / (1 + xp.exp(margins))
    dz = y * d_margins
    dw = x.T @ dz / len(y) + 2 * l2 * w
    db = dz.mean()
    return dw, db


MARGIN_SLIPS = (
    Slip("missing label factor of the margin", "margin", "y * d_margins", "d_margins"),
    Slip("missing sign of the negated margin", "softplus", "-1 /", "1 /"),
    Slip("sigmoid evaluated at the negated margin", "softplus", "exp(margins)", "exp(-margins)"),
    Slip("bias gradient summed instead of averaged", "mean bias", "dz.mean()", "dz.sum()"),
    Slip("weight gradient not divided by n", "mean product", " / len(y)", ""),
    Slip("missing L2 term", "penalty", " + 2 * l2 * w", ""),
    Slip("penalised bias", "penalty", "dz.mean()", "dz.mean() + 2 * l2 * b"),
    Slip("missing L2 coefficient", "penalty", "2 * l2 * w", "2 * w"),
    Slip("L2 derivative summed over the weights", "penalty", "l2 * w", "l2 * w.sum()"),
    Slip("bias gradient left at zero", "bias", "dz.mean()", "xp.zeros_like(b)"),
)


def make_entropy_inputs(sampler):
    x = np.column_stack([np.ones(25), sampler.draw_features(25, 4)])
    return (sampler.draw_weights(5), x, sampler.draw_labels(25, 2).astype(float)), {"l2": 1.0}


def make_margin_inputs(sampler):
    params = (sampler.draw_weights(6), sampler.draw_weights())
    y = 2.0 * sampler.draw_labels(30, 2) - 1
    return (params, sampler.draw_features(30, 6), y), {"l2": 0.05}


MODELS = (
    Model(
        "entropy_logistic",
        "logistic",
        compute_entropy_loss_jax,
        compute_entropy_loss_numpy,
        compute_entropy_gradient,
        make_entropy_inputs,
        ENTROPY_SLIPS,
    ),
    Model(
        "margin_logistic",
        "logistic",
        compute_margin_loss_jax,
        compute_margin_loss_numpy,
        compute_margin_gradient,
        make_margin_inputs,
        MARGIN_SLIPS,
    ),
)
