"""Assertions on the results of `solve`."""

import numpy as np
import pytest

import gradfit as gf


def solve_and_verify(x, y, **arguments):
    """Return `solve`'s fit, after asserting that it converged and reports its true objective."""
    fit = gf.solve(gf.Problem(x, y, **arguments))
    assert fit.status == "converged", fit
    objective = float(fit.problem.objective(fit.params))
    assert fit.loss == pytest.approx(objective, rel=1e-10), f"{fit.loss} != {objective}"
    return fit


def assert_loss_matches_reference(fit, coefficients):
    """Assert that `fit.loss` is at most the objective at `coefficients`, and within 1e-5 of it."""
    slope = np.reshape(coefficients[1:], fit.params["slope"].shape)
    reference_loss = float(fit.problem.objective({"intercept": coefficients[0], "slope": slope}))
    relative_excess = (fit.loss - reference_loss) / abs(reference_loss)
    assert -1e-5 < relative_excess < 1e-11, relative_excess
