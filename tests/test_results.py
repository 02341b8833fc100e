"""`Fit` and `Trajectory`, and the text and HTML reports of every result."""

import pickle

import cloudpickle
import jax.numpy as jnp
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gradfit as gf
from tests.helpers import normalize_whitespace


def test_at_equals_fit_with_fewer_steps(line_problem):
    long_fit, short_fit = (gf.fit(line_problem, optax.adam(0.1), steps=n) for n in (40, 10))
    assert_array_equal(long_fit.at(10).history.vectors, short_fit.history.vectors)
    assert long_fit.at(10).options == short_fit.options
    with pytest.raises(ValueError, match="ended at step 40"):
        long_fit.at(41)
    with pytest.raises(ValueError, match="nearest are 0 and 5"):
        gf.fit(line_problem, gf.sgd(1e-4), record_every=5).at(3)


def test_mutating_returned_params_has_no_effect(line_problem):
    fit = gf.solve(line_problem)
    expected = fit.predict([1])
    fit.params["slope"] = 5.0
    assert fit.predict([1]) == expected


def test_html_reports_escape_names(regression_data):
    x, y = regression_data
    name = "<script>a&b</script>"
    problem = gf.Problem(pd.DataFrame(x, columns=[name, "b", "c"]), y)
    comparison = gf.compare(problem, {name: gf.sgd(0.01)})
    for result in (problem, comparison, comparison.baseline, comparison.fits[name].history):
        assert name in repr(result)
        assert "<script>" not in result._repr_html_()
        assert "&lt;script&gt;a&amp;b" in result._repr_html_()
        assert len(repr(result).splitlines()) < 40


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_column_names_appear_escaped_in_every_report(library, regression_data):
    x, y = regression_data
    name = "<img src=x>"
    problem = gf.Problem(library.DataFrame({name: 100 * x[:, 0], "b": x[:, 1] > 2}), y)
    fit = gf.fit(problem, gf.sgd(1e-5), steps=20)
    comparison, summary = gf.compare(problem, {name: fit}), gf.summary(gf.solve(problem))
    for result in (problem, fit, fit.history, comparison, gf.explain(fit), summary):
        assert name in normalize_whitespace(result)
        assert "&lt;img src=x&gt;" in result._repr_html_()
        assert "<img" not in result._repr_html_()


def test_results_round_trip_through_cloudpickle(line_problem):
    problem = line_problem.replace(loss=lambda p, y: jnp.log1p((p - y) ** 2 / 400))
    original = gf.compare(problem, {"lbfgs": optax.lbfgs()}, steps=40)
    restored = pickle.loads(cloudpickle.dumps(original))
    assert repr(restored) == repr(original)
    assert restored.fits["lbfgs"].at(1).status == "stopped"
    assert_array_equal(*(result.fits["lbfgs"].predict([1, 2]) for result in (restored, original)))
