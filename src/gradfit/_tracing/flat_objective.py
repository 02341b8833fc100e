"""An objective and its derivatives, as functions of one NumPy vector."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._pytree import FlatLayout, Params
from gradfit._tracing.traced_function import compile_derivative, compile_function

type PytreeFunction = Callable[..., jax.Array]
"""A callable that is itself a pytree, such as an `Objective` of `TracedFunction`s."""


class FlatObjective(ABC):
    """What every solver, check and diagnostic evaluates."""

    @abstractmethod
    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]: ...

    @abstractmethod
    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray: ...

    def value(self, params: np.ndarray) -> float:
        return self.value_and_grad(params)[0]

    def hessian(self, params: np.ndarray) -> np.ndarray:
        columns = np.array([self.hessian_vector_product(params, v) for v in np.eye(len(params))])
        return columns / 2 + columns.T / 2


@dataclass(frozen=True, eq=False)
class AutodiffObjective(FlatObjective):
    """`function(params, data)`, differentiated by JAX. `data` is on the device, in `dtype`."""

    function: PytreeFunction
    data: object
    layout: FlatLayout
    dtype: np.dtype
    repairs_derivatives: bool = False
    """Whether a derivative that is not finite is computed again, with 0 × ∞ = 0."""

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._value_and_grad(params.astype(self.dtype))
        return float(value), np.asarray(gradient, float)

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        (product,) = self._product(params.astype(self.dtype), vector.astype(self.dtype))
        return np.asarray(product, float)

    def compile[T](self, transformation: Callable[..., T]) -> Callable[..., T]:
        """Return `jit` of `transformation(layout, function, data, ...)`, with those three bound."""
        compiled = compile_function(
            transformation, self.function, self.data, static_argnames="layout"
        )
        return partial(compiled, self.layout, self._device_function, self.data)

    def compile_derivative[T](self, transformation: Callable[..., T]) -> Callable[..., T]:
        """As `compile`, for a tuple of derivatives that may need repair."""
        if not self.repairs_derivatives:
            return self.compile(transformation)
        compiled = compile_derivative(
            transformation, self.function, self.data, static_argnames="layout"
        )
        return partial(compiled, self.layout, self._device_function, self.data)

    @cached_property
    def _device_function(self) -> PytreeFunction:
        return jax.device_put(self.function)

    @cached_property
    def _value_and_grad(self) -> Callable[..., tuple[jax.Array, jax.Array]]:
        return self.compile_derivative(_compute_value_and_grad)

    @cached_property
    def _product(self) -> Callable[..., tuple[jax.Array]]:
        return self.compile_derivative(_compute_hessian_vector_product)


@dataclass(frozen=True, eq=False)
class SumObjective(FlatObjective):
    first: FlatObjective
    second: FlatObjective

    def value(self, params: np.ndarray) -> float:
        return self.first.value(params) + self.second.value(params)

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.first.value_and_grad(params)
        other_value, other_gradient = self.second.value_and_grad(params)
        return value + other_value, gradient + other_gradient

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        product = self.first.hessian_vector_product(params, vector)
        return product + self.second.hessian_vector_product(params, vector)

    def hessian(self, params: np.ndarray) -> np.ndarray:
        return self.first.hessian(params) + self.second.hessian(params)


@dataclass(frozen=True, eq=False)
class ElasticNet(FlatObjective):
    """The penalty constant + Σ l1·|w| + Σ l2·w², with two strengths for each parameter."""

    l1: np.ndarray
    l2: np.ndarray
    constant: float = 0.0

    @property
    def strengths(self) -> np.ndarray:
        """Positive for each penalised parameter."""
        return self.l1 + self.l2

    def add_ridge_to(self, objective: FlatObjective) -> FlatObjective:
        """Return `objective` plus the differentiable terms. A solver handles `l1` itself."""
        if not (self.l2.any() or self.constant):
            return objective
        return SumObjective(objective, ElasticNet(0 * self.l1, self.l2, self.constant))

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        value = self.constant + self.l1 @ np.abs(params) + (self.l2 * params) @ params
        return float(value), self.l1 * np.sign(params) + 2 * self.l2 * params

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return 2 * self.l2 * vector

    def hessian(self, params: np.ndarray) -> np.ndarray:
        return np.diag(2 * self.l2)


def evaluate_in_dtype(
    function: PytreeFunction, data: object, dtype: np.dtype, params: Params
) -> jax.Array:
    """Evaluate in `dtype`, although a line search or a NumPy constant may have a wider one."""
    value = function(jax.tree.map(lambda leaf: leaf.astype(dtype), params), data)
    return jnp.asarray(value).astype(dtype)


def compute_jacobian(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.Array:
    """Return one row for each parameter."""
    push_forward = linearize(function, point)[1]
    return jax.vmap(push_forward)(jnp.eye(len(point), dtype=point.dtype))


def linearize(
    function: Callable[[jax.Array], jax.Array], point: jax.Array
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """As `jax.linearize`, by transposing reverse mode: forward mode cannot pass a custom_vjp."""
    value, pull_back = jax.vjp(function, point)
    transposed = jax.vjp(pull_back, value)[1]
    return value, lambda tangent: transposed((tangent,))[0]


def _compute_value_and_grad(
    layout: FlatLayout, function: PytreeFunction, data: object, params: jax.Array
) -> tuple[jax.Array, jax.Array]:
    evaluate = partial(evaluate_in_dtype, function, data, params.dtype)
    return jax.value_and_grad(lambda vector: evaluate(layout.unflatten(vector)))(params)


def _compute_hessian_vector_product(
    layout: FlatLayout, function: PytreeFunction, data: object, params: jax.Array, vector: jax.Array
) -> tuple[jax.Array]:
    def compute_gradient(params: jax.Array) -> jax.Array:
        return _compute_value_and_grad(layout, function, data, params)[1]

    # Reverse mode twice, since forward mode cannot pass through a custom_vjp.
    return jax.vjp(compute_gradient, params)[1](vector)
