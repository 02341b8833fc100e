"""What `bounds`, `fixed` and `sigma` accept, and the errors for what they do not."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gradfit as gf

INFINITY = np.inf
FRAME = pd.DataFrame({"age": [1.0, 2, 4], "dose": [3.0, 1, 2]})


def make_problem(init=None, **arguments):
    init = {"K": 1.0, "v": np.ones(2)} if init is None else init
    return gf.Problem([1, 2, 3], [1, 2, 4], model=lambda p, x: x, init=init, **arguments)


@pytest.mark.parametrize(
    ("init", "bounds", "lower", "upper"),
    [
        (None, {"K": (0, None)}, [0, -INFINITY, -INFINITY], [INFINITY] * 3),
        (
            None,
            {"v": ([0, None], 5), "v[1]": (None, 3)},
            [-INFINITY, 0, -INFINITY],
            [INFINITY, 5, 3],
        ),
        (None, (0, 9), [0] * 3, [9] * 3),
        (np.ones(2), ([0, -1], INFINITY), [0, -1], [INFINITY] * 2),
        ([1.0, 1.0], ([0, -1], [2, 3]), [0, -1], [2, 3]),
        ([{"w": 1.0, "b": 1.0}] * 2, {"w": (0, 2)}, [-INFINITY, 0] * 2, [INFINITY, 2] * 2),
    ],
)
def test_bounds_select_leaves_and_elements(init, bounds, lower, upper):
    assert_array_equal(make_problem(init, bounds=bounds)._parameters.bounds, [lower, upper])


def test_bounds_follow_column_names():
    for bounds in (
        {"slope[dose]": (1, None)},
        {"slope": (pd.Series({"dose": 1, "age": -INFINITY}), None)},
    ):
        assert gf.Problem(FRAME, [1, 2, 3], bounds=bounds).init["slope"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": {"K": (2, None)}}, "init has K = 1, below its lower bound 2"),
        ({"bounds": {"v": (None, [3, 0.5])}}, r"init has v\[1\] = 1, above its upper bound 0.5"),
        ({"bounds": {"K": (3, 0)}}, "bounds of K are crossed"),
        ({"bounds": {"k": (0, 3)}}, "names 'k', which is not a parameter.*Did you mean 'K'"),
        ({"bounds": {"K": 0}}, r"must be a pair \(lower, upper\)"),
        ({"bounds": {"K": (np.nan, 3)}}, "Use None for no bound"),
        ({"bounds": {"K": ("low", 3)}}, "must be None, a number or an array"),
        ({"bounds": {"v": ([0, 0, 0], 3)}}, r"shape \(3,\), but its parameters have shape \(2,\)"),
        ({"bounds": ([0, 0, 0], 3)}, "names and no order"),
        ({"bounds": [(0, 1), (0, 2)], "init": np.ones(2)}, "list of pairs"),
        ({"fixed": ["hill"]}, r"fixed names 'hill'.*are K, v\[0\] and v\[1\]"),
        ({"fixed": {"K": 2}}, "Put the values in init"),
        ({"fixed": [True, False]}, "not a mask"),
        ({"fixed": ["K", "v"]}, "nothing to fit"),
        ({"sigma": [1, 0, 1]}, "sigma is 0 at row 1"),
        ({"sigma": -1}, "sigma must be a finite number above 0"),
        ({"sigma": [1, np.nan, 1]}, "sigma is NaN or missing at row 1"),
        ({"sigma": [1, 1]}, r"sigma has shape \(2,\)"),
        ({"sigma": np.eye(3)}, "covariance matrix is not supported"),
        ({"sigma": 1, "weights": [1, 1, 1]}, "Pass only sigma"),
        ({"sigma": 1, "loss": gf.losses.mae}, "loss mae is not the sum or the mean"),
        ({"sigma": 1, "loss": lambda p, y: (p / y - 1) ** 2}, "is not the sum or the mean"),
    ],
)
def test_invalid_argument_is_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_problem(**arguments)


def test_replace_keeps_the_constraints_and_checks_a_new_init():
    problem = make_problem(bounds={"K": (0, 2)}, fixed=["v"], sigma=0.5).replace(y=[2, 3, 4])
    assert (problem.bounds, problem.fixed, problem.sigma.tolist()) == (
        {"K": (0, 2)},
        ("v",),
        [0.5] * 3,
    )
    with pytest.raises(ValueError, match="above its upper bound"):
        gf.fit(problem, gf.sgd(0.1), init={"K": 3.0, "v": np.ones(2)})


def test_objective_takes_a_fixed_leaf_as_it_is_given():
    problem = gf.Problem([0, 1], [1, 3], fixed=["intercept"])
    params = {"intercept": 1.0, "slope": 2.0}
    assert jax.jit(problem.objective)(params) == problem.objective(params) == 0
