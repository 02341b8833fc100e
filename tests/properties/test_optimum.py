"""Results of `solve` and `fit` hold on the user's own objective."""

import warnings
from functools import cache

import numpy as np
import optax
import pytest

import gradfit as gf
from tests.properties import evaluation
from tests.properties.generators import (
    CASES,
    NORMAL_EQUATION,
    PEAK_CENTER,
    Case,
    sample_scales,
    sample_structures,
    select_cases,
)

PROMISED_CASES = [case for case in CASES if case.structure.method]
# General solvers and descent take most of the run time, so they get two scales for each seed.
SOLVE_CASES = PROMISED_CASES + sample_scales(
    [case for case in CASES if not case.structure.method], 2
)
DESCENT_CASES = sample_scales(sample_structures(CASES), 2)


def select_solve_cases(*prefixes: str) -> list[Case]:
    return [case for case in select_cases(*prefixes) if case in SOLVE_CASES]


@cache
def solve_case(case: Case) -> gf.Fit:
    with warnings.catch_warnings():
        if case.structure.method is None:
            warnings.simplefilter("ignore", gf.ConvergenceWarning)
            warnings.simplefilter("ignore", gf.SingularWarning)
        return gf.solve(case.create_problem())


def solve_reference(case: Case) -> np.ndarray:
    structure = case.structure
    return structure.solve_reference(structure.model.create_design(case.data.x), case.data)


def assert_status_is_justified(case: Case, result: gf.Fit) -> None:
    """Assert that a "converged" result is locally optimal, and globally if an optimum is known."""
    if result.status != "converged":
        return
    point = evaluation.flatten_params(result.params)
    improvement = evaluation.find_local_improvement(case, point)
    assert improvement is None, improvement
    if case.structure.solve_reference:
        value, optimum = evaluation.evaluate_objective(
            case, np.stack([point, solve_reference(case)])
        )
        # The two-sided bound also detects an inaccurate reference.
        assert abs(value - optimum) <= evaluation.compute_excess_tolerance(case, point)


@pytest.mark.parametrize("case", SOLVE_CASES, ids=str)
@pytest.mark.sampled(3)
def test_solve_loss_equals_objective(case: Case) -> None:
    result = solve_case(case)

    evaluation.assert_objective_value(case, result.params, result.loss)


@pytest.mark.parametrize("case", SOLVE_CASES, ids=str)
@pytest.mark.sampled(3)
def test_solve_reports_converged_only_at_minimum(case: Case) -> None:
    result = solve_case(case)

    assert result.status in {"converged", "stopped"}
    assert_status_is_justified(case, result)


@pytest.mark.parametrize("case", PROMISED_CASES, ids=str)
@pytest.mark.sampled(3)
def test_solve_converges_with_documented_method(case: Case) -> None:
    result = solve_case(case)

    assert result.status == "converged"
    assert case.structure.method in result.method.lower()


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.structure.method == NORMAL_EQUATION], ids=str
)
def test_solve_matches_least_squares_parameters(case: Case) -> None:
    point = evaluation.flatten_params(solve_case(case).params)

    np.testing.assert_allclose(point, solve_reference(case), rtol=0, atol=1e-8 * case.scale.unit)


@pytest.mark.parametrize(
    "case", select_cases("convex_penalty.lasso", "convex_penalty.elastic_net"), ids=str
)
def test_solve_returns_exact_zeros_under_l1_penalty(case: Case) -> None:
    point = evaluation.flatten_params(solve_case(case).params)

    np.testing.assert_array_equal(point == 0, solve_reference(case) == 0)


@pytest.mark.parametrize(
    "case", select_solve_cases("maximum.over_groups", "coupling_penalty.ordered_slopes"), ids=str
)
def test_solve_reaches_optimum_of_partly_quadratic_objective(case: Case) -> None:
    point = evaluation.flatten_params(solve_case(case).params)
    value, optimum = evaluation.evaluate_objective(case, np.stack([point, solve_reference(case)]))

    assert value == pytest.approx(optimum, rel=1e-4, abs=0)


@pytest.mark.parametrize("case", select_solve_cases("compact_peak"), ids=str)
def test_solve_recovers_peak_center(case: Case) -> None:
    # The standard error is below 0.1, and the initial error is 5.
    assert float(solve_case(case).params["center"]) == pytest.approx(PEAK_CENTER, abs=0.5)


@pytest.mark.parametrize("case", DESCENT_CASES, ids=str)
@pytest.mark.sampled(3)
def test_fit_loss_and_status_match_objective(case: Case) -> None:
    with warnings.catch_warnings(action="ignore", category=gf.DivergenceWarning):
        result = gf.fit(case.create_problem(), optax.adam(0.05 * case.scale.unit), steps=400)

    evaluation.assert_objective_value(case, result.params, result.loss)
    assert_status_is_justified(case, result)
