"""The model against the data: the fit, and its residuals."""

from collections.abc import Callable
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.mplot3d import Axes3D

from gradfit._diagnostics.comparison import Comparison
from gradfit._inference.estimates import Summary
from gradfit._inference.summary import summary
from gradfit._loss_declarations import apply_inverse_link
from gradfit._problem_rows import validate_new_rows
from gradfit._scope import open_call_scope
from gradfit._sharding import gather_rows, select_sample_indices
from gradfit._solvers.structure import is_linear_model
from gradfit._traced_problem import TracedProblem
from gradfit._validation.arguments import validate_type
from gradfit._validation.arrays import validate_unchanged
from gradfit.core.objective import Data
from gradfit.losses import softmax
from gradfit.plot import style
from gradfit.plot.runs import Run, RunSet, pad_limits
from gradfit.plot.samples import MAX_DRAWN_ROWS, DataSample
from gradfit.plot.style import make_legend_entry
from gradfit.results import Fit, get_traced_problem

MAX_RESIDUAL_LINES = 250
SURFACE_POINTS = 13
MAX_LOG_MEDIAN = 0.04
"""If half of the x values are in this first part of a linear axis, they need a logarithmic one."""


@open_call_scope
def fit(
    result: Fit | Comparison | Summary,
    ax: Axes | None = None,
    *,
    band: float | None = None,
    output: int | str | None = None,
) -> Axes:
    """Draw the data and the model: a curve, a surface for two features, or predicted by actual.

    A problem's `sigma` is drawn as error bars. New axes are logarithmic if x spans decades.

    Args:
        result: One fit, a comparison, or a summary, which is drawn with its 95% band.
        ax: Where to draw. Two features need 3-D axes for a surface.
        band: The level of a confidence band around the curve, such as 0.95.
        output: Which of several outputs to draw: a column, its name, or a dict's key.

    Returns:
        The axes.
    """
    uncertainty = result if isinstance(result, Summary) else None
    run_set = RunSet(result.fit if isinstance(result, Summary) else result)
    traced, runs = run_set.traced, run_set.runs
    sample = DataSample(traced, traced.data, output)
    if isinstance(result, Comparison) and result.baseline is not None:
        reference = run_set.reference
        best = (
            result.baseline
            if reference.solver_result
            else min(result.fits.values(), key=lambda f: f.loss)
        )
        runs = [Run(reference.name, best, style.OPTIMUM_COLOR), *runs]
    if band is not None and sample.x.shape[1] > 1:
        raise ValueError("a band needs one feature. For more, use summary(fit).confidence_band(x).")
    if sample.x.shape[1] == 1:
        if band is not None and uncertainty is None:
            uncertainty = summary(runs[0].fit)
        level = 0.95 if band is None or band is True else band
        axes = choose_x_scale(style.get_axes(None), traced) if ax is None else style.get_axes(ax)
        return _draw_curves(axes, sample, runs, uncertainty, level)
    is_3d = ax is None or isinstance(ax, Axes3D)
    if sample.x.shape[1] == 2 and is_3d and traced.is_rowwise_model(_get_final_params(runs[0])):
        return _draw_surfaces(cast("Axes3D", style.get_axes(ax, "3d")), sample, runs)
    return _draw_predicted_by_actual(style.get_axes(ax), sample, runs)


@open_call_scope
def residuals(
    result: Fit,
    ax: Axes | None = None,
    *,
    validation: tuple[object, object] | None = None,
    output: int | str | None = None,
) -> Axes:
    """Draw prediction − target against the prediction. A good model leaves a flat, even band.

    Args:
        result: One fit.
        ax: Where to draw.
        validation: Rows `(x, y)` to add. The default is those that the fit was given.
        output: Which of several outputs to draw: a column, its name, or a dict's key.

    Returns:
        The axes.
    """
    validate_type(result, Fit, "result", "solve(problem)")
    traced = get_traced_problem(result)
    groups = [("training", DataSample(traced, traced.data, output), style.COLORS[0], "o")]
    inputs = result._validation and result._validation._inputs[:2]
    if validation:
        inputs = validate_new_rows(traced.problem, *validation)
    if inputs:
        validate_unchanged(*inputs)
        sample = DataSample(traced, Data._make((inputs[0].values, inputs[1].values, None)), output)
        groups.append(("validation", sample, style.COLORS[1], "^"))
    axes = style.get_axes(ax)
    for name, sample, color, marker in groups:
        predictions = sample.predict(result.history.vectors[-1])
        entry = make_legend_entry(name if sample.is_complete else f"{name}, {sample.label}")
        axes.scatter(
            predictions,
            predictions - sample.y,
            color=color,
            marker=marker,
            **sample.marker_options,
            **entry,
        )
    axes.axhline(0, color=style.OPTIMUM_COLOR, linewidth=1)
    return style.label_axes(
        axes, f"predicted {groups[0][1].target_name}", "residual (prediction − target)"
    )


def choose_x_scale(ax: Axes, traced: TracedProblem) -> Axes:
    """Use a log axis for a nonlinear curve whose x values are spread over decades, as doses are."""
    x = traced.data.x
    if x[0].size > 1 or is_linear_model(traced):
        return ax
    is_large = len(x) > MAX_DRAWN_ROWS
    values = np.unique(
        gather_rows(x, select_sample_indices(len(x), MAX_DRAWN_ROWS) if is_large else slice(None))
    )
    if values[0] >= 0 and np.median(values) < MAX_LOG_MEDIAN * values[-1]:
        if values[0]:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=values[1])
    return ax


def draw_points(ax: Axes, sample: DataSample) -> None:
    # Shading by depth would make faint points fainter.
    options = sample.marker_options | ({"depthshade": False} if isinstance(ax, Axes3D) else {})
    scatter = cast("Callable[..., object]", ax.scatter)  # Axes3D takes a third coordinate
    scatter(
        *sample.x.T, sample.y, color=style.DATA_COLOR, **options, **make_legend_entry(sample.label)
    )
    if sample.sigma is not None and sample.x.shape[1] == 1:
        ends, entry = (
            (sample.y - sample.sigma, sample.y + sample.sigma),
            make_legend_entry("± sigma"),
        )
        ax.vlines(sample.x[:, 0], *ends, color=style.DATA_COLOR, linewidths=0.8, **entry)


def _get_final_params(run: Run) -> np.ndarray:
    return run.fit.history.vectors[-1]


def _draw_curves(
    ax: Axes, sample: DataSample, runs: list[Run], uncertainty: Summary | None, level: float
) -> Axes:
    draw_points(ax, sample)
    x, grid = sample.x[:, 0], sample.make_curve_grid(_get_final_params(runs[0]))
    for run in runs:
        curve = sample.compute_curve(_get_final_params(run), grid)
        width = 3 if run.color is style.OPTIMUM_COLOR else 1.8
        ax.plot(*curve, color=run.color, linewidth=width, **make_legend_entry(run.label))
    if len(runs) == 1 and sample.sigma is None and len(x) <= MAX_RESIDUAL_LINES:
        options = {
            "linestyles": "dashed",
            "linewidths": 0.7,
            "zorder": 0.5,
            **make_legend_entry("residuals"),
        }
        ax.vlines(
            x,
            sample.y,
            sample.predict(_get_final_params(runs[0])),
            color=style.DATA_COLOR,
            **options,
        )
    if uncertainty is not None:
        if sample.traced.problem.loss is softmax:
            raise ValueError(
                "a class's probability depends on all logits, so it has no band of its own here. "
                "Plot the fit alone, or use summary(fit).propagate_error."
            )
        points, problem = np.sort(x) if grid is None else grid, sample.traced.problem
        ends = uncertainty._compute_band(points.reshape(-1, *problem.x.shape[1:]), level, 0.0)
        lower, upper = (apply_inverse_link(problem.loss, sample.select_output(end)) for end in ends)
        entry = make_legend_entry(f"{100 * level:g}% confidence band")
        ax.fill_between(points, lower, upper, color=runs[0].color, alpha=0.2, linewidth=0, **entry)
    _limit_to_data(ax, sample.y)
    return style.label_axes(ax, sample.get_feature_name(0), sample.target_name)


def _draw_surfaces(ax: Axes3D, sample: DataSample, runs: list[Run]) -> Axes:
    draw_points(ax, sample)
    mesh = np.meshgrid(*np.linspace(sample.x.min(axis=0), sample.x.max(axis=0), SURFACE_POINTS).T)
    low, high = pad_limits(sample.y.min(), sample.y.max(), 1)
    for run in runs:
        heights = sample.predict(_get_final_params(run), np.column_stack([m.ravel() for m in mesh]))
        heights = np.where((heights < low) | (heights > high), np.nan, heights).reshape(
            mesh[0].shape
        )
        ax.plot_wireframe(
            mesh[0],
            mesh[1],
            heights,
            color=run.color,
            linewidth=0.7,
            **make_legend_entry(run.label),
        )
    ax.set_zlabel(sample.target_name, parse_math=False)
    ax.locator_params(nbins=5)
    ax.set_box_aspect(None, zoom=0.88)  # pyright: ignore[reportArgumentType]
    return style.label_axes(ax, sample.get_feature_name(0), sample.get_feature_name(1))


def _draw_predicted_by_actual(ax: Axes, sample: DataSample, runs: list[Run]) -> Axes:
    predictions = [sample.predict(_get_final_params(run)) for run in runs]
    collections = [
        ax.scatter(sample.y, values, color=run.color, **sample.marker_options)
        for run, values in zip(runs, predictions, strict=True)
    ]
    if sample.sigma is not None:
        ax.errorbar(
            sample.y,
            predictions[0],
            xerr=sample.sigma,
            fmt="none",
            color=runs[0].color,
            linewidth=0.8,
            alpha=0.4,
        )
    ends = [sample.y.min(), sample.y.max()]
    ax.plot(
        ends, ends, "--", color=style.DATA_COLOR, linewidth=1, **make_legend_entry("a perfect fit")
    )
    _limit_to_data(ax, sample.y)
    low, high = ax.get_ylim()
    for run, values, collection in zip(runs, predictions, collections, strict=True):
        hidden_fraction = np.mean(~((values >= low) & (values <= high)))
        suffix = f", {hidden_fraction:.0%} off the picture" if hidden_fraction > 0.005 else ""
        collection.set(**make_legend_entry(run.label + suffix))
    name, title = sample.target_name, "" if sample.is_complete else sample.label
    return style.label_axes(ax, f"actual {name}", f"predicted {name}", title)


def _limit_to_data(ax: Axes, y: np.ndarray) -> None:
    """Let a diverged model leave the axes, so that it does not compress the data to a line."""
    (low, high), (lowest, highest) = ax.get_ylim(), pad_limits(y.min(), y.max(), 1.5)
    if low < lowest or high > highest:
        ax.set_ylim(*pad_limits(y.min(), y.max()))
