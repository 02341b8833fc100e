"""`plot.landscape`."""

import jax
import numpy as np
import optax
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose

import gradfit as gf
from tests.helpers import get_labeled_artists


@pytest.mark.parametrize("loss", [gf.losses.mse, gf.losses.huber(10.0)], ids=["mse", "huber"])
def test_contours_are_level_sets_when_ill_conditioned(loss, line_problem):
    problem = line_problem.replace(loss=loss)
    ax = gf.plot.landscape(gf.fit(problem, optax.adam(0.1)))
    (contours,) = (c for c in ax.collections if isinstance(c, ContourSet) and not c.filled)
    objective, optimal_loss = jax.jit(problem.objective), gf.solve(problem).loss
    interior_levels = list(zip(contours.levels, contours.get_paths(), strict=True))[1:-1]
    assert len(interior_levels) >= 5
    for log_excess, path in interior_levels:
        points = path.vertices[:: len(path.vertices) // 5]
        excess = [objective({"intercept": b, "slope": w}) - optimal_loss for b, w in points]
        assert_allclose(excess, np.exp(log_excess), rtol=0.1)


def test_selected_params_become_the_axes(regression_data):
    fit = gf.fit(gf.Problem(*regression_data), gf.sgd(0.01), steps=100)
    ax = gf.plot.landscape(fit, params=["slope[2]", "intercept"])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("slope[2]", "intercept")
    assert_allclose(get_labeled_artists(ax)["descent"].get_xydata(), fit.history.vectors[:, [3, 0]])


def test_default_projection_preserves_distance_to_optimum(regression_data):
    fit = gf.fit(gf.Problem(*regression_data), gf.sgd(0.01), steps=100)
    points = get_labeled_artists(gf.plot.landscape(fit))["descent"].get_xydata()
    offsets = fit.history.vectors - gf.solve(fit.problem).history.vectors[-1]
    assert_allclose(np.linalg.norm(points, axis=1), np.linalg.norm(offsets, axis=1), rtol=0.05)


def test_diverged_run_does_not_affect_axis_limits(comparison_with_divergence):
    assert np.abs(gf.plot.landscape(comparison_with_divergence).get_ylim()).max() < 5


def test_region_outside_the_bounds_is_hatched(line_problem):
    ax = gf.plot.landscape(gf.solve(line_problem.replace(bounds={"slope": (None, 1)})))
    (region,) = [artist for artist in ax.collections if artist.get_hatch()]
    assert region.get_paths()[0].vertices[:, 1].min() == pytest.approx(1)
