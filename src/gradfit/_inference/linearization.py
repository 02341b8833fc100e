"""The derivatives of the model and the loss at a fit, row by row.

They are in coordinates where the Jacobian's columns are orthogonal, so that unscaled or nearly
dependent features lose half as many digits as inverting JᵀJ would.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._dtypes import get_epsilon, get_widest_float, is_close, move_to_device
from gradfit._formatting import format_list
from gradfit._inference.weights import RowWeights
from gradfit._linalg import preconditioning
from gradfit._linalg.design import Block, Design
from gradfit._linalg.least_squares import Refinement, minimize_squares
from gradfit._sharding import Array, is_resident
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import linearize_model
from gradfit._solvers.linear_objective import bind_separable_loss
from gradfit._solvers.objectives import get_objective
from gradfit._traced_problem import TracedProblem
from gradfit._tracing import row_derivatives
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.traced_function import compile_derivative
from gradfit.core.objective import Model, Pytree
from gradfit.results import Fit, get_traced_problem

MIN_RELATIVE_CURVATURE = 0.75
"""As a power of epsilon: a smaller eigenvalue of the Hessian has lost most of its digits."""


def linearize_at(
    traced: TracedProblem, model: Model, params: np.ndarray, x: Array
) -> tuple[Pytree, np.ndarray]:
    """Return the predictions for these rows, and their derivatives by each parameter."""
    if structure.uses_features_as_design(traced) and traced.layout.sizes[0] == 1:
        jacobian = np.vstack([np.ones(len(x)), np.asarray(x, float).reshape(len(x), -1).T])
        return (params @ jacobian).reshape(-1, *traced.layout.shapes[0]), jacobian
    return linearize_model(model, traced.layout, params, x)


class LinearizedFit:
    """As the parameters move by `basis @ u`, the predictions move by `u @ jacobian`.

    Predictions are a table, with a column for each value that the model gives a row. Only the
    parameters in `is_free` move, so the others' rows of `basis` are zero.
    """

    def __init__(
        self, traced: TracedProblem, params: np.ndarray, is_free: np.ndarray, weights: RowWeights
    ) -> None:
        self.traced, self.params, self.weights = traced, params, weights
        self.squares, self.counts = structure.get_squared_error(traced), weights.counts[:, None]
        if self.squares is None:
            traced.require_reduction("standard errors for this loss need", params)
        has_shared = any(traced.widest_traces.model.is_shared)
        if has_shared and traced.data.sample_weights is None:
            traced = traced.replace_data(traced.data._replace(sample_weights=self.row_scales))
        model, self._loss, _ = traced.get_objective()
        self._rows = traced.data[1:]
        self.predictions, jacobian = linearize_at(traced, model, params, traced.data.x)
        self.is_separable = (
            self.squares is not None
            or structure.has_separable_loss(traced)
            or (isinstance(self.predictions, np.ndarray) and self.predictions[0].size == 1)
        )
        ends = np.cumsum([leaf.size for leaf in jax.tree.leaves(self.predictions)])
        parts = np.split(jacobian if is_free.all() else jacobian[is_free], ends[:-1], axis=1)
        parts = [part.reshape(len(part), len(self.counts), -1) for part in parts]
        table = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
        self.output_size = int(table.any(axis=1).sum(axis=0).max())
        """The most parameters that move one column of the predictions."""
        self.jacobian, self.basis = self._whiten(table, np.flatnonzero(is_free))
        self.is_centered = False
        if not self.is_separable and row_derivatives.is_shift_invariant(self.curvatures):
            self._remove_common_shift()

    @property
    def size(self) -> int:
        return len(self.jacobian)

    @property
    def slopes(self) -> np.ndarray:
        """The objective's derivative by each prediction."""
        return self._derivatives[0]

    @property
    def curvatures(self) -> np.ndarray:
        """The second derivatives: a table if the loss is separable, and else each row's block."""
        return self._derivatives[1]

    @cached_property
    def row_scales(self) -> np.ndarray:
        """Each row's factor in the objective."""
        if self.traced.data.sample_weights is not None:
            return np.asarray(self.traced.data.sample_weights, float)
        is_mean = (
            self.traced.require_reduction("this estimate needs", self.params) is Reduction.MEAN
        )
        return np.full(len(self.counts), 1 / len(self.counts) if is_mean else 1.0)

    @cached_property
    def is_active(self) -> np.ndarray:
        """False for a prediction that the loss ignores, as it does one for a masked target."""
        if self.squares is not None:
            return self.curvatures != 0
        is_active = self.slopes != 0
        if not is_active.all():  # a slope is also zero where a row is fitted exactly
            is_active |= np.any(np.array(self.compute_far_slopes()) != 0, axis=0)
        return is_active

    @cached_property
    def observation_counts(self) -> np.ndarray:
        """For each column of the predictions."""
        return np.sum(self.counts * self.is_active, axis=0)

    @cached_property
    def information(self) -> np.ndarray:
        """Σ JᵢᵀCᵢJᵢ: the Hessian, without the term for the model's own curvature."""
        if self.is_separable:
            products = self.jacobian * self.curvatures
        else:
            products = np.einsum("pna,anb->pnb", self.jacobian, self.curvatures, optimize=True)
        return products.reshape(self.size, -1) @ self.jacobian.reshape(self.size, -1).T

    @cached_property
    def hessian(self) -> np.ndarray:
        if structure.is_linear_model(self.traced):
            return self.information
        product = get_objective(self.traced).hessian_vector_product
        hessian = np.array([product(self.params, column) for column in self.basis.T]) @ self.basis
        return hessian / 2 + hessian.T / 2

    @property
    def has_curvature(self) -> bool:
        """Whether the Hessian is positive definite."""
        hessian = np.nan_to_num(self.hessian)
        values = np.linalg.eigvalsh(hessian)
        return bool(values[0] > get_epsilon() ** MIN_RELATIVE_CURVATURE * values[-1])

    @cached_property
    def sum_factor(self) -> float:
        """The factor that turns the objective into a sum of terms with the user's weights."""
        if self.traced.require_reduction("a likelihood needs", self.params) is Reduction.SUM:
            return 1.0
        return float(self.weights.values.sum()) * self._count_terms_per_row()

    def compute_slopes(self, predictions: Pytree) -> np.ndarray:
        return self._differentiate(row_derivatives.compute_row_slopes, predictions)[1]

    def compute_far_slopes(self) -> list[np.ndarray]:
        """Return the slopes for predictions far below these, and far above."""
        size = max(float(np.ptp(np.asarray(leaf))) for leaf in jax.tree.leaves(self._rows[0]))
        return [
            self.compute_slopes(
                jax.tree.map(
                    lambda a, s=sign: a + s * (min(size, 30 + 30 * np.ptp(a)) + 1), self.predictions
                )
            )
            for sign in (-1, 1)
        ]

    def compute_terms(self, y: Pytree) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes and the curvatures of a separable loss, for these targets."""
        predictions, shape = np.asarray(self.predictions), (len(self.counts), -1)
        terms = bind_separable_loss(self._loss, y, self._rows[1], predictions.shape)(predictions)
        return terms.slopes.reshape(shape), terms.curvatures.reshape(shape)

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        shape, predictions = (len(self.counts), -1), self.predictions
        if self.squares is not None:
            curvatures = 2 * self.squares.element_weights.reshape(shape)
            residuals = (np.asarray(predictions) - self.squares.center).reshape(shape)
            return np.where(curvatures == 0, 0, curvatures * residuals), curvatures
        if self.is_separable:
            return self.compute_terms(self._rows[0])
        (blocks,) = self._differentiate(row_derivatives.compute_row_curvatures, predictions)
        return self.compute_slopes(predictions), blocks

    def _differentiate(self, function: Callable[..., Any], predictions: Pytree) -> list[np.ndarray]:
        arguments = move_to_device((*self._rows, predictions), get_widest_float())
        results = compile_derivative(function, self._loss, arguments)(self._loss, *arguments)
        return [np.asarray(result, float) for result in results]

    def _whiten(self, table: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, traced = len(free), self.traced
        columns = (table if self.is_active.all() else table * self.is_active).reshape(size, -1).T
        rows = Block(np.empty((len(columns), 0)), columns, np.zeros((len(columns), 1)), None)
        design = Design(
            rows, np.zeros(size), 1.0, 0.0, np.arange(size), traced.input_epsilons.max()
        )
        quadratic = minimize_squares(design, Refinement.NEVER)
        if dependent := quadratic.factors.dependent_columns:
            names = format_list(list(map(traced.parameters.get_name, free[list(dependent)])))
            raise ValueError(
                f"the data cannot determine {names}: their columns are zero or depend on one "
                "another, so they have no standard errors. Drop the redundant columns or "
                "parameters, or pass them in fixed."
            )
        transform = preconditioning.compute_whitening(design, quadratic)
        basis = np.zeros((len(self.params), size))
        basis[free] = transform.inverse_transform(np.eye(size)).T
        return preconditioning.transform_design_matrix(design, transform).reshape(
            table.shape
        ), basis

    def _remove_common_shift(self) -> None:
        """Only differences of logits matter, so take the parameters whose logits sum to zero."""
        centered = self.jacobian - self.jacobian.mean(axis=2, keepdims=True)
        flat = centered.reshape(self.size, -1)
        values, vectors = np.linalg.eigh(flat @ flat.T)
        is_null = values < get_epsilon() ** 0.5 * values[-1]
        if is_null.any() and structure.is_linear_model(self.traced):
            shifts = np.tensordot(vectors[:, is_null].T, self.jacobian, 1).mean(axis=2)
            mean_logits = np.reshape(jax.tree.leaves(self.predictions)[0], centered.shape[1:]).mean(
                axis=1
            )
            excess = np.linalg.lstsq(shifts.T, mean_logits)[0]
            self.params = self.params - self.basis @ (vectors[:, is_null] @ excess)
            self.jacobian = np.tensordot(vectors[:, ~is_null].T, centered, 1)
            self.basis, self.is_centered = self.basis @ vectors[:, ~is_null], True

    def _count_terms_per_row(self) -> int:
        """Return how many values of each row the loss's mean is taken over."""
        if shape := self.traced.widest_traces.loss.all_rows.output.shape:
            return int(np.prod(shape[1:]))
        pair = jax.tree.map(lambda a: a[:8], (self.predictions, self.traced.data.y))
        pair = move_to_device(pair, get_widest_float())
        if (output_count := max(leaf[0].size for leaf in jax.tree.leaves(pair[1]))) == 1:
            return 1
        # A trace cannot tell a mean over outputs from a constant. Repeating them all leaves a mean.
        loss = self.traced.require_unchanged_loss("with several outputs, a likelihood")
        leaves, tree = jax.tree.flatten(pair)
        is_shared = [*self.traced.widest_traces.model.is_shared, *[False] * len(leaves)]
        leaves = [
            leaf[0] if shared else leaf for leaf, shared in zip(leaves, is_shared, strict=False)
        ]
        pair = tree.unflatten(leaves)
        try:
            doubled = loss(*tree.unflatten(map(_repeat_outputs, leaves, is_shared, strict=False)))
        except TypeError, ValueError:
            return 1
        return output_count if is_close(doubled, loss(*pair)) else 1


def _repeat_outputs(values: jax.Array, is_shared: bool) -> jax.Array:
    return jnp.hstack([values, values]) if values.ndim > 1 - is_shared else values


def find_free_parameters(fit: Fit) -> np.ndarray:
    """Return the parameters that are neither fixed nor at a bound."""
    vector = fit.history.vectors[-1]
    return ~fit._traced.bounds.round_inwards(vector.dtype).find_touched(vector)


def linearize_fit(fit: Fit, weights: RowWeights) -> LinearizedFit:
    traced = get_traced_problem(fit)
    if is_resident(traced.data):  # the Jacobian is held on the host, so the rows may as well be
        data = jax.device_get(traced.data)
        is_kept = weights.is_kept if traced.has_all_rows else slice(None)
        traced = traced.replace_data(jax.tree.map(lambda values: values[is_kept], data))
    params = fit.history.vectors[-1].astype(float)
    return LinearizedFit(traced, params, find_free_parameters(fit), weights)
