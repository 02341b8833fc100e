"""A change of coordinates preserves predictions and directional derivatives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradfit._linalg.affine_transform import AffineTransform

ORDER, SHIFT, SCALE = np.array([2, 0, 1]), np.array([[10.0, -3.0]]), np.array([1.0, 4.0, 0.5])
MATRIX = np.array([[2.0, 1, 0], [0, 1, 3], [1, 0, 1]])
TRANSFORMS = {
    "order": AffineTransform(ORDER),
    "shift": AffineTransform(shift=SHIFT),
    "scale": AffineTransform.from_scale(SCALE),
    "all_steps": AffineTransform(ORDER, SHIFT, MATRIX, np.linalg.inv(MATRIX)),
}


def test_coordinates_give_the_same_predictions_on_standardized_features(rng):
    x, params = rng.randn(6, 2), np.array([1.5, -2.0, 7.0])  # the intercept is last
    transform = AffineTransform(ORDER, SHIFT, SCALE, 1 / SCALE)
    standardized = np.column_stack([np.ones(6), (x - SHIFT) / SCALE[1:]])
    assert_allclose(standardized @ transform.transform(params), x @ params[:2] + 7)
    assert_allclose(transform.transform_gradient(np.column_stack([x, np.ones(6)])), standardized)


def test_each_output_has_its_own_intercept(rng):
    x, table = rng.randn(6, 2), rng.randn(3, 4)
    coordinates = AffineTransform(ORDER, SHIFT).transform(table.ravel()).reshape(3, 4)
    assert_allclose(coordinates[0] + (x - SHIFT) @ coordinates[1:], table[2] + x @ table[:2])


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_inverses_restore_a_batch(transform, rng):
    vectors = rng.randn(2, 5, 3)
    assert_allclose(transform.inverse_transform(transform.transform(vectors)), vectors)
    gradients = transform.transform_gradient(vectors)
    assert_allclose(transform.inverse_transform_gradient(gradients), vectors)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_directional_derivatives_are_preserved(transform, rng):
    gradients, steps = rng.randn(2, 3, 3)
    products = transform.transform_gradient(gradients) @ transform.transform(steps).T
    assert_allclose(products, gradients @ steps.T)


def test_transform_is_a_pytree_that_runs_under_jit():
    coordinates = jax.jit(AffineTransform.transform)(TRANSFORMS["all_steps"], np.array([1.0, 2, 3]))
    assert_array_equal(coordinates, MATRIX @ [3 + 10 - 6, 1, 2])


def test_transform_without_a_shift_or_a_matrix_is_the_identity():
    assert AffineTransform().is_identity
    assert not TRANSFORMS["shift"].is_identity
    assert not TRANSFORMS["scale"].is_identity
