"""Rows that are sharded, distributed over processes, or on a GPU give the results of host rows."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from gradfit import _dtypes, _sharding
from gradfit._traced_problem import trace_problem
from tests import sharding_worker
from tests.oracles import get_coefficients, solve_lstsq

WORKER_TIMEOUT_SECONDS = 900
requires_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")


def run_workers(output_directory, device_count, *argument_lists):
    """Run one `sharding_worker` per argument list, concurrently, and return their results."""
    paths = [output_directory / f"worker{index}.json" for index in range(len(argument_lists))]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding_worker", path, *map(str, arguments)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)},
        )
        for path, arguments in zip(paths, argument_lists, strict=True)
    ]
    try:
        for process in processes:
            assert process.wait(WORKER_TIMEOUT_SECONDS) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads(path.read_text()) for path in paths]


def assert_results_close(actual, expected, label):
    assert actual.keys() == expected.keys()
    for name, result in actual.items():
        message = f"{label}: {name}"
        assert_allclose(result["params"], expected[name]["params"], rtol=1e-7, err_msg=message)
        assert result["status"] == expected[name]["status"], message


@pytest.mark.slow
def test_rows_sharded_over_four_devices_match_host_rows(tmp_path):
    mesh_modes = ["auto", "explicit", "current"]
    (results,) = run_workers(tmp_path, 4, ["host", *mesh_modes])
    for mode in mesh_modes:
        assert_results_close(results[mode], results["host"], mode)


@pytest.mark.slow
def test_rows_sharded_over_two_processes_match_host_rows(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    argument_lists = (["explicit", "--distributed", port, 2, index] for index in range(2))
    expected = sharding_worker.compute_results(np.asarray)
    for index, results in enumerate(run_workers(tmp_path, 2, *argument_lists)):
        assert_results_close(results["explicit"], expected, f"process {index}")


@pytest.mark.gpu
@requires_gpu
def test_gpu_results_match_cpu_results():
    with jax.default_device(jax.devices("cpu")[0]):
        expected = sharding_worker.compute_results(np.asarray)
    assert_results_close(sharding_worker.compute_results(jax.device_put), expected, "gpu")


@pytest.mark.gpu
@requires_gpu
def test_float32_matmul_does_not_use_tf32(rng):
    x, w = rng.randn(4096, 256).astype(np.float32), rng.randn(256, 64).astype(np.float32)
    y = x.astype(float) @ w
    problem = gf.Problem(
        *jax.device_put((x, y.astype(np.float32))),
        model=lambda w, x: x @ w,
        loss=gf.losses.mae,
        init=w,
    )
    with jax.default_matmul_precision("tensorfloat32"):  # TF32 would give errors of about 4e-3.
        assert gf.fit(problem, gf.sgd(1e-9), steps=1).history.loss[0] < 1e-4


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Treat every JAX array as device-resident, as when the default device is a GPU."""
    monkeypatch.setattr(_sharding, "_is_on_one_cpu", lambda array: False)


@pytest.mark.usefixtures("simulated_gpu")
@pytest.mark.parametrize("put_y", [np.asarray, jax.device_put], ids=["host_y", "device_y"])
@pytest.mark.parametrize("put_x", [np.asarray, jax.device_put], ids=["host_x", "device_x"])
def test_custom_two_output_model_with_resident_data(put_x, put_y, regression_data, rng):
    x, y = regression_data[0] + [0, 0, 30], rng.randn(200, 2) + np.array([5, -5])
    problem = gf.Problem(
        put_x(x), put_y(y), model=lambda p, x: p[0] + x @ p[1], init=(np.ones(2), np.ones((3, 2)))
    )
    assert_allclose(np.vstack(gf.normal_equation(problem).params), solve_lstsq(x, y), rtol=1e-9)


@pytest.mark.usefixtures("simulated_gpu")
def test_resident_targets_with_host_features_use_host_solver(regression_data):
    x, y = regression_data
    expected = gf.solve(gf.Problem(x, y, loss=gf.losses.mae, weights=1 + y**2))
    y, weights = jax.device_put((y, 1 + y**2))
    fit = gf.solve(gf.Problem(x, y, loss=gf.losses.mae, weights=weights))
    assert fit.method == expected.method
    assert_allclose(get_coefficients(fit), get_coefficients(expected), rtol=1e-12)


@pytest.mark.usefixtures("simulated_gpu")
@pytest.mark.parametrize(
    ("value", "description"), [(np.nan, "NaN or missing"), (np.inf, "infinite")]
)
def test_nonfinite_resident_value_is_located(value, description, regression_data):
    x, y = regression_data
    with pytest.raises(ValueError, match=f"x is {description} at row 150, column 2"):
        gf.Problem(jax.device_put(x).at[150, 2].set(value), y)


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda"]], ids="+".join)
@pytest.mark.parametrize(
    "model",
    [gf.models.linear, lambda p, x: x @ p["slope"] + p["intercept"]],
    ids=["builtin", "custom"],
)
def test_highest_matmul_precision_is_requested_only_with_gpu_backend(
    model, platforms, regression_data, monkeypatch
):
    monkeypatch.setattr(_dtypes, "backends", lambda: dict.fromkeys(platforms))
    init = gf.models.linear_init(*regression_data)
    problem = gf.Problem(*regression_data, model=model, init=init)
    internal_jaxpr = trace_problem(problem).widest_traces.model.all_rows.program.jaxpr
    for jaxpr in (internal_jaxpr, jax.make_jaxpr(problem.objective)(problem.init)):
        assert ("HIGHEST" in str(jaxpr)) == ("cuda" in platforms)
