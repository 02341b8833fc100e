"""Whitened and scaled coordinates condition the design matrix, and preserve its predictions."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradfit._dtypes import FLOAT64_EPSILON
from gradfit._linalg.design import BLOCK_ROWS, Block, Design
from gradfit._linalg.least_squares import minimize_squares
from gradfit._linalg.preconditioning import (
    compute_scaling,
    compute_whitening,
    is_well_conditioned,
    transform_design_matrix,
)
from tests.oracles import add_intercept_column


def build_design(x, weights=None):
    rows, size = Block(np.ones((len(x), 1)), x, np.ones((len(x), 1)), weights), x.shape[1]
    return Design(rows, np.zeros(size), 1.0, 0.0, np.arange(1 + size), FLOAT64_EPSILON)


@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("separation", [1.0, 1e-6], ids=["gram", "qr"])
def test_whitened_columns_are_orthonormal(separation, is_weighted, regression_data, rng):
    x, weights = regression_data[0] + [0, 0, 1e3], rng.rand(200) if is_weighted else np.ones(200)
    x[:, 1] = x[:, 0] + separation * x[:, 1]
    design, params = build_design(x, weights if is_weighted else None), rng.randn(4)
    transform = compute_whitening(design, minimize_squares(design))
    matrix = transform_design_matrix(design, transform)
    assert_allclose(weights * matrix @ matrix.T / weights.sum(), np.eye(4), atol=1e-8)
    assert_allclose(transform.transform(params) @ matrix, add_intercept_column(x) @ params)


def test_whitening_drops_a_coordinate_and_splits_the_slope_of_repeated_columns(regression_data):
    design = build_design(regression_data[0][:, [0, 1, 1]])
    transform = compute_whitening(design, minimize_squares(design))
    coordinates = transform.transform(np.array([1.0, 2.0, 6.0, 0.0]))
    assert coordinates.shape == (3,)
    assert_allclose(transform.inverse_transform(coordinates), [1, 2, 3, 3])


@pytest.mark.parametrize("row_count", [20, BLOCK_ROWS + 7])
def test_scaling_standardizes_each_feature(row_count, rng):
    x, params = rng.randn(row_count, 2) * [1e-3, 50] + [1, -20], rng.randn(3)
    design = replace(build_design(x), order=np.array([2, 0, 1]))
    transform = compute_scaling(design)
    matrix = transform_design_matrix(design, transform)
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    assert_allclose(matrix.T, add_intercept_column(standardized), atol=1e-9)
    assert_allclose(transform.transform(params) @ matrix, x @ params[:2] + params[2])


def test_scaling_gives_a_constant_feature_no_slope(rng):
    transform = compute_scaling(build_design(np.column_stack([rng.randn(30), np.full(30, 0.1)])))
    params = transform.inverse_transform(np.ones(3))
    assert params[1] > 0
    assert params[2] == 0


@pytest.mark.parametrize(
    ("build_column", "expected"),
    [
        pytest.param(lambda x: 1e8 * x[:, 2], True, id="large_units"),
        pytest.param(lambda x: x[:, 2] + 50, True, id="small_offset"),
        pytest.param(lambda x: x[:, 2] + 1e6, False, id="large_offset"),
        pytest.param(lambda x: x[:, 0] + 1e-3 * x[:, 2], False, id="correlated"),
        pytest.param(lambda x: x[:, 0], False, id="dependent"),
    ],
)
def test_conditioning_of_raw_columns(build_column, expected, regression_data):
    x, _ = regression_data
    x[:, 2] = build_column(x)
    assert is_well_conditioned(minimize_squares(build_design(x))) == expected
