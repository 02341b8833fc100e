"""The objective that a fit minimises: loss(model(params, x), y) + penalty(params)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

# A pytree is an array, or dicts, lists and tuples of arrays. A user's function accepts one
# particular pytree, so its argument types are left open.
type Pytree = optax.Params
type Model = Callable[..., Pytree]  # model(params, x) -> predictions
type Loss = Callable[..., jax.typing.ArrayLike]  # loss(predictions, targets) -> errors
type Penalty = Callable[..., jax.typing.ArrayLike]  # penalty(params) -> scalar


class Data(NamedTuple):
    """Rows of data. Weights and minibatches both arrive as `sample_weights`, one for each row."""

    x: jax.Array
    y: jax.Array | dict[str, jax.Array]
    sample_weights: jax.Array | None = None


def compute_row_losses(loss: Loss, predictions: Pytree, targets: Pytree) -> jax.Array:
    """Evaluate the loss on each row, as if that row were the whole dataset."""

    def compute_row_loss(*row: Pytree) -> jax.Array:
        return jnp.mean(loss(*jax.tree.map(lambda value: value[None], row)))

    return jax.vmap(compute_row_loss)(predictions, targets)


def reduce_loss(
    loss: Loss, predictions: Pytree, targets: Pytree, sample_weights: jax.Array | None
) -> jax.Array:
    """Reduce the loss to a scalar: its mean, or the weighted sum of the rows' losses."""
    if sample_weights is None:
        return jnp.mean(loss(predictions, targets))
    return jnp.sum(sample_weights * compute_row_losses(loss, predictions, targets))


class Objective(NamedTuple):
    """A model, a loss and a penalty, composed into one function of the parameters."""

    model: Model
    loss: Loss
    penalty: Penalty | None = None

    def __call__(self, params: Pytree, data: Data) -> jax.Array:
        value = reduce_loss(self.loss, self.model(params, data.x), data.y, data.sample_weights)
        return value if self.penalty is None else value + self.penalty(params)
