"""`compare` and `sweep`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from tests.helpers import normalize_whitespace
from tests.oracles import add_intercept_column, get_coefficients, run_numpy_descent, solve_lstsq


def test_records_match_numpy_descent(regression_data):
    x, y = regression_data
    optimizers = {"fast": gf.sgd(0.05), "unstable": gf.sgd(1), "slow": gf.sgd(1e-4)}
    comparison = gf.compare(gf.Problem(x, y), optimizers)
    fast, unstable, slow = comparison.to_records()
    optimum = solve_lstsq(x, y)
    optimal_loss = np.mean((add_intercept_column(x) @ optimum - y) ** 2)
    excess = run_numpy_descent(x, y, 0.05, 1000)[1] - optimal_loss
    assert fast["steps_to_optimum"] == np.argmax(excess <= 1e-6 * excess[0]) > 0
    iterates, losses = run_numpy_descent(x, y, 1e-4, 1000)
    assert slow == {
        "name": "slow",
        "loss": pytest.approx(losses[-1]),
        "excess": pytest.approx(losses[-1] - optimal_loss),
        "distance": pytest.approx(np.linalg.norm(iterates[-1] - optimum)),
        "steps_to_optimum": None,
        "status": "stopped",
    }
    assert (fast["status"], unstable["status"]) == ("converged", "diverged")
    assert_allclose(get_coefficients(comparison.baseline), optimum)


def test_existing_fit_is_evaluated_on_compared_problem(line_problem):
    unpenalized = gf.solve(line_problem)
    problem = line_problem.replace(penalty=gf.penalties.ridge(10))
    fit = gf.compare(problem, {"unpenalized": unpenalized}).fits["unpenalized"]
    assert fit.loss == pytest.approx(unpenalized.loss + 10 * unpenalized.params["slope"] ** 2)
    assert fit.status == "stopped"


def test_report_notes_a_run_below_the_baseline():
    t = np.linspace(-6, 6, 80)
    y = np.sin(3 * t) + 0.7 * np.sin(t)
    problem = gf.Problem(t, y, model=lambda w, t: jnp.sin(w * t), init=1.0)
    comparison = gf.compare(problem, {"truth": gf.record(problem, 3.0), "sgd": gf.sgd(0.01)})
    assert comparison.to_records()[0]["excess"] < 0
    assert "not the global optimum: truth ended" in normalize_whitespace(comparison)


def test_sweep_equals_separate_fits(line_problem):
    comparison = gf.sweep(line_problem, optax.adam, [0.01, 0.1], steps=30)
    for learning_rate in (0.01, 0.1):
        expected = gf.fit(line_problem, optax.adam(learning_rate), steps=30)
        assert_array_equal(comparison.fits[learning_rate].history.loss, expected.history.loss)
