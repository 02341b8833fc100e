"""Prepare a linear model with a separable loss and an elastic net for its solvers."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import jax
import numpy as np

from gradfit._bounds import Bounds
from gradfit._exceptions import SingularWarning, UnsupportedStructureError
from gradfit._linalg import preconditioning
from gradfit._linalg.affine_transform import AffineTransform
from gradfit._linalg.design import Block, Design
from gradfit._linalg.least_squares import FactoredQuadratic, Refinement, minimize_squares
from gradfit._scope import cache_during_call
from gradfit._sharding import is_resident, select_sample_indices
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import build_design, build_stacked_design
from gradfit._solvers.least_squares import build_singular_warning
from gradfit._solvers.linear_objective import LinearObjective, LossTerms, bind_separable_loss
from gradfit._solvers.objectives import get_linear_loss
from gradfit._solvers.result import SolverResult
from gradfit._threads import limit_blas_threads_for
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import ElasticNet
from gradfit._tracing.forms import QuadraticForm

MAX_WHITENED_PARAMETERS = 1000


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """The loss and the penalty, in coordinates where the design matrix is well conditioned."""

    unconditioned_loss: LinearObjective
    """As a function of the user's parameters."""
    transform: AffineTransform
    penalty: ElasticNet
    bounds: Bounds | None
    guesses: np.ndarray
    """Least-squares fits to y, and to y under the usual links: a row of coordinates for each."""
    sample_loss: LinearObjective | None
    """An estimate of the loss from a sample of the rows, if there are many."""
    is_evaluated_in_place: bool
    prediction_scale: float
    singular_warning: SingularWarning | None = None

    @property
    def design(self) -> Design:
        return self.unconditioned_loss.design

    @cached_property
    def matrix(self) -> np.ndarray:
        """A copy of the design matrix: the predictions are `coordinates @ matrix + offsets`."""
        return preconditioning.transform_design_matrix(self.design, self.transform)

    @cached_property
    def loss(self) -> LinearObjective:
        if self.is_evaluated_in_place:
            return replace(self.unconditioned_loss, transform=self.transform)
        return LinearObjective.from_matrix(
            self.matrix, self.design.offsets, self.unconditioned_loss.loss
        )

    def convert_result(self, result: SolverResult) -> SolverResult:
        """Convert a result from these coordinates to the user's parameters."""
        converted = result.convert_coordinates(
            self.transform.inverse_transform, self.transform.inverse_transform_gradient
        )
        return replace(converted, singular_warning=self.singular_warning)


def is_linear_problem(traced: TracedProblem) -> bool:
    """Return whether the structure is proved. What the normal equation solves is excluded."""
    penalty = structure.get_elastic_net(traced) if structure.is_linear_model(traced) else None
    if penalty is None or not structure.analyze_loss(traced).is_separable:
        return False
    if structure.get_squared_error(traced) is not None:
        return traced.has_bounds or bool(penalty.l1.any())
    return not is_resident(traced.data)  # these solvers read the rows with NumPy


@cache_during_call
def prepare_linear_problem(traced: TracedProblem) -> LinearProblem | None:
    """Return None for any other problem, and where the design matrix cannot be built."""
    if not is_linear_problem(traced):
        return None
    penalty, squares = structure.get_elastic_net(traced), structure.get_squared_error(traced)
    assert penalty is not None
    try:
        with limit_blas_threads_for(len(traced.data.x), traced.layout.size):
            if squares is None:
                linear = _reuse_preparation(traced, penalty)
            else:
                linear = _prepare_squared_error(traced, squares, penalty)
    except UnsupportedStructureError:
        return None
    return linear if len(linear.penalty.l1) else None  # every column may be zero


@cache_during_call
def _get_preparations(_loss_cache: object) -> dict[bytes, LinearProblem]:
    return {}


def _reuse_preparation(traced: TracedProblem, penalty: ElasticNet) -> LinearProblem:
    """Along a path, only the strengths change. The copy keeps the matrix that has been built."""
    preparations, key = (
        _get_preparations(traced.loss_cache),
        structure.find_restricted(traced).tobytes(),
    )
    if key not in preparations:
        preparations[key] = _prepare_separable_loss(traced, penalty)
    else:
        preparations[key] = linear = copy.copy(preparations[key])
        vars(linear)["penalty"] = _transform_penalty(penalty, linear.transform)
    return preparations[key]


def _prepare_separable_loss(traced: TracedProblem, penalty: ElasticNet) -> LinearProblem:
    shape, loss = structure.get_prediction_shape(traced), get_linear_loss(traced)
    assert shape is not None
    design = build_stacked_design(traced)
    if loss is None or design.intercept_count == 0:
        terms = bind_separable_loss(traced.get_objective().loss, *traced.data[1:], shape)
        loss = LinearObjective(design, terms)

    sample, sample_loss = _sample_rows(traced, design, shape)
    fitted, columns, is_well_conditioned = sample, None, False
    if traced.layout.size <= MAX_WHITENED_PARAMETERS:
        columns = _fit_link_targets(sample)
        is_well_conditioned = preconditioning.is_well_conditioned(columns)
        if sample is not design and not is_well_conditioned:  # a sample may miss a rare column
            fitted, columns = design, _fit_link_targets(design)

    warning = None
    if columns is None or structure.find_restricted(traced).any():
        transform = preconditioning.compute_scaling(design)
    else:
        transform = preconditioning.compute_whitening(fitted, columns)
        warning = build_singular_warning(traced, columns, 1)
    guesses = np.empty((0, traced.layout.size))
    if columns is not None:
        guesses = columns.minimizer.reshape(traced.layout.size, -1).T
    return LinearProblem(
        loss,
        transform,
        _transform_penalty(penalty, transform),
        _transform_bounds(traced, transform),
        np.array([transform.transform(traced.bounds.project(guess)) for guess in guesses]),
        sample_loss and replace(sample_loss, transform=transform),
        is_well_conditioned and sample is not design and design.rows.features.dtype == np.float64,
        float(np.abs(sample.rows.targets).mean()) or 1.0,
        warning,
    )


def _prepare_squared_error(
    traced: TracedProblem, squares: QuadraticForm, penalty: ElasticNet
) -> LinearProblem:
    """Rewrite the loss as an unweighted sum over one target, on as few rows as possible."""
    # A penalised or bounded offset is no free intercept, so the design is told which those are.
    design = build_design(traced, squares, 1.0 * structure.find_restricted(traced))
    design = replace(design, ridge=0 * design.ridge)
    (size, output_count), k = design.coefficient_shape, design.intercept_count
    if design.row_count > 2 * size or design.is_resident:
        if (key := (minimize_squares, k, design.order.tobytes())) not in traced.loss_cache:
            traced.loss_cache[key] = minimize_squares(design, Refinement.IF_NEEDED)
        quadratic = cast("FactoredQuadratic", traced.loss_cache[key])
        x, y = quadratic.compress_rows()
        x, constant = x[:, design.order], quadratic.minimum
    else:
        ones, features, y, weights = design.rows
        roots = np.sqrt(design.factor * (np.ones(1) if weights is None else weights))[:, None]
        x, y, constant = roots * np.hstack([ones, features]), roots * y, design.constant
    if output_count > 1:
        x, y = np.kron(x, np.eye(output_count)), y.reshape(-1, 1)
        design, k = replace(design, order=np.arange(size * output_count)), k * output_count
    rows = Block(x[:, :k], x[:, k:], y, None)
    design = replace(design, rows=rows, ridge=np.zeros(x.shape[1] - k), offsets=0.0)

    def compute_terms(predictions: np.ndarray) -> LossTerms:
        residuals = predictions - y[:, 0]
        return LossTerms(
            float(residuals @ residuals) + constant, 2 * residuals, np.full(len(y), 2.0)
        )

    transform, scale = preconditioning.compute_scaling(design), float(np.abs(y).mean()) or 1.0
    penalty, guesses = _transform_penalty(penalty, transform), np.empty(0)
    loss = LinearObjective(design, compute_terms)
    return LinearProblem(
        loss, transform, penalty, _transform_bounds(traced, transform), guesses, None, False, scale
    )


def _transform_penalty(penalty: ElasticNet, transform: AffineTransform) -> ElasticNet:
    scales = transform.inverse_matrix
    assert scales is not None
    if scales.ndim == 2:  # whitened coordinates are used only without a penalty
        zeros = np.zeros(scales.shape[1])
        return ElasticNet(zeros, zeros, penalty.constant)
    l1, l2 = penalty.l1[transform.order], penalty.l2[transform.order]
    return ElasticNet(l1 * scales, l2 * scales**2, penalty.constant)


def _transform_bounds(traced: TracedProblem, transform: AffineTransform) -> Bounds | None:
    if not traced.has_bounds or transform.order is None or transform.matrix is None:
        return None
    return traced.bounds.select(transform.order).rescale(transform.matrix)


def _sample_rows(
    traced: TracedProblem, design: Design, shape: tuple[int, ...]
) -> tuple[Design, LinearObjective | None]:
    """Return a sample's design and loss, or the whole design if a sample saves little."""
    row_count, row_loss = shape[0], traced.widest_traces.loss.one_row
    size = max(4096, 50 * traced.layout.size, row_count // 25)
    if row_count < 5 * size:
        return design, None
    rows, output_count = select_sample_indices(row_count, size), design.row_count // row_count
    elements = (rows[:, None] * output_count + np.arange(output_count)).ravel()
    offsets = design.offsets[elements] if isinstance(design.offsets, np.ndarray) else design.offsets
    sample = replace(design, rows=design.rows.take_rows(elements), offsets=offsets)
    if row_loss is None or not structure.is_sum_over_rows(traced):
        return sample, None
    scales = np.broadcast_to(structure.get_row_scales(traced), row_count)
    weights = scales[rows] * (scales.sum() / scales[rows].sum())
    y = jax.tree.map(lambda values: np.asarray(values)[rows], traced.data.y)
    terms = bind_separable_loss(row_loss, y, weights, (size, *shape[1:]))
    return sample, LinearObjective(sample, terms)


def _fit_link_targets(design: Design) -> FactoredQuadratic:
    """Fit y by least squares, and also its logarithm and its logit where those are defined.

    A solver starts from the fit with the lowest loss, so no loss has to declare its link.
    """
    offsets = np.reshape(design.offsets, (-1, 1))
    y = design.rows.targets + offsets
    targets = [y]
    if y.min() >= 0 and y.max() > 0:
        targets.append(np.log(y + 0.1 * min(y.mean(), 5)))
        if y.max() <= 1:
            targets.append(4 * y - 2)  # the logit, linearised at 1/2
    rows = design.rows._replace(targets=np.hstack(targets) - offsets)
    return minimize_squares(replace(design, rows=rows), Refinement.NEVER)
