"""Every solver's iterates are in `solve`'s history."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from gradfit._solvers import lbfgs


def predict_saturated(p, x):
    return 20 * jnp.tanh(gf.models.linear(p, x) / 20)


CASES = {
    "Levenberg-Marquardt": {"model": predict_saturated},
    "damped Newton": {"loss": gf.losses.log_cosh},
    "active-set Newton": {
        "loss": gf.losses.log_cosh,
        "penalty": gf.penalties.elastic_net(0.01, 0.1),
    },
    "interior point": {"loss": gf.losses.quantile(0.8)},
    "BFGS": {"loss": lambda p, y: jnp.abs(p - y).max()},
}


@pytest.mark.parametrize("method", CASES)
def test_each_row_holds_the_objective_at_its_parameters(method, regression_data):
    x, y = regression_data
    problem = gf.Problem(
        x + 100 * (method == "BFGS"), y, init=gf.models.linear_init(x, y), **CASES[method]
    )
    fit = gf.solve(problem)
    history = fit.history
    assert method in fit.method
    assert len(history) > 3
    assert history.step.tolist() == list(range(len(history)))
    assert not history.vectors[0].any()
    losses, grads = jax.vmap(jax.value_and_grad(problem.objective))(history.params)
    assert_allclose(history.loss, losses, rtol=1e-9)
    norms = jax.vmap(optax.tree.norm)(grads)
    assert_allclose(history.grad_norm[:3], norms[:3], rtol=1e-7)
    assert (fit.at(1).status, fit.status) == ("stopped", "converged")


def test_long_path_of_many_parameters_is_thinned(monkeypatch, rng):
    monkeypatch.setattr(lbfgs, "MAX_PATH_VALUES", 8 * 450)
    scales = np.geomspace(1, 30, 450)
    problem = gf.Problem.from_function(
        lambda p: jnp.sum(jnp.log1p((scales * (p - 1)) ** 2)), np.full(450, 0.99)
    )
    history = gf.solve(problem).history
    assert len(history) < 25 < history.step[-1]
    assert_allclose(history.loss, jax.vmap(problem.objective)(history.params), atol=1e-12)
