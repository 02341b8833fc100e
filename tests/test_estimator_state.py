"""A pickled estimator of every released format opens, whole."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import gradfit as gf
from gradfit.sklearn import LinearRegression
from tests.stored_formats.generate import describe_estimator, generate_cases

CASES = {name: case for name, *case in generate_cases()}
STORED_PATHS = sorted((Path(__file__).parent / "stored_formats").glob("*.pickle"))


@pytest.fixture(params=STORED_PATHS, ids=lambda path: path.stem, scope="module")
def stored(request):
    """By name: the bytes of an estimator, and what the version that wrote it read from it."""
    return pickle.loads(request.param.read_bytes())


@pytest.fixture(params=CASES)
def name(request, stored):
    if request.param not in stored:
        pytest.skip("this format is older than the arguments of this case")
    return request.param


def list_referenced_names(data):
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(data)).load()
    return names


def test_every_format_has_a_stored_file():
    newest = LinearRegression().__getstate__()["gradfit_format"]
    assert [int(path.stem.rpartition("_")[2]) for path in STORED_PATHS] == [*range(1, newest + 1)]


def test_stored_estimator_opens_with_its_history(name, stored):
    (data, expected), (arguments, x, _) = stored[name], CASES[name]
    estimator = pickle.loads(data)
    for restored in (estimator, pickle.loads(pickle.dumps(estimator))):
        actual = describe_estimator(restored, x)
        assert actual.pop("loss_value") == pytest.approx(expected["loss_value"])
        np.testing.assert_allclose(actual.pop("predictions"), expected["predictions"], rtol=1e-6)
        np.testing.assert_equal(actual, {key: expected[key] for key in actual})
        assert {key: clone(restored).get_params()[key] for key in arguments} == arguments


def test_stored_unfitted_estimator_can_be_fitted(stored):
    estimator, (_, x, y) = pickle.loads(stored["unfitted"][0]), CASES["quantile"]
    np.testing.assert_allclose(estimator.fit(x, y).coef_, stored["quantile"][1]["coef"])


def test_state_refers_only_to_arrays_and_public_names(name, stored):
    public_names = {
        "gradfit.sklearn.LinearRegression",
        "functools.partial",
        *(f"gradfit.losses.{name}" for name in ("mse", "sse", "mae", "log_cosh", "poisson")),
        *(f"gradfit.losses.{name}" for name in ("logistic", "huber", "quantile", "cauchy")),
        *(f"gradfit.penalties.{name}" for name in ("ridge", "lasso", "elastic_net")),
    }
    names = list_referenced_names(pickle.dumps(pickle.loads(stored[name][0])))
    assert {name for name in names if not name.startswith("numpy.")} <= public_names


def test_newer_format_is_rejected():
    state = LinearRegression(loss=gf.losses.mae).__getstate__()
    state["gradfit_format"] += 1
    with pytest.raises(ValueError, match="Upgrade gradfit"):
        LinearRegression().__setstate__(state)
