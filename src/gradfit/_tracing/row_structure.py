"""Establish that an objective has one term for each row, as weights and minibatches require.

Where `row_analysis` proves nothing, the traces on one row are compared with the real functions on
all rows: at the start, at points around it, and again at the result.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._dtypes import get_comparison_tolerance, get_widest_float, move_to_device
from gradfit._pytree import FlatLayout, Params
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.traced_function import TracedFunction, call_compiled, compile_function
from gradfit._tracing.traced_objective import (
    RowTraces,
    RowwiseModel,
    TracedObjective,
    repeat_shared,
)
from gradfit.core.objective import Data, Pytree, compute_row_losses

PERTURBATION_SIZES = (0, 1e-3, 0.3, 10)
"""Relative to each parameter. A start at zero hides what a model does, so look around it too."""


def require_reduction(
    traces: TracedObjective, layout: FlatLayout, vector: np.ndarray, data: Data, requirement: str
) -> Reduction:
    """Return whether the loss sums or averages the rows. If neither, raise with `requirement`."""
    model, loss = traces.model.analyze_rows(1), traces.loss.analyze_rows(0)
    if not (model.is_rowwise or is_rowwise_at(traces.model, layout, vector, data.x)):
        raise ValueError(
            f"{requirement} a model that predicts each row from that row alone, but this model's "
            f"predictions change with the other rows{_format_operation(model.unproved_operation)}. "
            "Compute terms such as x - x.mean(), or an array with a value for each row, "
            "beforehand, as columns of x."
        )
    if reduction := loss.reduction or measure_reduction_at(traces, layout, vector, data):
        return reduction
    raise ValueError(
        f"{requirement} a loss that is a sum or a mean of one term for each row, but this loss is "
        f"neither{_format_operation(loss.unproved_operation)}. Return the terms themselves (r**2 "
        "in place of its root mean or its median), and pass per-row values in a dict y."
    )


def is_rowwise_at(model: RowTraces, layout: FlatLayout, vector: np.ndarray, x: Pytree) -> bool:
    """Return whether the model on each row alone matches it on all rows, around `vector`."""
    if model.one_row is None:
        return False
    arguments = model.several_rows, RowwiseModel.from_traces(model)
    compare = compile_function(_compare_predictions, arguments)
    x = _prepare_rows(x)
    return all(compare(*arguments, params, x) for params in _perturb(layout, vector))


def measure_reduction_at(
    traces: TracedObjective, layout: FlatLayout, vector: np.ndarray, data: Data
) -> Reduction | None:
    """Return the reduction that the loss has at the model's predictions around `vector`."""
    if traces.model.several_rows is None:
        model, x = traces.model.all_rows, move_to_device(data.x, get_widest_float())
    else:
        model, x = traces.model.several_rows, _prepare_rows(data.x)
    points = [call_compiled(model, params, x) for params in _perturb(layout, vector)]
    return measure_reduction(traces.loss, points, data.y)


def measure_reduction(loss: RowTraces, points: Sequence[Pytree], y: Pytree) -> Reduction | None:
    """Compare the loss and its gradient with those of single rows, at each set of predictions."""
    if loss.one_row is None or _has_empty_array(loss.one_row) > _has_empty_array(loss.all_rows):
        return None  # what spans several rows is empty on one, and JAX may not differentiate that
    compare, (points, y) = compile_function(_compare_losses, loss), _prepare_rows((points, y))
    results = np.array([compare(loss.several_rows, loss.one_row, point, y) for point in points])
    results = results[results[:, 0]]
    for index, reduction in enumerate((Reduction.MEAN, Reduction.SUM), start=1):
        if len(results) and results[:, index].all():
            return reduction
    return None


def _has_empty_array(traced: TracedFunction) -> bool:
    return any(0 in shape for shape in traced.program.shapes)


def _format_operation(operation: str | None) -> str:
    return ": it does not run on one row" if operation is None else f": it uses {operation}"


def _prepare_rows[T](tree: T) -> T:
    """Repeat a single row, on which a sum is also a mean, to match `several_rows`."""
    tree = move_to_device(tree, get_widest_float())
    is_one_row = len(jax.tree.leaves(tree)[-1]) == 1
    return jax.tree.map(lambda a: jnp.concatenate([a, a]) if is_one_row else a, tree)


def _perturb(layout: FlatLayout, vector: np.ndarray) -> list[Params]:
    noise = np.random.RandomState(0).standard_normal((len(PERTURBATION_SIZES), layout.size))
    offsets = np.outer(PERTURBATION_SIZES, np.where(vector == 0, 1, np.abs(vector))) * noise
    return [layout.unflatten(point.astype(get_widest_float())) for point in vector + offsets]


def _is_close(first: Pytree, second: Pytree, scale: jax.Array | None = None) -> jax.Array:
    """Equal but for the order of summation, with NaN and infinity in the same elements."""

    def compare_leaves(a: jax.Array, b: jax.Array) -> jax.Array:
        is_finite = jnp.isfinite(a)
        size = jnp.max(jnp.where(is_finite, jnp.abs(1.0 * a), 0)) if scale is None else scale
        is_near = jnp.abs(1.0 * a - b) <= get_comparison_tolerance() * size
        return jnp.all(jnp.where(is_finite, is_near, ~jnp.isfinite(b)))

    return jnp.all(jnp.array(jax.tree.leaves(jax.tree.map(compare_leaves, first, second))))


def _compare_predictions(
    whole: TracedFunction | None, by_row: RowwiseModel, params: Params, x: jax.Array
) -> jax.Array:
    assert whole is not None
    return _is_close(whole(params, x), by_row(params, x))


def _compare_losses(
    whole: TracedFunction | None, one_row: TracedFunction, predictions: Pytree, y: Pytree
) -> jax.Array:
    """Return whether the rows' losses are finite, the loss is their mean, and it is their sum."""
    assert whole is not None
    row_count = len(jax.tree.leaves(y)[0])

    def sum_rows(predictions: Pytree) -> tuple[jax.Array, jax.Array]:
        is_shared = [leaf.shape[:1] != (row_count,) for leaf in jax.tree.leaves(predictions)]
        rows = repeat_shared(predictions, is_shared, row_count)
        terms = 1.0 * compute_row_losses(one_row, rows, y)
        return terms.sum(), jnp.abs(terms).sum()

    value, grads = jax.value_and_grad(lambda p: 1.0 * jnp.mean(whole(p, y)))(predictions)
    (total, scale), row_grads = jax.value_and_grad(sum_rows, has_aux=True)(predictions)
    matches = [
        _is_close(value * factor, total, scale)
        & _is_close(jax.tree.map(lambda grad, factor=factor: grad * factor, grads), row_grads)
        for factor in (row_count, 1)
    ]
    return jnp.array([jnp.isfinite(total), *matches])
