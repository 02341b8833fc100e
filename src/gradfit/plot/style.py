"""Colours, labels and legends. Users' names are always drawn as text, never as mathematics."""

import textwrap
from collections.abc import Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from gradfit._descent.side_effects import inspect_optimizer
from gradfit._validation.arguments import validate_type
from gradfit.results import Fit

# Okabe and Ito's palette, which colour-blind readers can tell apart, with its yellow made darker.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#807000")
OPTIMUM_COLOR, DATA_COLOR = "#000000", "#7F7F7F"
LINE_STYLES = ("-", "--", "-.", ":")
# The state that each kind of optimiser keeps, in the order of COLORS. Plain descent is first.
OPTIMIZER_STATES = ("", "Trace", "ScaleByAdam", "ScaleByLBFGS", "ScaleByRms", "ScaleByRss")
MAX_LEGEND_ENTRIES = 12

type ArtistOptions = dict[str, Any]
"""Keyword arguments for matplotlib, whose types differ by key."""


def get_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure."""
    if ax is None:
        return plt.figure(figsize=(6.4, 4.4), layout="constrained").add_subplot(
            projection=projection
        )
    validate_type(ax, Axes, "ax", "plt.subplots()[1]")
    return ax


def label_axes(ax: Axes, xlabel: str, ylabel: str, title: str = "") -> Axes:
    """Label the axes, and make a legend of the artists that have a `make_legend_entry`."""
    for set_label, text in ((ax.set_xlabel, xlabel), (ax.set_ylabel, ylabel)):
        set_label(textwrap.fill(text, 42, break_on_hyphens=False), parse_math=False)
    if title:
        ax.set_title(title, parse_math=False, fontsize="medium")
    handles = [artist for artist in ax.get_children() if artist.get_gid() == "named"]
    if 0 < len(handles) <= MAX_LEGEND_ENTRIES:
        legend = ax.legend(handles, ["name"] * len(handles), fontsize="small", framealpha=0.85)
        for text, artist in zip(legend.get_texts(), handles, strict=True):
            text.set(text=artist.get_label(), parse_math=False)
    return ax


def make_legend_entry(label: str) -> ArtistOptions:
    """Return options that put an artist in the legend, even if `label` starts with `_`."""
    return {"label": label, "gid": "named"}


def assign_colors(fits: Sequence[Fit]) -> list[str]:
    """Give each kind of optimiser its own colour. A second run of one kind gets an unused one."""
    preferred = [_get_optimizer_color(fit) for fit in fits]
    unused = [color for color in COLORS if color not in preferred] + list(COLORS) * len(fits)
    return [
        color if color and color not in preferred[:index] else unused.pop(0)
        for index, color in enumerate(preferred)
    ]


def _get_optimizer_color(fit: Fit) -> str | None:
    effects = inspect_optimizer(fit.optimizer)
    if fit.optimizer is None or effects.has_user_code or "newton" in effects.library_functions:
        return None
    params = fit._traced.layout.unflatten(fit.history.vectors[0])
    state = str(jax.tree.structure(jax.eval_shape(fit.optimizer.init, params)))
    pairs = zip(COLORS, OPTIMIZER_STATES, strict=False)
    matches = [color for color, name in pairs if f"[{name}State]" in state]
    is_plain = "State" not in state.replace("EmptyState", "").replace("ScaleByScheduleState", "")
    return matches[-1] if matches else COLORS[0] if is_plain else None
