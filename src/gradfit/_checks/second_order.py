"""A function's derivative along a fixed direction v. Its gradient is the Hessian times v."""

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._checks.functions import CheckedFunction
from gradfit._pytree import Params


def make_slope_function(base: CheckedFunction, direction: np.ndarray) -> CheckedFunction:
    if not base.has_autodiff:
        return _NumericalSlope(base, direction)

    def compute_slope(params: Params, *_args: object, **_kwargs: object) -> jax.Array:
        leaves = jax.tree.leaves(base.parameters.select_fitted(params))
        grads = jax.grad(lambda leaves: base.call_on_leaves(*leaves))(leaves)
        return sum(map(jnp.vdot, grads, base.split(direction), strict=True), start=jnp.zeros(()))

    slope = CheckedFunction(compute_slope, base.parameters.init, base.arguments)
    slope.base, slope.dtypes = base, slope.dtypes | base.dtypes
    return slope


class _NumericalSlope(CheckedFunction):
    """Its own step shrinks with the outer one, so that one extrapolation covers both errors."""

    order = 2

    def __init__(self, base: CheckedFunction, direction: np.ndarray) -> None:
        vars(self).update(vars(base), base=base)
        self._direction = direction

    def value(self, vector: np.ndarray) -> float:
        return self.value_for_step(vector, self.epsilon ** (1 / 3))

    def value_for_step(self, vector: np.ndarray, step: float) -> float:
        # An irrational ratio keeps the two steps from cancelling.
        offset = 0.618 * step * self._direction
        ahead, behind = self.base.value(vector + offset), self.base.value(vector - offset)
        return (ahead - behind) / (2 * 0.618 * step)
