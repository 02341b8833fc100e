"""The diagnostic plots of a regression."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
lazy from scipy.special import ndtri

from gradfit._inference.estimates import Summary
from gradfit._scope import open_call_scope
from gradfit._sharding import select_sample_indices
from gradfit._validation.arguments import validate_type
from gradfit.plot import style
from gradfit.plot.samples import MAX_DRAWN_ROWS, DataSample
from gradfit.results import get_traced_problem

LABELED_ROWS = 3
EXTREME_ROWS = 200
"""A sample of many rows always includes this many of the most extreme."""
COOK_LEVELS = {0.5: "--", 1: "-"}
MIN_TREND_ROWS = 20


@open_call_scope
def diagnostics(summary: Summary, *, output: int | str | None = None) -> Figure:
    """Draw the residuals, their normal Q-Q plot, their scale by prediction, and the leverage.

    Here a residual is target − prediction, as in statistics texts. The most extreme rows are
    labelled with their index, counted from 0.

    Args:
        summary: What `gradfit.summary` returned.
        output: Which of several outputs to draw: a column, or its name.

    Returns:
        A new figure with four axes.
    """
    validate_type(summary, Summary, "summary", "summary(fit)")
    if summary.studentized_residuals is None:
        raise ValueError(
            "this plot needs studentized_residuals, but this fit has none: "
            f"{summary.omitted['studentized_residuals']}. Use plot.residuals(fit)."
        )
    traced = get_traced_problem(summary.fit)
    sample = DataSample(traced, traced.problem._rows, output, is_sampled=False)
    studentized, leverage, distances = map(
        sample.select_output,
        (summary.studentized_residuals, summary.leverage, summary.cooks_distance),
    )
    if not (rows := np.flatnonzero(np.isfinite(studentized))).size:
        raise ValueError("every residual is zero, so there is nothing to diagnose.")
    predictions = sample.predict(summary.fit.history.vectors[-1])
    name, residuals = f"predicted {sample.target_name}", sample.y - predictions
    residual_name = "residual (target − prediction)"
    if summary.r2 is None or not summary._has_plain_residuals:  # y has another scale
        residuals, residual_name, name = (
            studentized * np.sqrt(1 - leverage),
            "Pearson residual",
            "prediction",
        )
    quantiles = np.full(len(studentized), np.nan)
    quantiles[rows[np.argsort(studentized[rows])]] = ndtri((np.arange(len(rows)) + 0.5) / len(rows))
    outliers, influential = (
        rows[np.argsort(-values[rows])] for values in (np.abs(studentized), distances)
    )
    shown = rows
    if len(rows) > 2 * MAX_DRAWN_ROWS:
        extremes = np.union1d(outliers[:EXTREME_ROWS], influential[:EXTREME_ROWS])
        shown = np.union1d(rows[select_sample_indices(len(rows), MAX_DRAWN_ROWS)], extremes)

    figure, grid = plt.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
    axes, root_scale = grid.ravel(), np.sqrt(np.abs(studentized))
    panels = [
        ("Residuals", name, predictions, residual_name, residuals),
        ("Normal Q-Q", "normal quantile", quantiles, "studentised residual", studentized),
        ("Scale-location", name, predictions, "√|studentised residual|", root_scale),
        ("Leverage", "leverage", leverage, "studentised residual", studentized),
    ]
    for ax, (title, _, x, _, y) in zip(axes, panels, strict=True):
        ax.scatter(x[shown], y[shown], color=style.COLORS[0], **sample.marker_options)
        _label_rows(ax, x, y, (influential if title == "Leverage" else outliers)[:LABELED_ROWS])
    for ax, values in ((axes[0], residuals), (axes[2], root_scale)):
        _draw_trend(ax, predictions[rows], values[rows])
    for ax in (axes[0], axes[3]):
        ax.axhline(0, color=style.DATA_COLOR, linewidth=0.8)
    axes[1].axline((0, 0), slope=1, color=style.DATA_COLOR, linewidth=0.8)
    _draw_cook_contours(axes[3], studentized[rows], leverage[rows], distances[rows])
    for ax, (title, x_name, _, y_name, _) in zip(axes, panels, strict=True):
        style.label_axes(ax, x_name, y_name, title)
    notes = [f"{len(shown):,} of {len(rows):,} rows, with the most extreme."] * (
        len(shown) < len(rows)
    )
    if exact_count := np.count_nonzero(np.isnan(distances)):
        notes.append(f"Rows of leverage 1 have no residual, and are not drawn: {exact_count:,}.")
    if notes:
        figure.suptitle(" ".join(notes), fontsize="medium")
    return figure


def _label_rows(ax: Axes, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> None:
    """Put neighbouring labels on opposite sides."""
    ax.margins(0.08)
    for rank, row in enumerate(rows[np.argsort(x[rows])]):
        offset, alignment = (-4, "right") if rank == 0 else (4, "left")
        ax.annotate(
            str(row),
            (x[row], y[row]),
            (offset, -9 if rank == 1 else 2),
            textcoords="offset points",
            ha=alignment,
            size="small",
        )


def _draw_trend(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    if len(x) >= MIN_TREND_ROWS:
        bins = np.array_split(np.argsort(x, kind="stable"), int(min(20, np.sqrt(len(x)) / 1.4)))
        edges = np.unique([x[rows[0]] for rows in bins])  # equal predictions share a bin
        indices = np.searchsorted(edges, x, "right") - 1
        means = [np.bincount(indices, values) / np.bincount(indices) for values in (x, y)]
        ax.plot(*means, color=style.COLORS[1], **style.make_legend_entry("local mean"))


def _draw_cook_contours(
    ax: Axes, studentized: np.ndarray, leverage: np.ndarray, distances: np.ndarray
) -> None:
    """They exist only where Cook's distance is residual² × h / (1 − h) / p, for one p."""
    products = studentized**2 * leverage / (1 - leverage)
    size = products.sum() / distances.sum()
    if not np.allclose(products, size * distances):
        return
    (left, right), (lower, upper) = ax.get_xlim(), ax.get_ylim()
    grid = np.linspace(0, min(right, 1), 200)[1:]
    for level, line_style in COOK_LEVELS.items():
        heights = np.sqrt(level * size * (1 - grid) / grid)
        if heights[-1] < max(-lower, upper):
            entry = style.make_legend_entry(f"Cook's distance {level:g}")
            x, y = np.r_[grid, np.nan, grid], np.r_[heights, np.nan, -heights]
            ax.plot(x, y, line_style, color=style.COLORS[1], linewidth=1, **entry)
    ax.set(xlim=(left, right), ylim=(lower, upper))
