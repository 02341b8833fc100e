"""The built-in polynomial and multilayer perceptron."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from gradfit import models


def test_polynomial_fit_matches_polyfit():
    x, y = gf.datasets.engel()
    fit = gf.solve(gf.Problem(x, y, model=models.polynomial, init=models.polynomial_init(4)))
    actual = [fit.params["intercept"], *fit.params["coefficients"]]
    assert_allclose(actual, np.polyfit(x, y, 4)[::-1], rtol=1e-9)


@pytest.mark.parametrize(("feature_shape", "output_shape"), [((), ()), ((2,), (3,)), ((2,), (1,))])
def test_mlp_matches_reference_and_fits_sinusoid(feature_shape, output_shape, rng):
    x = rng.uniform(-2, 2, (60, *feature_shape))
    y = np.multiply.outer(np.sin(2 * x).reshape(60, -1)[:, 0], np.ones(output_shape))
    init = models.mlp_init(x, y, hidden=[8, 5])
    hidden = np.tanh(np.tanh(x.reshape(60, -1) @ init[0]["weight"]) @ init[1]["weight"])
    assert_allclose(models.mlp(init, x), hidden @ init[2]["weight"])
    problem = gf.Problem(x, y, model=models.mlp, init=init, penalty=gf.penalties.ridge(1e-6))
    assert gf.fit(problem, optax.adam(0.03)).loss < 0.02 * y.var()
