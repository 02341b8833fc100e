"""The "diverged" status, and the learning rates that `DivergenceWarning` suggests."""

import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradfit as gf
from tests.oracles import add_intercept_column


def parse_stability_limit(warning):
    return float(re.search(r"rates below (\S+)", str(warning.message))[1])


@pytest.mark.parametrize("steps", [15, 1000])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_unstable_rate_warns_and_history_stays_finite(steps, dtype):
    problem = gf.Problem(*(array.astype(dtype) for array in gf.datasets.line()))
    with pytest.warns(gf.DivergenceWarning, match=r"rates below 3\.04e-4 are stable"):
        fit = gf.fit(problem, gf.sgd(1e-3), steps=steps)
    assert fit.status == "diverged"
    assert np.isfinite([*fit.history.loss, *fit.history.grad_norm, *fit.history.vectors.flat]).all()
    assert fit.at(0).status == "stopped"


@pytest.mark.parametrize(("momentum", "nesterov"), [(None, False), (0.9, False), (0.5, True)])
def test_reported_stability_limit_is_within_one_percent(momentum, nesterov, line_problem):
    def make_optimizer(learning_rate):
        return optax.sgd(learning_rate, momentum, nesterov)

    with pytest.warns(gf.DivergenceWarning) as caught:
        gf.fit(line_problem, make_optimizer(0.1))
    limit = parse_stability_limit(caught[0])
    comparison = gf.sweep(line_problem, make_optimizer, [limit * 0.99, limit * 1.01], steps=3000)
    stable_fit, unstable_fit = comparison.fits.values()
    assert stable_fit.loss < 300 < 1e6 < unstable_fit.loss
    assert stable_fit.status != "diverged" == unstable_fit.status


def test_stability_limit_matches_max_eigenvalue_for_many_parameters(rng):
    x = rng.randn(150, 400)
    design = add_intercept_column(x)
    expected = 1 / np.linalg.eigvalsh(design.T @ design / 150)[-1]
    with pytest.warns(gf.DivergenceWarning) as caught:
        gf.fit(gf.Problem(x, rng.randn(150)), gf.sgd(1.0))
    assert 0.99 * expected < parse_stability_limit(caught[0]) <= expected


def test_slow_divergence_is_detected_within_15_steps(line_problem):
    with pytest.warns(gf.DivergenceWarning):
        assert gf.fit(line_problem, gf.sgd(3.06e-4), steps=15).status == "diverged"


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ({}, {"batch_size": 7}),
        ({}, {"batch_size": 1, "standardize": True}),
        ({"loss": lambda p, y: (p - y) ** 4}, {}),
        ({"model": lambda p, x: jnp.sqrt(p) * x, "init": 9.0}, {"record_every": 50}),
    ],
    ids=["minibatches", "standardized_single_rows", "quartic_loss", "restricted_domain"],
)
def test_suggested_rate_reduces_loss(overrides, options, line_problem):
    with pytest.warns(gf.DivergenceWarning) as caught:
        fit = gf.fit(line_problem.replace(**overrides), gf.sgd(3.0), **options)
    assert np.isfinite(fit.history.loss).all()
    learning_rate = float(re.search(r"The rate (\S+) lowered", str(caught[0].message))[1])
    rerun = gf.fit(fit.problem, gf.sgd(learning_rate), **options)
    assert rerun.loss < rerun.history.loss[0]


def test_warning_suggests_scale_factor_for_adaptive_optimizer(line_problem):
    with pytest.warns(gf.DivergenceWarning, match="times smaller lowered the loss"):
        gf.fit(line_problem, optax.rmsprop(1e5), steps=100)


def test_warning_identifies_negative_rate(line_problem):
    with pytest.warns(gf.DivergenceWarning, match="uphill"):
        gf.fit(line_problem, optax.sgd(-1e-4), steps=100)
    with pytest.warns(gf.DivergenceWarning, match="downhill"):
        gf.fit(line_problem, optax.adam(-0.1))


def test_nan_gradient_warning_does_not_mention_rate(line_problem):
    problem = line_problem.replace(loss=lambda p, y: jnp.where(p > y, jnp.sqrt(p - y), y - p))
    with pytest.warns(gf.DivergenceWarning, match="gradient") as caught:
        assert gf.fit(problem, gf.sgd(1e-4)).status == "diverged"
    assert "rate" not in str(caught[0].message)


def test_oscillation_around_optimum_is_not_divergence(regression_data):
    x, _ = regression_data
    problem = gf.Problem(x, x @ [1, 2, 3])
    fit = gf.fit(problem.replace(init=gf.solve(problem).params), optax.lion(0.1))
    assert fit.status == "stopped"


def test_transient_loss_increase_is_not_divergence(line_problem):
    first_step = gf.fit(line_problem, optax.adam(10.0)).at(1)
    assert first_step.loss > first_step.history.loss[0]
    assert first_step.status == "stopped"


def test_diverged_status_is_preserved_when_compare_reevaluates_fit(line_problem):
    with pytest.warns(gf.DivergenceWarning):
        fit = gf.fit(line_problem, gf.sgd(3.06e-4), steps=100, batch_size=100)
    assert gf.compare(line_problem.replace(), {"fit": fit}).fits["fit"].status == "diverged"
