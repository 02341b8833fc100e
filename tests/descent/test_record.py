"""`record` on iterates computed outside gradfit."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import run_numpy_descent


def test_losses_of_manual_loop_match_numpy_descent(line_problem):
    iterates = [line_problem.init]
    for _ in range(15):
        gradient = jax.grad(line_problem.objective)(iterates[-1])
        iterates.append(gf.sgd_step(iterates[-1], gradient, 1e-4))
    _, expected = run_numpy_descent(line_problem.x, line_problem.y, 1e-4, 15)
    assert_allclose(gf.record(line_problem, iterates).history.loss, expected)


def test_single_iterate_is_accepted_with_or_without_list(line_problem):
    params = {"intercept": 0, "slope": 1.5}
    for iterates in (params, [params]):
        fit = gf.record(line_problem, iterates)
        assert fit.loss == pytest.approx(np.mean((1.5 * line_problem.x - line_problem.y) ** 2))
        assert fit.status == "stopped"
    assert gf.record(line_problem, gf.solve(line_problem).params).status == "converged"


def test_history_is_truncated_at_first_nan(line_problem):
    fit = gf.record(line_problem, [{"intercept": 0, "slope": slope} for slope in (0, 1, np.nan, 1)])
    assert (len(fit.history), fit.status) == (2, "diverged")


def test_empty_or_mismatched_iterates_are_rejected(line_problem):
    with pytest.raises(ValueError, match="nothing to record"):
        gf.record(line_problem, [])
    with pytest.raises(ValueError, match=r"params\[1\] must have the shapes"):
        gf.record(line_problem, [line_problem.init, {"slope": 1}])
