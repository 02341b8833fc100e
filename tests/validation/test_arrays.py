"""Validation and conversion of `x`, `y` and `weights` given as arrays."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import get_coefficients, solve_lstsq

X, Y = [1.0, 2.0, 4.0], [1.0, 3.0, 2.0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": [], "y": []}, "y has no rows"),
        ({"x": np.zeros((3, 0))}, "no columns"),
        ({"x": 3.0}, "single number"),
        ({"x": None}, "NoneType"),
        ({"x": {"a": X}}, "it is a dict"),
        ({"y": [1, 2]}, "x has 3 rows, but y has 2"),
        ({"x": np.ones((2, 3))}, r"pass x\.T"),
        ({"x": [[1, 2], [3], [4, 5]]}, "differ in length"),
        ({"x": [1, "two", 3]}, "'two' at row 1"),
        ({"x": ["1", "2", "3"]}, "'1' at row 0"),
        ({"y": [1, None, 3]}, "None at row 1"),
        ({"x": np.arange(3).astype("datetime64[D]")}, "not a number"),
        ({"x": np.arange(3).astype("timedelta64[D]")}, "not a number"),
        ({"y": [1, 2j, 3]}, "complex"),
        ({"x": np.ma.array(X, mask=[0, 1, 0])}, "masked at row 1"),
        ({"x": scipy.sparse.eye(3)}, "toarray"),
        ({"x": [[1, 2], [3, np.nan], [np.nan, 1]]}, "x is NaN or missing at row 1, column 1"),
        ({"y": jnp.array([1, 2, np.inf])}, "y is infinite at row 2"),
        ({"y": [0, -1, 1], "loss": gf.losses.logistic}, "-1 at row 1, but logistic"),
        ({"y": [0, -1, 1], "loss": gf.losses.poisson}, "-1 at row 1, but poisson"),
        ({"weights": [1, np.nan, 1]}, "weights is NaN or missing at row 1"),
        ({"weights": [1, -2, 1]}, "-2 at row 1"),
        ({"weights": [0, 0, 0]}, "every weight is zero"),
        ({"weights": [1, 1]}, "weights has 2"),
        ({"weights": np.ones((3, 1))}, "one weight per row"),
    ],
)
def test_invalid_array_is_rejected(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.Problem(**{"x": X, "y": Y, **overrides})


@pytest.mark.parametrize(
    ("x_dtype", "y_dtype", "expected_dtype"),
    [
        (np.float32, np.float32, np.float32),
        (np.float16, np.float32, np.float32),
        (np.float32, np.float64, np.float64),
        (np.uint8, np.int8, np.float64),
        (np.float32, np.int64, np.float64),
        (object, np.float32, np.float64),
    ],
)
def test_result_dtype_follows_data_dtypes(x_dtype, y_dtype, expected_dtype):
    problem = gf.Problem(np.array(X, x_dtype), np.array(Y, y_dtype))
    fit = gf.fit(problem, optax.adam(0.1), steps=3)
    value, predictions = problem.objective(fit.params), fit.predict(np.float32([1]))
    for array in (fit.params["slope"], fit.history.loss, value, predictions):
        assert array.dtype == expected_dtype
    assert_allclose(get_coefficients(gf.solve(problem)), solve_lstsq(X, Y))


def test_predict_rejects_mismatched_feature_shape(regression_data):
    with pytest.raises(ValueError, match=r"shape \(3,\), but .* \(200, 3\)"):
        gf.solve(gf.Problem(*regression_data)).predict([1, 2, 3])
