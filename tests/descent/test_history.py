"""Which steps `fit` records, and the validation loss."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradfit as gf
from gradfit._descent import history
from tests.oracles import add_intercept_column, get_iterates


def test_record_every_includes_final_step(line_problem):
    full = gf.fit(line_problem, gf.sgd(1e-4), steps=10_005)
    strided = gf.fit(line_problem, gf.sgd(1e-4), steps=10_005, record_every=5000)
    assert strided.history.step.tolist() == [0, 5000, 10_000, 10_005]
    assert_array_equal(get_iterates(strided), get_iterates(full)[strided.history.step])


def test_history_over_memory_limit_is_downsampled_uniformly(line_problem, monkeypatch):
    monkeypatch.setattr(history, "HISTORY_LIMIT_BYTES", 40 * 100)
    steps = gf.fit(line_problem, gf.sgd(1e-4), steps=9999).history.step
    assert steps.tolist() == [*range(0, 9999, 128), 9999]


def test_explicit_record_every_over_memory_limit_is_rejected():
    problem = gf.Problem(np.ones((2, 10**6)), [1, 2])
    with pytest.raises(ValueError, match=r"80 GB. Raise record_every"):
        gf.fit(problem, gf.sgd(1e-9), steps=10**4, record_every=1)


def test_validation_loss_excludes_penalty(regression_data):
    x, y = regression_data
    problem = gf.Problem(x[:150], y[:150], penalty=gf.penalties.ridge(1))
    fit = gf.fit(
        problem, optax.adam(0.1), steps=300, validation=(x[150:], y[150:]), standardize=True
    )
    residuals = get_iterates(fit) @ add_intercept_column(x[150:]).T - y[150:]
    assert_allclose(fit.history.validation_loss, np.mean(residuals**2, axis=1))
