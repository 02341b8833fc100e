"""Losses: functions `loss(predictions, targets)` that measure the error of the predictions.

A residual r is prediction − target. Every loss but `sse` is a mean over rows and outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike
lazy from scipy import special

from gradfit._formatting import format_number
from gradfit._loss_declarations import LossDeclaration, TargetDomain, declare_loss
from gradfit._validation.arguments import validate_positive
from gradfit._validation.outputs import validate_label_shape, validate_same_shape

_CONVEX = LossDeclaration(is_convex=True)


def residuals(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute r = prediction − target, refusing shapes that would broadcast.

    Args:
        predictions: The model's output.
        targets: The observed values, of the same shape.

    Returns:
        The residuals, as floats.
    """
    predictions, targets = _convert_to_floats(predictions, targets)
    return predictions - targets


@declare_loss(_CONVEX)
def sse(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute the sum of squared errors, with no factor of one half.

    Args:
        predictions: The model's output.
        targets: The observed values, of the same shape.

    Returns:
        Σ r².

    >>> float(sse([1, 2], [0, 5]))
    10.0
    """
    return jnp.sum(residuals(predictions, targets) ** 2)


@declare_loss(_CONVEX)
def mse(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute the mean squared error. Its best constant prediction is the targets' mean.

    Args:
        predictions: The model's output.
        targets: The observed values, of the same shape.

    Returns:
        The mean of r².

    >>> float(mse([1, 2], [0, 5]))
    5.0
    """
    return jnp.mean(residuals(predictions, targets) ** 2)


@declare_loss(_CONVEX)
def mae(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute the mean absolute error. Its best constant prediction is the targets' median.

    Args:
        predictions: The model's output.
        targets: The observed values, of the same shape.

    Returns:
        The mean of abs(r).
    """
    r = residuals(predictions, targets)
    return jnp.mean(r * jnp.sign(r))  # unlike jnp.abs, this has gradient 0 at r = 0


@declare_loss(_CONVEX)
def log_cosh(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute a smooth loss that is r²/2 near zero, and abs(r) − log 2 far from it.

    Args:
        predictions: The model's output.
        targets: The observed values, of the same shape.

    Returns:
        The mean of log(cosh r).
    """
    r = residuals(predictions, targets)
    is_small = jnp.abs(r) < 1
    # cosh r rounds to 1 for tiny r and overflows for huge r, so each range has its own formula.
    # Each gets only its own residuals, or a NaN in the unused branch would reach the gradient.
    near_zero = jnp.log1p(2 * jnp.sinh(jnp.where(is_small, r, 0) / 2) ** 2)
    far_from_zero = jnp.abs(r) + jnp.log1p(jnp.exp(-2 * jnp.abs(r))) - jnp.log(2)
    return jnp.mean(jnp.where(is_small, near_zero, far_from_zero))


@declare_loss(
    LossDeclaration(
        is_convex=True,
        inverse_link=lambda z: np.exp(np.minimum(z, 700)),  # exp(710) overflows
        target_domain=TargetDomain(
            lower=0,
            upper=np.inf,
            mean_name="rates",
            requirement="poisson needs counts, 0 or more. Pass the counts, not their logs.",
            no_optimum_reason="some group of rows has only zero counts",
        ),
    )
)
def poisson(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute the Poisson negative log-likelihood, without its constant term.

    Args:
        predictions: The logarithms z of the rates.
        targets: The counts y, of the same shape.

    Returns:
        The mean of exp(z) − y·z.
    """
    log_rates, counts = _convert_to_floats(predictions, targets)
    return jnp.mean(jnp.exp(log_rates) - counts * log_rates)


@declare_loss(
    LossDeclaration(
        is_convex=True,
        inverse_link=lambda z: (1 + np.tanh(z / 2)) / 2,  # the sigmoid, without overflow
        target_domain=TargetDomain(
            lower=0,
            upper=1,
            mean_name="probabilities",
            requirement="logistic needs targets from 0 to 1. Pass y == label.",
            no_optimum_reason="the classes are separable, in all of the data or in a part",
        ),
    )
)
def logistic(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute the binary cross-entropy, which is the Bernoulli negative log-likelihood.

    Args:
        predictions: The logits z.
        targets: The labels y, from 0 to 1, of the same shape.

    Returns:
        The mean of log(1 + exp z) − y·z.
    """
    return jnp.mean(optax.sigmoid_binary_cross_entropy(*_convert_to_floats(predictions, targets)))


@declare_loss(
    LossDeclaration(
        is_convex=True,
        inverse_link=lambda z: special.softmax(z, axis=-1),
        target_domain=TargetDomain(
            lower=0,
            upper=np.inf,
            mean_name="probabilities",
            requirement="softmax needs labels from 0. Pass np.unique(y, return_inverse=True)[1].",
            no_optimum_reason="a class is separable from another, in all of the data or in a part",
        ),
    )
)
def softmax(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Compute the multiclass cross-entropy, which is the categorical negative log-likelihood.

    Adding one number to all of a row's logits changes nothing, so only their differences matter.

    Args:
        predictions: The logits z, of shape `(n, k)`. `models.linear` takes k from the labels.
        targets: The labels y, from 0 to k − 1, of shape `(n,)`.

    Returns:
        The mean of log Σⱼ exp zⱼ − z[y]. It is NaN for any other label.

    >>> round(float(softmax([[0.0, 0.0, 0.0]], [2])), 4)
    1.0986
    """
    logits, labels = jnp.asarray(predictions), jnp.asarray(targets)
    validate_label_shape(logits.shape, labels.shape)
    is_label = labels[..., None] == np.arange(logits.shape[-1]).reshape([1] * labels.ndim + [-1])
    log_likelihoods = jnp.where(is_label, jax.nn.log_softmax(1.0 * logits), 0).sum(axis=-1)
    return -jnp.mean(jnp.where(is_label.any(axis=-1), log_likelihoods, jnp.nan))


def huber(delta: float = 1.0) -> ParameterizedLoss:
    """Make Huber's loss: r²/2 where abs(r) ≤ delta, and delta·(abs(r) − delta/2) beyond.

    Args:
        delta: The residual at which the loss turns from quadratic to linear.

    Returns:
        A loss that is the mean of that function.

    >>> float(huber(1.0)([0.5, 3.0], [0.0, 0.0]))
    1.3125
    """
    return ParameterizedLoss(huber, validate_positive(delta, "delta"))


def quantile(q: float = 0.5) -> ParameterizedLoss:
    """Make the pinball loss: q·abs(r) for a prediction too low, (1 − q)·abs(r) for one too high.

    Args:
        q: The fraction of the targets that lies below the best fit.

    Returns:
        A loss that is the mean of that function.
    """
    if not validate_positive(q, "q") < 1:
        raise ValueError(f"q must be between 0 and 1, but it is {q!r}. The 90th percentile is 0.9.")
    return ParameterizedLoss(quantile, float(q))


def cauchy(scale: float = 1.0) -> ParameterizedLoss:
    """Make the loss log(1 + (r / scale)²). It almost ignores far outliers, and is not convex.

    Args:
        scale: The residual that has the most influence on the fit.

    Returns:
        A loss that is the mean of that function.
    """
    return ParameterizedLoss(cauchy, validate_positive(scale, "scale"))


_FORMULAS: dict[Callable[..., object], Callable[[jax.Array, float], jax.typing.ArrayLike]] = {
    declare_loss(_CONVEX)(huber): lambda r, delta: optax.huber_loss(r, delta=delta),
    declare_loss(_CONVEX)(quantile): lambda r, q: jnp.maximum(-q * r, (1 - q) * r),
    declare_loss(LossDeclaration(is_convex=False))(cauchy): lambda r, s: jnp.log1p((r / s) ** 2),
}


@dataclass(frozen=True, repr=False)
class ParameterizedLoss:
    """The loss that `factory(constant)` returned, such as `huber(1.5)`."""

    factory: Callable[..., ParameterizedLoss]
    constant: float

    def __call__(self, predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
        return jnp.mean(_FORMULAS[self.factory](residuals(predictions, targets), self.constant))

    def __repr__(self) -> str:
        return f"{self.factory.__name__}({format_number(self.constant)})"

    def __reduce__(self) -> tuple[object, ...]:
        return self.factory, (self.constant,)  # a pickle then holds only a public name

    def get_constants(self) -> dict[str, float]:
        """Return its constant, by the name of the factory's argument."""
        return {self.factory.__code__.co_varnames[0]: self.constant}

    def replace_constant(self, name: str, value: float) -> ParameterizedLoss:
        """Return the same loss with another value for its constant."""
        return self.factory(**{name: value})


def _convert_to_floats(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    validate_same_shape(predictions.shape, targets.shape, "the predictions have")
    dtype = jnp.result_type(predictions, targets, float)  # integers could overflow
    return predictions.astype(dtype), targets.astype(dtype)
