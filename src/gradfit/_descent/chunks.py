"""Run a long compiled loop in short chunks, so that Python can show progress and handle Ctrl-C."""

import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

CHUNK_SECONDS = 0.04
MAX_CHUNK_VALUES = 2**19
MAX_CHUNK_ROWS = 4096
MAX_DISTRIBUTED_CHUNK_ROWS = 64


def compute_capacity(values_per_row: int) -> int:
    """Return how many rows a chunk's buffer holds. Like compiling, it depends on shapes alone."""
    return int(np.clip(MAX_CHUNK_VALUES // values_per_row, 1, MAX_CHUNK_ROWS))


def run_in_chunks(
    run_chunk: Callable[[int, int], tuple[np.ndarray, bool]], total: int, capacity: int
) -> Iterator[np.ndarray]:
    """Yield the rows from `run_chunk(start, count)`, until there are `total` or it is done."""
    start, count = 0, 1
    while start < total:
        start_time = time.perf_counter()
        rows, is_done = run_chunk(start, min(count, total - start))
        seconds = time.perf_counter() - start_time
        yield rows
        if is_done:
            return
        start += len(rows)
        if jax.process_count() > 1:  # every process must make the same calls, whatever its timing
            count = min(2 * count, capacity, MAX_DISTRIBUTED_CHUNK_ROWS)
        else:
            count = int(np.clip(len(rows) * CHUNK_SECONDS / max(seconds, 1e-6), 1, capacity))
