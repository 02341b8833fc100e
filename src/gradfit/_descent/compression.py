"""Descend on a few rows that have the same objective as all of them.

A square root of XᵀX is a least-squares problem with one row for each parameter. Its objective is
the original one, so `jax.grad` follows the same path, at a cost that does not grow with the data.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._descent.standardization import get_transform
from gradfit._dtypes import get_matmul_precision
from gradfit._linalg.svd import WideFactors
from gradfit._pytree import Params
from gradfit._solvers import structure
from gradfit._solvers.least_squares import get_certified_quadratic, get_quadratic
from gradfit._traced_problem import TracedProblem

MIN_COMPRESSED_VALUES = 20_000
"""A design matrix smaller than this, as in the course, is always descended as it is."""


class CompressedRows(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    minimum: np.ndarray


def compute_compressed_objective(params: Params, rows: CompressedRows) -> jax.Array:
    vector = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])
    coefficients = vector.reshape(rows.x.shape[1], -1)
    predictions = jnp.matmul(rows.x, coefficients, precision=get_matmul_precision())
    return jnp.sum((predictions - rows.y) ** 2) + rows.minimum


def should_compress(traced: TracedProblem, pass_count: int) -> bool:
    """Return whether compressing would cost less than `pass_count` passes over the rows."""
    row_count, size = len(traced.data.x), traced.layout.size
    if structure.uses_features_as_design(traced):
        column_count = size // traced.layout.sizes[0]
        transfer_cost = 3 * (row_count > 10**4)  # copying many rows to JAX costs a few passes
        is_large = (
            row_count > 4 * column_count and row_count * column_count >= MIN_COMPRESSED_VALUES
        )
        return is_large and pass_count + transfer_cost > 2 + column_count / 20
    # Another model's Jacobian must first be compiled, and is held whole.
    values = size * traced.target_count
    is_large = row_count > 4 * size and MIN_COMPRESSED_VALUES <= values < 2**26
    return is_large and pass_count > 100 + size and values * pass_count > 1e8


def compress_for_descent(traced: TracedProblem, standardize: bool) -> CompressedRows | None:
    """Return None unless this is least squares, conditioned well enough for an accurate root."""
    return compress_rows(traced, standardize) if get_certified_quadratic(traced) else None


def compress_rows(traced: TracedProblem, standardize: bool) -> CompressedRows | None:
    """Return the root's rows in a run's coordinates, for any least-squares problem."""
    quadratic = get_quadratic(traced)
    if quadratic is None or isinstance(quadratic.factors, WideFactors):
        return None
    if structure.has_custom_derivative(traced):  # descent must follow the user's own gradient
        return None
    transform = get_transform(traced, standardize)
    assert quadratic.transform.shift is not None
    if transform.shift is not None and quadratic.transform.shift.shape != transform.shift.shape:
        return None
    x, y = quadratic.compress_rows(0.0 if transform.shift is None else transform.shift)
    if transform.matrix is not None:
        x = x / transform.matrix.reshape(x.shape[1], -1)[:, 0]
    return CompressedRows(x, y, np.array(quadratic.minimum))
