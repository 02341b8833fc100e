"""Several plots of one result on a page."""

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from gradfit._diagnostics.comparison import Comparison
from gradfit._scope import open_call_scope
from gradfit.plot import contours, data, histories
from gradfit.plot.runs import RunSet
from gradfit.results import Fit


@open_call_scope
def overview(result: Fit | Comparison, *, output: int | str | None = None) -> Figure:
    """Draw the fit, the landscape, the convergence and the parameters.

    Args:
        result: One fit, or a comparison.
        output: Which of several outputs to draw: a column, its name, or a dict's key.

    Returns:
        A new figure with four axes, or three for a problem without data.
    """
    problem = RunSet(result).traced.problem
    figure = plt.figure(figsize=(11, 8), layout="constrained")
    grid = figure.add_gridspec(2, 2)
    if problem._has_rows:
        axes = figure.add_subplot(grid[0, 0], projection="3d" if problem.x[0].size == 2 else None)
        data.fit(result, data.choose_x_scale(axes, result._traced), output=output)
    contours.landscape(result, figure.add_subplot(grid[0, 1] if problem._has_rows else grid[0, :]))
    histories.convergence(result, figure.add_subplot(grid[1, 0]))
    histories.params(result, figure.add_subplot(grid[1, 1]))
    return figure
