"""Solutions to lesson 7."""

import jax.numpy as jnp

from gradfit.course import check


def bakers_loss(predictions, targets):
    # This is the pinball loss for q = 3 / (3 + 1), times 4.
    return jnp.mean(jnp.maximum(3 * (targets - predictions), predictions - targets))


def safe_root(r):
    # The inner where keeps the root away from the values at which its derivative fails.
    return jnp.where(r > 0, jnp.sqrt(jnp.where(r > 0, r, 1)), 0)


check("7.1", bakers_loss)
check("7.2", safe_root)
