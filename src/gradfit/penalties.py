"""Penalties: functions `penalty(params)` that are added to the loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from gradfit._formatting import format_number
from gradfit._pytree import Params, drop_fixed_leaves, list_leaf_keys
from gradfit._validation.arguments import validate_positive, validate_type

UNPENALIZED_LEAVES = ("intercept", "bias")


@dataclass(frozen=True, repr=False)
class Shrinkage:
    """The penalty l1·Σ|w| + l2·Σw², over every leaf whose name is not in `skip`."""

    l1: float
    l2: float
    skip: tuple[str, ...]
    name: str = field(default="", compare=False)
    """That of `ridge` or `lasso`, if one of them made it, which a strength of 0 would hide."""

    def __call__(self, params: Params) -> jax.Array:
        def penalize_leaf(w: jax.Array) -> jax.Array:
            ridge_term = self.l2 * jnp.sum(jnp.square(w))
            # Unlike jnp.abs, w·sign(w) has gradient 0 at zero.
            return ridge_term + self.l1 * jnp.sum(w * jnp.sign(w)) if self.l1 else ridge_term

        return jnp.asarray(sum(map(penalize_leaf, self.covered(params).values()), start=0.0))

    def covers(self, path: KeyPath) -> bool:
        """Return whether a leaf is penalised. `skip` matches its full name or any key on `path`."""
        return list_leaf_keys(path).isdisjoint(self.skip)

    def covered(self, params: Params) -> dict[KeyPath, jax.Array]:
        """Return the penalised leaves, by path."""
        leaves = jax.tree.leaves_with_path(drop_fixed_leaves(params))
        return {path: leaf for path, leaf in leaves if self.covers(path)}

    def __repr__(self) -> str:
        l1, l2 = format_number(self.l1), format_number(self.l2)
        if self.l1 and self.l2:
            return f"elastic_net({l1}, {l2})"
        return f"lasso({l1})" if self.l1 else f"ridge({l2})"

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle then holds only a public name.
        if self.name:
            return partial(_FACTORIES[self.name], skip=self.skip), (self.l1 + self.l2,)
        return partial(elastic_net, skip=self.skip), (self.l1, self.l2)

    def get_constants(self) -> dict[str, float]:
        """Return its constants by name. A pure lasso or ridge also has a `strength`."""
        has_one = self.name or bool(self.l1) != bool(self.l2)
        return {"l1": self.l1, "l2": self.l2} | ({"strength": self.l1 + self.l2} if has_one else {})

    def replace_constant(self, name: str, value: float) -> Shrinkage:
        """Return the same penalty with another value for one of `get_constants`."""
        if name == "strength":
            return _FACTORIES[self.name or ("lasso" if self.l1 else "ridge")](value, skip=self.skip)
        return elastic_net(**{"l1": self.l1, "l2": self.l2, name: value}, skip=self.skip)


def ridge(strength: float, *, skip: str | Iterable[str] = UNPENALIZED_LEAVES) -> Shrinkage:
    """Make the ridge penalty. With `losses.sse`, `ridge(a)` is scikit-learn's `Ridge(alpha=a)`.

    Args:
        strength: The factor on the penalty, 0 or more.
        skip: The names of the leaves to leave unpenalised.

    Returns:
        The penalty strength·Σw².

    >>> float(ridge(0.5)({"intercept": 10.0, "slope": 3.0}))
    4.5
    """
    strength = validate_positive(strength, "strength", allow_zero=True)
    return replace(elastic_net(0.0, strength, skip=skip), name="ridge")


def lasso(strength: float, *, skip: str | Iterable[str] = UNPENALIZED_LEAVES) -> Shrinkage:
    """Make the lasso penalty. `solve` sets the weakest parameters to exactly zero.

    With `losses.mse` and k outputs, `lasso(2 * a / k)` is scikit-learn's `Lasso(alpha=a)`.

    Args:
        strength: The factor on the penalty, 0 or more.
        skip: The names of the leaves to leave unpenalised.

    Returns:
        The penalty strength·Σ|w|.

    >>> float(lasso(0.5)({"intercept": 10.0, "slope": -3.0}))
    1.5
    """
    strength = validate_positive(strength, "strength", allow_zero=True)
    return replace(elastic_net(strength, 0.0, skip=skip), name="lasso")


def elastic_net(
    l1: float, l2: float, *, skip: str | Iterable[str] = UNPENALIZED_LEAVES
) -> Shrinkage:
    """Make the sum of a lasso and a ridge penalty.

    With `losses.mse` and one output, `elastic_net(2 * a * r, a * (1 - r))` is scikit-learn's
    `ElasticNet(alpha=a, l1_ratio=r)`.

    Args:
        l1: The lasso's strength, 0 or more.
        l2: The ridge's strength, 0 or more.
        skip: The names of the leaves to leave unpenalised.

    Returns:
        The penalty l1·Σ|w| + l2·Σw².
    """
    validate_type(skip, Iterable, "skip", '("intercept", "bias")')
    return Shrinkage(
        validate_positive(l1, "l1", allow_zero=True),
        validate_positive(l2, "l2", allow_zero=True),
        (skip,) if isinstance(skip, str) else tuple(map(str, skip)),
    )


_FACTORIES = {"ridge": ridge, "lasso": lasso}
