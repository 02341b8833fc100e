"""Solutions to lesson 6."""

import math

import jax.numpy as jnp

from gradfit.course import check


def rmsprop_step(w, square, grads, rate):
    square = 0.9 * square + 0.1 * grads**2
    return w - rate * grads / jnp.sqrt(square + 1e-8), square


def steps_for(rows, batch_size, epochs):
    return epochs * math.ceil(rows / batch_size)


check("6.1", rmsprop_step)
check("6.2", steps_for)
