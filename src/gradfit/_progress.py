"""The progress bar."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


class _ProgressBar(tqdm):
    """A subclass, so that its lock does not replace that of the user's own bars."""


# tqdm's default is a multiprocessing lock, and creating one fixes the process's start method.
_ProgressBar.set_lock(threading.RLock())


@contextmanager
def show_progress(
    total: int, is_enabled: bool | None, label: str
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar by a number of steps.

    With `is_enabled=None`, the bar appears after a second, in a terminal or a notebook.
    """
    delay = 0 if is_enabled else 1
    if is_enabled is None:
        is_enabled = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    if not is_enabled or sys.stderr is None:
        yield lambda _: None
        return
    with _ProgressBar(total=total, desc=label, unit=" steps", leave=False, delay=delay) as bar:
        yield bar.update
