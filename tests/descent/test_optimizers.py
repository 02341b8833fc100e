"""`fit` with optax's optimizers."""

import inspect

import chex
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import get_coefficients, solve_lstsq

OPTAX_FACTORIES = {
    name: factory
    for name, factory in sorted(vars(optax).items())
    if inspect.isfunction(factory) and factory.__module__.endswith(".alias")
}
COMPOSED_OPTIMIZERS = {
    "schedule": optax.adam(optax.cosine_decay_schedule(0.1, 20)),
    "chain": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9, nesterov=True)),
    "multi_transform": optax.multi_transform(
        {"a": optax.adam(0.1), "b": optax.sgd(1e-4)}, {"intercept": "a", "slope": "b"}
    ),
    "inject_hyperparams": optax.inject_hyperparams(gf.sgd)(1e-4),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 3),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.1), 3),
}


def test_optax_factories_are_collected():
    assert OPTAX_FACTORIES.keys() >= {"adam", "lbfgs", "noisy_sgd", "polyak_sgd", "sgd"}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", OPTAX_FACTORIES)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.sampled(5)
def test_optax_optimizer_reduces_loss_and_preserves_dtype(name, dtype):
    x, y = (array.astype(dtype) for array in gf.datasets.plane())
    problem = gf.Problem(x, y, init={"intercept": 1, "slope": [1, 1]})
    args = () if name in ("lbfgs", "polyak_sgd") else (0.005,)
    kwargs = {"key": 0, "eta": 1e-6} if name == "noisy_sgd" else {}
    fit = gf.fit(problem, OPTAX_FACTORIES[name](*args, **kwargs), steps=30)
    assert fit.loss < fit.history.loss[0]
    assert fit.params["slope"].dtype == dtype


@pytest.mark.parametrize("optimizer", COMPOSED_OPTIMIZERS.values(), ids=COMPOSED_OPTIMIZERS)
def test_composed_optimizer_matches_manual_loop(optimizer, line_problem):
    @jax.jit
    def apply_step(params, state):
        updates, state = optimizer.update(jax.grad(line_problem.objective)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, state = line_problem.init, optimizer.init(line_problem.init)
    for _ in range(7):
        params, state = apply_step(params, state)
    chex.assert_trees_all_close(gf.fit(line_problem, optimizer, steps=7).params, params, rtol=1e-6)


@pytest.mark.usefixtures("compression_mode")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("has_noise", [False, True], ids=["noiseless", "noisy"])
@pytest.mark.sampled(3)
def test_lbfgs_remains_at_optimum_after_converging(has_noise, dtype, regression_data):
    x, y = regression_data
    x, y = x.astype(dtype), (y if has_noise else x @ [1, 2, 3]).astype(dtype)
    fit = gf.fit(gf.Problem(x, y), optax.lbfgs())
    assert fit.status == "converged"
    tolerance = 2e-3 if dtype == np.float32 else 1e-7
    assert_allclose(get_coefficients(fit), solve_lstsq(x, y), atol=tolerance)
