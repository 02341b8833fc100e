"""The model moving over the data, beside the point moving over the landscape."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import AbstractMovieWriter, FuncAnimation, writers
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradfit._diagnostics.comparison import Comparison
from gradfit._formatting import format_number
from gradfit._scope import open_call_scope
from gradfit._validation.arguments import validate_integer, validate_positive
from gradfit.plot import contours, data, style
from gradfit.plot.histories import convergence
from gradfit.plot.runs import Run, RunSet, pad_limits, thin_indices
from gradfit.plot.samples import DataSample
from gradfit.plot.style import make_legend_entry
from gradfit.results import Fit

type _Updater = Callable[[int], None]
"""Moves one run's artists to a row of its history."""

BUTTON_LABELS = {
    **{"minus": "slower", "plus": "faster", "fast-backward": "first", "fast-forward": "last"},
    **{"step-backward": "−1", "step-forward": "+1", "play fa-flip-horizontal": "reverse"},
}


class Animation(FuncAnimation):
    """It plays as a notebook cell's result. `steps` holds the step of each frame."""

    def __init__(
        self, figure: Figure, draw: Callable[[int], list[Artist]], steps: np.ndarray, fps: float
    ) -> None:
        super().__init__(figure, draw, steps.tolist(), interval=1000 / fps)
        self.figure, self.steps = figure, steps

    def save(
        self,
        filename: str | Path,
        writer: AbstractMovieWriter | str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Write a .gif, an .html page that needs no other file, or with ffmpeg an .mp4."""
        suffix = Path(filename).suffix.lower()
        if writer is None and suffix in (".html", ".htm"):
            page = f'<!doctype html><meta charset="utf-8">{self._render_player()}'
            Path(filename).write_text(page, encoding="utf-8")
            return
        writer = writer or ("pillow" if suffix == ".gif" else "ffmpeg")
        if writer == "ffmpeg" and not writers.is_available("ffmpeg"):
            raise RuntimeError(
                f"saving {filename} needs ffmpeg. Install it, or save a .gif or .html."
            )
        super().save(filename, writer, *args, **kwargs)

    def _repr_html_(self) -> str:
        plt.close(self.figure)  # or a notebook would show a still copy too
        return self._render_player()

    def _render_player(self) -> str:
        """Return matplotlib's player, with text on its buttons in place of downloaded icons."""
        page = re.sub(r"<link[^>]*>", "", self.to_jshtml(default_mode="once"))
        page = page.replace("width: 36px;", "")
        return re.sub(
            r'<i class="fa fa-([a-z -]+)">',
            lambda icon: f"<i>{BUTTON_LABELS.get(icon[1], icon[1])}",
            page,
        )

    def __del__(self) -> None:
        """An animation that was never played is no cause for a warning."""


@open_call_scope
def animate(
    result: Fit | Comparison,
    ax: Sequence[Axes] | None = None,
    *,
    frames: int = 60,
    fps: float = 10,
    params: Sequence[str | int] | None = None,
    output: int | str | None = None,
) -> Animation:
    """Animate the model over the data, beside the parameters over the landscape.

    A problem without data shows the convergence in its place.

    Args:
        result: One fit, or a comparison.
        ax: A pair of axes.
        frames: The most frames. They are spaced to show both the fast start and the slow end.
        fps: Frames per second.
        params: As for `landscape`.
        output: As for `fit`.

    Returns:
        An animation that plays in a notebook, and has a `save` method.
    """
    run_set, frames = RunSet(result), validate_integer(frames, "frames", minimum=4)
    fps = validate_positive(fps, "fps")
    plane = contours.select_plane(run_set, params)
    if ax is None:
        ax = list(plt.subplots(1, 2, figsize=(9.6, 4), dpi=90, layout="constrained")[1])
    elif np.size(np.array(ax, object)) != 2:
        raise TypeError("ax must be a pair of axes, as from plt.subplots(1, 2)[1].")
    left, right = map(style.get_axes, ax)

    if run_set.traced.problem._has_rows:
        updaters = _add_models(left, run_set, output)
    else:
        updaters = _add_excess_markers(left, result, run_set)
    contours.draw_background(right, run_set, plane)
    updaters += [_add_path(right, run, plane) for run in run_set.runs]
    style.label_axes(right, *contours.get_labels(run_set, plane))

    def draw_frame(step: int) -> list[Artist]:
        histories = [run.fit.history for run in run_set.runs]
        rows = [int(np.searchsorted(history.step, step, "right")) - 1 for history in histories]
        for update, row in zip(updaters, 2 * rows, strict=True):
            update(row)
        suffix = f", loss {format_number(histories[0].loss[rows[0]])}" * (len(rows) == 1)
        return [left.set_title(f"step {step:,}{suffix}")]

    steps = np.unique(np.concatenate([run.fit.history.step for run in run_set.runs]))
    draw_frame(steps[-1])
    return Animation(
        _freeze_layout(left, right), draw_frame, steps[thin_indices(len(steps), frames)], fps
    )


def _add_models(ax: Axes, run_set: RunSet, output: int | str | None) -> list[_Updater]:
    """Draw the data, and a curve for each run."""
    sample, reference = DataSample(run_set.traced, run_set.traced.data, output), run_set.reference
    has_curve, y = sample.x.shape[1] == 1, sample.y
    grid = sample.make_curve_grid(reference.params) if has_curve else None
    if has_curve:
        data.draw_points(ax, sample)
        curve = sample.compute_curve(reference.params, grid)
        ax.plot(*curve, ":", color=style.OPTIMUM_COLOR, **make_legend_entry(reference.name))
    else:
        ax.plot(*[[y.min(), y.max()]] * 2, ":", color=style.OPTIMUM_COLOR)
    initial = np.concatenate([y, sample.predict(run_set.runs[0].fit.history.vectors[0])])
    low, high = np.clip([initial.min(), initial.max()], *pad_limits(y.min(), y.max(), 1))
    ax.set(xlim=ax.get_xlim(), ylim=pad_limits(low, high))

    def add_model(run: Run) -> _Updater:
        entry = make_legend_entry(run.label)
        (line,) = ax.plot([], [], "-" if has_curve else ".", color=run.color, **entry)

        def update_line(row: int) -> None:
            vector = run.fit.history.vectors[row]
            x, heights = (
                sample.compute_curve(vector, grid) if has_curve else (y, sample.predict(vector))
            )
            line.set_data(x, np.clip(heights, -1e100, 1e100))

        return update_line

    updaters = list(map(add_model, run_set.runs))
    if has_curve:
        style.label_axes(ax, sample.get_feature_name(0), sample.target_name)
    else:
        style.label_axes(ax, f"actual {sample.target_name}", "predicted")
    return updaters


def _add_excess_markers(ax: Axes, result: Fit | Comparison, run_set: RunSet) -> list[_Updater]:
    """In place of data, draw the convergence plot with a line at each run's current step."""
    convergence(result, ax)

    def add_marker(run: Run) -> _Updater:
        line = ax.axvline(0, color=run.color, linewidth=0.8)
        return lambda row: line.set_xdata([run.fit.history.step[row]] * 2)

    return list(map(add_marker, run_set.runs))


def _add_path(ax: Axes, run: Run, plane: contours.Plane | None) -> _Updater:
    (line,), drawn_rows = ax.plot([], [], color=run.color, linewidth=1.2), run.drawn_rows
    (marker,) = ax.plot([], [], "o", color=run.color, zorder=4)

    def update_path(row: int) -> None:
        path = contours.project_path(run, plane, np.append(drawn_rows[drawn_rows < row], row))
        line.set_data(*path.T)
        marker.set_data(*path[-1:].T)

    return update_path


def _freeze_layout(*panels: Axes) -> Figure:
    """Fix the layout and the legends as they are, so that they do not move between frames."""
    figure = panels[0].get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for panel in panels:
        if (legend := panel.get_legend()) is not None:
            corner = legend.get_window_extent().transformed(panel.transAxes.inverted()).p0
            legend.set_loc((corner[0], corner[1]))
    return figure
