"""The exact answer to least squares: the gradient of ‖Xθ − y‖² is zero where XᵀX θ = Xᵀy.

X is the design matrix: a column of ones for the intercept, then a column for each feature. A
model may have no intercept, or one for each output, so `k` counts the intercepts' columns.
"""

import jax
import jax.numpy as jnp


def solve_least_squares(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return the intercept, then the slopes, for `x` of shape (n, d) and `y` of (n,) or (n, m)."""
    design = jnp.column_stack([jnp.ones(len(x), x.dtype), x])
    coefficients = solve_normal_equations(design.T @ design, design.T @ y.reshape(len(y), -1), k=1)
    return coefficients.reshape(-1, *y.shape[1:])


def solve_normal_equations(xtx: jax.Array, xty: jax.Array, k: int) -> jax.Array:
    """Solve XᵀX θ = Xᵀy, for each column of y. The intercepts come first in θ.

    Forming XᵀX squares the condition number, so first remove the part of it that is due to units:
    centre the features, and scale them to unit norm.
    """
    means, centered_xtx = center_gram_matrix(xtx, k)
    centered_xty = xty[k:] - means.T @ xty[:k]
    norms = jnp.sqrt(centered_xtx.diagonal())[:, None]

    slopes = jnp.linalg.solve(centered_xtx / (norms * norms.T), centered_xty / norms) / norms

    # The fitted line passes through the point of means.
    intercepts = xty[:k] / xtx.diagonal()[:k, None] - means @ slopes
    return jnp.concatenate([intercepts, slopes])


def center_gram_matrix(xtx: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Return the features' means, and XᵀX for the features with those means subtracted."""
    row_counts = xtx.diagonal()[:k, None]
    means = xtx[:k, k:] / row_counts
    return means, xtx[k:, k:] - xtx[k:, :k] @ means
