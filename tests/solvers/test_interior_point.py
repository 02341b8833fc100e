"""Sums of hinges, against order statistics, linear programming and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from sklearn.svm import LinearSVC

from gradfit._solvers import interior_point
from gradfit._solvers.interior_point import Hinges, minimize_hinges
from gradfit._solvers.result import Method
from tests.oracles import add_intercept_column


def build_quantile_hinges(design, y, quantile):
    zeros = np.zeros(design.shape[1])
    return Hinges(design.T, y, np.full(len(y), quantile), zeros, zeros)


def solve_dual_program(hinges, l1):
    """Return the minimum and the minimizer, from SciPy's solution of the dual linear program."""
    slopes = np.column_stack([-hinges.tilts, 1 - hinges.tilts])
    result = linprog(
        np.append(hinges.kinks, 0 * l1),
        A_eq=np.hstack([hinges.matrix, np.eye(len(l1))]),
        b_eq=-hinges.linear,
        bounds=np.vstack([slopes, np.column_stack([-l1, l1])]),
    )
    return -result.fun, result.eqlin.marginals


def evaluate_hinges(hinges, l1, params):
    residuals = params @ hinges.matrix - hinges.kinks
    terms = np.maximum(residuals, 0) - hinges.tilts * residuals
    return terms.sum() + hinges.linear @ params + l1 @ abs(params)


@pytest.mark.parametrize("start", [0.0, 1e6])
@pytest.mark.parametrize(("quantile", "rank"), [(0.5, 10), (0.9, 18), (0.01, 0)])
def test_constant_model_gives_an_order_statistic(quantile, rank, start, rng):
    y = rng.randn(21)
    hinges = build_quantile_hinges(np.ones((21, 1)), y, quantile)
    result = minimize_hinges(hinges, np.zeros(1), np.array([start]))
    assert_allclose(result.params, [np.sort(y)[rank]], rtol=1e-14)
    assert result.methods == (Method.INTERIOR_POINT,)


@pytest.mark.parametrize("strength", [0.0, 12.0], ids=["unpenalized", "lasso"])
def test_quantile_regression_matches_linprog(strength, rng):
    design, l1 = add_intercept_column(rng.randn(100, 4)), np.array([0, 1, 1, 1, 1]) * strength
    hinges = build_quantile_hinges(design, design @ [1, 3, 0, 0, -2] + rng.standard_t(2, 100), 0.3)
    hinges = hinges._replace(linear=rng.randn(5))
    result, (minimum, expected) = (
        minimize_hinges(hinges, l1, 0 * l1),
        solve_dual_program(hinges, l1),
    )
    assert_allclose(result.params, expected, atol=1e-10)
    assert_array_equal(result.params == 0, abs(expected) < 1e-12)
    assert (result.params == 0).any() == bool(strength)
    assert result.excess_bound < 1e-11 * minimum


@pytest.mark.parametrize("tail_degrees", [30, 1], ids=["light_tails", "heavy_tails"])
def test_merged_rows_give_the_minimum_of_all_rows(tail_degrees, rng, monkeypatch):
    design, l1, row_counts = (
        add_intercept_column(rng.standard_t(tail_degrees, (2500, 2))),
        np.zeros(3),
        [],
    )
    noise = (1 + abs(design[:, 1])) * rng.standard_t(tail_degrees, 2500)
    hinges = build_quantile_hinges(design, design @ [1, 3, -2] + noise, 0.8)
    solve_directly = interior_point._solve_directly

    def record_solve(hinges, *args):
        row_counts.append(len(hinges.kinks))
        return solve_directly(hinges, *args)

    monkeypatch.setattr(interior_point, "_solve_directly", record_solve)
    result = minimize_hinges(hinges, l1, np.zeros(3))
    assert max(row_counts) < 2500
    assert_allclose(result.params, solve_dual_program(hinges, l1)[1], rtol=1e-9)


def test_ridge_with_hinges_matches_a_support_vector_machine(rng):
    x = rng.randn(60, 3)
    labels = np.sign(x[:, 0] + rng.randn(60))
    hinges = Hinges(-labels * x.T, -np.ones(60), np.zeros(60), np.zeros(3), np.full(3, 0.5))
    reference = LinearSVC(
        loss="hinge", fit_intercept=False, tol=1e-10, max_iter=10**6, random_state=0
    )
    result = minimize_hinges(hinges, np.zeros(3), np.zeros(3))
    assert_allclose(result.params, reference.fit(x, labels).coef_[0], atol=1e-7)


def test_exact_fit_is_recovered(rng):
    design = add_intercept_column(rng.randn(30, 2))
    hinges = build_quantile_hinges(design, design @ [1, -2, 3], 0.5)
    assert_allclose(
        minimize_hinges(hinges, np.zeros(3), np.zeros(3)).params, [1, -2, 3], rtol=1e-13
    )


def test_gap_bounds_the_excess_of_an_unfinished_run(rng, monkeypatch):
    monkeypatch.setattr(interior_point, "MAX_STEPS", 2)
    design, l1 = add_intercept_column(rng.randn(100, 2)), np.zeros(3)
    hinges = build_quantile_hinges(design, design @ [1, -2, 3] + rng.randn(100), 0.5)
    result = minimize_hinges(hinges, l1, np.zeros(3))
    excess = evaluate_hinges(hinges, l1, result.params) - solve_dual_program(hinges, l1)[0]
    assert result.step_count == 2
    assert 1e-6 < excess <= result.excess_bound < np.inf
