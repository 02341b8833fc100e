"""Descent on a compressed least-squares problem follows the iterates of the full problem."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf


@pytest.mark.parametrize("standardize", [False, True], ids=["raw", "standardized"])
@pytest.mark.parametrize("is_custom", [False, True], ids=["builtin", "custom"])
def test_compressed_descent_matches_uncompressed(
    standardize, is_custom, regression_data, rng, set_compression
):
    arguments = {"weights": rng.rand(200), "penalty": gf.penalties.ridge(0.1)}
    if is_custom:
        arguments["model"] = lambda p, x: x @ p["a"] + p["bias"]
        arguments["init"] = {"a": np.ones((3, 2)), "bias": np.zeros(2)}
    problem = gf.Problem(regression_data[0] + [0, 0, 30], rng.randn(200, 2), **arguments)

    def compute_history(is_compressed):
        set_compression(is_compressed)
        return gf.fit(problem, optax.adam(0.01), steps=50, standardize=standardize).history

    compressed, uncompressed = compute_history(True), compute_history(False)
    # Different rounding errors show that the two runs took different code paths.
    assert not np.array_equal(compressed.loss, uncompressed.loss)
    assert_allclose(compressed.vectors, uncompressed.vectors, atol=1e-10)
    assert_allclose(compressed.loss, uncompressed.loss, rtol=1e-10)


@pytest.mark.usefixtures("compression_mode")
def test_loss_on_noiseless_data_reaches_rounding_error(regression_data):
    x, _ = regression_data
    fit = gf.fit(gf.Problem(x, x @ [1, 2, 3] + 4), gf.sgd(0.3), standardize=True)
    assert fit.loss < 1e-27
    assert fit.status == "converged"
