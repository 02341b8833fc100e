"""`Problem` and its objective. Invalid inputs are in `validation/`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import add_intercept_column, get_coefficients, solve_lstsq


def test_problem_is_immutable_and_copies_its_data(regression_data):
    x, y = regression_data
    problem, expected = gf.Problem(x, y), solve_lstsq(x, y)
    x[:], y[:] = 0, 0
    assert_allclose(get_coefficients(gf.solve(problem)), expected)
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.x = x
    with pytest.raises(ValueError, match="read-only"):
        problem.x[0] = 1


def test_mutating_returned_init_has_no_effect(line_problem):
    line_problem.init["slope"] = 5.0
    assert line_problem.init["slope"] == 0


def test_objective_supports_jit_vmap_and_hessian(regression_data, rng):
    x, y = regression_data
    weights = rng.rand(200)
    problem = gf.Problem(x, y, weights=weights, penalty=gf.penalties.ridge(0.5))
    design, sample_weights = add_intercept_column(x), weights / weights.sum()
    ridge, points = np.diag([0, 0.5, 0.5, 0.5]), rng.randn(2, 4)

    def compute_objective(theta):
        return problem.objective({"intercept": theta[0], "slope": theta[1:]})

    expected = [sample_weights @ (design @ t - y) ** 2 + t @ ridge @ t for t in points]
    assert_allclose(jax.jit(jax.vmap(compute_objective))(points), expected)
    hessian = jax.jit(jax.hessian(compute_objective))(points[0])
    assert_allclose(hessian, 2 * (design.T * sample_weights @ design + ridge))


def test_replace_with_different_column_count_resets_init(line_problem, regression_data):
    x, y = regression_data
    problem = line_problem.replace(x=x, y=y)
    assert_allclose(get_coefficients(gf.solve(problem)), solve_lstsq(x, y))


ROW_SEPARABLE_LOSSES = {
    "per_element": lambda p, y: jnp.abs(p - y),
    "per_row": lambda p, y: jnp.abs(p - y).sum(axis=1),
    "sum": lambda p, y: jnp.sum(jnp.log1p((p - y) ** 2)),
    "scaled_mean": lambda p, y: jnp.sum((p - y) ** 4) / (2 * len(y)),
}


@pytest.mark.parametrize("loss", ROW_SEPARABLE_LOSSES.values(), ids=ROW_SEPARABLE_LOSSES)
def test_integer_weights_equal_repeated_rows(loss, rng):
    x, y, counts = rng.randn(12, 2), rng.randn(12, 2), rng.randint(4, size=12)
    params = {"intercept": np.ones(2), "slope": rng.randn(2, 2)}
    weighted = gf.Problem(x, y, loss=loss, weights=counts)
    repeated = gf.Problem(np.repeat(x, counts, 0), np.repeat(y, counts, 0), loss=loss)
    assert_allclose(weighted.objective(params), repeated.objective(params))


NONSEPARABLE_CASES = {
    "centering": ({"model": lambda p, x: p * (x - x.mean()), "init": 0}, "a model"),
    "row_offsets": ({"model": lambda p, x: p * x + np.arange(100), "init": 0}, "a model"),
    "root_mean_square": ({"loss": lambda p, y: jnp.sqrt(jnp.mean((p - y) ** 2))}, "a loss"),
    "median": ({"loss": lambda p, y: jnp.median(jnp.abs(p - y))}, "a loss"),
    "row_factors": ({"loss": lambda p, y: np.arange(100) * (p - y) ** 2}, "a loss"),
}


@pytest.mark.parametrize(("overrides", "role"), NONSEPARABLE_CASES.values(), ids=NONSEPARABLE_CASES)
def test_nonseparable_function_is_rejected_only_with_weights_or_minibatches(
    overrides, role, line_problem
):
    problem = line_problem.replace(**overrides)
    with pytest.raises(ValueError, match=f"weights need {role}"):
        problem.replace(weights=np.ones(100))
    with pytest.raises(ValueError, match=f"minibatches need {role}"):
        gf.fit(problem, gf.sgd(1e-7), batch_size=10)
    fit = gf.fit(problem, gf.sgd(1e-7), steps=5)
    assert fit.loss < fit.history.loss[0]
