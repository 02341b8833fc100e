"""Solutions to lesson 4."""

import jax
import jax.numpy as jnp

import gradfit as gf
from gradfit.course import check

x, y = gf.datasets.engel()
hessian = jax.hessian(lambda w: jnp.mean((w[0] + w[1] * x - y) ** 2))(jnp.zeros(2))
largest_stable_rate = 2 / jnp.linalg.eigvalsh(hessian)[-1]


def original_units(intercept, slope, mean, spread):
    return intercept - slope * mean / spread, slope / spread


check("4.1", largest_stable_rate)
check("4.2", original_units)
