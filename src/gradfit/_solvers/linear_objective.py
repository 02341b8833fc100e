"""A separable loss of a linear model's predictions, with the matrix products done by NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._dtypes import get_widest_float, move_to_device
from gradfit._linalg import gram
from gradfit._linalg.affine_transform import AffineTransform
from gradfit._linalg.design import Block, Design
from gradfit._sharding import Array
from gradfit._tracing.flat_objective import FlatObjective
from gradfit._tracing.traced_function import SMALL_ARRAY_SIZE, compile_derivative
from gradfit.core.objective import Loss, Pytree, reduce_loss

MAX_CACHED_EVALUATIONS = 2
"""A rejected step is followed by a return to the point before it."""


class LossTerms(NamedTuple):
    """A loss, and its first and second derivatives by each of the flattened predictions."""

    value: float
    slopes: np.ndarray
    curvatures: np.ndarray


type SeparableLoss = Callable[[np.ndarray], LossTerms]


def bind_separable_loss(
    loss: Loss, y: Pytree, sample_weights: Array | None, shape: tuple[int, ...]
) -> SeparableLoss:
    """Return a traced loss on these targets and weights, for predictions of this shape."""
    dtype = get_widest_float()
    rows = jax.tree.map(lambda values: values.astype(dtype, copy=False), (y, sample_weights))
    if math.prod(shape) >= SMALL_ARRAY_SIZE:  # `jit` takes a small array faster from NumPy
        rows = move_to_device(rows, dtype)
    run = partial(compile_derivative(_compute_loss_terms, loss, rows), loss, *rows)

    def compute_terms(predictions: np.ndarray) -> LossTerms:
        value, *derivatives = run(predictions.reshape(shape).astype(dtype, copy=False))
        return LossTerms(float(value), *(np.asarray(d, float).ravel() for d in derivatives))

    return compute_terms


def has_sparse_curvature(curvatures: np.ndarray, parameter_count: int) -> bool:
    """Return whether only a few rows have curvature, as when residuals far exceed Huber's delta."""
    relative = np.abs(curvatures) / (np.abs(curvatures).max() or 1)
    effective_count = relative.sum() ** 2 / (relative @ relative or 1)
    return bool(effective_count < min(3 * parameter_count, len(curvatures) / 5))


@dataclass
class _Evaluation:
    terms: LossTerms
    gradient: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class LinearObjective(FlatObjective):
    """`loss(design @ params + offsets)`, as a function of `transform(params)`.

    A copy with another transform shares the cache of evaluations, which is keyed by `params`.
    """

    design: Design
    loss: SeparableLoss
    transform: AffineTransform = field(default_factory=AffineTransform)
    _evaluations: dict[bytes, _Evaluation] = field(default_factory=dict)

    @staticmethod
    def from_matrix(
        matrix: np.ndarray, offsets: np.ndarray | float, loss: SeparableLoss
    ) -> LinearObjective:
        """Return the objective whose predictions are `params @ matrix + offsets`."""
        size, empty = len(matrix), np.empty((matrix.shape[1], 0))
        rows = Block(empty, matrix.T, empty, None)
        return LinearObjective(
            Design(rows, np.zeros(size), 1, 0, np.arange(size), 0, offsets), loss
        )

    def compute_terms(self, params: np.ndarray) -> LossTerms:
        return self._evaluate(params).terms

    def value(self, params: np.ndarray) -> float:
        return self.compute_terms(params).value

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        evaluation = self._evaluate(params)
        if evaluation.gradient is None:
            evaluation.gradient = self._multiply_transposed(evaluation.terms.slopes)
        return evaluation.terms.value, self.transform.transform_gradient(evaluation.gradient)

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        change = self._multiply(self.transform.inverse_transform(vector), 0.0)
        product = self._multiply_transposed(self.compute_terms(params).curvatures * change)
        return self.transform.transform_gradient(product)

    def hessian(self, params: np.ndarray) -> np.ndarray:
        design, shift = self.design, self.transform.shift
        if shift is None:
            shift = np.zeros((design.intercept_count, len(design.ridge)))
        rows = design.rows._replace(weights=self.compute_terms(params).curvatures)
        xtx = gram.accumulate_sums(replace(design, rows=rows), shift, None).xtx
        # The pass has applied the transform's shift, in the design's order.
        order = design.order.argsort() if self.transform.order is None else None
        rest = replace(self.transform, order=order, shift=None)
        return rest.transform_gradient(rest.transform_gradient(xtx).T)

    def _evaluate(self, coordinates: np.ndarray) -> _Evaluation:
        params, cache = (
            self.transform.inverse_transform(coordinates.astype(float)),
            self._evaluations,
        )
        key = params.tobytes()
        evaluation = cache.pop(key, None)
        if evaluation is None:
            evaluation = _Evaluation(self.loss(self._multiply(params, self.design.offsets)))
        cache[key] = evaluation
        if len(cache) > MAX_CACHED_EVALUATIONS:
            del cache[next(iter(cache))]
        return evaluation

    def _multiply(self, params: np.ndarray, offsets: np.ndarray | float) -> np.ndarray:
        (ones, features, _, _), k = self.design.rows, self.design.intercept_count
        coefficients = params[self.design.order]
        base = np.dot(ones, coefficients[:k]) + offsets
        return features @ coefficients[k:] + base if coefficients[k:].any() else base

    def _multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        ones, features, _, _ = self.design.rows
        product = np.empty(len(self.design.order))
        product[self.design.order] = np.concatenate([np.dot(values, ones), values @ features])
        return product


def _compute_loss_terms(
    loss: Loss, y: Pytree, sample_weights: jax.Array | None, predictions: jax.Array
) -> list[jax.Array]:
    def compute_value(predictions: jax.Array) -> jax.Array:
        return reduce_loss(loss, predictions, y, sample_weights).astype(predictions.dtype)

    # The Hessian is diagonal, so its product with a vector of ones is its diagonal.
    (value, slopes), pull_back = jax.vjp(jax.value_and_grad(compute_value), predictions)
    return [value, slopes, pull_back((jnp.zeros_like(value), jnp.ones_like(slopes)))[0]]
