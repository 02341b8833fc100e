"""Solutions to lesson 5."""

import jax.numpy as jnp

from gradfit.course import check


def r_squared(predictions, targets):
    return 1 - jnp.sum((predictions - targets) ** 2) / jnp.sum((targets - targets.mean()) ** 2)


def weighted_fit(design, y, weights):
    weighted = design.T * weights  # XᵀW, without building the diagonal matrix
    return jnp.linalg.solve(weighted @ design, weighted @ y)


check("5.1", r_squared)
check("5.2", weighted_fit)
