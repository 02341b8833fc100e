"""Losses and penalties, each with its manual derivative and common incorrect derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Loss:
    """`terms(z, y)` is the loss of each prediction z, and `derivative(xp, z, y)` its derivative."""

    name: str
    terms: Callable
    derivative: Callable
    incorrect_derivatives: dict = field(default_factory=dict)
    is_mean: bool = True
    inverse_link: Callable | None = None  # Maps z to the expected target. None is the identity.


def sigmoid(xp, z):
    return (1 + xp.tanh(z / 2)) / 2


def softmax(xp, z, axis=-1):
    exponentials = xp.exp(z - z.max(axis=axis, keepdims=True))
    return exponentials / exponentials.sum(axis=axis, keepdims=True)


def huber(z, y):
    magnitude = jnp.abs(z - y)
    return jnp.where(magnitude <= 0.7, magnitude**2 / 2, 0.7 * (magnitude - 0.35))


INCORRECT_SQUARE_DERIVATIVES = {
    "prediction_for_residual": lambda xp, z, y: 2 * z,
    "absolute_residual": lambda xp, z, y: 2 * xp.abs(z - y),
    "misplaced_parenthesis": lambda xp, z, y: 2 * z - y,
}

LOSSES = (
    Loss(
        "sse",
        lambda z, y: (z - y) ** 2,
        lambda xp, z, y: 2 * (z - y),
        INCORRECT_SQUARE_DERIVATIVES,
        is_mean=False,
    ),
    Loss(
        "mse",
        lambda z, y: (y - z) ** 2,
        lambda xp, z, y: -2 * (y - z),
        INCORRECT_SQUARE_DERIVATIVES,
    ),
    Loss(
        "mae",
        lambda z, y: jnp.abs(z - y),
        lambda xp, z, y: xp.sign(z - y),
        {"residual_for_sign": lambda xp, z, y: z - y},
    ),
    Loss(
        "huber",
        huber,
        lambda xp, z, y: xp.clip(z - y, -0.7, 0.7),
        {
            "not_clipped": lambda xp, z, y: z - y,
            "clipped_on_one_side": lambda xp, z, y: xp.minimum(z - y, 0.7),
            "tail_without_delta": lambda xp, z, y: xp.where(
                xp.abs(z - y) <= 0.7, z - y, xp.sign(z - y)
            ),
        },
    ),
    Loss(
        "quantile",
        lambda z, y: jnp.maximum(0.8 * (y - z), -0.2 * (y - z)),
        lambda xp, z, y: (z > y).astype(z.dtype) - 0.8,
        {"complementary_quantile": lambda xp, z, y: (z > y).astype(z.dtype) - 0.2},
    ),
    Loss(
        "logcosh",
        lambda z, y: jnp.log(jnp.cosh(z - y)),
        lambda xp, z, y: xp.tanh(z - y),
        {"no_sinh": lambda xp, z, y: 1 / xp.cosh(z - y)},
    ),
    Loss(
        "cauchy",
        lambda z, y: jnp.log1p((z - y) ** 2),
        lambda xp, z, y: 2 * (z - y) / (1 + (z - y) ** 2),
        {
            "outer_derivative_only": lambda xp, z, y: 1 / (1 + (z - y) ** 2),
            "squared_denominator": lambda xp, z, y: 2 * (z - y) / (1 + (z - y) ** 2) ** 2,
        },
    ),
    Loss(
        "poisson",
        lambda z, y: jnp.exp(z) - y * z,
        lambda xp, z, y: xp.exp(z) - y,
        {"no_inverse_link": lambda xp, z, y: z - y},
        inverse_link=lambda xp, z: xp.exp(z),
    ),
    Loss(
        "logistic",
        lambda z, y: jax.nn.softplus(z) - y * z,
        lambda xp, z, y: sigmoid(xp, z) - y,
        {
            "no_inverse_link": lambda xp, z, y: z - y,
            "extra_sigmoid_derivative": lambda xp, z, y: (
                (sigmoid(xp, z) - y) * sigmoid(xp, z) * sigmoid(xp, -z)
            ),
        },
        inverse_link=sigmoid,
    ),
    Loss(
        "softmax",
        lambda z, y: -y * jax.nn.log_softmax(z),
        lambda xp, z, y: softmax(xp, z) - y,
        {
            "over_rows": lambda xp, z, y: softmax(xp, z, axis=0) - y,
            "true_class_only": lambda xp, z, y: y * (softmax(xp, z) - 1),
        },
        is_mean=False,
        inverse_link=softmax,
    ),
)

# Name: (penalty, derivative). Each applies to the leaf "w".
PENALTIES = {
    "unpenalized": (lambda w: 0.0, lambda xp, w: 0 * w),
    "ridge": (lambda w: 0.3 * jnp.sum(w**2), lambda xp, w: 0.6 * w),
    "lasso": (lambda w: 0.2 * jnp.sum(jnp.abs(w)), lambda xp, w: 0.2 * xp.sign(w)),
}
