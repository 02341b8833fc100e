"""Validation of the options of `Problem`, `fit`, `sgd`, `compare` and `sweep`."""

import numpy as np
import optax
import pytest

import gradfit as gf


def test_problem_rejects_feature_names_of_wrong_length():
    with pytest.raises((ValueError, TypeError), match="feature_names"):
        gf.Problem([1.0, 2.0, 4.0], [1.0, 3.0, 2.0], feature_names=["a", "b"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": True}, "steps must be a whole number"),
        ({"steps": "10"}, "steps must be a whole number"),
        ({"tol": -1}, "tol must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"record_every": 0}, "record_every must be"),
        ({"seed": None}, "seed must be"),
        ({"standardize": "no"}, "True or False"),
        ({"validation": np.ones(3)}, "must be a pair"),
        ({"validation": ([1, 2], [1])}, "in validation, x has 2 rows"),
        ({"optimizer": optax.adam}, r"Call it: adam\("),
        ({"optimizer": "adam"}, "must be an optax optimiser"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 2, 0.5)}, "lookahead keeps two copies"),
        ({"problem": ([1], [2])}, "must be a Problem"),
    ],
)
def test_fit_rejects_invalid_option(options, message, line_problem):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.fit(**{"problem": line_problem, "optimizer": gf.sgd(1e-4), **options})


@pytest.mark.parametrize(
    "learning_rate", [0, -0.1, np.nan, np.inf, "0.1", None, optax.constant_schedule(1)]
)
def test_sgd_rejects_invalid_learning_rate(learning_rate):
    with pytest.raises((TypeError, ValueError), match="rate"):
        gf.sgd(learning_rate)


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ({}, {}, "nothing to compare"),
        ([gf.sgd(1)], {}, "must be a Mapping"),
        ({"a": optax.adam}, {}, "the run 'a'"),
        ({"a": gf.sgd(1)}, {"epochs": 3}, "no option 'epochs'"),
    ],
)
def test_compare_rejects_invalid_argument(runs, options, message, line_problem):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.compare(line_problem, runs, **options)


@pytest.mark.parametrize(
    ("make_optimizer", "learning_rates", "message"),
    [
        (gf.sgd(1), [1], "make_optimizer must be a function"),
        (gf.sgd, [], "empty"),
        (optax.sgd, [-1], "each learning rate"),
    ],
)
def test_sweep_rejects_invalid_argument(make_optimizer, learning_rates, message, line_problem):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.sweep(line_problem, make_optimizer, learning_rates)
