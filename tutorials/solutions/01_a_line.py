"""Solutions to lesson 1."""

import jax.numpy as jnp

from gradfit.course import check


def mae(predictions, targets):
    return jnp.mean(jnp.abs(predictions - targets))


def slope_through_origin(x, y):
    # The derivative of Σ(bx − y)² is 2Σ(bx − y)x, which is zero at b = Σxy / Σx².
    return jnp.sum(x * y) / jnp.sum(x**2)


check("1.1", mae)
check("1.2", slope_through_origin)
