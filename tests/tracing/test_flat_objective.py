"""The values and derivatives of flat objectives, against algebra and SciPy's Rosenbrock."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der, rosen_hess

from gradfit._pytree import FlatLayout
from gradfit._tracing.flat_objective import (
    AutodiffObjective,
    ElasticNet,
    SumObjective,
    compute_jacobian,
)

POINT, DIRECTION = np.array([0.5, -1.0, 2.0]), np.array([1.0, 2.0, -3.0])
NET = ElasticNet(l1=np.array([1.0, 2.0, 0.0]), l2=np.array([0.0, 3.0, 0.5]), constant=7.0)


@jax.custom_vjp
def cube(w):
    return w**3


cube.defvjp(lambda w: (w**3, w), lambda w, cotangent: (3 * w**2 * cotangent,))


def compute_rosenbrock(params, steepness):
    w = jnp.append(params["first"], params["rest"])
    return jnp.sum(steepness * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def build_rosenbrock(dtype=np.float64):
    layout = FlatLayout.from_pytree({"first": 0.0, "rest": np.zeros(2)})
    return AutodiffObjective(Partial(compute_rosenbrock), np.float64(100), layout, np.dtype(dtype))


def test_autodiff_derivatives_match_scipy():
    objective = build_rosenbrock()
    assert objective.value(POINT) == pytest.approx(rosen(POINT), rel=1e-14)
    assert_allclose(objective.value_and_grad(POINT)[1], rosen_der(POINT), rtol=1e-14)
    product = objective.hessian_vector_product(POINT, DIRECTION)
    assert_allclose(product, rosen_hess(POINT) @ DIRECTION, rtol=1e-14)
    assert_allclose(objective.hessian(POINT), rosen_hess(POINT), rtol=1e-14)


def test_float32_objective_rounds_to_float32_and_returns_float64():
    value, gradient = build_rosenbrock(np.float32).value_and_grad(POINT / 3)
    assert value == float(np.float32(value))
    assert value == pytest.approx(rosen(POINT / 3), rel=1e-6)
    assert_allclose(gradient, rosen_der(POINT / 3), rtol=1e-5, strict=True)


def test_hessian_passes_through_a_custom_vjp():
    function, layout = Partial(lambda w, _: cube(w).sum()), FlatLayout.from_pytree(POINT)
    objective = AutodiffObjective(function, None, layout, np.dtype(float))
    assert_array_equal(objective.hessian(POINT), np.diag(6 * POINT))


def test_jacobian_has_a_row_for_each_parameter():
    matrix = np.arange(6.0).reshape(3, 2)
    jacobian = jax.jit(lambda point: compute_jacobian(lambda w: cube(w) @ matrix, point))(POINT)
    assert_array_equal(jacobian, 3 * POINT[:, None] ** 2 * matrix)


def test_elastic_net_matches_algebra():
    value, gradient = NET.value_and_grad(POINT)
    assert value == 7 + (0.5 + 2) + (3 + 2)
    assert_array_equal(gradient, [1, -2 - 6, 2])
    assert_array_equal(NET.hessian(POINT), np.diag([0, 6, 1]))
    assert_array_equal(NET.hessian_vector_product(POINT, DIRECTION), [0, 12, -3])
    assert_array_equal(NET.strengths, [1, 5, 0.5])


def test_sum_adds_values_and_derivatives():
    objective, hessian = (
        SumObjective(build_rosenbrock(), NET),
        rosen_hess(POINT) + np.diag([0, 6, 1]),
    )
    value, gradient = objective.value_and_grad(POINT)
    assert_allclose([value, objective.value(POINT)], rosen(POINT) + 14.5)
    assert_allclose(gradient, rosen_der(POINT) + np.array([1, -8, 2]))
    assert_allclose(objective.hessian(POINT), hessian)
    assert_allclose(objective.hessian_vector_product(POINT, DIRECTION), hessian @ DIRECTION)


@pytest.mark.parametrize(
    ("net", "expected"),
    [(NET, 12), (ElasticNet(NET.l1, np.zeros(3), 7.0), 7), (ElasticNet(NET.l1, np.zeros(3)), 0)],
    ids=["elastic_net", "constant", "lasso"],
)
def test_adding_the_ridge_leaves_out_the_lasso(net, expected):
    total = net.add_ridge_to(build_rosenbrock())
    assert total.value(POINT) == pytest.approx(rosen(POINT) + expected)
