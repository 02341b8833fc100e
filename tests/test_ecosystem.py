"""Interoperation with Equinox, Flax, pandas, threads, and JAX's and matplotlib's settings."""

from concurrent.futures import ThreadPoolExecutor

import chex
import equinox as eqx
import jax
import matplotlib
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import gradfit as gf
from tests.helpers import get_legend_labels


def test_equinox_module_as_params(regression_data):
    x, y = regression_data
    layer = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))
    problem = gf.Problem(x, y, model=lambda module, x: jax.vmap(module)(x), init=layer)
    fit, reference = gf.solve(problem), gf.solve(gf.Problem(x, y))
    assert_allclose(fit.params.weight[0], reference.params["slope"])
    assert_allclose(gf.summary(fit).stderr.bias, gf.summary(reference).stderr["intercept"])

    network = eqx.nn.MLP(3, "scalar", 8, 1, key=jax.random.key(0))
    network_fit = gf.fit(problem.replace(init=network), optax.adam(0.02))
    assert np.mean((jax.vmap(network_fit.params)(x) - y) ** 2) == pytest.approx(network_fit.loss)
    assert network_fit.loss < reference.loss


def test_flax_state_as_params(regression_data):
    x, y = regression_data
    graph, state = nnx.split(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
    penalty = gf.penalties.ridge(0.1)

    def predict(state, x):
        return nnx.merge(graph, state)(x)[:, 0]

    problem = gf.Problem(x, y, model=predict, init=state, penalty=penalty)
    fit = gf.fit(problem, optax.lbfgs(), steps=50)
    assert fit.status == "converged"
    assert_allclose(predict(fit.params, x), gf.solve(gf.Problem(x, y, penalty=penalty)).predict(x))
    assert "kernel.value[2, 0]" in str(fit)


def run_public_calls(x, y):
    """Return results of `fit`, `solve`, `summary` and `curvature` under a custom loss."""
    problem = gf.Problem(x, y, loss=lambda p, y: optax.huber_loss(p, y))
    optimum = gf.solve(problem)
    return {
        "fit": gf.fit(problem, optax.adam(0.1), steps=8, batch_size=50).params,
        "solve": optimum.params,
        "summary": gf.summary(optimum).stderr,
        "curvature": gf.curvature(problem).eigenvalues,
    }


def test_results_are_equal_with_jit_disabled(regression_data):
    with jax.disable_jit():
        actual = run_public_calls(*regression_data)
    chex.assert_trees_all_close(actual, run_public_calls(*regression_data), rtol=1e-7)


def test_concurrent_calls_match_sequential_calls(regression_data):
    x, y = regression_data
    targets = [y * scale for scale in (1, 1.5, 2, 2.5)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(run_public_calls, [x] * 8, targets * 2))
    chex.assert_trees_all_close(actual, [run_public_calls(x, y) for y in targets] * 2, rtol=1e-7)


def test_concurrent_solves_restore_blas_thread_count(rng):
    x = rng.randn(20_000, 5)
    problems = [gf.Problem(x, y, loss=gf.losses.huber(1.0)) for y in rng.randn(8, len(x))]
    gf.solve(problems[0])  # Loads every BLAS library before `threadpool_info` lists them.
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        expected = threadpool_info()
        assert {fit.status for fit in pool.map(gf.solve, problems)} == {"converged"}
        assert threadpool_info() == expected


def test_plotting_does_not_change_global_settings(line_problem):
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # Otherwise a change that an earlier plot made would be invisible.
        expected = dict(matplotlib.rcParams), dict(jax.config.values)
        gf.plot.overview(gf.fit(line_problem, gf.sgd(1e-4), steps=3))
        assert (dict(matplotlib.rcParams), dict(jax.config.values)) == expected


def test_reports_rank_unscaled_columns_by_effect_on_predictions(rng):
    x = pd.DataFrame(rng.randn(300, 9) * [*[1] * 8, 1e4], columns=[*"abcdefgh", "grams"])
    y = x.to_numpy() @ [*[1] * 8, 1e-3] + rng.randn(300)
    problem = gf.Problem(x, y)

    ax = gf.plot.penalty_path(gf.penalty_path(problem, gf.penalties.lasso, [0.01, 1]))
    assert "slope[grams]" in get_legend_labels(ax)
    assert "7 of 9" in ax.get_title()
    oscillating_fit = gf.fit(problem, optax.sign_sgd(0.1), steps=200)
    assert "slope[grams] swings" in gf.explain(oscillating_fit).findings[0].message
    assert "slope[grams]" in get_legend_labels(gf.plot.params(oscillating_fit))
    first_step = gf.record(problem, [problem.init, oscillating_fit.at(1).params])
    ax = gf.plot.fit(gf.compare(problem, {"first step": first_step}))
    assert any("off the picture" in label for label in get_legend_labels(ax))

    def compute_incorrect_gradient(params):
        gradient = jax.grad(problem.objective)(params)
        return {**gradient, "slope": gradient["slope"].at[-1].multiply(3)}

    check = gf.check_gradient(problem.objective, compute_incorrect_gradient, problem.init)
    assert "slope[grams]" in str(check)
