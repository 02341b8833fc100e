"""Limit BLAS to one thread where more would only wait, and divide the rows among threads instead.

NumPy ships one BLAS, and SciPy another, which JAX uses too. Each leaves its threads spinning after
a call, so a small SciPy solve straight after a NumPy pass can take longer than the pass. And when
another process has a core, each of a pass's many short calls waits for that core's thread.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from itertools import pairwise

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks for it)
from threadpoolctl import ThreadpoolController

MAX_SINGLE_THREAD_COLUMNS = 128
"""Up to this many columns, a block of rows is too little work to divide among threads."""
MIN_THREADED_VALUES = 5000
"""Below this size BLAS starts no other thread, so there is nothing to limit."""

MIN_VALUES_PER_TASK = 2**19
MAX_TASK_COUNT = 16
"""The division of the rows depends on their shape alone, so results do not vary with the cores."""

_lock = threading.Lock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Set the process-wide limit, unless it is set already.

    Only the thread that set a limit can restore it. One that saved the limit of 1 from another
    thread, and restored that afterwards, would make it permanent.
    """
    with ExitStack() as stack:
        if _lock.acquire(blocking=False):
            stack.callback(_lock.release)
            if any(library.num_threads > 1 for library in _get_controller().lib_controllers):
                stack.enter_context(_get_controller().limit(limits=1))
        yield


def limit_blas_threads_for(row_count: int, column_count: int) -> AbstractContextManager[None]:
    """Limit BLAS for passes over a narrow matrix."""
    is_narrow = column_count <= MAX_SINGLE_THREAD_COLUMNS
    is_threaded = row_count * column_count > MIN_THREADED_VALUES
    return limit_blas_threads() if is_narrow and is_threaded else nullcontext()


def map_row_ranges[T](function: Callable[[slice], T], row_count: int, column_count: int) -> list[T]:
    """Apply a function to consecutive ranges of rows: in parallel, if BLAS would use one thread."""
    task_count = min(row_count * column_count // MIN_VALUES_PER_TASK, MAX_TASK_COUNT)
    if task_count < 2 or column_count > MAX_SINGLE_THREAD_COLUMNS:
        return [function(slice(0, row_count))]
    ends = [row_count * index // task_count for index in range(task_count + 1)]
    with limit_blas_threads(), ThreadPoolExecutor(os.process_cpu_count()) as pool:
        # The context carries NumPy's error state.
        tasks = [pool.submit(copy_context().run, function, slice(*pair)) for pair in pairwise(ends)]
        return [task.result() for task in tasks]


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
