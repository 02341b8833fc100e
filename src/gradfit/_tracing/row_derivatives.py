"""Differentiate a loss that splits into rows, by each row's own predictions."""

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._dtypes import get_comparison_tolerance
from gradfit.core.objective import Loss, Pytree, reduce_loss


def compute_row_slopes(
    loss: Loss, y: Pytree, sample_weights: jax.Array | None, predictions: Pytree
) -> tuple[jax.Array, jax.Array]:
    """Return the loss, and its derivatives as a table with a column for each predicted value."""
    value, slopes = jax.value_and_grad(reduce_loss, 1)(loss, predictions, y, sample_weights)
    return value, jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(slopes)])


def compute_row_curvatures(
    loss: Loss, y: Pytree, sample_weights: jax.Array | None, predictions: Pytree
) -> tuple[jax.Array]:
    """Return each row's Hessian, of shape (columns, rows, columns).

    The whole Hessian is block diagonal, so one product gives one column of every block.
    """
    slopes, pull_back = jax.vjp(
        lambda p: compute_row_slopes(loss, y, sample_weights, p)[1], predictions
    )

    def multiply(unit: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(pull_back(jnp.broadcast_to(unit, slopes.shape)))
        return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])

    return (jax.lax.map(multiply, jnp.eye(slopes.shape[1], dtype=slopes.dtype)),)


def is_shift_invariant(curvatures: np.ndarray) -> bool:
    """Return whether adding one number to all of a row's predictions leaves its slopes alone."""
    limit = get_comparison_tolerance() * np.abs(curvatures).max()
    return len(curvatures) > 1 and bool(np.abs(curvatures.sum(axis=0)).max() < limit)
