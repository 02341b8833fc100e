"""Results by a hyperparameter: the learning rate, or a penalty's strength."""

import numpy as np
from matplotlib.axes import Axes

from gradfit._descent.momentum_rule import identify_momentum_rule
from gradfit._descent.spectrum import compute_spectrum
from gradfit._diagnostics.comparison import Comparison
from gradfit._formatting import format_number, round_down
from gradfit._inference.penalty_path import PenaltyPath
from gradfit._scope import open_call_scope
from gradfit._validation.arguments import validate_type
from gradfit.plot import style
from gradfit.plot.runs import RunSet, select_influential
from gradfit.plot.style import make_legend_entry
from gradfit.results import get_traced_problem


@open_call_scope
def sweep(result: Comparison, ax: Axes | None = None) -> Axes:
    """Draw the final loss above the optimum by learning rate, with diverged runs at the top.

    For plain and momentum descent, a line marks the rate above which the optimum is unstable.

    Args:
        result: What `gradfit.sweep` returned.
        ax: Where to draw.

    Returns:
        The axes.
    """
    if not (isinstance(result, Comparison) and result.is_sweep):
        raise TypeError("this plot needs the result of sweep(problem, make_optimizer, rates).")
    run_set, axes, rates = RunSet(result), style.get_axes(ax), np.array(list(result.fits))
    first, order, floor = run_set.runs[0], np.argsort(rates), run_set.compute_excess_floor()
    excesses = np.array([max(run_set.compute_excess(run)[-1], floor) for run in run_set.runs])[
        order
    ]
    has_diverged = np.array([run.fit.status == "diverged" for run in run_set.runs])[order]
    initial_excess, (color,) = (
        max(run_set.compute_excess(first)[0], floor),
        style.assign_colors([first.fit]),
    )

    entry = make_legend_entry(f"after {first.fit.options['steps']:,} steps")
    axes.loglog(rates[order], np.where(has_diverged, np.nan, excesses), "o-", color=color, **entry)
    if has_diverged.any():
        heights = np.full(
            has_diverged.sum(), 10 * excesses[~has_diverged].max(initial=initial_excess)
        )
        axes.plot(
            rates[order][has_diverged],
            heights,
            "x",
            color=style.OPTIMUM_COLOR,
            **make_legend_entry("diverged"),
        )
    axes.axhline(
        initial_excess, color=style.DATA_COLOR, linestyle=":", **make_legend_entry("at the start")
    )
    if rule := identify_momentum_rule(first.fit.optimizer):
        spectrum = compute_spectrum(
            run_set.traced, first.fit.options["standardize"], run_set.reference.params
        )
        if spectrum.largest > 0:
            limit = rule.compute_max_stable_rate(spectrum.largest) * rates[0] / rule.rate
            entry = make_legend_entry(f"stability limit, {format_number(round_down(limit, 3))}")
            axes.axvline(limit, color=style.COLORS[1], linestyle="--", **entry)
    return style.label_axes(axes, "learning rate", f"loss above the {run_set.reference.name}")


@open_call_scope
def penalty_path(result: PenaltyPath, ax: Axes | None = None) -> Axes:
    """Draw each penalised parameter by the penalty's strength. Up to seven are named.

    For a cross-validated path, lines mark the chosen strengths.

    Args:
        result: What `gradfit.penalty_path` returned.
        ax: Where to draw.

    Returns:
        The axes.
    """
    validate_type(result, PenaltyPath, "result", "penalty_path(problem, lasso, strengths)")
    strengths = sorted(result.fits)
    traced = get_traced_problem(result.fits[strengths[-1]])
    vectors = np.array([result.fits[strength].history.vectors[-1] for strength in strengths])
    is_penalized, size = result.fits.find_penalized(), vectors.shape[1]
    shown = np.flatnonzero(is_penalized) if is_penalized.any() else np.arange(size)
    magnitudes = np.full(size, -1.0)
    magnitudes[shown] = np.abs(vectors[:, shown]).max(axis=0)
    named = select_influential(traced, vectors[0], magnitudes, min(len(shown), len(style.COLORS)))

    axes = style.get_axes(ax)
    axes.axhline(0, color=style.OPTIMUM_COLOR, linewidth=0.6)
    axes.plot(strengths, vectors[:, np.setdiff1d(shown, named)], color="0.8", linewidth=0.8)
    for index, color in zip(named, style.COLORS, strict=False):
        entry = make_legend_entry(traced.parameters.get_name(index))
        axes.plot(strengths, vectors[:, index], ".-", color=color, markersize=3, **entry)
    _mark_strengths(axes, result)
    title = f"{len(named)} of {len(shown):,} are named, and the rest are grey" * (
        len(named) < len(shown)
    )
    style.label_axes(axes, "strength of the penalty", "value at the optimum", title)
    if legend := axes.get_legend():  # the paths fill the axes
        legend.set_loc("upper left")
        legend.set_bbox_to_anchor((1, 1))
    return axes


def cross_validation(result: PenaltyPath, ax: Axes | None = None) -> Axes:
    """Draw the validation loss by the penalty's strength, with one standard error on each side.

    Args:
        result: What `gradfit.penalty_path` returned, with `cv`.
        ax: Where to draw.

    Returns:
        The axes.
    """
    validate_type(result, PenaltyPath, "result", "penalty_path(problem, lasso, strengths, cv=5)")
    if (losses := result.validation_loss) is None:
        raise ValueError("this path has no validation loss. Pass cv=5 to penalty_path.")
    strengths, axes = sorted(losses), style.get_axes(ax)
    means = np.array([losses[strength] for strength in strengths])
    entry = make_legend_entry("mean over the folds")
    axes.plot(strengths, means, ".-", color=style.COLORS[0], markersize=4, **entry)
    if (errors := result.validation_stderr) is not None:
        ends = means + np.outer([-1, 1], [errors[strength] for strength in strengths])
        entry = make_legend_entry("± one standard error")
        axes.fill_between(strengths, *ends, color=style.COLORS[0], alpha=0.2, linewidth=0, **entry)
    _mark_strengths(axes, result)
    return style.label_axes(axes, "strength of the penalty", "validation loss")


def _mark_strengths(ax: Axes, path: PenaltyPath) -> None:
    """Choose the scale of the strengths, and mark those that cross-validation chose."""
    strengths = sorted(path.fits)
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif len(strengths) > 1:
        ax.set_xscale("symlog", linthresh=strengths[1])
    for name, strength, line_style in (
        ("lowest loss", path.best_strength, "--"),
        ("one-SE rule", path.one_stderr_strength, ":"),
    ):
        if strength is not None:
            entry = make_legend_entry(f"{name}, {format_number(strength, 3)}")
            ax.axvline(strength, color=style.OPTIMUM_COLOR, linestyle=line_style, lw=1, **entry)
