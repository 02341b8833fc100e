"""`plot.sweep` and `plot.penalty_path`."""

import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.helpers import get_labeled_artists, get_legend_labels


def test_sweep_marks_stability_limit_and_diverged_rates(line_problem):
    comparison = gf.sweep(line_problem, gf.sgd, [1e-3, 1e-5, 1e-4], steps=50)
    artists = get_labeled_artists(gf.plot.sweep(comparison))
    assert artists["stability limit, 3.04e-4"].get_xdata()[0] == pytest.approx(2 / 6568.493)
    assert artists["diverged"].get_xdata().tolist() == [1e-3]


def test_penalty_path_draws_sorted_slopes_without_intercept(regression_data):
    path = gf.penalty_path(gf.Problem(*regression_data), gf.penalties.lasso, [100, 0, 1])
    ax = gf.plot.penalty_path(path)
    assert get_legend_labels(ax) == ["slope[0]", "slope[1]", "slope[2]"]
    expected = [path.fits[strength].params["slope"][1] for strength in (0, 1, 100)]
    assert_allclose(get_labeled_artists(ax)["slope[1]"].get_ydata(), expected)
