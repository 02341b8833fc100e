"""Newton's method for `models.linear` under a smooth loss that couples a row's outputs.

Softmax is one. The Hessian's block for outputs a and b is Xᵀ diag(∂²loss / ∂zₐ∂z_b) X.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from gradfit._dtypes import get_comparison_tolerance, get_widest_float, move_to_device
from gradfit._linalg import preconditioning
from gradfit._linalg.design import BLOCK_ROWS
from gradfit._linalg.least_squares import Refinement, minimize_squares
from gradfit._sharding import is_resident
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import build_design
from gradfit._solvers.least_squares import build_singular_warning
from gradfit._solvers.linear import MAX_NEWTON_STEPS
from gradfit._solvers.newton import minimize_newton
from gradfit._solvers.result import SolverResult
from gradfit._threads import map_row_ranges
from gradfit._traced_problem import TracedProblem
from gradfit._tracing import row_derivatives
from gradfit._tracing.flat_objective import ElasticNet, FlatObjective
from gradfit._tracing.forms import QuadraticForm
from gradfit._tracing.traced_function import compile_derivative

MAX_PARAMETERS = 2000
MAX_CURVATURE_VALUES = 2**28


class CoupledNewtonSolver:
    def supports_problem(self, traced: TracedProblem) -> bool:
        if not traced.problem._uses_linear_model or traced.has_bounds or is_resident(traced.data):
            return False
        penalty, output_count = structure.get_elastic_net(traced), traced.layout.sizes[0]
        loss = structure.analyze_loss(traced)
        return (
            penalty is not None
            and not (loss.is_separable or loss.is_piecewise)
            and not structure.has_custom_derivative(traced)
            and (
                structure.is_sum_over_rows(traced)
                or traced.widest_traces.loss.analyze_rows(0).is_undecided
            )
            and output_count > 1
            and not penalty.strengths[:output_count].any()
            and traced.layout.size <= MAX_PARAMETERS
            and len(traced.data.x) * output_count**2 <= MAX_CURVATURE_VALUES
        )

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        penalty, output_count = structure.get_elastic_net(traced), traced.layout.sizes[0]
        assert penalty is not None
        squares = QuadraticForm(np.zeros((len(traced.data.x), 1)), np.ones(1), 0.0)
        design = build_design(traced, squares, np.zeros(traced.layout.size // output_count))
        if (is_penalized := penalty.strengths > 0).any():
            transform, warning = preconditioning.compute_scaling(design), None
            assert transform.inverse_matrix is not None
            scales = np.repeat(transform.inverse_matrix, output_count)
            penalty = ElasticNet(penalty.l1 * scales, penalty.l2 * scales**2, penalty.constant)
        else:
            columns = minimize_squares(design, Refinement.NEVER)
            transform = preconditioning.compute_whitening(design, columns)
            warning = build_singular_warning(traced, columns, output_count)
            zeros = np.zeros(columns.factors.rank * output_count)
            penalty = ElasticNet(zeros, zeros, penalty.constant)

        def convert(method: Callable[..., np.ndarray], vectors: np.ndarray) -> np.ndarray:
            """Apply a method of the transform to each output's coefficients."""
            tables = vectors.reshape(*vectors.shape[:-1], -1, output_count).swapaxes(-1, -2)
            converted = method(tables)
            return converted.swapaxes(-1, -2).reshape(*vectors.shape[:-1], -1)

        matrix = preconditioning.transform_design_matrix(design, transform)
        is_free = ~penalty.strengths.reshape(len(matrix), -1).any(axis=1)
        loss, start = _CoupledLoss(traced, matrix, is_free), convert(transform.transform, start)
        result = minimize_newton(
            penalty.add_ridge_to(loss),
            penalty.l1,
            start,
            np.ones(len(start)),
            radius=10 * max(1, float(np.linalg.norm(start))),
            max_steps=MAX_NEWTON_STEPS,
            is_convex=structure.is_convex(traced),
        ).convert_coordinates(
            lambda u: convert(transform.inverse_transform, u),
            lambda gradient: convert(transform.inverse_transform_gradient, gradient),
        )
        if not structure.is_sum_over_rows(traced):  # then the blocks may not be the whole Hessian
            result = replace(result, excess_bound=np.inf, is_isolated=False)
        if not loss.is_shift_invariant:
            return replace(result, singular_warning=warning)
        table = result.params.reshape(-1, output_count).copy()
        is_free = ~is_penalized.reshape(table.shape).any(axis=1)
        table[is_free] -= table[is_free].mean(axis=1, keepdims=True)
        is_centered = np.repeat(is_free, output_count)
        return replace(
            result, params=table.ravel(), singular_warning=warning, is_centered=is_centered
        )


class _CoupledLoss(FlatObjective):
    """The loss of the predictions `matrix.T @ coefficients`, with a column for each output."""

    def __init__(self, traced: TracedProblem, matrix: np.ndarray, is_free: np.ndarray) -> None:
        self._matrix, self._is_free = matrix, is_free
        self._has_zero_sum_slopes = self.is_shift_invariant = False
        self._shape = structure.get_prediction_shape(traced) or ()
        rows = move_to_device(traced.data[1:], get_widest_float())
        self._arguments = traced.get_objective().loss, *rows

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = self._differentiate(row_derivatives.compute_row_slopes, params)
        self._has_zero_sum_slopes = bool(
            np.abs(slopes.sum(axis=1)).max() <= get_comparison_tolerance() * np.abs(slopes).max()
        )
        return float(value), (self._matrix @ slopes).ravel()

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.hessian(params) @ vector

    def hessian(self, params: np.ndarray) -> np.ndarray:
        """Give a curvature to a common shift of the outputs, if that has no effect on the loss."""
        (curvatures,) = self._differentiate(row_derivatives.compute_row_curvatures, params)
        (size, row_count), output_count = self._matrix.shape, len(curvatures)
        self.is_shift_invariant = self._has_zero_sum_slopes and row_derivatives.is_shift_invariant(
            curvatures
        )

        def sum_rows(rows: slice) -> np.ndarray:
            blocks = np.zeros((output_count, output_count, size, size))
            for first in range(rows.start, rows.stop, BLOCK_ROWS):
                block = slice(first, min(first + BLOCK_ROWS, rows.stop))
                x, weights = (
                    self._matrix[:, block].copy(),
                    curvatures[:, block].swapaxes(1, 2).copy(),
                )
                for a, b in combinations_with_replacement(range(output_count), 2):
                    blocks[a, b] += np.dot(x * weights[a, b], x.T)
                    blocks[b, a] = blocks[a, b]
            return blocks

        blocks = np.sum(map_row_ranges(sum_rows, row_count, size), axis=0)
        if self.is_shift_invariant:
            blocks += np.diag(self._is_free * np.einsum("aaii->i", blocks) / output_count**2)
        return blocks.transpose(2, 0, 3, 1).reshape(len(params), -1)

    def _differentiate(self, function: Callable[..., Any], params: np.ndarray) -> list[np.ndarray]:
        predictions = self._matrix.T @ params.reshape(len(self._matrix), -1)
        arguments = *self._arguments, predictions.reshape(self._shape).astype(get_widest_float())
        return compile_derivative(function, *arguments)(*arguments)
