"""Cross-validate least squares with an elastic net from one Gram matrix for each fold.

The matrix of [1, x, residuals] gives the squared error of any parameters. So a single pass over the
rows serves every strength, for both the training and the validation loss.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradfit._exceptions import UnsupportedStructureError
from gradfit._inference.folds import Fold, is_partition
from gradfit._linalg import gram
from gradfit._linalg.design import Design
from gradfit._sharding import is_resident
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import build_design
from gradfit._solvers.quadratic_path import MAX_CONDITION_NUMBER, minimize_elastic_nets
from gradfit._threads import limit_blas_threads_for
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import ElasticNet
from gradfit._tracing.row_analysis import Reduction

MAX_GRAM_VALUES = 2**26
MAX_WIDE_COLUMNS = 1000
"""With more columns than this and than rows, the rows are cheaper than their Gram matrix."""
MIN_RESIDUAL_FRACTION = 1e-6
"""A loss below this fraction of the sum that it is computed from has lost too many digits."""


@np.errstate(all="ignore")
def validate_by_gram(
    traced: TracedProblem, penalties: Sequence[ElasticNet | None], folds: Sequence[Fold]
) -> np.ndarray | None:
    """Return the validation losses, by fold and by penalty. NaN for those it cannot vouch for.

    It returns None for a problem of another kind.
    """
    nets = [penalty for penalty in penalties if penalty is not None]
    if len(nets) < len(penalties) or (design := _build_design(traced, nets)) is None:
        return None
    if len(folds) * len(design.order) ** 2 > MAX_GRAM_VALUES:
        return None
    if len(design.order) > max(MAX_WIDE_COLUMNS, design.row_count):
        return None
    weights = traced.problem.weights
    row_indices = None if traced.has_all_rows else np.cumsum(np.asarray(weights) != 0) - 1
    scales = np.broadcast_to(structure.get_row_scales(traced), len(traced.data.x))
    shares = np.ones(len(scales)) if weights is None else scales  # sigma's mean is over the rows
    is_mean, output_count = (
        structure.get_reduction(traced) is Reduction.MEAN,
        design.row_count // len(scales),
    )
    l1, l2 = np.array([(net.l1, net.l2) for net in nets]).swapaxes(0, 1)[..., design.order]

    def accumulate(rows: np.ndarray) -> np.ndarray:
        """Return the Gram matrix, flattened, and then the rows' part of the mean."""
        rows = rows if row_indices is None else row_indices[rows]
        elements = (rows[:, None] * output_count + np.arange(output_count)).ravel()
        is_range = bool((np.diff(elements) == 1).all())
        block = design.rows.take_rows(
            slice(elements[0], elements[-1] + 1) if is_range else elements
        )
        xtx, xtr, rtr = gram.accumulate_sums(replace(design, rows=block), design.shift, estimate)
        return np.append(np.block([[xtx, xtr], [xtr.T, rtr]]), shares[rows].sum() / shares.sum())

    def normalize(sums: np.ndarray) -> np.ndarray:
        matrix = sums[:-1].reshape(len(design.order) + 1, -1)
        return matrix * design.factor / (sums[-1] if is_mean else 1)

    with limit_blas_threads_for(design.row_count, len(design.order)):
        estimate = gram.estimate_coefficients(design)
        held_out = np.array([accumulate(fold.validation) for fold in folds])
        if is_partition(folds, len(traced.problem.x)):  # sums of the others, without cancellation
            training, zero = np.cumsum(held_out, axis=0)[:-1], 0 * held_out[:1]
            later = np.cumsum(held_out[::-1], axis=0)[:-1][::-1]
            training = np.vstack([zero, training]) + np.vstack([later, zero])
        else:
            training = np.array([accumulate(fold.training) for fold in folds])
        losses = []
        for train, test in zip(training, held_out, strict=True):
            steps = _solve_path(normalize(train), design, estimate[:, 0], l1, l2)
            vectors, matrix = np.column_stack([-steps, np.ones(len(steps))]), normalize(test)
            values = np.sum(vectors @ matrix * vectors, axis=1)
            terms = vectors**2 @ matrix.diagonal()
            losses.append(np.where(values > MIN_RESIDUAL_FRACTION * terms, values, np.nan))
    return np.array(losses)


def _build_design(traced: TracedProblem, penalties: Sequence[ElasticNet]) -> Design | None:
    squares = structure.get_squared_error(traced)
    if squares is None or squares.constant or traced.has_bounds or is_resident(traced.data):
        return None
    is_rowwise = traced.widest_traces.model.analyze_rows(1).is_rowwise
    if not (is_rowwise and structure.get_reduction(traced) and structure.is_linear_model(traced)):
        return None
    is_penalized = np.any([penalty.strengths > 0 for penalty in penalties], axis=0)
    try:
        design = build_design(traced, squares, 1.0 * is_penalized, stack_outputs=True)
    except UnsupportedStructureError:
        return None
    return replace(design, ridge=0 * design.ridge)


def _solve_path(
    matrix: np.ndarray, design: Design, estimate: np.ndarray, l1: np.ndarray, l2: np.ndarray
) -> np.ndarray:
    """Return each optimum minus `estimate`, for the loss (−step, 1)ᵀ matrix (−step, 1)."""
    k, steps = design.intercept_count, np.full(l1.shape, np.nan)
    if not (np.isfinite(matrix).all() and (matrix.diagonal()[:k] > 0).all()) or k == len(estimate):
        return steps
    # Eliminate the intercepts, and scale the slopes so that their Hessian has a unit diagonal.
    means = matrix[:k, k:] / matrix.diagonal()[:k, None]
    centered = matrix[k:, k:] - matrix[k:, :k] @ means
    is_varying = centered.diagonal()[:-1] > matrix.diagonal()[k:-1] / MAX_CONDITION_NUMBER
    if (matrix.diagonal()[k:-1] > 0)[~is_varying].any() or not is_varying.any():
        return steps
    scale = np.sqrt(np.where(is_varying, 2 * centered.diagonal()[:-1], 1))
    hessian, origin = 2 * centered[:-1, :-1] / scale / scale[:, None], estimate[k:] * scale
    gradient_at_origin = -2 * centered[:-1, -1] / scale
    hessian[~is_varying, ~is_varying] = 1  # a column of zeros, whose slope then stays at zero
    linear_term = gradient_at_origin - hessian @ np.where(is_varying, origin, 0)
    slopes = minimize_elastic_nets(hessian, linear_term, l1[:, k:] / scale, l2[:, k:] / scale**2)
    changes = (slopes - origin) / scale
    return np.hstack([means[:, -1] - changes @ means[:, :-1].T, changes])
