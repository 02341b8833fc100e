"""`fit`, `compare` and `explain` within bounds and with fixed parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf


@pytest.fixture
def bounded_problem(regression_data):
    return gf.Problem(*regression_data, bounds={"slope": (0, 1.1)})


@pytest.mark.parametrize("optimizer", [gf.sgd(0.01), optax.adam(0.1)], ids=["sgd", "adam"])
def test_path_equals_a_loop_that_clips_after_each_step(optimizer, bounded_problem):
    params, state, expected = bounded_problem.init, optimizer.init(bounded_problem.init), []
    for _ in range(30):
        updates, state = optimizer.update(jax.grad(bounded_problem.objective)(params), state)
        params = optax.apply_updates(params, updates)
        params["slope"] = jnp.clip(params["slope"], 0, 1.1)
        expected.append(params["slope"])
    fit = gf.fit(bounded_problem, optimizer, steps=30)
    assert_allclose(fit.history.params["slope"][1:], expected, rtol=1e-9)


@pytest.mark.parametrize(
    "bounds", [{"slope": (0, 1.1)}, {"intercept": (0.1, 0.3)}], ids=["slope", "intercept"]
)
@pytest.mark.parametrize(
    ("optimizer", "standardize"),
    [(gf.sgd(0.2), True), (optax.lbfgs(), False)],
    ids=["sgd", "lbfgs"],
)
def test_descent_converges_to_the_bounded_optimum(optimizer, standardize, bounds, regression_data):
    problem = gf.Problem(*regression_data, bounds=bounds)
    fit = gf.fit(problem, optimizer, steps=500, standardize=standardize, tol=1e-7)
    assert fit.status == "converged"
    assert fit.history.step[-1] < 500
    assert_allclose(fit.history.vectors[-1], gf.solve(problem).history.vectors[-1], atol=1e-5)
    assert "at_bound" in [finding.kind for finding in gf.explain(fit).findings]


def test_float32_and_minibatch_runs_never_leave_the_bounds(regression_data):
    x, y = (values.astype(np.float32) for values in regression_data)
    problem = gf.Problem(x, y, bounds={"slope": (-0.1, 0.1)})
    fit = gf.fit(problem, gf.sgd(0.05), steps=100, batch_size=20, standardize=True)
    largest = np.abs(fit.history.params["slope"].astype(float)).max()
    assert 0.1 - 1e-7 < largest <= 0.1


def test_advice_converges_within_the_bounds(bounded_problem):
    explanation = gf.explain(gf.fit(bounded_problem, gf.sgd(1e-4), steps=50))
    assert gf.fit(bounded_problem, **explanation.advice).status == "converged"


def test_curvature_leaves_out_what_a_bound_holds(line_problem):
    curvature = gf.curvature(line_problem.replace(bounds={"slope": (None, 1)}))
    assert_allclose(curvature.eigenvalues, [2])


def test_weight_decay_does_not_move_a_fixed_leaf(line_problem):
    problem = line_problem.replace(init={"intercept": 2.0, "slope": 0.0}, fixed=["intercept"])
    fit = gf.fit(problem, optax.adamw(0.1, weight_decay=0.1), steps=5)
    assert fit.history.params["intercept"].tolist() == [2] * 6
    assert fit.params["slope"] != 0


def test_compare_accepts_only_paths_that_obey_the_constraints(line_problem):
    fixed = line_problem.replace(fixed=["intercept"])
    (row,) = gf.compare(line_problem, {"through zero": gf.solve(fixed)}).to_records()
    assert (row["status"], row["loss"]) == ("stopped", pytest.approx(gf.solve(fixed).loss))
    with pytest.raises(ValueError, match=r"intercept = 3.1\d+, although it is fixed at 0"):
        gf.compare(fixed, {"free": gf.solve(line_problem)})
    with pytest.raises(
        ValueError, match="row 0 of the path has slope = 2, above its upper bound 1"
    ):
        gf.record(line_problem.replace(bounds={"slope": (0, 1)}), {"intercept": 0, "slope": 2})


def test_lasso_is_smooth_on_nonnegative_slopes(regression_data):
    problem = gf.Problem(
        *regression_data, penalty=gf.penalties.lasso(1.0), bounds={"slope": (0, None)}
    )
    assert gf.fit(problem, gf.sgd(0.2), standardize=True).status == "converged"
