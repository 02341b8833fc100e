"""`fit` on full batches: its iterates and options."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from tests.oracles import (
    add_intercept_column,
    get_coefficients,
    get_iterates,
    run_numpy_descent,
    solve_lstsq,
)


@pytest.mark.usefixtures("compression_mode")
@pytest.mark.parametrize("make_optimizer", [gf.sgd, optax.sgd], ids=["gradfit", "optax"])
def test_history_matches_numpy_descent(make_optimizer, line_problem):
    x, y = gf.datasets.line()
    fit = gf.fit(line_problem, make_optimizer(1e-4), steps=15)
    iterates, losses = run_numpy_descent(x, y, 1e-4, 15)
    assert_array_equal(fit.history.step, range(16))
    assert_allclose(get_iterates(fit), iterates, rtol=1e-12)
    assert_allclose(fit.history.loss, losses, rtol=1e-12)
    design = add_intercept_column(x)
    gradients = 2 * (iterates @ design.T - y) @ design / 100
    assert_allclose(fit.history.grad_norm, np.linalg.norm(gradients, axis=1), rtol=1e-9)
    assert_array_equal(get_coefficients(fit), get_iterates(fit)[-1])
    assert fit.status == "stopped"


def test_zero_steps_and_single_row_are_supported():
    problem = gf.Problem([2], [5])
    assert gf.fit(problem, gf.sgd(0.1), steps=0).history.loss.tolist() == [25]
    assert gf.fit(problem, gf.sgd(0.05)).status == "converged"


def test_nonfinite_objective_at_init_raises(line_problem):
    with pytest.raises(ValueError, match="at the start"):
        gf.fit(line_problem.replace(loss=lambda p, y: p - y * jnp.log(p)), gf.sgd(0.1))


@pytest.mark.parametrize("tol", [1e4, 100, 1.7])
def test_tol_stops_at_first_small_gradient_without_implying_convergence(tol, line_problem):
    fit = gf.fit(line_problem, gf.sgd(1e-4), tol=tol)
    assert fit.history.step[-1] < 100
    assert fit.history.grad_norm[-1] <= tol < fit.history.grad_norm[:-1].min(initial=np.inf)
    assert fit.status == "stopped"


@pytest.mark.usefixtures("compression_mode")
def test_standardize_equals_descent_on_standardized_features(regression_data):
    x, y = regression_data
    x = np.column_stack([x * 1e4 + 1e9, np.full(200, 0.1)])
    fit = gf.fit(gf.Problem(x, y), gf.sgd(0.1), steps=20, standardize=True)
    mean, std = x[:, :3].mean(0), x[:, :3].std(0)
    iterates, losses = run_numpy_descent((x[:, :3] - mean) / std, y, 0.1, 20)
    assert_allclose(fit.history.loss, losses, rtol=1e-9)
    assert_allclose(fit.params["slope"], [*iterates[-1, 1:] / std, 0], rtol=1e-9)
    assert fit.loss_on(x, y) == pytest.approx(fit.loss)


def test_standardize_scales_nonlinear_model_by_gauss_newton_diagonal():
    t = np.linspace(0, 1000, 40)
    y = 500 * np.exp(-0.003 * t)
    problem = gf.Problem(
        t, y, model=lambda p, t: p[0] * jnp.exp(-p[1] * t), init=np.array([400, 0.002])
    )
    fit = gf.fit(problem, gf.sgd(0.3), standardize=True)
    jacobian = np.column_stack([np.ones(40), -400 * t]) * np.exp(-0.002 * t)[:, None]
    gradient = 2 * jacobian.T @ (400 * np.exp(-0.002 * t) - y) / 40
    step = 0.3 * gradient / np.mean(jacobian**2, axis=0)
    assert_allclose(fit.history.params[1], problem.init - step)
    assert_allclose(fit.params, [500, 0.003])
    assert fit.status == "converged"


def test_dict_predictions_and_static_leaves_are_supported(regression_data):
    def predict(p, x):
        return {"mean": p["offset"][0] + x @ p["w"], "scale": p["link"](p["s"]) * jnp.ones(len(x))}

    def compute_loss(p, y):
        return jnp.log(p["scale"]) + ((y["value"] - p["mean"]) / p["scale"]) ** 2 / 2

    x, y = regression_data
    init = {"offset": [0], "w": np.zeros(3, int), "s": 1, "link": jnp.exp, "label": "static"}
    problem = gf.Problem(
        x, {"value": y}, model=predict, loss=compute_loss, init=init, weights=np.full(200, 2)
    )
    fit = gf.fit(problem, optax.lbfgs(), steps=100)
    expected = solve_lstsq(x, y)
    residuals = add_intercept_column(x) @ expected - y
    assert_allclose(fit.params["w"], expected[1:], rtol=1e-6)
    assert_allclose(fit.predict(x)["scale"], np.std(residuals), rtol=1e-6)
    assert fit.status == "converged"
    assert fit.params["label"] == "static"
    assert fit.history.params["link"] == jnp.exp


def test_progress_bar_is_shown_only_on_request_without_terminal(line_problem, capsys):
    gf.fit(line_problem, gf.sgd(1e-4))
    assert capsys.readouterr().err == ""
    gf.fit(line_problem, gf.sgd(1e-4), progress=True)
    assert "/1000" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_sigint_interrupts_fit_and_next_call_succeeds():
    script = """
import os, signal, threading, gradfit as gf
signal.signal(signal.SIGINT, signal.default_int_handler)
problem = gf.Problem(*gf.datasets.line())
gf.fit(problem, gf.sgd(1e-4))
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    gf.fit(problem, gf.sgd(1e-4), steps=10**15)
except KeyboardInterrupt:
    print(gf.fit(problem, gf.sgd(1e-4)).status)
"""
    output = subprocess.check_output([sys.executable, "-c", script], timeout=120, text=True)
    assert output.strip() == "stopped"
