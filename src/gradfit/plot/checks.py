"""Plots of a loss's shape, and of a gradient check."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from gradfit._checks.comparison import GradientCheck
from gradfit._dtypes import get_widest_float
from gradfit._formatting import format_number, get_function_name
from gradfit._tracing.traced_objective import trace_and_explain
from gradfit._validation.arguments import validate_function, validate_positive, validate_type
from gradfit.core.objective import Loss
from gradfit.plot import style
from gradfit.plot.style import make_legend_entry


def loss_shapes(
    losses: Loss | Sequence[Loss] | Mapping[str, Loss],
    ax: Axes | None = None,
    *,
    span: float = 3.0,
    target: float = 0.0,
) -> Axes:
    """Draw each loss on one row, solid, with its derivative, dashed: that row's influence.

    Args:
        losses: A loss, a list of them, or a dict of them by name.
        ax: Where to draw.
        span: How far the predictions run to either side of `target`.
        target: The row's target.

    Returns:
        The axes.
    """
    if isinstance(losses, Mapping):
        pairs = list(losses.items())
    else:
        pairs = [
            (get_function_name(f), f)
            for f in (losses if isinstance(losses, Sequence) else [losses])
        ]
    grid, traces = target + np.linspace(-1, 1, 600) * validate_positive(span, "span"), []
    targets = np.full(1, target, get_widest_float())
    for name, loss in pairs:
        validate_function(loss, f"the loss {name}", "loss(predictions, targets)", 2)
        traces.append((str(name), trace_and_explain(loss, f"the loss {name}", targets, targets)))

    def evaluate_row(loss: Loss, prediction: jax.Array) -> jax.Array:
        return 1.0 * jnp.mean(loss(prediction[None], targets))

    axes = style.get_axes(ax)
    axes.axhline(0, color=style.OPTIMUM_COLOR, linewidth=0.6)
    for (name, loss), color in zip(traces, cycle(style.COLORS)):
        values, slopes = jax.vmap(jax.value_and_grad(partial(evaluate_row, loss)))(
            jnp.asarray(grid)
        )
        axes.plot(grid, values, color=color, **make_legend_entry(name))
        axes.plot(grid, slopes, "--", color=color, linewidth=1)
    axes.plot([], [], "--", color=style.DATA_COLOR, linewidth=1, **make_legend_entry("derivative"))
    xlabel = f"prediction, for a target of {format_number(target)}" if target else "residual"
    return style.label_axes(axes, xlabel, "loss, and its derivative")


def gradient_check(result: GradientCheck, ax: Axes | None = None) -> Axes:
    """Draw `|f(θ + hv) − f(θ) − h g·v|` by h. Its slope is 2 for a right gradient g, else 1.

    Args:
        result: What `gradfit.check_gradient` returned.
        ax: Where to draw.

    Returns:
        The axes.
    """
    validate_type(result, GradientCheck, "result", "check_gradient(fn, gradient, params)")
    axes, (steps, autodiff, manual), curves = style.get_axes(ax), result.taylor, []
    axes.set(xscale="log", yscale="log")
    for name, errors, color, marker in (
        (
            "autodiff" if result.has_autodiff else "finite differences",
            autodiff,
            style.COLORS[0],
            "o",
        ),
        ("your gradient", manual, style.COLORS[1], "x"),
    ):
        if errors is not None:
            curves.append(np.where((errors > 0) & np.isfinite(errors), errors, np.nan))
            axes.plot(steps, curves[-1], color=color, marker=marker, **make_legend_entry(name))
    for order, line_style, meaning, errors in (
        (2, "--", "right", curves[0]),
        (1, ":", "wrong", curves[-1]),
    ):
        for anchor in np.flatnonzero(np.isfinite(errors))[:1]:
            guide = 3 * errors[anchor] * (steps / steps[anchor]) ** order
            entry = make_legend_entry(f"slope {order}: {meaning}")
            axes.plot(steps, guide, line_style, color=style.DATA_COLOR, linewidth=1, **entry)
    title = "The gradient is right" if result.ok else "The gradient is wrong"
    return style.label_axes(axes, "step h", "|f(θ + hv) − f(θ) − h g·v|", title)
