"""`plot.convergence` and `plot.params`."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from tests.helpers import get_labeled_artists


def test_convergence_includes_validation_loss(regression_data):
    x, y = regression_data
    fit = gf.fit(gf.Problem(x[:99], y[:99]), optax.adam(0.1), validation=(x[99:], y[99:]))
    line = get_labeled_artists(gf.plot.convergence(fit))["validation"]
    assert_allclose(line.get_ydata(), fit.history.validation_loss)


@pytest.mark.parametrize(
    "optimizer",
    [gf.sgd(0.005), optax.sgd(0.001, 0.8), optax.sgd(0.001, 0.8, nesterov=True)],
    ids=["sgd", "momentum", "nesterov"],
)
def test_theoretical_rate_matches_asymptotic_excess(optimizer):
    fit = gf.fit(gf.Problem(*gf.datasets.plane()), optimizer, steps=600)
    excess, predicted_excess = (line.get_ydata() for line in gf.plot.convergence(fit).lines)
    assert_allclose(excess[:100], fit.history.loss[:100] - gf.solve(fit.problem).loss)
    assert_allclose(predicted_excess[300:], excess[300:], rtol=1e-3)


def test_diverged_run_does_not_affect_axis_limits(comparison_with_divergence):
    assert gf.plot.convergence(comparison_with_divergence).get_ylim()[1] < 1e8
    assert np.abs(gf.plot.params(comparison_with_divergence).get_ylim()).max() < 5


def test_params_draws_selected_history_and_optimum(line_problem):
    fit = gf.fit(line_problem, gf.sgd(0.25), standardize=True)
    artists = get_labeled_artists(gf.plot.params(fit, params=["slope"]))
    assert_array_equal(artists["slope"].get_ydata(), fit.history.params["slope"])
    assert artists["optimum"].get_ydata()[0] == pytest.approx(np.polyfit(*gf.datasets.line(), 1)[0])
    with pytest.raises(ValueError, match="no parameter 'm'"):
        gf.plot.params(fit, params=["m"])
