"""Identify plain or momentum descent from its updates, since optax hides settings in closures."""

from typing import NamedTuple

import jax
import numpy as np
import optax

from gradfit._descent.side_effects import get_repeatable
from gradfit._dtypes import is_close


class MomentumRule(NamedTuple):
    """Gradient descent at a constant rate, with a momentum that may be zero."""

    rate: float
    momentum: float
    nesterov: bool

    def compute_max_stable_rate(self, largest_eigenvalue: float) -> float:
        """Return the rate above which the error grows along the direction of most curvature."""
        lookahead = 1 + 2 * self.momentum if self.nesterov else 1
        curvature = lookahead * largest_eigenvalue
        return 2 * (1 + self.momentum) / curvature if curvature else np.inf

    def compute_contraction(self, eigenvalue: float) -> float:
        """Return the asymptotic factor on the error per step, along this eigenvector."""
        step = self.rate * eigenvalue
        carried = self.momentum * (1 - step) if self.nesterov else self.momentum
        return float(np.abs(np.roots([1, -(1 - step + carried), carried])).max())

    def compute_updates(self, grads: np.ndarray) -> np.ndarray:
        velocity, directions = 0 * grads[0], []
        for grad in grads:
            velocity = self.momentum * velocity + grad
            directions.append(grad + self.momentum * velocity if self.nesterov else velocity)
        return -self.rate * np.array(directions)


def identify_momentum_rule(optimizer: optax.GradientTransformation | None) -> MomentumRule | None:
    """Return the rule that reproduces the optimiser's updates on seeded gradients, if one does."""
    if (optimizer := get_repeatable(optimizer)) is None:
        return None
    grads = np.random.RandomState(0).standard_normal((8, 3))
    grads *= [1, 1e-8, 1e8]  # clipping and normalising show at the extremes
    grads[:3, 0] = [1, 0, 0]  # the impulse response gives the settings
    params, updates = np.ones(3), np.empty_like(grads)
    try:
        state = optimizer.init(params)
        if any(np.shape(leaf) != params.shape for leaf in jax.tree.leaves(state)):
            return None  # it counts steps, so it may follow a schedule
        for step, grad in enumerate(grads):
            update, state = optimizer.update(grad.copy(), jax.device_get(state), params.copy())
            updates[step] = np.asarray(update)
    except Exception:
        return None  # it needs the objective, or the problem's own pytree
    first, second, third = map(float, -updates[:3, 0])
    momentum = third / second if second else 0.0
    if not (first and 0 <= momentum < 1):
        return None
    for rule in (
        MomentumRule(first, momentum, False),
        MomentumRule(first / (1 + momentum), momentum, True),
    ):
        if all(map(is_close, updates.T, rule.compute_updates(grads).T, strict=True)):
            return rule
    return None
