"""Models: pure functions `model(params, x)` from parameters and rows to predictions."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gradfit._dtypes import get_matmul_precision
from gradfit._validation.arguments import validate_integer


def linear(params: Mapping[str, ArrayLike], x: ArrayLike) -> jax.Array:
    """Predict with a linear model, for one feature or many, and one output or many.

    Args:
        params: `slope`, of shape `x.shape[1:] + y.shape[1:]`, and `intercept`, of `y.shape[1:]`.
        x: The features, rows first.

    Returns:
        `intercept + x @ slope`.

    >>> linear({"intercept": 1.0, "slope": 2.0}, [0.0, 1.0, 2.0]).tolist()
    [1.0, 3.0, 5.0]
    """
    x, slope = jnp.asarray(x), jnp.asarray(params["slope"])
    product = jnp.tensordot(x, slope, x.ndim - 1, precision=get_matmul_precision())
    return product + jnp.broadcast_to(jnp.asarray(params["intercept"]), product.shape)


def linear_init(x: ArrayLike, y: ArrayLike) -> dict[str, np.ndarray]:
    """Make the default initial parameters of `linear`.

    Args:
        x: The features. Only their shape is used.
        y: The targets. Only their shape is used.

    Returns:
        Zeros for `intercept` and `slope`.
    """
    feature_shape, output_shape = np.shape(x)[1:], np.shape(y)[1:]
    return {"intercept": np.zeros(output_shape), "slope": np.zeros(feature_shape + output_shape)}


def polynomial(params: Mapping[str, ArrayLike], x: ArrayLike) -> jax.Array:
    """Predict with a polynomial. It is linear in its parameters, so `normal_equation` fits it.

    Args:
        params: `intercept`, and `coefficients` from the first power up.
        x: One feature, of shape `(n,)` or `(n, 1)`.

    Returns:
        `intercept + coefficients[0]·x + coefficients[1]·x² + ...`, by Horner's rule.

    >>> polynomial({"intercept": 1.0, "coefficients": [0.0, 2.0]}, [0.0, 1.0, 2.0]).tolist()
    [1.0, 3.0, 9.0]
    """
    x, total = jnp.asarray(x), 0.0
    if x.shape[1:] not in ((), (1,)):
        raise ValueError(f"polynomial takes one feature, but x has shape {x.shape}. Pass x[:, 0].")
    for coefficient in reversed(list(jnp.asarray(params["coefficients"]))):
        total = (total + coefficient) * x
    return jnp.ravel(total + jnp.asarray(params["intercept"]))


def polynomial_init(degree: int) -> dict[str, np.ndarray]:
    """Make initial parameters for `polynomial`.

    Args:
        degree: The highest power, 1 or more.

    Returns:
        Zeros for `intercept` and `coefficients`.
    """
    degree = validate_integer(degree, "degree", minimum=1)
    return {"intercept": np.zeros(()), "coefficients": np.zeros(degree)}


def mlp(
    params: Sequence[Mapping[str, jax.typing.ArrayLike]],
    x: ArrayLike,
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
) -> jax.Array:
    """Predict with a multilayer perceptron: h ← activation(h) @ weight + bias, for each layer.

    Args:
        params: A list of layers, each with a `weight` and a `bias`.
        x: The features, rows first. The first layer takes them without an activation.
        activation: Applied between layers. To change it, use
            `functools.partial(mlp, activation=jax.nn.relu)`.

    Returns:
        The last layer's output.
    """
    x = jnp.asarray(x)
    values, precision = x.reshape(len(x), -1), get_matmul_precision()
    for depth, layer in enumerate(params):
        inputs = activation(values) if depth else values
        product = jnp.matmul(inputs, layer["weight"], precision=precision)
        values = product + jnp.broadcast_to(layer["bias"], product.shape)
    return values


def mlp_init(
    x: ArrayLike, y: ArrayLike, hidden: int | Sequence[int] = (16,), seed: int = 0
) -> list[dict[str, np.ndarray]]:
    """Make random initial parameters for `mlp`, since equal weights would stay equal.

    Args:
        x: The features. Only their shape is used.
        y: The targets. Only their shape is used.
        hidden: The width of each hidden layer.
        seed: For the weights.

    Returns:
        The layers. Biases are zero, and weights have variance 1 / inputs, which suits features
        of about unit size.

    >>> [layer["weight"].shape for layer in mlp_init(np.ones((9, 3)), np.ones(9), hidden=[8, 4])]
    [(3, 8), (8, 4), (4,)]
    """
    widths = [
        validate_integer(width, "each hidden width", minimum=1)
        for width in np.ravel(hidden).tolist()
    ]
    rng = np.random.RandomState(validate_integer(seed, "seed", minimum=0))
    input_sizes = [math.prod(np.shape(x)[1:]), *widths]
    output_shapes = [*((width,) for width in widths), np.shape(y)[1:]]
    return [
        {"weight": rng.normal(0, size**-0.5, (size, *shape)), "bias": np.zeros(shape)}
        for size, shape in zip(input_sizes, output_shapes, strict=True)
    ]
