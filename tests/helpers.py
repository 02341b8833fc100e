"""Accessors and measurements shared by several test modules."""

import tracemalloc


def get_labeled_artists(ax):
    """Return the lines and collections of a matplotlib axes, keyed by label."""
    return {artist.get_label(): artist for artist in (*ax.lines, *ax.collections)}


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def normalize_whitespace(value):
    """Return `str(value)` with each run of whitespace, including line breaks, as one space."""
    return " ".join(str(value).split())


def measure_peak_memory(function):
    """Return `function()` and its peak Python and NumPy allocation in bytes. XLA's is excluded."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
