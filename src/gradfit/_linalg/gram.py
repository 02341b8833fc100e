"""Accumulate XᵀX block by block, and solve the normal equations."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, cast

import jax
import numpy as np

from gradfit._dtypes import get_epsilon
from gradfit._linalg import device_passes
from gradfit._linalg.design import BLOCK_ROWS, Block, Design
from gradfit._threads import limit_blas_threads, map_row_ranges
from gradfit._tracing.traced_function import compile_function
from gradfit.core.normal_equations import center_gram_matrix, solve_normal_equations

MIN_BLOCK_VALUES = 2**17
"""In a smaller block, threads would mostly wait for the interpreter."""


class GramSums(NamedTuple):
    """XᵀX, and Xᵀr and rᵀr for the residuals r of some coefficients."""

    xtx: np.ndarray
    xtr: np.ndarray
    rtr: np.ndarray


@dataclass(frozen=True)
class GramFactors:
    """XᵀX, of full rank and conditioned well enough to be solved as it is."""

    xtx: np.ndarray
    intercept_count: int
    condition_number: float
    relative_error: float
    """A bound on the relative error of a solution."""

    dependent_columns = ()

    @property
    def rank(self) -> int:
        return len(self.xtx)

    @property
    def column_norms(self) -> np.ndarray:
        return np.sqrt(self.xtx.diagonal())

    def compute_root(self) -> np.ndarray:
        return np.linalg.cholesky(self.xtx, upper=True)

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        return self.xtx @ coefficients

    def solve(self, xtr: np.ndarray) -> np.ndarray:
        norms = self.column_norms[:, None]  # scaling keeps the sums within float32's range
        solve = compile_function(solve_normal_equations, self.xtx, xtr, static_argnames="k")
        with limit_blas_threads() if len(norms) > 16 else nullcontext():
            scaled = solve(self.xtx / norms / norms.T, xtr / norms, self.intercept_count)
            return np.asarray(scaled) / norms


def accumulate_sums(design: Design, shift: np.ndarray, coefficients: np.ndarray | None) -> GramSums:
    """Make one pass over the rows, in NumPy: moving them to JAX would cost more than the sums.

    Without `coefficients` only XᵀX is computed, and the weights may be negative.
    """
    k, size = design.intercept_count, len(design.order)
    sum_blocks, parts = partial(_sum_blocks, design, coefficients), []
    if not design.is_resident:
        max_rows = max(BLOCK_ROWS, MIN_BLOCK_VALUES // size)
        parts = map_row_ranges(
            lambda rows: sum_blocks(design.iterate_row_blocks(shift, rows, max_rows)),
            design.row_count,
            size,
        )
    if not parts or design.ridge.any():
        parts.append(sum_blocks(design.iterate_ridge_blocks()))
    inner, cross, outer = (reduce(np.add, terms) for terms in zip(*parts, strict=True))
    xtx = np.vstack([np.hstack([outer[:k, :k], cross[:k]]), np.hstack([cross[:k].T, inner])])
    xtr, rtr = np.vstack([outer[:k, k:], cross[k:].T]), outer.diagonal()[k:]
    if design.is_resident and coefficients is not None:
        sums = device_passes.compute_cross_products(design, shift, coefficients)
        return GramSums(
            xtx + sums[:size, :size], xtr + sums[:size, size:], rtr + sums.diagonal()[size:]
        )
    return GramSums(xtx, xtr, rtr)


def _sum_blocks(
    design: Design, coefficients: np.ndarray | None, blocks: Iterable[Block]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return xᵀx, sᵀx and sᵀs, where s holds the intercepts' columns and the residuals."""
    feature_count = len(design.ridge)
    side_count = design.intercept_count + (0 if coefficients is None else coefficients.shape[1])
    inner, cross = np.zeros((feature_count, feature_count)), np.zeros((side_count, feature_count))
    outer = np.zeros((side_count, side_count))
    for block in blocks:  # `@` would hold the GIL, since its results are small
        x, sides, weights = block.features, block.ones.T, block.weights
        if coefficients is not None:
            sides = np.concatenate([sides, block.compute_residuals(coefficients).T])
        weighted_sides = sides.copy() if weights is None else sides * weights
        cross += np.dot(weighted_sides, x)
        outer += np.dot(weighted_sides, sides.T)
        if weights is None:
            inner += np.dot(x.T, x)
        else:  # a product with its own transpose takes half the time of a general one
            scaled = x * np.sqrt(np.abs(weights))[:, None]
            inner += np.dot(scaled.T, scaled)
            if (is_negative := weights < 0).any():
                scaled = scaled[is_negative]
                inner -= 2 * (scaled.T @ scaled)
    return inner, cross, outer


def estimate_coefficients(design: Design) -> np.ndarray:
    """Fit a sample of the rows, so that the full pass has to find only a small correction.

    The rounding error of the normal equations is proportional to what they solve for. So one pass
    then has the accuracy of a solution and a step of refinement.
    """
    zeros, sample_size = np.zeros(design.coefficient_shape), max(1024, 3 * len(design.order))
    if design.row_count < 4 * sample_size:
        return zeros
    xtx, xty, _ = accumulate_sums(design.sample_rows(sample_size), design.shift, zeros)
    damped = xtx + np.diag(1e-12 * xtx.diagonal() + (xtx.diagonal() == 0))  # it may be singular
    return np.linalg.solve(damped, xty) if _is_in_range(damped) else zeros


def factorize(design: Design, xtx: np.ndarray) -> GramFactors | None:
    """Return None where the normal equations would lose half the digits, or may be singular."""
    k = design.intercept_count
    if not _is_in_range(xtx):
        return None
    means, centered = map(np.asarray, center_gram_matrix(cast("jax.Array", xtx), k))
    if not np.all(centered.diagonal() > 0):
        return None
    norms = np.sqrt(centered.diagonal())
    eigenvalues = np.linalg.eigvalsh(centered / norms / norms[:, None]) if len(norms) else [1.0]
    smallest, largest = eigenvalues[0], eigenvalues[-1]
    if smallest <= 0:
        return None

    # Centring after summing loses digits too, where a column's mean is larger than its spread.
    cancellation = np.max(xtx.diagonal()[k:] / centered.diagonal(), initial=1)
    relative_error = get_epsilon() * max(largest, cancellation) / smallest
    offsets = np.sqrt(xtx.diagonal()[:k] @ ((means + design.shift) / norms) ** 2)
    input_error = np.max(design.feature_epsilons * np.hypot(1, offsets), initial=0)
    if relative_error > get_epsilon() ** 0.5 or np.sqrt(smallest) < 2 * input_error:
        return None
    return GramFactors(xtx, k, float(np.sqrt(largest / smallest)), float(relative_error))


def _is_in_range(xtx: np.ndarray) -> bool:
    """Return whether squaring has neither overflowed nor underflowed."""
    return bool(np.all((xtx.diagonal() > 1e-250) & (xtx.diagonal() < 1e250)))
