"""Private memory use with memory-mapped data, and over many fits."""

import gc
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import psutil

import gradfit as gf
from benchmarks.timing import format_duration, print_table

BLOCK_ROW_COUNT = 50_000


def get_private_megabytes() -> float:
    """Exclude the pages of mapped files, which belong to the page cache."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def profile_memory(function: Callable[[], object]) -> list[str]:
    """Return the time of `function`, the private memory before it, and the peak during it."""
    samples, is_finished = [get_private_megabytes()], threading.Event()

    def sample_memory() -> None:
        while not is_finished.wait(0.005):
            samples.append(get_private_megabytes())

    threading.Thread(target=sample_memory).start()
    start_time = time.perf_counter()
    function()
    is_finished.set()
    duration = format_duration(time.perf_counter() - start_time)
    return [duration, f"{samples[0]:,.0f} MB", f"{max(samples):,.0f} MB"]


def measure_mapped_data(directory: str, row_count: int) -> list[str]:
    x = np.lib.format.open_memmap(Path(directory, f"x{row_count}.npy"), "w+", shape=(row_count, 20))
    y = np.lib.format.open_memmap(Path(directory, f"y{row_count}.npy"), "w+", shape=(row_count,))
    rng = np.random.default_rng(0)
    for start in range(0, row_count, BLOCK_ROW_COUNT):
        rows = slice(start, start + BLOCK_ROW_COUNT)
        block = x[rows] = rng.standard_normal((BLOCK_ROW_COUNT, 20))
        y[rows] = block.sum(axis=1) + rng.standard_normal(len(block))

    def run_fits() -> None:
        problem = gf.Problem(x, y)
        gf.normal_equation(problem)
        for standardize in (False, True):
            fit = gf.fit(problem, gf.sgd(0.3), steps=50, standardize=standardize)
            assert fit.status == "converged"
            del fit  # Otherwise the next fit's peak would include this one.

    label = f"exact fit and two descents, {x.nbytes / 1e9:.1f} GB mapped"
    return [label, *profile_memory(run_fits)]


def measure_repeated_fits(_directory: str, warmup_count: int) -> list[str]:
    x, y = gf.datasets.line()

    def run_fits(indices: range) -> None:
        for k in indices:
            problem = gf.Problem(x, y, loss=lambda p, y, k=k: jnp.sqrt(k + 1.0 + (p - y) ** 2))
            gf.fit(problem, optax.adam(0.1 + k / 1e4), steps=20)
        gc.collect()

    run_fits(range(warmup_count))
    cells = profile_memory(lambda: run_fits(range(warmup_count, warmup_count + 500)))
    return [f"500 fits with fresh lambdas and optimisers, after {warmup_count}", *cells]


def generate_rows() -> Iterator[list[str]]:
    for measure_case, count in (
        (measure_mapped_data, 2_500_000),
        (measure_mapped_data, 25_000_000),
        (measure_repeated_fits, 500),
    ):
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as directory, executor:
            yield executor.submit(measure_case, directory, count).result()


def benchmark_memory() -> None:
    header = ["work", "time", "before", "peak"]
    print_table("Private memory of a whole process", header, generate_rows())
