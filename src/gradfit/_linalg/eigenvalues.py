"""Eigenvalues of a Hessian that is known only through its products with vectors."""

from collections.abc import Callable

import numpy as np

type LinearOperator = Callable[[np.ndarray], np.ndarray]

MAX_DENSE_SIZE = 300


def compute_eigenpairs(
    product: LinearOperator,
    size: int,
    start: np.ndarray | None = None,
    max_products: int = MAX_DENSE_SIZE,
) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues, ascending, and eigenvectors in columns. NaN if a product is not finite.

    Up to a size of `max_products`, all of them. Beyond, Lanczos estimates from `start`, which
    converge at the two ends of the spectrum first.
    """
    if size <= max_products:
        basis = np.eye(size)
        images = np.array([product(vector) for vector in basis])
    else:
        if start is None or not start.any():
            start = np.random.default_rng(0).standard_normal(size)
        dimension = min(max_products, max(20, 2**24 // size))  # at most 256 MB in all
        basis, images = _build_krylov_basis(product, start, dimension)
    projected = images @ basis.T
    if not np.isfinite(projected).all():
        return np.full(len(basis), np.nan), basis.T
    values, vectors = np.linalg.eigh(projected / 2 + projected.T / 2)
    return values, basis.T @ vectors


def compute_largest_eigenvalue(product: LinearOperator, size: int) -> float:
    """Return the largest eigenvalue, which sets the largest stable learning rate."""
    return float(compute_eigenpairs(product, size, max_products=80)[0][-1])


def _build_krylov_basis(
    product: LinearOperator, start: np.ndarray, dimension: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal rows that span start, H start, H² start, ..., and H times each."""
    basis, images = np.empty((2, dimension, len(start)))
    vector = start / np.abs(start).max()
    for k in range(dimension):
        basis[k] = vector / np.linalg.norm(vector)
        vector = images[k] = product(basis[k])
        for _ in range(2):  # the second orthogonalisation removes the rounding of the first
            vector = vector - (basis[: k + 1] @ vector) @ basis[: k + 1]
        if not np.linalg.norm(vector) > 1e-12 * np.linalg.norm(images[k]):
            return basis[: k + 1], images[: k + 1]
    return basis, images
