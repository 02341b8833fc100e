"""`plot.loss_shapes` and `plot.gradient_check`."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.helpers import get_labeled_artists


def test_loss_shapes_draws_value_and_derivative():
    _, value_line, derivative_line, _ = gf.plot.loss_shapes(gf.losses.log_cosh).lines
    assert_allclose(value_line.get_ydata(), np.log(np.cosh(value_line.get_xdata())))
    assert_allclose(derivative_line.get_ydata(), np.tanh(derivative_line.get_xdata()))


def test_gradient_check_draws_taylor_remainders_of_expected_order():
    check = gf.check_gradient(lambda w: jnp.sum(w**2), lambda w: w, np.ones(2))
    artists = get_labeled_artists(gf.plot.gradient_check(check))
    for label, order, indices in (("autodiff", 2, slice(6)), ("your gradient", 1, slice(8, None))):
        log_points = np.log(artists[label].get_xydata()[indices])
        assert np.polyfit(*log_points.T, 1)[0] == pytest.approx(order, abs=0.02)
