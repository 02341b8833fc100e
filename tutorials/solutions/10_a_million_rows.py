"""Solutions to lesson 10."""

import jax.numpy as jnp

from gradfit.course import check


def variance(values):
    return jnp.mean((values - jnp.mean(values)) ** 2)


def gram_in_blocks(x, size):
    blocks = (x[first : first + size] for first in range(0, len(x), size))
    return sum(block.T @ block for block in blocks)


check("10.1", variance)
check("10.2", gram_in_blocks)
