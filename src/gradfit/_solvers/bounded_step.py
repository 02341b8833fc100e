"""A Newton step that stays within bounds.

A parameter that the gradient presses against its bound is left out of the quadratic model. If the
usual step for the others is feasible it is taken, so bounds that are not reached change nothing.

Reference: Bertsekas (1982), "Projected Newton methods for optimization problems with simple
constraints".
"""

import numpy as np

from gradfit._bounds import Bounds
from gradfit._solvers.active_set import ActiveSetModel
from gradfit._solvers.trust_region import TrustRegionModel


class BoundedModel:
    """Minimises gᵀs + ½sᵀHs + Σ l1·|params + s|, with params + s within the bounds."""

    def __init__(
        self, hessian: np.ndarray, l1: np.ndarray, bounds: Bounds, is_convex: bool
    ) -> None:
        self._hessian, self._l1, self._bounds, self._is_convex = hessian, l1, bounds, is_convex
        self.is_positive_definite = True
        """For the parameters that were free in the last step."""

    def compute_step(
        self, gradient: np.ndarray, params: np.ndarray, radius: float
    ) -> tuple[np.ndarray, bool]:
        """Return the step, and whether it is the undamped one."""
        step, slopes = np.zeros(len(params)), gradient + self._l1 * np.sign(params)
        free = np.flatnonzero(~self._bounds.find_active(params, slopes))
        if not free.size:
            return step, True
        hessian, l1 = self._hessian[np.ix_(free, free)], self._l1[free]
        active_set_arguments = hessian, l1, self._is_convex, self._bounds.select(free)
        model = ActiveSetModel(*active_set_arguments) if l1.any() else TrustRegionModel(hessian)
        self.is_positive_definite = model.is_positive_definite
        step[free], is_undamped = model.compute_step(gradient[free], params[free], radius)
        if not (l1.any() or self._bounds.contains(params + step)):
            model = ActiveSetModel(*active_set_arguments)
            step[free], is_undamped = model.compute_step(gradient[free], params[free], radius)
        return step, is_undamped
