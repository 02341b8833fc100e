"""A run step by step: its loss, and its parameters."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gradfit._descent.momentum_rule import identify_momentum_rule
from gradfit._descent.spectrum import compute_spectrum
from gradfit._descent.status import uses_minibatches
from gradfit._diagnostics.comparison import Comparison
from gradfit._parameters import ParameterSpec
from gradfit._scope import open_call_scope
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.result import Method
from gradfit._validation.arguments import validate_boolean
from gradfit.plot import style
from gradfit.plot.runs import Run, RunSet, pad_limits, select_influential
from gradfit.plot.style import make_legend_entry
from gradfit.results import Fit

MAX_RUNS_WITH_THEORY = 6
NONSMOOTH_METHODS = {Method.INTERIOR_POINT, Method.ACTIVE_SET_NEWTON}


@open_call_scope
def convergence(
    result: Fit | Comparison, ax: Axes | None = None, *, validation: bool | None = None
) -> Axes:
    """Draw the loss above the optimum by step, on a log scale.

    For plain and momentum descent, a pale band has the slope that the Hessian predicts.

    Args:
        result: One fit, or a comparison.
        ax: Where to draw.
        validation: Whether to draw the validation loss beside the training loss instead. By default
            that is done if every run was given `validation=` rows.

    Returns:
        The axes.
    """
    run_set = RunSet(result)
    has_validation = all(run.fit.history.validation_loss is not None for run in run_set.runs)
    if validation is not None and validate_boolean(validation, "validation") and not has_validation:
        raise ValueError("no validation loss was recorded. Fit with validation=(x, y).")
    axes = _get_step_axes(ax)
    if has_validation and validation is not False:
        return _draw_validation_losses(axes, run_set.runs)

    floor, tops, bottoms = run_set.compute_excess_floor(), [], []
    for run in run_set.runs:
        steps, has_diverged = run.fit.history.step[run.drawn_rows], run.fit.status == "diverged"
        excess = np.clip(run_set.compute_excess(run), floor, 1e300)
        limit = 1e3 * excess[0] if has_diverged else max(1e6 * excess[0], excess[-1])
        tops.append(min(excess.max(), limit))
        bottoms.append(excess.min())
        marker, values = "." if len(steps) < 40 else "", np.minimum(excess, 1e6 * tops[-1])
        axes.plot(steps, values, color=run.color, marker=marker, **make_legend_entry(run.label))
        if len(run_set.runs) <= MAX_RUNS_WITH_THEORY and (
            factor := _predict_contraction(run_set, run)
        ):
            # Theory gives only the slope. The line passes through the last row above rounding.
            anchor = max(np.flatnonzero(excess > 1e3 * floor), default=0)
            logs = np.log(excess[anchor]) + (steps - steps[anchor]) * np.log(factor)
            theory = np.exp(np.clip(logs, np.log(floor) - 9, np.log(tops[-1]) + 9))
            entry = make_legend_entry(f"theory: × {_format_near_one(factor)} a step")
            axes.plot(steps, theory, color=run.color, linewidth=6, alpha=0.2, **entry)
    axes.set_ylim(min(bottoms) / 3, 3 * max(tops))
    axes.set_yscale("log")
    return style.label_axes(axes, "step", f"loss above the {run_set.reference.name}")


@open_call_scope
def params(
    result: Fit | Comparison, ax: Axes | None = None, *, params: Sequence[str | int] | None = None
) -> Axes:
    """Draw each parameter by step, with a dotted line at its optimum.

    Args:
        result: One fit, or a comparison.
        ax: Where to draw.
        params: Names or positions. The default is the seven whose changes matter most to the
            predictions, or three for several runs. If the scales of those are far apart, each is
            drawn as its offset from the optimum, over its largest offset.

    Returns:
        The axes.
    """
    run_set = RunSet(result)
    runs, reference, parameters = run_set.runs, run_set.reference, run_set.traced.parameters
    is_single, optimum = len(runs) == 1, reference.params
    paths = (
        run.framed_vectors
        if run.fit.status == "diverged"
        else run.fit.history.vectors[run.drawn_rows]
        for run in runs
    )
    vectors = np.vstack([optimum, *paths])
    spans = np.abs(vectors - optimum).max(axis=0)
    if params is None:
        indices = select_influential(run_set.traced, optimum, spans, 7 if is_single else 3).tolist()
    else:
        indices = find_parameter_indices(parameters, params)
    is_rescaled = (
        params is None and len(indices) > 2 and spans[indices].max() > 20 * spans[indices].min()
    )
    origin, scales = optimum * is_rescaled, np.where((spans > 0) & is_rescaled, spans, 1)
    axes = _get_step_axes(ax)
    for rank, index in enumerate(indices):
        name, color = parameters.get_name(index), style.COLORS[rank % len(style.COLORS)]
        line_style = "-" if is_single else style.LINE_STYLES[rank % len(style.LINE_STYLES)]
        for run in runs:
            history, rows = run.fit.history, run.drawn_rows
            entry = (
                make_legend_entry(name if is_single else run.label)
                if is_single or rank == 0
                else {}
            )
            values = np.clip(history.vectors[rows, index].astype(float), -1e100, 1e100)
            options = {"color": color if is_single else run.color, "linestyle": line_style, **entry}
            axes.plot(history.step[rows], (values - origin[index]) / scales[index], **options)
        if not is_single:
            axes.plot(
                [], [], color=style.DATA_COLOR, linestyle=line_style, **make_legend_entry(name)
            )
        entry = make_legend_entry(reference.name) if rank == len(indices) - 1 else {}
        color = color if is_single and not is_rescaled else style.OPTIMUM_COLOR
        axes.axhline(
            optimum[index] - origin[index], color=color, linestyle=":", linewidth=1, **entry
        )
    drawn = ((vectors - origin) / scales)[:, indices]
    axes.set_ylim(*pad_limits(drawn.min(), drawn.max()))
    title = f"{len(indices)} of {len(optimum):,} parameters" * (len(indices) < len(optimum))
    ylabel = f"offset from the {reference.name}, over its largest" if is_rescaled else "value"
    return style.label_axes(axes, "step", ylabel, title)


def find_parameter_indices(parameters: ParameterSpec, names: Sequence[str | int]) -> list[int]:
    """Return the index in the flat vector of each name or position."""
    size, indices = parameters.layout.size, []
    for name in [names] if isinstance(names, str) else names:
        spellings = name, f"slope[{name}]" if isinstance(name, str) else name
        matches = (i for i in range(size) if i == name or parameters.get_name(i) in spellings)
        if (index := next(matches, None)) is None:
            examples = [parameters.get_name(i) for i in range(min(size, 12))]
            raise ValueError(f"there is no parameter {name!r}. The first ones are {examples}.")
        indices.append(index)
    return indices


def _get_step_axes(ax: Axes | None) -> Axes:
    axes = style.get_axes(ax)
    if axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return axes


def _predict_contraction(run_set: RunSet, run: Run) -> float | None:
    """Return the factor on the excess per late step, for momentum descent near a smooth minimum."""
    fit, reference = run.fit, run_set.reference
    rule = None if uses_minibatches(fit) else identify_momentum_rule(fit.optimizer)
    is_kinked = reference.solver_result and NONSMOOTH_METHODS & set(reference.solver_result.methods)
    if rule is None or is_kinked or not reference.is_converged:
        return None
    spectrum = compute_spectrum(run_set.traced, fit.options["standardize"], reference.params)
    if not (spectrum.is_complete and spectrum.largest > 0):
        return None
    factor = max(map(rule.compute_contraction, (spectrum.smallest_positive, spectrum.largest))) ** 2
    return factor if factor > 1e-8 and (factor < 1 or get_quadratic(run_set.traced)) else None


def _format_near_one(factor: float) -> str:
    """Return enough digits to show how `factor` differs from 1."""
    return f"{factor:.{int(np.clip(2 - np.log10(abs(1 - factor) + 1e-16), 2, 16))}g}"


def _draw_validation_losses(ax: Axes, runs: list[Run]) -> Axes:
    framed = []
    for run in runs:
        history, prefix = run.fit.history, f"{run.label}: " * (len(runs) > 1)
        validation_loss, rows = np.asarray(history.validation_loss), run.drawn_rows
        for name, losses, line_style in (
            ("training", history.loss, "-"),
            ("validation", validation_loss, "--"),
        ):
            values, entry = (
                np.minimum(losses[rows], 1e100, dtype=float),
                make_legend_entry(prefix + name),
            )
            ax.plot(history.step[rows], values, color=run.color, linestyle=line_style, **entry)
            framed.append(losses[losses <= losses[0] + 10 * abs(losses[0])])
        best = np.nanargmin(validation_loss)
        entry = make_legend_entry(f"{prefix}best validation, step {history.step[best]:,}")
        ax.plot(history.step[best], validation_loss[best], "o", color=run.color, **entry)
    low, high = np.concatenate(framed).min(), np.concatenate(framed).max()
    ax.set_yscale("log" if low > 0 else "linear")
    ax.set_ylim(
        *(np.exp(pad_limits(np.log(low), np.log(high))) if low > 0 else pad_limits(low, high))
    )
    return style.label_axes(ax, "step", "loss")
