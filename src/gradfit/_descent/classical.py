"""Two classical methods, as optax optimisers that use more than the gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from gradfit._pytree import Params
from gradfit._validation.arguments import validate_positive

type _Update = tuple[Params, optax.OptState]


def newton(damping: float = 0.0) -> optax.GradientTransformationExtraArgs:
    """Make Newton's method, θ ← θ − (H + λI)⁻¹ ∇L(θ), which solves a quadratic in one step.

    It takes the whole step, so far from the optimum it may overshoot, or climb to a saddle.

    Args:
        damping: λ, 0 or more. A large one gives gradient descent with the rate 1 / λ.

    Returns:
        An optimiser for `fit` and `compare`.

    >>> import gradfit as gf
    >>> gf.fit(gf.Problem(*gf.datasets.line()), newton(), steps=1).status
    'converged'
    """
    damping = validate_positive(damping, "damping", allow_zero=True)

    def update(
        updates: Params,
        state: optax.OptState,
        params: Params | None = None,
        *,
        value_fn: Callable[..., jax.Array],
        **_: object,
    ) -> _Update:
        vector, unravel = ravel_pytree(params)
        hessian = jax.jacrev(jax.grad(lambda vector: value_fn(unravel(vector))))(vector)
        damped = hessian + damping * jnp.eye(len(vector), dtype=vector.dtype)
        return unravel(-jnp.linalg.solve(damped, ravel_pytree(updates)[0])), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)  # pyright: ignore[reportArgumentType]


def proximal_gradient(learning_rate: float) -> optax.GradientTransformationExtraArgs:
    """Make the proximal gradient method (ISTA), which gives a lasso's exact zeros.

    It takes a gradient step on the smooth part, z = θ − η ∇L(θ), and then moves each parameter
    towards zero by ηλ, stopping there: θ ← sign(z) max(abs(z) − ηλ, 0). The penalty gives λ.
    See Beck and Teboulle (2009), "A fast iterative shrinkage-thresholding algorithm".

    Args:
        learning_rate: The step size η, above 0.

    Returns:
        An optimiser for `fit` and `compare`.

    >>> import gradfit as gf
    >>> problem = gf.Problem(*gf.datasets.stackloss(), penalty=gf.penalties.lasso(30))
    >>> gf.fit(problem, proximal_gradient(0.2), standardize=True).params["slope"][1:].tolist()
    [0.0, 0.0]
    """
    rate = validate_positive(learning_rate, "learning_rate")

    def compute_change(value: jax.Array, grad: jax.Array, l1: jax.Array) -> jax.Array:
        moved = value - rate * grad
        return jnp.sign(moved) * jnp.maximum(jnp.abs(moved) - rate * l1, 0) - value

    def update(
        updates: Params,
        state: optax.OptState,
        params: Params | None = None,
        *,
        l1: Params,
        **_: object,
    ) -> _Update:
        return jax.tree.map(compute_change, params, updates, l1), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)  # pyright: ignore[reportArgumentType]
