"""Build the design matrix of a model that is proved linear in its parameters."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from gradfit import _sharding
from gradfit._dtypes import get_comparison_tolerance, get_widest_float, move_to_device
from gradfit._exceptions import UnsupportedStructureError
from gradfit._formatting import get_function_name
from gradfit._linalg.design import Block, Design
from gradfit._pytree import FlatLayout
from gradfit._solvers import structure
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.absorbing_zeros import with_absorbing_zeros
from gradfit._tracing.flat_objective import compute_jacobian
from gradfit._tracing.forms import QuadraticForm
from gradfit._tracing.traced_function import call_compiled, compile_function
from gradfit.core.objective import Model, Pytree

MAX_JACOBIAN_BYTES = 2**32


def build_design(
    traced: TracedProblem, squares: QuadraticForm, ridge: np.ndarray, *, stack_outputs: bool = False
) -> Design:
    """Return the least-squares problem with this loss, and these strengths for each parameter.

    With `stack_outputs`, there is one target column, and a row for each element of y.
    """
    factor = float(squares.weights.max())
    weights, targets, ridge = squares.weights / factor, squares.center, ridge / factor
    row_count, xp = len(targets), _sharding.get_namespace(traced.data)
    output_count = targets.size // row_count

    # The outputs of the built-in model can share one matrix, which is x itself.
    if traced.problem._uses_linear_model and (output_count == 1 or not stack_outputs):
        table = ridge.reshape(-1, output_count)
        if weights.size == len(weights) and not table[0].any() and (table == table[:, :1]).all():
            rows = Block(
                np.broadcast_to(1.0, (row_count, 1)),
                _sharding.view_as_numpy(traced.data.x).reshape(row_count, -1),
                targets.reshape(row_count, -1),
                None if weights.size == 1 else weights.ravel(),
            )
            order = np.arange(len(table))
            return Design(
                rows, table[1:, 0], factor, squares.constant, order, traced.input_epsilons
            )

    offsets, matrix = _linearize_at_zero(traced, targets.size)
    by_row = (-1, 1) if _sharding.is_resident(traced.data) else (row_count, output_count)
    intercepts = find_intercepts(matrix.reshape(*by_row, len(ridge)), traced.layout, ridge)
    slopes = np.setdiff1d(np.arange(len(ridge)), intercepts)
    is_contiguous = slopes.size and slopes[-1] - slopes[0] == len(slopes) - 1
    rows = Block(
        matrix[:, intercepts],
        matrix[:, slopes[0] : slopes[-1] + 1] if is_contiguous else matrix[:, slopes],  # a view
        (targets - offsets).reshape(-1, 1),
        None if weights.size == 1 else xp.broadcast_to(weights, targets.shape).ravel(),
    )
    order, epsilon = np.concatenate([intercepts, slopes]), traced.input_epsilons.max()
    return Design(rows, ridge[slopes], factor, squares.constant, order, epsilon, offsets.ravel())


def build_stacked_design(traced: TracedProblem) -> Design:
    """Return a design with a row for each prediction and no penalty, for a loss of any kind.

    A parameter with a penalty or a bound is not taken for an intercept.
    """
    origin, weights = structure.get_prediction_origin(traced), traced.data.sample_weights
    weights = np.ones(1) if weights is None else np.asarray(weights)
    squares = QuadraticForm(origin, weights.reshape(-1, *[1] * (origin.ndim - 1)), 0.0)
    design = build_design(
        traced, squares, 1.0 * structure.find_restricted(traced), stack_outputs=True
    )
    return replace(design, ridge=0 * design.ridge)


def linearize_model(
    model: Model, layout: FlatLayout, vector: np.ndarray, x: Pytree
) -> tuple[Pytree, np.ndarray]:
    """Return the predictions, and a row for each parameter with their flattened derivatives."""
    arguments = move_to_device((vector, x), get_widest_float())

    def linearize(function: Callable[..., tuple[Pytree, jax.Array]]) -> tuple[Pytree, jax.Array]:
        run = compile_function(function, model, arguments, static_argnames="layout")
        return run(layout, model, *arguments)

    result = linearize(_compute_linearization)
    if not _sharding.get_namespace(x).isfinite(_sharding.view_as_numpy(result[1])).all():
        result = result[0], linearize(with_absorbing_zeros(_compute_linearization))[1]
    return jax.tree.map(lambda a: a if _sharding.is_resident(x) else np.asarray(a), result)


def _compute_linearization(
    layout: FlatLayout, model: Callable[..., Pytree], vector: jax.Array, x: jax.Array
) -> tuple[Pytree, jax.Array]:
    def predict_flat(vector: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(model(layout.unflatten(vector), x))
        return jnp.concatenate([leaf.ravel() for leaf in leaves]).astype(vector.dtype)

    return model(layout.unflatten(vector), x), compute_jacobian(predict_flat, vector)


def _linearize_at_zero(traced: TracedProblem, value_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions at zero, and the Jacobian with a column for each parameter."""
    name, layout, x = get_function_name(traced.problem.model), traced.layout, traced.data.x
    if (size := 8 * value_count * layout.size) > MAX_JACOBIAN_BYTES:
        raise UnsupportedStructureError(
            f"the design matrix of the model {name} would take {size / 2**30:.0f} GB. "
            "models.linear, with its features computed beforehand, needs no such copy"
        )
    model, xp = traced.get_objective().model, _sharding.get_namespace(x)
    predictions, jacobian = linearize_model(model, layout, np.zeros(layout.size), x)
    offsets = xp.asarray(predictions)
    if (is_nonfinite := ~xp.isfinite(offsets)).any():  # 0·log(0) shows at zero too
        row = np.unravel_index(int(is_nonfinite.argmax()), offsets.shape)[0]
        raise UnsupportedStructureError(
            f"the model {name} is NaN or infinite at row {row}, as log(0) would be"
        )
    if structure.has_custom_derivative(traced):
        # The values are proved affine, so one generic point shows whether autodiff matches them.
        norms = np.asarray(abs(jacobian).max(axis=1))
        vector = np.random.default_rng(0).uniform(1, 2, layout.size) / np.where(norms > 0, norms, 1)
        arguments = move_to_device((layout.unflatten(vector), x), get_widest_float())
        change = xp.asarray(call_compiled(model, *arguments)).ravel() - offsets.ravel()
        scale = layout.size + float(abs(offsets).max())
        if not abs(change - vector @ jacobian).max() <= get_comparison_tolerance() * scale:
            raise UnsupportedStructureError(
                f"the model {name} is not linear in its parameters under autodiff: stop_gradient "
                "or a custom derivative changes its Jacobian"
            )
    return offsets, jacobian.T


def find_intercepts(jacobian: np.ndarray, layout: FlatLayout, ridge: np.ndarray) -> np.ndarray:
    """Return the unpenalised parameters that are simply added to an output, at most one for each.

    `jacobian` has shape (rows, outputs, parameters).
    """
    (first_row,) = _sharding.gather_rows(jacobian, slice(1))
    is_candidate = np.isin(first_row, (0, 1)).all(axis=0) & first_row.any(axis=0) & (ridge == 0)
    leaf_sizes = np.repeat(layout.sizes, layout.sizes)
    intercepts, has_intercept = [], np.zeros(len(first_row), bool)
    # A leaf of its own is a likelier intercept than the slope of a column that happens to be 1.
    for column in sorted(np.flatnonzero(is_candidate), key=lambda column: leaf_sizes[column]):
        outputs = first_row[:, column] == 1
        if not (has_intercept & outputs).any() and (jacobian[..., column] == outputs).all():
            intercepts.append(column)
            has_intercept |= outputs
    return np.array(intercepts, int)
