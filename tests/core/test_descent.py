"""The core's step and loop, against NumPy, and as the code that `fit` runs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from gradfit._descent import driver
from gradfit.core.descent import Record, State, descend, run_loop, take_step
from gradfit.core.objective import Data, Objective
from gradfit.core.sgd import sgd, sgd_step
from tests.oracles import add_intercept_column, run_numpy_descent


def compute_squared_errors(predictions, targets):
    return (predictions - targets) ** 2


def test_sgd_step_updates_every_leaf():
    params, grads = {"a": np.array([1.0, 2]), "b": (3.0,)}, {"a": np.array([4.0, -8]), "b": (2.0,)}
    expected = {"a": np.array([0.0, 4]), "b": (2.5,)}
    chex.assert_trees_all_equal(sgd_step(params, grads, 0.25), expected)


def test_history_matches_numpy_descent(regression_data):
    x, y = regression_data
    objective = Objective(lambda w, x: w[0] + x @ w[1:], compute_squared_errors)
    history = descend(lambda w: objective(w, Data(x, y)), sgd(0.02), np.zeros(4), steps=30)

    iterates, losses = run_numpy_descent(x, y, 0.02, 30)
    design = add_intercept_column(x)
    gradients = 2 * (iterates @ design.T - y) @ design / len(y)
    expected = Record(iterates, losses, np.linalg.norm(gradients, axis=1))
    chex.assert_trees_all_equal_shapes(history, expected)
    chex.assert_trees_all_close(history, expected, rtol=1e-11)


def test_optimizer_state_passes_between_steps():
    history = descend(lambda w: w**2, optax.sgd(0.125, momentum=0.5), np.float64(1), steps=3)
    # The velocities, 2·w + velocity / 2, are 2, 2.5 and 2.125.
    assert_array_equal(history.params, [1, 0.75, 0.4375, 0.171875])


def test_step_records_its_start_and_passes_the_objective_to_the_optimizer():
    received = {}

    def compute_cube(w):
        return w**3

    def update(grads, state, params, **extra_args):
        received.update(extra_args, params=params)
        return -grads / 4, state + 1

    state, record = take_step(compute_cube, update, State(2.0, 0))
    chex.assert_trees_all_equal((state, record), (State(-1.0, 1), Record(2.0, 8.0, 12.0)))
    assert received == {"params": 2, "value": 8, "grad": 12, "value_fn": compute_cube}


@jax.jit
def run_scripted_loop(losses, grad_norms, step_count, tol):
    """Run a step that adds 1 to the parameter, and reports these losses and gradient norms."""

    def step(state, index):
        return State(state.params + 1, ()), Record(state.params, losses[index], grad_norms[index])

    return run_loop(step, State(jnp.zeros(()), ()), step_count, 4, tol)


@pytest.mark.parametrize(
    ("losses", "grad_norms", "step_count", "tol", "expected_count"),
    [
        pytest.param([4, 3, 2, 1], [1, 0, 1, 1], 4, -1.0, 4, id="no_tolerance"),
        pytest.param([4, 3, 2, 1], [1, 1, 1, 1], 3, -1.0, 3, id="step_count"),
        pytest.param([4, 3, 2, 1], [1, 1, 1, 1], 0, -1.0, 0, id="no_steps"),
        pytest.param([4, 3, 2, 1], [1, 0.5, 1, 1], 4, 0.5, 2, id="tolerance"),
        pytest.param([4, np.nan, 2, 1], [1, 1, 1, 1], 4, -1.0, 2, id="nan_loss"),
        pytest.param([4, 3, 2, 1], [1, 1, np.inf, 1], 4, -1.0, 3, id="infinite_gradient"),
    ],
)
def test_loop_records_each_step_until_it_ends(losses, grad_norms, step_count, tol, expected_count):
    losses, grad_norms = np.array([losses, grad_norms], float)
    state, history, count = run_scripted_loop(losses, grad_norms, step_count, tol)
    assert count == state.params == expected_count
    is_written = np.arange(4) < expected_count
    expected = Record(*np.where(is_written, [np.arange(4), losses, grad_norms], 0))
    chex.assert_trees_all_equal(history, expected)


def test_diverging_history_ends_at_the_first_overflow():
    # Each step multiplies w by about -2e60, so w² overflows at the third.
    history = descend(lambda w: w**2, sgd(1e60), np.float64(1), steps=100)
    assert_allclose(history.loss, [1, 4e120, 16e240, np.inf])


def test_fit_runs_the_core_and_gives_its_history(monkeypatch):
    # No other test fits 97 rows, so `fit` has no compilation to reuse and must trace its step.
    x, y = (column[:97] for column in gf.datasets.line())
    problem, call_objective, calls = gf.Problem(x, y), Objective.__call__, []

    def record_step(*args):
        calls.append("step starts")
        result = take_step(*args)
        calls.append("step ends")
        return result

    def record_objective(objective, params, data):
        calls.append(f"objective on {len(data.x)} rows")
        return call_objective(objective, params, data)

    assert (driver.take_step, driver.run_loop) == (take_step, run_loop)
    monkeypatch.setattr(driver, "take_step", record_step)
    monkeypatch.setattr(Objective, "__call__", record_objective)
    history = gf.fit(problem, gf.sgd(1e-4), steps=20).history
    assert "step starts, objective on 97 rows, step ends" in ", ".join(calls)

    objective = Objective(lambda p, x: p["intercept"] + p["slope"] * x, compute_squared_errors)
    expected = descend(lambda p: objective(p, Data(x, y)), sgd(1e-4), problem.init, steps=20)
    actual = Record(history.params, history.loss, history.grad_norm)
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-12)
