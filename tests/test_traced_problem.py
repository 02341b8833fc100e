"""A fit is bound to its functions and its data, and a call traces and solves only once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from gradfit._solvers import dispatch
from gradfit._validation import arrays

SETTINGS = {"factor": 1.0}


def square_with_factor(r):
    return SETTINGS["factor"] * r**2


def test_changed_global_in_piecewise_branch_is_used(line_problem, monkeypatch):
    def compute_loss(p, y):
        return jnp.piecewise(p - y, [p > y], [square_with_factor, jnp.square])

    problem = line_problem.replace(loss=compute_loss)
    gf.solve(problem)
    monkeypatch.setitem(SETTINGS, "factor", 9.0)
    expected = gf.solve(problem.replace(loss=lambda p, y: jnp.where(p > y, 9, 1) * (p - y) ** 2))
    fit = gf.solve(problem)
    chex.assert_trees_all_close(fit.params, expected.params)
    assert float(problem.objective(fit.params)) == pytest.approx(expected.loss)


def test_fits_made_in_a_loop_keep_their_own_loop_variable():
    def read_results(fit):
        summary, explanation = gf.summary(fit), gf.explain(fit)
        values = [fit.predict([1, 2]), fit.loss_on([1, 2], [3, 4]), summary.stderr]
        return values, (fit.status, explanation.findings[0].kind)

    (x, y), fits, expected = gf.datasets.line(), [], []
    for q in (0.1, 0.9):
        problem = gf.Problem(
            x,
            y,
            model=lambda w, x: w[0] + q * w[1] * x,  # noqa: B023
            loss=lambda p, y: jnp.where(p < y, q, 1 - q) * (p - y) ** 2,  # noqa: B023
            init=np.zeros(2),
        )
        fits.append(gf.solve(problem))
        expected.append(read_results(gf.solve(problem)))
    for fit, (values, labels) in zip(fits, expected, strict=True):
        actual_values, actual_labels = read_results(fit)
        chex.assert_trees_all_close(actual_values, values)
        assert actual_labels == labels


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame], ids=["array", "frame"])
def test_large_data_edited_in_place_never_give_another_answer(convert, rng):
    values = rng.randn(500_000, 10)
    x = convert(values, copy=False)
    fit = gf.solve(gf.Problem(x, values[:, 0] + rng.randn(len(values))))
    predictions = fit.predict(np.ones((1, 10)))
    values[250_000, 3] *= 1 + 1e-15
    with pytest.raises(ValueError, match="x was changed in place"):
        gf.summary(fit)
    assert_array_equal(fit.predict(np.ones((1, 10))), predictions)


@pytest.mark.parametrize(
    "read_fit",
    [gf.explain, lambda fit: fit.status, lambda fit: gf.plot.fit(fit)],
    ids=["explain", "status", "plot"],
)
@pytest.mark.parametrize("name", ["x", "y", "weights"])
def test_edit_of_input_used_in_place_is_detected(name, read_fit, monkeypatch):
    monkeypatch.setattr(arrays, "COPY_LIMIT_BYTES", 0)
    x, y = gf.datasets.line()
    inputs = {"x": x.astype(float), "y": y, "weights": np.ones(100)}
    fit = gf.fit(gf.Problem(**inputs, loss=gf.losses.log_cosh), gf.sgd(1e-4), steps=3)
    inputs[name][7] += 1
    with pytest.raises(ValueError, match=f"{name} was changed in place"):
        read_fit(fit)


def test_array_inside_user_jit_is_copied(regression_data):
    (x, y), factors = regression_data, np.ones(3)

    def predict(w, x):
        return x @ jax.jit(lambda w: factors * w)(w)

    fit = gf.solve(gf.Problem(x, y, model=predict, init=np.zeros(3)))
    factors[1] = 10
    assert_allclose(fit.predict(x[:2]), x[:2] @ fit.params)


def test_changed_python_callback_is_detected(line_problem):
    settings = {"power": 0.5}

    def predict(w, x):
        features = jax.pure_callback(
            lambda x: np.asarray(x) ** settings["power"], x, x, vmap_method="expand_dims"
        )
        return w[0] + w[1] * features

    fit = gf.solve(line_problem.replace(model=predict, init=np.zeros(2)))
    assert_allclose(fit.predict([4.0]), fit.params[0] + 2 * fit.params[1])
    settings["power"] = 1.0
    for read_fit in (lambda fit: fit.predict([4.0]), gf.summary):
        with pytest.raises(ValueError, match="a Python callback"):
            read_fit(fit)


def test_problem_with_edited_data_is_not_fitted(regression_data, monkeypatch):
    monkeypatch.setattr(arrays, "COPY_LIMIT_BYTES", 0)
    x, y = regression_data
    problem = gf.Problem(x, y)
    x *= 2  # A fit made now would be wrong for the problem once the edit is undone.
    with pytest.raises(ValueError, match="x was changed in place"):
        gf.solve(problem)
    x /= 2
    assert gf.solve(problem).status == "converged"


def test_small_data_are_copied(regression_data):
    x, y = regression_data
    fit = gf.solve(gf.Problem(x, y))
    expected = gf.summary(fit).stderr["slope"]
    x *= 100
    assert_allclose(gf.summary(fit).stderr["slope"], expected)


CALLS_ON_PROBLEM = {
    "solve": gf.solve,
    "fit": lambda problem: repr(gf.fit(problem, optax.adam(0.1), steps=5, batch_size=10)),
    "compare": lambda problem: repr(
        gf.compare(problem, {"adam": optax.adam(0.1), "sgd": gf.sgd(1e-4)}, steps=5)
    ),
    "penalty_path": lambda problem: gf.penalty_path(problem, gf.penalties.ridge, [1, 2]),
    "curvature": gf.curvature,
}
CALLS_ON_FIT = {
    "explain": gf.explain,
    "overview": lambda fit: gf.plot.overview(fit),
    "predict": lambda fit: (fit.predict([1, 2]), fit.loss_on([1, 2], [3, 4])),
}


@pytest.fixture
def counted_problem(line_problem):
    """A problem whose model and loss raise at their fourth trace."""
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=3)
    def predict(w, x):
        return w[0] + w[1] * x

    @chex.assert_max_traces(n=3)
    def compute_loss(p, y):
        return jnp.hypot(10, p - y)

    # Building it traces all rows and one row, which leaves one trace for a call.
    return line_problem.replace(model=predict, loss=compute_loss, init=np.zeros(2))


@pytest.mark.parametrize("call", CALLS_ON_PROBLEM.values(), ids=CALLS_ON_PROBLEM)
def test_call_on_problem_traces_once(call, counted_problem):
    call(counted_problem)
    with pytest.raises(AssertionError, match="is traced > 3 times"):
        jax.eval_shape(counted_problem.loss, np.ones(2), np.ones(2))


@pytest.mark.parametrize("call", CALLS_ON_FIT.values(), ids=CALLS_ON_FIT)
def test_call_on_fit_traces_nothing_and_solves_at_most_once(call, counted_problem, monkeypatch):
    starts, run_solvers = [], dispatch.run_solvers

    def record_start(traced, start):
        starts.append(start)
        return run_solvers(traced, start)

    monkeypatch.setattr(dispatch, "run_solvers", record_start)
    call(gf.fit(counted_problem, gf.sgd(1e-4), steps=5))
    assert len(starts) == (call is not CALLS_ON_FIT["predict"])
