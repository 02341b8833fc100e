"""Turn a learner's step function into an optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from gradfit._pytree import Params, copy_numpy_leaves
from gradfit._validation.arguments import validate_function


def make_optimizer(
    step: Callable[..., Any], init_state: Callable[..., Any] | None = None
) -> optax.GradientTransformation:
    """Make an optimiser for `fit`, `compare` and `check_optimizer` from one step of it.

    A step that is a pure JAX function is compiled. One that uses NumPy, Python branches, in-place
    edits or variables of its own is called at every step, with copies as NumPy arrays.

    Args:
        step: A function `step(params, grads, state)` that returns `(params, state)`.
        init_state: A function of the parameters that returns the first state. Without one, the
            first state is None.

    Returns:
        An optax optimiser.

    >>> import gradfit as gf
    >>> def step(params, grads, state):
    ...     return {name: params[name] - 0.25 * grads[name] for name in params}, state
    >>> problem = gf.Problem(*gf.datasets.line())
    >>> gf.fit(problem, make_optimizer(step), steps=50, standardize=True).status
    'converged'
    """
    validate_function(step, "step", "step(params, grads, state)", 3)
    if init_state is not None:
        validate_function(init_state, "init_state", "init_state(params)", 1)

    def init(params: Params) -> optax.OptState:
        return init_state and init_state(copy_numpy_leaves(params))  # pyright: ignore[reportReturnType]

    def update(
        updates: Params, state: optax.OptState, params: Params | None = None
    ) -> tuple[Params, optax.OptState]:
        result = step(copy_numpy_leaves(params), copy_numpy_leaves(updates), state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"step must return (params, state), but it returned a {type(result).__name__}. "
                "If it keeps no state, end with: return params, state."
            )
        return subtract_params(result[0], params, "step"), result[1]

    return optax.GradientTransformation(init, update)


def subtract_params(new: Any, old: Any, subject: str) -> Params:
    """Return the change that optax expects. A list may stand for a tuple."""
    (leaves, structure), new_leaves = jax.tree.flatten(old), jax.tree.leaves(new)
    has_same_keys = not isinstance(old, dict) or (
        isinstance(new, dict) and new.keys() == old.keys()
    )
    if not has_same_keys or list(map(np.shape, new_leaves)) != list(map(np.shape, leaves)):
        raise ValueError(
            f"{subject} must return (params, state), with params of the shapes "
            f"{jax.tree.map(np.shape, old)}, but they have {jax.tree.map(np.shape, new)}."
        )
    return structure.unflatten(a - b for a, b in zip(new_leaves, leaves, strict=True))
