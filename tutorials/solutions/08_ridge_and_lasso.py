"""Solutions to lesson 8."""

import jax.numpy as jnp

from gradfit.course import check


def soft_threshold(w, threshold):
    return jnp.sign(w) * jnp.maximum(jnp.abs(w) - threshold, 0)


def best_step(run):
    return run.history.step[run.history.validation_loss.argmin()]


check("8.1", soft_threshold)
check("8.2", best_step)
