"""The step of gradient descent, written by hand."""

import jax
import optax


def sgd_step[T](params: T, grads: T, learning_rate: float) -> T:
    """Take one step of gradient descent: θ ← θ − η ∇L(θ), for every leaf of the pytree.

    Args:
        params: The parameters θ.
        grads: The gradient ∇L(θ), a pytree of the same structure.
        learning_rate: The step size η.

    Returns:
        The new parameters.

    >>> sgd_step({"slope": 1.0}, {"slope": 4.0}, learning_rate=0.125)
    {'slope': 0.5}
    """
    return jax.tree.map(lambda value, grad: value - learning_rate * grad, params, grads)


def sgd(learning_rate: float) -> optax.GradientTransformation:
    """Wrap `sgd_step` as an optax optimiser, so that one loop runs both kinds."""

    def compute_updates(grads: optax.Updates, params: optax.Params | None) -> optax.Updates:
        # optax expects the change in the parameters, which is a step taken from zero.
        return sgd_step(jax.tree.map(lambda _: 0, grads), grads, learning_rate)

    return optax.stateless(compute_updates)
