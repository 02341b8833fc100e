"""Minimise a quadratic plus a lasso, with exact zeros, and within any bounds.

Once the signs of the non-zero parameters are known, the lasso is linear and the step is one linear
solve. So guess the signs, solve, and correct the guess. A bound stops a parameter as zero does.

Reference: Lee, Battle, Raina and Ng (2006), "Efficient sparse coding algorithms".
"""

import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._solvers.trust_region import EIGENVALUE_TOLERANCE


class ActiveSetModel:
    """Minimises gᵀs + ½sᵀHs + Σ l1·|params + s|, damped until s is within a radius."""

    def __init__(
        self, hessian: np.ndarray, l1: np.ndarray, is_convex: bool, bounds: Bounds | None = None
    ) -> None:
        self._hessian, self._l1, self._bounds = hessian, l1, bounds or Bounds.make_infinite(len(l1))
        largest = np.abs(hessian.diagonal()).max()
        smallest = 0.0 if is_convex else np.linalg.eigvalsh(hessian)[0]
        self.is_positive_definite = bool(smallest > EIGENVALUE_TOLERANCE * largest)
        self._shift = max(0, -1.01 * smallest)
        self._min_damping = max(1e-12 * largest, 1e-150)  # keeps dependent columns solvable

    def compute_step(
        self, gradient: np.ndarray, params: np.ndarray, radius: float
    ) -> tuple[np.ndarray, bool]:
        """Return the step, and whether it is the undamped one."""
        step = self._search_signs(gradient, params, self._shift + self._min_damping)
        if np.linalg.norm(step) <= radius:
            return step, True
        low, high = self._min_damping, float(np.linalg.norm(np.abs(gradient) + self._l1)) / radius
        while True:  # the step is too long at the low damping, and short enough at the high one
            damping = np.sqrt(low) * np.sqrt(high) if high > 1.1 * low else high
            step = self._search_signs(gradient, params, self._shift + damping)
            if damping == high or 0.7 * radius < (length := np.linalg.norm(step)) <= radius:
                return step, False
            low, high = (damping, high) if length > radius else (low, damping)

    def _search_signs(self, gradient: np.ndarray, params: np.ndarray, damping: float) -> np.ndarray:
        hessian, l1 = self._hessian, self._l1

        def compute_gradient(w: np.ndarray) -> np.ndarray:
            changed = np.flatnonzero(w != params)
            return gradient + (w - params)[changed] @ hessian[changed] + damping * (w - params)

        def compute_value(w: np.ndarray) -> float:
            quadratic = (gradient + compute_gradient(w)) @ (w - params) / 2
            return float(quadratic + l1 @ (np.abs(w) - np.abs(params)))

        def find_free(w: np.ndarray) -> np.ndarray:
            return ~((w == 0) & has_kink | self._bounds.find_touched(w))

        (lower, upper), has_kink = self._bounds, l1 > 0
        w, signs, is_free, lowest_value = params.copy(), np.sign(params), find_free(params), np.inf
        for _ in range(100 + 20 * len(w)):
            free = np.flatnonzero(is_free)
            block = hessian[np.ix_(free, free)] + damping * np.eye(len(free))
            target = w.copy()
            target[free] -= np.linalg.solve(block, (compute_gradient(w) + l1 * signs)[free])
            stopped = self._bounds.project(np.where((target * signs < 0) & has_kink, 0, target))
            is_stopped = stopped != target
            if (has_wrong_direction := is_stopped & (stopped == w)).any():
                is_free[has_wrong_direction] = False
                continue
            if is_stopped.any():
                # End where the first parameter stops, or stop them all if that is lower.
                fractions = np.divide(
                    stopped - w, target - w, out=np.full(len(w), np.inf), where=is_stopped
                )
                shortened = self._bounds.project(w + fractions.min() * (target - w))
                at_first = np.where(fractions == fractions.min(), stopped, shortened)
                w = min(at_first, stopped, key=compute_value)
                signs, is_free = np.sign(w), find_free(w)
                continue
            w, signs, is_free = target, np.sign(target), find_free(target)
            slopes = compute_gradient(w) + l1 * signs
            can_descend = ~is_free & np.where(slopes < 0, w < upper, w > lower)
            margins = np.abs(slopes) - l1 * (w == 0) * (1 + 100 * FLOAT64_EPSILON)
            violations = np.where(can_descend, margins, 0)
            if violations.max() <= 0 or not (value := compute_value(w)) < lowest_value:
                break
            lowest_value, worst = value, np.argsort(-violations)[: 1 + len(free) // 4]
            released = worst[violations[worst] > 0]
            is_free[released] = True
            signs[released] = np.where(w == 0, -np.sign(slopes), signs)[released]
        return w - params
