"""Warnings carry their figures as attributes."""

import pickle

import numpy as np
import pytest

import gradfit as gf
from tests.oracles import add_intercept_column


def test_divergence_warning_has_stability_limit_and_working_rate(line_problem):
    with pytest.warns(gf.DivergenceWarning) as records:
        fit = gf.fit(line_problem, gf.sgd(0.01))
    warning, design = records[0].message, add_intercept_column(line_problem.x)
    largest_eigenvalue = np.linalg.eigvalsh(2 * design.T @ design / len(design))[-1]
    assert warning.max_stable_rate == pytest.approx(2 / largest_eigenvalue)
    assert (warning.learning_rate, warning.step) == (0.01, fit.history.step[-1])
    assert (warning.initial_loss, warning.final_loss) == (fit.history.loss[0], fit.loss)
    assert gf.fit(line_problem, gf.sgd(warning.suggested_rate)).loss < warning.initial_loss


def test_singular_warning_has_rank_and_dependent_parameters(regression_data):
    x, y = regression_data
    with pytest.warns(gf.SingularWarning) as records:
        gf.solve(gf.Problem(np.column_stack([x, 2 * x[:, 1]]), y))
    warning = records[0].message
    assert (warning.rank, warning.column_count) == (4, 5)
    assert warning.parameters == ("slope[1]", "slope[3]")


def test_convergence_warning_has_reason_and_survives_pickling():
    with pytest.warns(gf.ConvergenceWarning) as records:
        fit = gf.solve(gf.Problem([-2, -1, 1, 2], [0, 0, 1, 1], loss=gf.losses.logistic))
    warning = pickle.loads(pickle.dumps(records[0].message))
    assert (warning.reason, warning.loss) == ("no_optimum", fit.loss)
    assert "slope" in warning.parameters
    assert str(warning) == fit.notes[0]
