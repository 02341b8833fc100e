"""Validation and conversion of pandas and polars inputs."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import add_intercept_column, get_coefficients, solve_lstsq

X, Y = [1.0, 2.0, 4.0], [1.0, 3.0, 2.0]
parametrize_libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"town": ["a", "b"]}), "'town'.*get_dummies"),
        (pd.DataFrame({"town": ["a", "b", "c"]}), "'town': .*get_dummies"),
        (pd.DataFrame({"town": pd.Categorical([1, 2])}), "'town'.*get_dummies"),
        (pl.DataFrame({"town": ["a", "b"]}), "'town'.*to_dummies"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2020-01-02"])}), "'day'.*days since"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=3)}), "'day': .*days since"),
        (pd.DataFrame({"n": pd.array([1, None], "Int64")}), "row 1, column 'n'.*dropna"),
        (pd.DataFrame({"a": X, "b": pd.array([1, None, 2])}), "row 1, column 'b'"),
        (pl.DataFrame({"n": [True, None]}), "row 1, column 'n'.*drop_nulls"),
        (pl.DataFrame({"a": X, "b": [1, None, 2]}), "missing at row 1, column 'b'"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), "'a'.*[Rr]ename"),
    ],
)
def test_invalid_column_error_has_name_and_suggestion(frame, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.Problem(frame, Y[: len(frame)])


def test_lazy_frame_is_rejected():
    with pytest.raises((TypeError, ValueError), match="collect"):
        gf.Problem(pl.DataFrame({"a": X}).lazy(), Y)


def test_mismatched_indexes_are_rejected():
    with pytest.raises(ValueError, match="different indexes"):
        gf.Problem(pd.Series(X), pd.Series(Y, [2, 1, 0]))


@parametrize_libraries
def test_one_error_lists_every_invalid_column_with_runnable_code(library, rng):
    frame = library.DataFrame(
        {
            "id": [f"n{k}" for k in range(60)],
            "town": ["a", "b", None] * 20,
            "day": np.arange(60).astype("datetime64[D]").astype("datetime64[us]"),
            "size": rng.rand(60),
        }
    )
    with pytest.raises(TypeError, match=r"'id': varied text\. Drop") as error:
        gf.Problem(frame, np.zeros(60))
    town_suggestion, day_suggestion = str(error.value).splitlines()[2:]
    namespace = {"frame": frame, "pd": pd, "pl": pl}
    encoded = eval(town_suggestion.partition("Use ")[2], namespace)
    assert encoded.shape == (40, 4)  # Rows with a null town are dropped, and `size` is not encoded.
    assert list(eval(day_suggestion.partition("first: ")[2], namespace)) == list(range(60))


def test_column_name_as_target_is_rejected(regression_data):
    frame = pd.DataFrame(regression_data[0], columns=["a", "b", "c"])
    with pytest.raises(TypeError, match=r"y=table\['c'\]"):
        gf.Problem(frame, "c")


def test_target_among_features_warns(regression_data):
    frame = pd.DataFrame(regression_data[0], columns=["a", "b", "c"])
    with pytest.warns(UserWarning, match="'c' is also a column of x"):
        gf.Problem(frame, frame["c"])


def test_predict_rejects_row_given_as_series(regression_data):
    x, y = regression_data
    frame = pd.DataFrame(x, columns=["a", "b", "c"])
    with pytest.raises(ValueError, match=r"iloc\[\[0\]\]"):
        gf.solve(gf.Problem(frame, y)).predict(frame.iloc[0])


def test_sparse_and_nullable_columns_are_converted(regression_data):
    x, y = regression_data
    frame = pd.get_dummies(pd.Series(x[:, 0] > 0), prefix="high", drop_first=True, sparse=True)
    frame = frame.assign(
        b=pd.array(x[:, 1].round().astype(int), "Int64"), c=pd.array(x[:, 2] > -1, "boolean")
    )
    array = np.column_stack([x[:, 0] > 0, x[:, 1].round(), x[:, 2] > -1])
    assert_allclose(get_coefficients(gf.solve(gf.Problem(frame, y))), solve_lstsq(array, y))


@parametrize_libraries
def test_feature_columns_are_matched_by_name(library, regression_data):
    x, y = regression_data
    frame = library.DataFrame({"a": x[:, 0], "b": x[:, 1] > 2, "c": np.round(x[:, 2]).astype(int)})
    fit = gf.solve(gf.Problem(frame, library.Series(y)))
    array = np.column_stack([x[:, 0], x[:, 1] > 2, np.round(x[:, 2])])
    expected = add_intercept_column(array) @ solve_lstsq(array, y)
    assert_allclose(fit.predict(frame[["c", "a", "b"]]), expected)
    assert fit.loss_on(frame[["c", "a", "b"]], y) == pytest.approx(fit.loss)
    assert "slope[b]" in repr(gf.solve(fit.problem.replace(loss=gf.losses.sse)))
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        fit.predict(frame[["a", "c"]])


def test_target_columns_are_matched_by_name(regression_data):
    x, y = regression_data
    targets = pd.DataFrame({"original": y, "negated": -y})
    fit = gf.solve(gf.Problem(x, targets))
    assert fit.loss_on(x, targets[["negated", "original"]]) == pytest.approx(fit.loss)
    assert "slope[0, negated]" in repr(fit)


def test_series_feature_is_matched_by_name(regression_data):
    x, y = regression_data
    frame = pd.DataFrame(x, columns=["a", "b", "c"])
    fit = gf.solve(gf.Problem(frame["b"], y))  # Not column 0, which a positional match would take.
    expected = np.polyval(np.polyfit(x[:, 1], y, 1), x[:, 1])
    assert_allclose(fit.predict(frame), expected)
    assert_allclose(fit.predict(frame["b"]), expected)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        fit.predict(frame["a"])


def test_replace_checks_index_and_matches_columns_by_name(regression_data):
    x, y = pd.DataFrame(regression_data[0], columns=["a", "b", "c"]), pd.Series(regression_data[1])
    problem = gf.Problem(x, y, init={"intercept": 1, "slope": pd.Series([1, 2, 3])})
    for overrides in ({"y": y.sort_values()}, {"weights": y.abs().sort_values()}):
        with pytest.raises(ValueError, match="different indexes"):
            problem.replace(**overrides)
    reordered = problem.replace(x=x[["c", "b", "a"]])
    assert reordered.objective(reordered.init) == problem.objective(problem.init)
