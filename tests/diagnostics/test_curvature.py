"""The Hessian eigenvalues and learning rates that `curvature` reports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import add_intercept_column


@pytest.mark.parametrize("standardize", [False, True], ids=["raw", "standardized"])
def test_least_squares_eigenvalues_match_singular_values(standardize):
    x, y = gf.datasets.longley()
    curvature = gf.curvature(gf.Problem(x, y), standardize=standardize)
    design = add_intercept_column((x - x.mean(0)) / x.std(0) if standardize else x)
    expected = 2 * np.linalg.svd(design, compute_uv=False)[::-1] ** 2 / len(y)
    assert_allclose(curvature.eigenvalues, expected, rtol=1e-6)
    assert curvature.condition_number == pytest.approx(expected[-1] / expected[0])
    # The raw rates are near 6e-12, so pytest's default absolute tolerance of 1e-12 must not apply.
    assert_allclose(curvature.max_learning_rate, 2 / expected[-1], rtol=1e-6)
    assert_allclose(curvature.best_learning_rate, 2 / (expected[-1] + expected[0]), rtol=1e-6)


def test_eigenvalues_at_given_params_match_jax_hessian(regression_data):
    problem = gf.Problem(*regression_data, model=lambda w, x: jnp.sin(x @ w), init=np.ones(3))
    params = np.array([0.5, -1, 2])  # Differs from `init`, so that the argument must be used.
    expected = np.linalg.eigvalsh(jax.jit(jax.hessian(problem.objective))(params))
    assert_allclose(gf.curvature(problem, params).eigenvalues, expected)


def test_max_eigenvalue_for_many_parameters_is_matrix_free(rng):
    x = rng.randn(30, 50_000)  # The Hessian would occupy 20 GB.
    problem = gf.Problem(x, x[:, 0] > 0, loss=gf.losses.logistic)
    expected = np.linalg.norm(add_intercept_column(x), 2) ** 2 / (4 * 30)
    assert gf.curvature(problem, problem.init).eigenvalues[-1] == pytest.approx(expected)
