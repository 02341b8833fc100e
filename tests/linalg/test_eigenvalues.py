"""Eigenpairs from matrix-vector products, on matrices whose spectra are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._linalg.eigenvalues import compute_eigenpairs, compute_largest_eigenvalue


def test_small_matrix_gives_every_eigenpair(rng):
    spectrum, rotation = np.array([-2, 0, 1, 1, 50]), np.linalg.qr(rng.randn(5, 5))[0]
    matrix = rotation * spectrum @ rotation.T
    values, vectors = compute_eigenpairs(matrix.__matmul__, 5)
    assert_allclose(values, spectrum, atol=1e-13)
    assert_allclose(vectors * values @ vectors.T, matrix, atol=1e-13)


@pytest.mark.parametrize(
    "start", [None, np.zeros(500), np.full(500, 1e200)], ids=["none", "zero", "huge"]
)
def test_lanczos_finds_both_ends_within_the_product_limit(start):
    spectrum, operands = np.array([-5, *np.linspace(0, 1, 498), 10]), []

    def multiply_diagonal(vector):
        operands.append(vector)
        return spectrum * vector

    values, vectors = compute_eigenpairs(multiply_diagonal, 500, start, max_products=30)
    assert len(operands) == 30
    assert_allclose(values[[0, -1]], [-5, 10], rtol=1e-13)
    assert_allclose(abs(vectors[[0, -1], [0, -1]]), 1)
    assert_allclose(vectors.T @ vectors, np.eye(30), atol=1e-13)


def test_lanczos_stops_at_an_invariant_subspace():
    spectrum = np.resize([1.0, 4.0, 9.0], 600)
    values, _ = compute_eigenpairs(spectrum.__mul__, 600, start=np.resize([1.0, 0.0, 1.0], 600))
    assert_allclose(values, [1, 9])


@pytest.mark.parametrize("size", [3, 400], ids=["dense", "lanczos"])
def test_nan_product_gives_nan_eigenvalues(size):
    values, _ = compute_eigenpairs(lambda vector: np.nan * vector, size)
    assert values.size
    assert np.isnan(values).all()


@pytest.mark.parametrize("size", [4, 1000], ids=["dense", "lanczos"])
def test_largest_eigenvalue_is_not_the_largest_magnitude(size):
    spectrum = np.array([-100, *np.linspace(0, 1, size - 2), 3])
    assert compute_largest_eigenvalue(spectrum.__mul__, size) == pytest.approx(3, rel=1e-12)
