"""Solutions to lesson 2."""

import jax.numpy as jnp

from gradfit.course import check


def penalised_gradient(params, x, y, strength):
    residuals = params["intercept"] + params["slope"] * x - y
    return {
        "intercept": 2 * jnp.mean(residuals),
        "slope": 2 * jnp.mean(residuals * x) + 2 * strength * params["slope"],
    }


def central_difference(f, w, h):
    return (f(w + h) - f(w - h)) / (2 * h)


check("2.1", penalised_gradient)
check("2.2", central_difference)
