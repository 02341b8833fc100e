"""At a size where `fit` may compress the rows, it follows plain descent on the real objective."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradfit as gf
from tests.properties import evaluation
from tests.properties.generators import Case, Params, select_cases

ROW_COUNT = 40_000
STEP_COUNT = 1000
COMPARED_STEP_COUNT = 50
OPTIMIZER = optax.sgd(0.002, momentum=0.9)  # Stable up to a curvature of 1,900.

LARGE_CASES = [
    replace(case, row_count=ROW_COUNT)
    for case in select_cases(
        "convex_penalty.ridge-offset_1000",
        "linear_model.einsum-scale_1e-3",
        "coupling_penalty.ordered_slopes-scale_1e3",
        "threshold.fixed_window-offset_1000",
    )
]


@cache
def fit_case(case: Case) -> gf.Fit:
    return gf.fit(case.create_problem(), OPTIMIZER, steps=STEP_COUNT)


def compute_objective(case: Case, params: Params) -> jax.Array:
    structure, data = case.structure, case.data
    loss = jnp.mean(structure.loss(structure.model.predict(params, data.x), data.y, data))
    return loss + (structure.penalty(params, data) if structure.penalty else 0)


def run_plain_descent(case: Case) -> tuple[Params, jax.Array]:
    """Return the parameters and the objective before each update of a bare optax loop."""

    def apply_step(carry: tuple, _: None) -> tuple[tuple, tuple]:
        params, state = carry
        value, gradient = jax.value_and_grad(compute_objective, argnums=1)(case, params)
        updates, state = OPTIMIZER.update(gradient, state)
        return (optax.apply_updates(params, updates), state), (params, value)

    init = jax.tree.map(np.asarray, case.create_init())
    carry = (init, OPTIMIZER.init(init))
    return jax.lax.scan(apply_step, carry, length=COMPARED_STEP_COUNT + 1)[1]


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_fit_follows_plain_descent(case: Case) -> None:
    history = fit_case(case).history
    expected_params, expected_losses = run_plain_descent(case)

    rows = slice(COMPARED_STEP_COUNT + 1)
    np.testing.assert_array_equal(history.step[rows], np.arange(COMPARED_STEP_COUNT + 1))
    np.testing.assert_allclose(
        history.loss[rows], expected_losses, rtol=evaluation.OBJECTIVE_TOLERANCE
    )
    for key, expected in expected_params.items():
        np.testing.assert_allclose(
            history.params[key][rows], expected, rtol=0, atol=1e-8 * case.scale.unit, err_msg=key
        )


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_fit_ends_at_real_objective(case: Case) -> None:
    result = fit_case(case)

    expected = float(compute_objective(case, result.params))
    tolerance = evaluation.OBJECTIVE_TOLERANCE
    assert result.loss == pytest.approx(expected, rel=tolerance, abs=0)
    assert result.history.loss[-1] == pytest.approx(expected, rel=tolerance, abs=0)


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_fit_compresses_only_least_squares(case: Case) -> None:
    assert ("compressed" in fit_case(case).method.lower()) == case.structure.is_quadratic
