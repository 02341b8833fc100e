"""A trust-region step meets the optimality conditions of Moré and Sorensen."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._solvers.trust_region import TrustRegionModel


def build_hessian(spectrum, rng):
    rotation = np.linalg.qr(rng.randn(len(spectrum), len(spectrum)))[0]
    return rotation * spectrum @ rotation.T


def compute_step(hessian, gradient, radius):
    return TrustRegionModel(hessian).compute_step(gradient, np.zeros(len(gradient)), radius)


def test_step_within_the_radius_is_the_newton_step(rng):
    hessian, gradient = build_hessian([1, 2, 30], rng), rng.randn(3)
    step, is_undamped = compute_step(hessian, gradient, 100.0)
    assert is_undamped
    assert_allclose(step, -np.linalg.solve(hessian, gradient), rtol=1e-12)


@pytest.mark.parametrize("radius", [1e-8, 0.05])
@pytest.mark.parametrize(
    "spectrum",
    [[1, 2, 5], [1e-8, 1, 1e4], [0, 0, 1], [-3, 1, 2], [0, 0, 0]],
    ids=["definite", "ill_conditioned", "singular", "indefinite", "zero"],
)
def test_step_on_the_boundary_solves_the_damped_system(spectrum, radius, rng):
    hessian, gradient = build_hessian(spectrum, rng), rng.randn(3)
    step, is_undamped = compute_step(hessian, gradient, radius)
    assert not is_undamped
    assert 0.999 * radius < np.linalg.norm(step) <= 1.05 * radius
    damping = -(hessian @ step + gradient) @ step / (step @ step)
    assert damping > max(0, -spectrum[0])
    assert_allclose(hessian @ step + damping * step, -gradient, rtol=1e-9)


def test_step_follows_negative_curvature_orthogonal_to_the_gradient():
    # The damping is 1, so the second component is -3 / (2 + 1), and the first fills the radius.
    step, is_undamped = compute_step(np.diag([-1.0, 2.0]), np.array([0.0, 3.0]), 2.0)
    assert not is_undamped
    assert_allclose([abs(step[0]), step[1]], [np.sqrt(3), -1])


def test_step_has_no_component_along_a_flat_direction():
    step, is_undamped = compute_step(np.diag([0.0, 2.0]), np.array([0.0, 3.0]), 10.0)
    assert is_undamped
    assert_allclose(step, [0, -1.5])


@pytest.mark.parametrize(("smallest", "expected"), [(1e-6, True), (1e-13, False), (-1e-6, False)])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_definiteness_is_relative_to_the_largest_eigenvalue(smallest, expected, scale):
    assert TrustRegionModel(scale * np.diag([smallest, 1])).is_positive_definite == expected
