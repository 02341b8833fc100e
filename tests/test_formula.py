"""`Problem.from_formula`, against statsmodels' formulas."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import gradfit as gf

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "y": _rng.normal(size=60),
        "x": _rng.uniform(1, 2, 60),
        "group": _rng.choice(["a", "b", "c"], 60),
        "year": _rng.choice([70, 71, 75], 60),
    },
    index=_rng.permutation(60),
)


def cube(values):
    return values**3


def assert_matches_statsmodels(formula, table, rows):
    summary = gf.summary(gf.solve(gf.Problem.from_formula(formula, table)))
    expected = smf.ols(formula, table if isinstance(table, pd.DataFrame) else TABLE).fit()
    assert_allclose(sorted(summary.covariance.diagonal()), sorted(expected.bse**2), rtol=1e-6)
    band = expected.get_prediction(rows).conf_int(obs=True)
    assert_allclose(np.transpose(summary.prediction_band(rows)), band, rtol=1e-6)
    assert_allclose(summary.cooks_distance, expected.get_influence().cooks_distance[0], 1e-6, 1e-12)


@pytest.mark.parametrize(
    "formula", ["y ~ x * group + C(year)", "y ~ 0 + group + cube(x)", "np.exp(y) ~ center(x)"]
)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
def test_figures_match_statsmodels(formula, convert):
    assert_matches_statsmodels(formula, convert(TABLE), TABLE[:2])


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Advertising", "Sales ~ TV * Radio"),
        ("Auto", "mpg ~ horsepower + I(horsepower**2) + C(origin)"),
        ("Carseats", "Sales ~ Price * ShelveLoc + Income:Advertising + US"),
    ],
)
def test_textbook_tables_match_statsmodels(name, formula):
    if "GRADFIT_TABLES" not in os.environ:
        pytest.skip("GRADFIT_TABLES does not name a directory with the textbook's tables")
    table = pd.read_csv(Path(os.environ["GRADFIT_TABLES"], f"{name}.csv"), na_values="?").dropna()
    assert_matches_statsmodels(formula, table, table[:5])


def test_raw_rows_work_after_replace_and_pickling():
    problem = gf.Problem.from_formula("np.exp(y) ~ scale(x) + group", TABLE, weights="x")
    fit = pickle.loads(pickle.dumps(gf.solve(problem.replace(loss=gf.losses.sse))))
    expected = smf.wls("np.exp(y) ~ x + group", TABLE, weights=TABLE["x"]).fit()
    assert_allclose(fit.predict(TABLE.iloc[0].to_dict()), expected.fittedvalues[:1])
    assert fit.loss_on(TABLE, TABLE) == pytest.approx(np.sum(expected.resid**2))
    assert_allclose(fit.predict(problem.x), expected.fittedvalues)


def test_single_variable_and_intercept_only_formulas():
    fit = gf.solve(gf.Problem.from_formula("y ~ np.log(x)", TABLE))
    assert_allclose(fit.predict([1.0]), fit.params["intercept"])
    assert_allclose(
        gf.solve(gf.Problem.from_formula("y ~ 1", TABLE)).predict(TABLE), TABLE["y"].mean()
    )


def test_text_target_gives_named_classes():
    fit = gf.solve(gf.Problem.from_formula("group ~ x", TABLE, loss=gf.losses.softmax))
    assert gf.summary(fit).parameter_names[-1] == "slope[x, c]"
    assert fit.loss_on(TABLE, TABLE["group"]) == pytest.approx(fit.loss)
    pair = TABLE[TABLE["group"] != "a"]
    problem = gf.Problem.from_formula("group ~ x", pair, loss=gf.losses.logistic)
    assert (problem.y == (pair["group"] == "c")).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group": "d"}, "'group' has the category 'd'"),
        ({"year": 72}, "'year' has the category 72"),
        ({"x": 5.0}, "has the category 5"),
        ({"group": [None, "a"]}, "'group' is missing at row 0"),
        ({"x": [1, np.nan]}, "'x' is missing at row 1"),
        ({"x": "low"}, "'x' held numbers"),
    ],
)
def test_invalid_new_row_is_named_and_leaves_the_fit_usable(changes, message):
    formula = "y ~ x + group + C(year) + C(np.round(x))"
    fit = gf.solve(gf.Problem.from_formula(formula, TABLE))
    expected = fit.predict(TABLE[:2])
    with pytest.raises((ValueError, TypeError), match=message):
        fit.predict(TABLE[:2].assign(**changes))
    assert_allclose(fit.predict(TABLE[:2]), expected)


REORDERED = TABLE["x"][::-1]
_with_text = TABLE.assign(x=["?", *map(str, range(59))])


@pytest.mark.parametrize(
    ("formula", "table", "message"),
    [
        ("y ~ x", TABLE.assign(y=TABLE["y"].shift()), "'y' is missing at row 0"),
        ("y ~ x", _with_text, r"'\?' at row 0.*na_values"),
        ("y ~ poly(x, 2)", _with_text, r"'\?' at row 0"),
        ("y ~ z", TABLE, "The table has 'y', 'x'"),
        ("group ~ x", TABLE, "losses.softmax"),
        ("y ~ x | year", TABLE, "one set of terms"),
        ("y ~ pd.cut(x, [0, 1.2, 1.5])", TABLE, "no value for some row"),
        ("y ~ day", TABLE.assign(day=pd.date_range("2020", periods=60).date), "dates in 'day'"),
        ("y ~ REORDERED", TABLE, "different indexes"),
        ("x + y", TABLE, "must be text such as"),
        ("y ~ x", TABLE.to_numpy(), "must be a data frame"),
    ],
)
def test_invalid_table_is_rejected(formula, table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.Problem.from_formula(formula, table)


@pytest.mark.parametrize(
    "term", ["I(x - x.mean())", "I(x / x.max())", "I(x > x.median())", "x.rank()"]
)
def test_term_that_reads_other_rows_encodes_only_its_own_table(term):
    fit = gf.solve(gf.Problem.from_formula(f"y ~ {term}", TABLE))
    assert fit.loss_on(TABLE, TABLE) == pytest.approx(fit.loss)
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit.predict(TABLE[:5])


@pytest.mark.parametrize(
    "table",
    [
        TABLE.astype({"year": "int8"}),
        TABLE.convert_dtypes(),
        TABLE.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(TABLE).cast({"year": pl.Int128}),
        pl.from_pandas(TABLE).cast({"year": pl.Decimal(5, 2)}),
    ],
    ids=["int8", "nullable", "arrow", "int128", "decimal"],
)
def test_dtype_does_not_change_the_design(table):
    actual, expected = (
        gf.Problem.from_formula("y ~ I(year**11) + group", rows)
        for rows in (table, TABLE.astype({"year": float}))
    )
    assert_allclose(actual.x, expected.x)


def test_new_rows_have_one_meaning():
    knot = 1.5
    fit = gf.solve(gf.Problem.from_formula("y ~ np.maximum(x - knot, 0)", TABLE))
    expected = fit.params["intercept"] + fit.params["slope"] * (2 - knot)
    assert_allclose(fit.predict([{"x": 2, "knot": 0}]), expected)
    with pytest.raises(ValueError, match="no column names"):
        fit.predict([[2.0]])
