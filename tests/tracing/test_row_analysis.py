"""Which functions are proved to treat each row alone, and which losses to be sums or means."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from gradfit._tracing.row_analysis import Reduction, analyze_rows
from gradfit._tracing.traced_function import trace

ROW_COUNT = 5
ROW_VALUES = np.arange(1.0, ROW_COUNT + 1)

MEAN_LOSSES = {
    "terms": lambda p, y: (p - y) ** 2,
    "mean": lambda p, y: jnp.mean((p - y) ** 2),
    "divided_by_length": lambda p, y: jnp.sum((p - y) ** 2) / (2 * len(y)),
    "times_reciprocal": lambda p, y: 1 / len(y) * jnp.sum((p - y) ** 2),
    "mean_plus_constant": lambda p, y: jnp.mean(jnp.abs(p - y)) + 3,
    "huber": optax.huber_loss,
}
SUM_LOSSES = {
    "sum": lambda p, y: jnp.sum((p - y) ** 2),
    "inner_product": lambda p, y: (p - y) @ (p - y),
    "squared_norm": lambda p, y: jnp.linalg.norm(p - y) ** 2,
    "mean_times_length": lambda p, y: len(y) * jnp.mean((p - y) ** 2),
    "constant_for_each_row": lambda p, y: jnp.sum((p - y) ** 2) + 0.9 * len(y),
    "ones_for_each_row": lambda p, y: jnp.ones(len(y)) @ jnp.abs(p - y),
    "python_sum": lambda p, y: sum([jnp.sum(jnp.exp(p)), -p @ y]),
}
OTHER_LOSSES = {
    "root_mean": lambda p, y: jnp.sqrt(jnp.mean((p - y) ** 2)),
    "maximum": lambda p, y: jnp.max(p - y),
    "median": lambda p, y: jnp.median(p - y),
    "variance": lambda p, y: jnp.var(p - y),
    "ratio_of_sums": lambda p, y: jnp.sum(p**2) / jnp.sum(y),
    "sum_plus_constant": lambda p, y: jnp.sum((p - y) ** 2) + 3,
    "sum_plus_mean": lambda p, y: jnp.sum(p**2) + jnp.mean(y),
    "degrees_of_freedom": lambda p, y: jnp.sum((p - y) ** 2) / (len(y) - 2),
    "divided_twice": lambda p, y: jnp.mean((p - y) ** 2) / len(y),
    "length_inside_term": lambda p, y: jnp.exp(p / len(y)),
    "length_inside_jit": lambda p, y: jax.jit(lambda r: jnp.exp(r * len(r)))(p - y),
    "length_as_exponent": lambda p, y: (p - y) ** len(y),
    "branch_on_length": lambda p, y: jnp.sin(p) if len(y) > 1 else jnp.cos(p),
    "length_in_shape": lambda p, y: jnp.sum(p**2) / jnp.tile(jnp.ones(1), len(y)).sum(),
    "length_in_slice": lambda p, y: jnp.sum(p**2) / jnp.asarray(np.ones(9))[: len(y)].sum(),
    "length_in_index": lambda p, y: jnp.asarray(np.arange(9.0))[len(y)] * (p - y) ** 2,
    "length_in_range": lambda p, y: jnp.sum(p**2) * lax.iota(float, len(y) + 1).sum(),
    "length_orders_operands": lambda p, y: p - y if len(y) > 1 else y - p,
    "constant_as_long_as_rows": lambda p, y: jnp.sum(p**2) + jnp.ones(ROW_COUNT).sum(),
    "first_row": lambda p, y: (p - y)[0] ** 2,
    "row_constants": lambda p, y: ROW_VALUES * (p - y) ** 2,
    "row_indices": lambda p, y: lax.iota(float, len(y)) * (p - y) ** 2,
    "pairs": lambda p, y: jnp.mean((p[:, None] - y) ** 2),
}
ROWWISE_MODELS = {
    "linear": lambda w, x: x @ w + w[0],
    "transposed": lambda w, x: (w[None] @ x.T).T,
    "columns": lambda w, x: jnp.stack([x[:, 0] * x[:, 1], jnp.ones(len(x)), x[:, 2]], axis=1) @ w,
    "softmax": lambda w, x: jax.nn.log_softmax(x * w, axis=1),
    "along_features": lambda w, x: jnp.cumsum(jnp.sort(x, axis=1)[:, ::-1], axis=1) @ w,
    "lookup": lambda w, x: w[x[:, 0].astype(int)],
    "interp": lambda w, x: jnp.interp(x[:, 0], np.arange(3.0), w),
    "map": lambda w, x: lax.map(lambda row: jnp.tanh(row @ w), x),
}
MIXING_MODELS = {
    "centered": lambda w, x: (x - x.mean(axis=0)) @ w,
    "cumulative": lambda w, x: jnp.cumsum(x @ w),
    "reversed": lambda w, x: (x @ w)[::-1],
    "sorted": lambda w, x: jnp.sort(x @ w),
    "softmax": lambda w, x: jax.nn.log_softmax(x * w, axis=0),
    "reshaped": lambda w, x: x.reshape(3, -1).T @ w,
    "kernel": lambda w, x: (x @ x.T) @ x @ w,
    "scaled_by_length": lambda w, x: x @ w / len(x),
    "lookup_in_rows": lambda w, x: (x @ w)[x[:, 0].astype(int)],
    "shifted": lambda w, x: lax.pad(x @ w, 0.0, [(1, -1, 0)]),
}


def analyze_loss(loss, shape=(ROW_COUNT,)):
    rows = np.zeros(shape)
    return analyze_rows(trace(loss, rows, rows), trace(loss, rows[:1], rows[:1]), 0)


def analyze_model(model, row_count=ROW_COUNT):
    w, x = np.zeros(3), np.zeros((row_count, 3))
    return analyze_rows(trace(model, w, x), trace(model, w, x[:1]), 1)


@pytest.mark.parametrize("name", MEAN_LOSSES)
def test_mean_is_proved(name):
    assert analyze_loss(MEAN_LOSSES[name]).reduction is Reduction.MEAN


@pytest.mark.parametrize("name", SUM_LOSSES)
def test_sum_is_proved(name):
    assert analyze_loss(SUM_LOSSES[name]).reduction is Reduction.SUM


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_other_loss_has_no_reduction(name):
    assert analyze_loss(OTHER_LOSSES[name]).reduction is None


@pytest.mark.parametrize(("axis", "reduction"), [(0, Reduction.SUM), (1, Reduction.MEAN)])
def test_sum_over_outputs_is_not_a_sum_over_rows(axis, reduction):
    assert analyze_loss(lambda p, y: jnp.sum((p - y) ** 2, axis), (4, 4)).reduction is reduction


@pytest.mark.parametrize("name", ROWWISE_MODELS)
def test_rowwise_model_is_proved(name):
    assert analyze_model(ROWWISE_MODELS[name]).is_rowwise


@pytest.mark.parametrize("row_count", [3, ROW_COUNT], ids=["square", "tall"])
@pytest.mark.parametrize("name", MIXING_MODELS)
def test_model_that_mixes_rows_is_not_proved(name, row_count):
    assert not analyze_model(MIXING_MODELS[name], row_count).is_rowwise


def test_operation_that_mixes_rows_is_named():
    properties = analyze_model(MIXING_MODELS["cumulative"])
    assert (properties.unproved_operation, properties.is_undecided) == ("cumsum", False)


def test_loop_is_undecided():
    properties = analyze_model(lambda w, x: lax.fori_loop(0, 2, lambda _, h: h * w, x))
    assert not properties.is_rowwise
    assert (properties.unproved_operation, properties.is_undecided) == ("scan", True)


def test_result_depends_on_the_constants_of_a_shared_program():
    mean, total = (lambda p, y: jnp.sum(p - y) / len(y)), (lambda p, y: jnp.sum(p - y) / 5)
    assert trace(mean, ROW_VALUES, ROW_VALUES).program is trace(total, *[ROW_VALUES] * 2).program
    assert analyze_loss(mean).reduction is Reduction.MEAN
    assert analyze_loss(total).reduction is Reduction.SUM
