"""Time functions, and print the results as tables."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

BLAS_IDLE_SECONDS = 0.3
"""The delay that lets the previous function's BLAS threads stop spinning."""
MIN_WARM_SECONDS = 0.5


class Timing[T](NamedTuple):
    result: T
    first_seconds: float
    """The first call, including any compilation."""
    warm_seconds: float
    """The fastest of the later calls."""


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start_time


def time_sequentially[T](
    functions: Mapping[str, Callable[[], T]], min_repeats: int = 3
) -> dict[str, Timing[T]]:
    """Time each function's first call, then at least `min_repeats` warm calls and 0.5 s."""
    timings = {}
    for name, function in functions.items():
        time.sleep(BLAS_IDLE_SECONDS)
        result, first_seconds = time_call(function)
        durations = []
        while len(durations) < min_repeats or sum(durations) < MIN_WARM_SECONDS:
            result, seconds = time_call(function)
            durations.append(seconds)
        timings[name] = Timing(result, first_seconds, min(durations))
    return timings


def time_interleaved[T](
    functions: Mapping[str, Callable[[], T]], min_repeats: int = 5
) -> dict[str, Timing[T]]:
    """Alternate the warm calls, so that a change in machine load affects every function.

    Each first call starts from empty JAX caches, so no function reuses another's compilation.
    """
    first_calls = {}
    for name, function in functions.items():
        jax.clear_caches()
        time.sleep(BLAS_IDLE_SECONDS)
        first_calls[name] = time_call(function)
    for function in functions.values():
        time_call(function)  # Restores the executables that `clear_caches` discarded.
    durations = {name: [] for name in functions}
    repeat_count, min_total_seconds = 0, MIN_WARM_SECONDS * len(functions)
    while repeat_count < min_repeats or sum(map(sum, durations.values())) < min_total_seconds:
        for name, function in functions.items():
            durations[name].append(time_call(function)[1])
        repeat_count += 1
    return {name: Timing(*first_calls[name], min(durations[name])) for name in functions}


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 0.1 else 2}f}x"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, flushing each row as soon as it is measured."""
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
