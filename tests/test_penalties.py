"""The built-in penalties as functions. Penalized optima are in `solvers/test_penalized`."""

import chex
import jax
import numpy as np
import pytest

import gradfit as gf
from gradfit import penalties

PARAMS = {"intercept": np.array(10.0), "slope": np.array([3.0, -4.0, 0.0])}


@pytest.mark.parametrize(
    ("penalty", "expected_value", "expected_gradient"),
    [
        (penalties.ridge(0.5), 12.5, [3, -4, 0]),
        (penalties.lasso(2), 14, [2, -2, 0]),
        (penalties.elastic_net(2, 0.5), 26.5, [5, -6, 0]),
    ],
    ids=["ridge", "lasso", "elastic_net"],
)
def test_value_and_gradient_exclude_intercept(penalty, expected_value, expected_gradient):
    chex.assert_trees_all_close(
        jax.value_and_grad(penalty)(PARAMS),
        (expected_value, {"intercept": 0.0, "slope": np.array(expected_gradient, float)}),
    )


@pytest.mark.parametrize(("skip", "expected"), [((), 125), ("slope", 100), (["intercept"], 25)])
def test_skip_selects_unpenalized_leaves(skip, expected):
    assert penalties.ridge(1, skip=skip)(PARAMS) == expected


def test_problem_repr_lists_only_penalized_leaves():
    x, y = gf.datasets.line()
    init = gf.models.mlp_init(x, y, hidden=[8, 5])
    problem = gf.Problem(x, y, model=gf.models.mlp, init=init, penalty=penalties.ridge(1e-6))
    assert "weight" in repr(problem)
    assert "bias" not in repr(problem)
