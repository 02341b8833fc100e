"""`fit` with `batch_size`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from tests.oracles import add_intercept_column, get_iterates, run_numpy_descent

# The linear losses that expose each batch are unbounded below.
ignore_unbounded_loss = pytest.mark.filterwarnings("ignore:The loss keeps falling")


def compute_batch_gradients(seed, **arguments):
    """Return six steps' gradients. Entry i is nonzero exactly where row i is in the batch."""
    problem = gf.Problem(np.eye(10), np.zeros(10), **arguments)
    fit = gf.fit(problem, gf.sgd(1.0), steps=6, batch_size=4, seed=seed, record_every=1)
    return -np.diff(fit.history.params["slope"], axis=0)


@ignore_unbounded_loss
@pytest.mark.parametrize(("reduce", "divisor"), [(jnp.sum, 1), (jnp.mean, 55)], ids=["sum", "mean"])
def test_epoch_contains_each_row_once_and_gradient_is_unbiased(reduce, divisor):
    weights = np.arange(1, 11)
    gradients = compute_batch_gradients(0, loss=lambda p, y: reduce(p - y), weights=weights)
    batch_sizes = (gradients != 0).sum(axis=1)
    assert batch_sizes.tolist() == [4, 4, 2] * 2
    for epoch in (slice(0, 3), slice(3, 6)):
        assert_allclose(batch_sizes[epoch] @ gradients[epoch] / 10, weights / divisor)


@ignore_unbounded_loss
def test_row_order_depends_on_seed_and_epoch():
    batches, same_seed_batches, other_seed_batches = (
        compute_batch_gradients(seed, loss=jnp.subtract) != 0 for seed in (0, 0, 1)
    )
    assert_array_equal(batches, same_seed_batches)
    assert (batches != other_seed_batches).any()
    assert (batches[:3] != batches[3:]).any()


def test_history_records_full_objective_once_per_epoch(regression_data):
    problem = gf.Problem(*regression_data, penalty=gf.penalties.ridge(0.1))
    fit = gf.fit(problem, gf.sgd(0.01), steps=16, batch_size=30)
    assert fit.history.step.tolist() == [0, 7, 14, 16]
    assert_allclose(fit.history.loss, jax.vmap(problem.objective)(fit.history.params))


def test_tol_applies_to_full_gradient(regression_data):
    x, y = regression_data
    fit = gf.fit(gf.Problem(x, y), gf.sgd(0.01), batch_size=50, tol=0.5)
    design = add_intercept_column(x)
    norms = np.linalg.norm(2 * (get_iterates(fit) @ design.T - y) @ design / len(y), axis=1)
    assert_allclose(fit.history.grad_norm, norms)
    assert norms[-1] <= 0.5 < norms[:-1].min()


def test_batch_size_above_row_count_equals_full_batch_descent(line_problem):
    fit = gf.fit(line_problem, gf.sgd(1e-4), steps=15, batch_size=1000)
    assert_allclose(get_iterates(fit), run_numpy_descent(*gf.datasets.line(), 1e-4, 15)[0])


def test_single_row_batches_support_squeezed_output_and_key_leaf(regression_data):
    key = jax.random.PRNGKey(7)
    problem = gf.Problem(
        *regression_data,
        model=lambda p, x: (x @ p["w"]).squeeze(),
        init={"w": np.zeros((3, 1)), "key": key},
    )
    fit = gf.fit(problem, gf.sgd(1e-3), batch_size=1)
    assert fit.loss < fit.history.loss[0]
    assert_array_equal(fit.params["key"], key, strict=True)
