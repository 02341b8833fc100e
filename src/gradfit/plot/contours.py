"""The objective as a contour map, with the runs' paths across it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from gradfit._descent.history import LOSS
from gradfit._descent.objectives import evaluate_path
from gradfit._diagnostics.comparison import Comparison
from gradfit._scope import open_call_scope
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.structure import is_linear_model
from gradfit.plot import style
from gradfit.plot.histories import find_parameter_indices
from gradfit.plot.runs import Run, RunSet, pad_limits
from gradfit.plot.style import make_legend_entry
from gradfit.results import Fit

OPTIMUM_MARKER: style.ArtistOptions = {
    "marker": "*",
    "markersize": 15,
    "color": style.OPTIMUM_COLOR,
    "linestyle": "",
    "zorder": 3,
}
WORK_LIMIT = 3e9
"""About the multiplications that the grid may take. It is coarser for large problems."""


class Plane(NamedTuple):
    """The point (a, b) is the parameters `origin + (a, b) @ basis`."""

    origin: np.ndarray
    basis: np.ndarray
    labels: Sequence[str]
    title: str = ""

    @property
    def is_oblique(self) -> bool:
        return bool(np.count_nonzero(self.basis) > 2)

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return (np.clip(vectors.astype(float), -1e100, 1e100) - self.origin) @ self.basis.T


@open_call_scope
def landscape(
    result: Fit | Comparison, ax: Axes | None = None, *, params: Sequence[str | int] | None = None
) -> Axes:
    """Draw contours of the objective, with each run's path and the optimum.

    The contours are spaced evenly in the log of the excess loss, and darker is higher. With more
    than two parameters, the plot is a slice through the optimum.

    Args:
        result: One fit, or a comparison.
        ax: Where to draw.
        params: Two names or positions to slice along. The default is the paths' two principal
            directions.

    Returns:
        The axes.
    """
    run_set = RunSet(result)
    plane, axes = select_plane(run_set, params), style.get_axes(ax)
    draw_background(axes, run_set, plane)
    for run in run_set.runs:
        path = project_path(run, plane, run.drawn_rows)
        options = make_legend_entry(run.label) | (
            {"marker": ".", "markersize": 4} if len(path) <= 200 else {}
        )
        axes.plot(*path.T, color=run.color, linewidth=1.2, **options)
        axes.plot(*path[-1], "o", color=run.color, markersize=5, zorder=4)
    return style.label_axes(axes, *get_labels(run_set, plane))


def draw_background(ax: Axes, run_set: RunSet, plane: Plane | None) -> None:
    """Draw the objective and the optimum, and fix the limits. One parameter gets a curve."""
    if plane is not None:
        _draw_contours(ax, run_set, plane)
        _shade_infeasible(ax, run_set, plane)
        return
    reference = run_set.reference
    values = np.concatenate([reference.params, *(run.framed_vectors[:, 0] for run in run_set.runs)])
    grid = np.linspace(*pad_limits(values.min(), values.max(), 0.3), 400)
    excess = _compute_excess(run_set, Plane(np.zeros(1), np.ones((1, 1)), ()), grid[:, None])
    ax.plot(grid, reference.loss + excess, color=style.DATA_COLOR)
    ax.plot(reference.params, reference.loss, **OPTIMUM_MARKER, **make_legend_entry(reference.name))
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    _shade_infeasible(ax, run_set, Plane(np.zeros(1), np.array([[1.0], [0.0]]), ()))


def project_path(run: Run, plane: Plane | None, rows: np.ndarray) -> np.ndarray:
    history = run.fit.history
    if plane is None:
        return np.clip(np.column_stack([history.vectors[rows], history.loss[rows]]), -1e30, 1e30)
    return plane.project(history.vectors[rows])


def get_labels(run_set: RunSet, plane: Plane | None) -> tuple[str, str, str]:
    """Return the labels of the two axes, and the title."""
    if plane is None:
        return run_set.traced.parameters.get_name(0), "objective", ""
    return plane.labels[0], plane.labels[1], plane.title


def select_plane(run_set: RunSet, params: Sequence[str | int] | None) -> Plane | None:
    """Return None for a problem with one parameter."""
    parameters, optimum, name = (
        run_set.traced.parameters,
        run_set.reference.params,
        run_set.reference.name,
    )
    if len(optimum) == 1:
        return None
    offsets = np.vstack([run.framed_vectors for run in run_set.runs]) - optimum
    if params is None and len(optimum) > 2 and len(offsets) > 1 and offsets.any():
        basis = np.linalg.svd(offsets, full_matrices=False)[2][:2]
        basis *= np.sign(basis[[0, 1], np.abs(basis).argmax(axis=1)])[:, None]
        labels = [
            f"direction {number}: mostly {parameters.format_direction(direction, 2)}"
            for number, direction in enumerate(basis, start=1)
        ]
        return Plane(optimum, basis, labels, f"The paths' main plane, through the {name}")
    indices = [0, 1] if params is None else find_parameter_indices(parameters, params)
    if not len(indices) == len(set(indices)) == 2:
        raise ValueError(f"params must name two different parameters, but it is {params!r}.")
    basis = (np.arange(len(optimum)) == np.array(indices)[:, None]).astype(float)
    title = f"The other parameters are held at the {name}" * (len(optimum) > 2)
    return Plane(
        optimum - basis @ optimum @ basis, basis, list(map(parameters.get_name, indices)), title
    )


def _draw_contours(ax: Axes, run_set: RunSet, plane: Plane) -> None:
    traced, center = run_set.traced, plane.project(run_set.reference.params)
    paths = [plane.project(run.framed_vectors) for run in run_set.runs]
    framed = np.vstack([center, *paths])
    low, high = pad_limits(framed.min(axis=0), framed.max(axis=0), 0.15)
    widths = high - low

    def compute_heights(offsets: np.ndarray) -> np.ndarray:
        """`offsets` are from the optimum, in widths of the axes."""
        points = (center + widths * offsets).reshape(-1, 2)
        return _compute_excess(run_set, plane, points).reshape(offsets.shape[:-1])

    # A square grid would miss a narrow valley. So the grid is rotated to the eigenvectors of a
    # finite-difference Hessian, and is finest along the valley's floor.
    stencil = 0.05 * np.array([[1, 0], [0, 1], [1, 1]]) * np.array([1, -1])[:, None, None]
    horizontal, vertical, diagonal = np.nan_to_num(compute_heights(stencil).sum(axis=0), posinf=0)
    mixed = (diagonal - horizontal - vertical) / 2
    rotation = np.linalg.eigh([[horizontal, mixed], [mixed, vertical]])[1].T
    corners = np.array([[a, b] for a in (low[0], high[0]) for b in (low[1], high[1])])
    extents = (corners - center) / widths @ rotation.T
    point_cost = traced.layout.size * (1 if get_quadratic(traced) else len(traced.data.x) * 4)
    count = int(np.clip(np.sqrt(WORK_LIMIT / point_cost), 21, 161))
    spacings = np.array([0.2, 0.01])
    lines = [
        spacing * np.sinh(np.linspace(ends.min(), ends.max(), count))
        for ends, spacing in zip(np.arcsinh(extents / spacings).T, spacings, strict=True)
    ]
    offsets = np.stack(np.meshgrid(*lines), axis=-1) @ rotation
    points, heights = center + widths * offsets, compute_heights(offsets)

    is_feasible = plane.is_oblique or _is_feasible(run_set, plane, points)
    is_visible = (
        is_feasible & np.all((points >= low) & (points <= high), axis=-1) & np.isfinite(heights)
    )
    if is_visible.any() and np.ptp(heights[is_visible]) > 0:
        heights = heights - min(0, heights[is_visible].min())
        levels = _choose_log_levels(heights[is_visible], is_linear_model(traced))
        logs = np.log(np.clip(heights, np.exp(levels[0] - 1), np.exp(levels[-1] + 1)))
        grid = points[..., 0], points[..., 1], np.ma.masked_invalid(logs)
        greys = colormaps["Greys"](np.linspace(0, 0.36, len(levels) + 1))
        ax.contourf(*grid, levels, colors=greys, extend="both")
        ax.contour(*grid, levels, colors=style.DATA_COLOR, linewidths=0.4, linestyles="solid")
    starts = np.array([path[0] for path in paths])
    ax.plot(
        *starts.T,
        "s",
        color=style.OPTIMUM_COLOR,
        markerfacecolor="white",
        **make_legend_entry("start"),
    )
    ax.plot(*center, **OPTIMUM_MARKER, **make_legend_entry(run_set.reference.name))
    around = center + 0.06 * widths * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    ax.scatter(*around.T, alpha=0)  # keeps the legend off the optimum's marker
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))


def _shade_infeasible(ax: Axes, run_set: RunSet, plane: Plane) -> None:
    """Hatch what is outside the bounds. In an oblique plane, a feasible path could seem to be."""
    if not run_set.traced.has_bounds or plane.is_oblique:
        return
    mesh = np.meshgrid(np.linspace(*ax.get_xlim(), 200), np.linspace(*ax.get_ylim(), 200))
    (lower, upper), violation = run_set.traced.bounds, np.full(mesh[0].shape, -np.inf)
    for index in np.flatnonzero(
        run_set.traced.bounds.is_bounded & plane.basis.any(axis=0) & (lower < upper)
    ):
        values = plane.origin[index] + np.tensordot(plane.basis[:, index], mesh, 1)
        distances = np.maximum(lower[index] - values, values - upper[index])
        violation = np.maximum(violation, distances / np.ptp(values))
    if violation.max() > 0:
        options: style.ArtistOptions = {"hatch": "///", "edgecolor": style.DATA_COLOR}
        region = ax.contourf(*mesh, violation, [0, np.inf], colors="white", zorder=1.9)
        region.set(linewidth=0.8, **options)
        ax.fill([], [], facecolor="white", **options, **make_legend_entry("outside the bounds"))


def _choose_log_levels(heights: np.ndarray, is_linear: bool) -> np.ndarray:
    bottom, top = np.quantile(heights, [0.002, 1])
    top = min(top, 1e4 * np.median(heights) or top)
    levels = np.linspace(np.log(max(bottom, 1e-9 * top)), np.log(top), 15)
    if is_linear:
        return levels
    upper = np.quantile(heights, np.linspace(0.2, 0.95, 9))  # other minima may lie far above
    return np.unique([*levels[::2], *np.log(upper[upper > 0])])


def _is_feasible(run_set: RunSet, plane: Plane, points: np.ndarray) -> np.ndarray:
    bounds = run_set.traced.bounds
    indices = np.flatnonzero(bounds.is_bounded & (bounds.lower < bounds.upper))
    values = plane.origin[indices] + points @ plane.basis[:, indices]
    return np.all(bounds.select(indices).snap(values) == values, axis=-1)


def _compute_excess(run_set: RunSet, plane: Plane, points: np.ndarray) -> np.ndarray:
    quadratic, excesses = get_quadratic(run_set.traced), []
    for chunk in np.array_split(points, 1 + len(points) * len(plane.origin) // 2**23):
        vectors = plane.origin + chunk @ plane.basis
        if quadratic is None:
            excesses.append(
                evaluate_path(run_set.traced, vectors)[:, LOSS] - run_set.reference.loss
            )
        else:
            excesses.append(quadratic.compute_excess(vectors))
    return np.concatenate(excesses)
