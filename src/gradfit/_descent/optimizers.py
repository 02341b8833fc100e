"""Prepare any optax optimiser, and the hand-written one, for the descent loop."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from gradfit._validation.arguments import get_signature, validate_positive
from gradfit.core import sgd as core_sgd

_STEP_ARGUMENT = re.compile("p$|w$|x$|param|theta|weight|grad")


def sgd(learning_rate: float) -> optax.GradientTransformation:
    """Make plain gradient descent, θ ← θ − η ∇L(θ), from the hand-written `sgd_step`.

    For momentum or a schedule, use `optax.sgd`.

    Args:
        learning_rate: The constant step size η, above 0.

    Returns:
        An optax optimiser.
    """
    if callable(learning_rate):
        raise TypeError("sgd takes a constant rate. For a schedule, use optax.sgd(schedule).")
    if not isinstance(learning_rate, Tracer):
        learning_rate = validate_positive(learning_rate, "learning_rate")
    return core_sgd.sgd(learning_rate)


def validate_optimizer(optimizer: object, name: str = "optimizer") -> None:
    if callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None)):
        return
    factory = getattr(optimizer, "__name__", "it")
    parameters = (
        get_signature(optimizer).parameters.values() if inspect.isfunction(optimizer) else ()
    )
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    is_step = len(required) >= 2 and bool(
        _STEP_ARGUMENT.match(required[0]) or required[1].startswith("g")
    )
    if is_step or (not isinstance(optimizer, type) and hasattr(optimizer, "step")):
        raise TypeError(
            f"{name} is one step of an optimiser. Pass make_optimizer(step), where "
            "step(params, grads, state) returns (params, state)."
        )
    if callable(optimizer):
        raise TypeError(f"{name} is a function that makes an optimiser. Call it: {factory}(0.01).")
    raise TypeError(
        f"{name} must be an optax optimiser, such as gf.sgd(0.01) or optax.adam(0.1), "
        f"but it is {optimizer!r}."
    )


def limit_precision(state: optax.OptState, dtype: np.dtype) -> optax.OptState:
    """Give every leaf a strong type, as a loop requires, and none a wider float than `dtype`."""

    def convert_leaf(leaf: jax.typing.ArrayLike) -> jax.Array:
        leaf = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        target = dtype if leaf.dtype == jnp.float64 else leaf.dtype
        return leaf.astype(target) if target != leaf.dtype or jax.typeof(leaf).weak_type else leaf

    return jax.tree.map(convert_leaf, state)
