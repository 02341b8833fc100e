"""Unusual containers and dtypes give the answer for plain float64 arrays."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import gradfit as gf

X, Y = gf.datasets.stackloss()
FRAME = pd.DataFrame(X, columns=["dose", "b", "c"])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_float16_frame_has_the_rank_of_the_same_array(convert, rng):
    x = rng.randn(21, 2).astype(np.float16)
    x = np.column_stack([x, x.sum(axis=1)])
    with pytest.warns(gf.SingularWarning):
        actual, expected = (gf.solve(gf.Problem(values, Y)) for values in (convert(x), x))
    assert_allclose(actual.params["slope"], expected.params["slope"])


def test_record_batch_is_matched_by_name():
    batch = pa.RecordBatch.from_pandas(FRAME)
    fit = gf.solve(gf.Problem(batch, Y))
    assert_allclose(fit.predict(batch.select(["c", "dose", "b"])), fit.predict(X))


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(">f8"),
        lambda a: pd.DataFrame(a.astype(">f8")) if a.ndim > 1 else pd.Series(a.astype(">i4")),
        lambda a: (pl.DataFrame(a) if a.ndim > 1 else pl.Series(a)).cast(pl.Int128),
    ],
    ids=["big_endian", "big_endian_frame", "int128"],
)
def test_dtype_does_not_change_the_answer(convert):
    problem = gf.Problem(convert(X), convert(Y))
    expected = gf.solve(gf.Problem(X, Y))
    assert_allclose(gf.solve(problem).params["slope"], expected.params["slope"])
    swapped = jax.tree.map(lambda leaf: np.asarray(leaf, ">f8"), expected.params)
    assert problem.objective(swapped) == pytest.approx(expected.loss)


def test_split_raw_keys_stay_fixed():
    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    problem = gf.Problem(
        X,
        Y,
        model=lambda p, x: x @ p["w"] + jax.random.normal(p["keys"][1]),
        init={"w": np.zeros(3), "keys": keys},
    )
    assert (gf.solve(problem).params["keys"] == keys).all()


@pytest.mark.parametrize("model", [gf.models.linear, gf.models.mlp], ids=["linear", "mlp"])
def test_several_outputs_work_without_rank_promotion(model):
    y = np.column_stack([Y, -Y])
    init = gf.models.mlp_init(X, y, 2) if model is gf.models.mlp else None
    with jax.numpy_rank_promotion("raise"):
        problem = gf.Problem(X, y, model=model, init=init, weights=Y)
        run = gf.fit(problem, optax.adam(0.01), steps=3, standardize=True)
        assert problem.objective(run.params) == pytest.approx(run.loss)
        assert run.status == "stopped"


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (FRAME, {"model": lambda p, x: p * x["dose"], "init": 1}, r"'dose'.*x\[:, k\]"),
        (FRAME, {"model": lambda p, x: p[x[:, 0]], "init": np.ones(2)}, r"astype\(int\)"),
        (
            FRAME,
            {"model": lambda p, x: p["v"][x[:, 0].astype(int)], "init": {"v": [200, 200]}},
            r"init\['v'\] is a Python list.*np.array",
        ),
        (FRAME.assign(b=[*map(str, range(20)), "?"]), {}, r"'\?' at row 20.*na_values='\?'"),
        (FRAME.to_records(), {}, "structured array"),
    ],
    ids=["column_name", "float_index", "list", "placeholder", "records"],
)
def test_error_names_the_value_and_the_remedy(x, arguments, message):
    with pytest.raises(TypeError, match=message):
        gf.Problem(x, Y, **arguments)


@pytest.mark.slow
def test_inputs_on_different_devices_are_fitted():
    script = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import gradfit as gf, optax
x, y = map(jax.device_put, gf.datasets.line(), jax.devices())
print(gf.fit(gf.Problem(x, y), optax.lbfgs(), steps=30).status)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "converged"
