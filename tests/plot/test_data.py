"""`plot.fit` and `plot.residuals`."""

import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.helpers import get_labeled_artists, get_legend_labels


def test_one_feature_draws_data_line_residuals_and_band(line_problem):
    x, y = gf.datasets.line()
    fit = gf.solve(line_problem)
    artists = get_labeled_artists(gf.plot.fit(fit, band=0.9))
    assert_allclose(artists["data"].get_offsets(), np.column_stack([x, y]))
    line_x, line_y = artists["normal equation"].get_data()
    assert_allclose(line_y, np.polyval(np.polyfit(x, y, 1), line_x))
    segments = np.array(artists["residuals"].get_segments())
    assert_allclose(segments[:, 1, 1] - segments[:, 0, 1], fit.predict(x) - y, atol=1e-9)
    vertices = artists["90% confidence band"].get_paths()[0].vertices
    assert vertices[:, 1].max() == pytest.approx(gf.summary(fit).confidence_band([99], 0.9)[1][0])


def test_two_features_draw_a_surface():
    ax = gf.plot.fit(gf.solve(gf.Problem(*gf.datasets.plane())))
    assert (ax.name, get_legend_labels(ax)) == ("3d", ["data", "normal equation"])


def test_three_features_draw_predictions_against_targets(regression_data):
    x, y = regression_data
    fit = gf.solve(gf.Problem(x, y))
    points = get_labeled_artists(gf.plot.fit(fit))["normal equation"].get_offsets()
    assert_allclose(points, np.column_stack([y, fit.predict(x)]))


def test_nonseparable_model_is_evaluated_at_its_data(rng):
    x = rng.exponential(size=30)
    fit = gf.solve(gf.Problem(x, x, model=lambda w, x: w * (x - x.mean()), init=0))
    line = get_labeled_artists(gf.plot.fit(fit))[fit.method]
    assert_allclose(line.get_ydata(), np.sort(x) - x.mean())


def test_logistic_fit_draws_probabilities():
    fit = gf.solve(gf.Problem([1, 2, 3, 4], [0, 1, 0, 1], loss=gf.losses.logistic))
    line_x, line_y = get_labeled_artists(gf.plot.fit(fit))[fit.method].get_data()
    assert_allclose(line_y, 1 / (1 + np.exp(-fit.predict(line_x))))


def test_multiple_outputs_require_output_argument(regression_data):
    x, y = regression_data
    fit = gf.solve(gf.Problem(x[:, 0], pd.DataFrame({"a": y, "b": -y})))
    with pytest.raises(ValueError, match=r"output=, one of \['a', 'b'\]"):
        gf.plot.fit(fit)
    ax = gf.plot.fit(fit, output="b")
    assert ax.get_ylabel() == "b"
    assert_allclose(get_labeled_artists(ax)["data"].get_offsets()[:, 1], -y)


def test_many_rows_are_subsampled_on_given_axes(rng):
    x = rng.randn(50_000)
    _, ax = plt.subplots()
    assert gf.plot.fit(gf.solve(gf.Problem(x, x + rng.randn(len(x)))), ax) is ax
    assert len(get_labeled_artists(ax)["4,000 of 50,000 rows"].get_offsets()) == 4000


def test_diverged_run_does_not_affect_axis_limits(comparison_with_divergence):
    assert np.abs(gf.plot.fit(comparison_with_divergence).get_ylim()).max() < 300


def test_residuals_include_validation_rows(regression_data):
    x, y = regression_data
    fit = gf.fit(gf.Problem(x[:99], y[:99]), optax.adam(0.1), validation=(x[99:], y[99:]))
    points = get_labeled_artists(gf.plot.residuals(fit))["validation"].get_offsets()
    assert_allclose(points[:, 1], fit.predict(x[99:]) - y[99:])


def test_curve_is_smooth_on_a_log_axis():
    x = np.append(0, np.geomspace(1e-9, 1e-4, 12))
    fit = gf.solve(gf.Problem(x, x / (x + 1e-7), model=lambda k, x: x / (x + k), init=2e-7))
    assert gf.plot.fit(fit).get_xscale() == "symlog"
    ax = gf.plot.fit(fit, plt.subplots()[1])
    grid = ax.lines[0].get_xdata()
    assert ax.get_xscale() == "linear"
    assert (grid[0], grid[1], grid[-1]) == (0, 1e-9, 1e-4)
    assert np.diff(np.log10(grid[1:])).max() < 0.05


def test_sigma_is_drawn_as_error_bars():
    ax = gf.plot.fit(gf.solve(gf.Problem([0, 1, 2], [1, 3, 4], sigma=[0.1, 0.2, 0.5])))
    ends = np.array(get_labeled_artists(ax)["± sigma"].get_segments())[..., 1]
    np.testing.assert_allclose(ends, [[0.9, 1.1], [2.8, 3.2], [3.5, 4.5]])
