"""Solutions to lesson 3."""

import jax

import gradfit as gf
from gradfit.course import check


def sgd_step(params, grads, rate):
    return jax.tree.map(lambda value, grad: value - rate * grad, params, grads)


# The sum is n times the mean, and so is its gradient.
rate_for_the_sum = 1e-4 / len(gf.datasets.line()[0])


check("3.1", sgd_step)
check("3.2", rate_for_the_sum)
