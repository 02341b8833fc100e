"""A call leaves the process's thread limits, start method and streams as they were."""

import os
import subprocess
import sys

import pytest

import gradfit as gf


def run_script(script):
    """Use a new process, since this one has already set a BLAS limit and a start method."""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="BLAS has one thread anyway")
def test_solving_in_threads_restores_blas_thread_count(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    run_script("""
import gradfit as gf, numpy as np
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
x = np.random.RandomState(0).randn(20_000, 6)
problem = gf.Problem(x[:, 1:], x.sum(axis=1), loss=gf.losses.huber(1.0))
for _ in range(4):
    with ThreadPoolExecutor(4) as pool:
        assert {fit.status for fit in pool.map(gf.solve, [problem] * 8)} == {"converged"}
    assert {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"} == {2}
""")


def test_start_method_can_be_set_after_fit():
    run_script("""
import multiprocessing, gradfit as gf
for progress in (False, None, True):
    gf.fit(gf.Problem(*gf.datasets.line()), gf.sgd(1e-4), steps=3, progress=progress)
multiprocessing.set_start_method("spawn")
""")


@pytest.mark.parametrize("progress", [False, None, True])
def test_fit_runs_without_stderr(progress, line_problem, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert len(gf.fit(line_problem, gf.sgd(1e-4), steps=3, progress=progress).history) == 4
