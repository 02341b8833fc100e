"""Compute residuals and Xᵀr to about 22 digits in float64 arithmetic, for iterative refinement.

Each factor is split into a high part and a small low part. The high parts have so few bits that
their matrix product is exact, and the rounding error of the other products is a millionth the size.

Reference: Ozaki, Ogita, Oishi and Rump (2012), "Error-free transformations of matrix
multiplication by using fast routines of matrix multiplication and its applications".
"""

import numpy as np

from gradfit._linalg.design import Design

HIGH_BITS = 20  # two factors of 20 bits, summed over 2**12 rows, fit in float64's 53
MAX_CONDITION_NUMBER = 2 ** (HIGH_BITS / 3)
"""An error in Xᵀr grows by its square. Above this, one split would leave too few spare digits."""


def compute_accurate_sums(
    design: Design, coefficients: np.ndarray, condition_number: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return Xᵀr and rᵀr for the residuals r of `coefficients`."""
    total, compensation = np.zeros((2, *design.coefficient_shape))
    rtr, k = np.zeros(design.coefficient_shape[1]), design.intercept_count
    multiply = _multiply_split_twice if condition_number > MAX_CONDITION_NUMBER else _multiply_split
    for block in design.iterate_blocks(design.shift):
        x = np.concatenate([block.ones.T, block.features.T]).T
        scales = _compute_power_of_two_bounds(x)
        x = x / scales
        high, low = _split_bits(x, 1.0)

        # The intercept goes first, since it may be far larger than the rest.
        residuals, first_error = _add_exactly(block.targets, -np.dot(block.ones, coefficients[:k]))
        exact, small = _multiply_split(high[:, k:], low[:, k:], (coefficients * scales.T)[k:])
        residuals, second_error = _add_exactly(residuals, -exact)
        residuals, residual_errors = _add_exactly(residuals, first_error + second_error - small)
        weights = 1.0 if block.weights is None else block.weights[:, None]
        weighted = weights * residuals
        rtr += np.sum(weighted * residuals, axis=0)

        *exact_parts, small = multiply(high.T, low.T, weighted)
        for exact in exact_parts:  # these cancel one another, as do the blocks' sums
            total, error = _add_exactly(total, exact * scales.T)
            compensation += error
        compensation += (small + x.T @ (weights * residual_errors)) * scales.T
    return total + compensation, rtr


def _add_exactly(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rounded sum and its exact error: Knuth's two-sum."""
    total = first + second
    added = total - first
    return total, (first - (total - added)) + (second - added)


def _multiply_split(
    high: np.ndarray, low: np.ndarray, right: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (high + low) @ right, as an exact part and a small one."""
    right_high, right_low = _split_bits(right, _compute_power_of_two_bounds(right))
    return high @ right_high, high @ right_low + low @ right


def _multiply_split_twice(
    high: np.ndarray, low: np.ndarray, right: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return (high + low) @ right, as three exact parts and a much smaller one."""
    bounds = _compute_power_of_two_bounds(right)
    right_high, right_low = _split_bits(right, bounds)
    right_middle, right_lowest = _split_bits(right_low, bounds * 2.0**-HIGH_BITS)
    middle, lowest = _split_bits(low, 2.0**-HIGH_BITS)
    small = high @ right_lowest + middle @ right_low + lowest @ right
    return high @ right_high, high @ right_middle, middle @ right_high, small


def _split_bits(values: np.ndarray, bounds: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    # Adding a large number rounds the low bits away, and subtracting it leaves the high ones.
    large = bounds * 1.5 * 2.0 ** (52 - HIGH_BITS)
    high = (values + large) - large
    return high, values - high


def _compute_power_of_two_bounds(values: np.ndarray) -> np.ndarray:
    """Return the power of two just above each column's largest magnitude."""
    return np.ldexp(1.0, np.frexp(np.abs(values).max(axis=0, keepdims=True, initial=0))[1])
