"""Minimise a quadratic, gᵀs + ½sᵀHs, among the steps s that are no longer than a radius.

Reference: Moré and Sorensen (1983), "Computing a trust region step".
"""

import numpy as np

from gradfit._dtypes import FLOAT64_EPSILON

EIGENVALUE_TOLERANCE = FLOAT64_EPSILON**0.6
"""Relative to the largest eigenvalue, one within this of zero has no reliable sign."""


class TrustRegionModel:
    """The step is −(H + μI)⁻¹g, with the least damping μ that keeps it within the radius."""

    def __init__(self, hessian: np.ndarray) -> None:
        values, self._vectors = np.linalg.eigh(hessian)
        largest = np.abs(values).max()
        self.is_positive_definite = bool(values[0] > EIGENVALUE_TOLERANCE * largest)
        self._is_indefinite = values[0] < -EIGENVALUE_TOLERANCE * largest
        floor = max(4 * FLOAT64_EPSILON * largest, 1e-150)
        self._values = np.maximum(values - values[0] if self._is_indefinite else values, floor)

    def compute_step(
        self, gradient: np.ndarray, params: np.ndarray, radius: float
    ) -> tuple[np.ndarray, bool]:
        """Return the step, and whether it is the undamped one. It does not depend on `params`."""
        components = gradient @ self._vectors
        damping = max(0, np.max(np.abs(components) / radius - self._values))
        step = -components / (self._values + damping)
        for _ in range(50):
            if not (length := np.linalg.norm(step)) > 1.05 * radius:
                break
            # 1 / length is nearly linear in the damping, so Newton's method converges quickly.
            derivative = np.sum((step / length) ** 2 / (self._values + damping))
            damping += (length / radius - 1) / derivative
            step = -components / (self._values + damping)
        if self._is_indefinite:  # the gradient may be orthogonal to the negative curvature
            remaining = max(step[0] ** 2, radius**2 - step[1:] @ step[1:])
            step[0] = np.copysign(np.sqrt(remaining), step[0])
        return self._vectors @ step, damping == 0 and not self._is_indefinite
