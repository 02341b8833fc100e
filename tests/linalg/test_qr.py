"""QR finds the numerical rank, and the solution with the least-norm slopes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg import qr
from gradfit._linalg.design import BLOCK_ROWS, Block, Design
from tests.oracles import add_intercept_column


def build_design(x, weights=None, ridge=0.0, epsilon=FLOAT64_EPSILON):
    rows, size = Block(np.ones((len(x), 1)), x, np.zeros((len(x), 1)), weights), x.shape[1]
    return Design(rows, ridge * np.ones(size), 1.0, 0.0, np.arange(1 + size), epsilon)


@pytest.mark.parametrize("row_count", [10, BLOCK_ROWS + 7])
def test_factors_describe_the_weighted_and_penalized_gram_matrix(row_count, rng):
    x, weights = rng.randn(row_count, 2), rng.rand(row_count)
    factors, matrix = qr.factorize(build_design(x, weights, 0.5)), add_intercept_column(x)
    xtx = weights * matrix.T @ matrix + np.diag([0, 0.5, 0.5])
    assert (factors.rank, factors.dependent_columns) == (3, ())
    assert not np.tril(factors.compute_root(), -1).any()
    assert_allclose(factors.multiply(np.eye(3)), xtx, rtol=1e-10)
    assert_allclose(factors.solve(xtx), np.eye(3), atol=1e-12)
    assert_allclose(factors.column_norms, np.sqrt(xtx.diagonal()))


@pytest.mark.parametrize("separation", [1.0, 1e-10])
def test_ill_conditioned_design_has_full_rank(separation, regression_data):
    x, _ = regression_data
    x[:, 1] = x[:, 0] + separation * x[:, 1]
    factors, standardized = qr.factorize(build_design(x)), (x - x.mean(axis=0)) / x.std(axis=0)
    assert factors.rank == 4
    assert factors.condition_number == pytest.approx(np.linalg.cond(standardized), rel=1e-4)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_rank_does_not_depend_on_units(scale, regression_data):
    x, _ = regression_data
    factors = qr.factorize(build_design(x * [1, scale, 1]))
    assert factors.rank == 4
    assert factors.column_norms[2] / scale == pytest.approx(np.linalg.norm(x[:, 1]))


@pytest.mark.parametrize(
    ("build_column", "dependent_columns"),
    [
        pytest.param(lambda x: 1e3 * x[:, 1], (2, 4), id="multiple"),
        pytest.param(lambda x: x[:, 0] - 2 * x[:, 2] + 1, (1, 3, 4), id="combination"),
        pytest.param(lambda x: np.full(len(x), 0.1), (4,), id="constant"),
        pytest.param(lambda x: np.zeros(len(x)), (4,), id="zero"),
    ],
)
def test_dependent_columns_get_least_norm_slopes(build_column, dependent_columns, regression_data):
    x, y = regression_data
    x = np.column_stack([x, build_column(x)])
    design = build_design(x)
    factors = qr.factorize(design)
    assert (factors.rank, factors.dependent_columns) == (4, dependent_columns)
    assert factors.condition_number == np.inf
    slopes = factors.solve(add_intercept_column(x - design.shift).T @ y)[1:]
    expected = np.linalg.pinv(x - x.mean(axis=0), rtol=1e-10) @ (y - y.mean())
    assert_allclose(slopes, expected, rtol=1e-8, atol=1e-12)


def test_rank_is_at_most_the_row_count(rng):
    assert qr.factorize(build_design(rng.randn(4, 9))).rank == 4


@pytest.mark.parametrize(("epsilon", "rank"), [(FLOAT64_EPSILON, 5), (2.0**-23, 4)])
def test_dependence_is_judged_by_the_rounding_of_the_input(epsilon, rank, regression_data):
    x, _ = regression_data
    x = np.column_stack([x, x[:, 0] + x[:, 1]]).astype(np.float32).astype(float)
    assert qr.factorize(build_design(x, epsilon=epsilon)).rank == rank


def test_dependence_is_found_under_a_large_offset(regression_data):
    x, _ = regression_data
    factors = qr.factorize(build_design(np.column_stack([x, x[:, 0] + 1e9])))
    assert (factors.rank, factors.dependent_columns) == (4, (1, 4))


def test_overflow_raises_with_the_remedy():
    x = np.resize([1e308, -1e308, 0.0], (30, 1))
    with np.errstate(all="ignore"), pytest.raises(ValueError, match=r"too large.*Rescale"):
        qr.factorize(build_design(x))
