"""Plots of results. Each function draws on `ax` or a new figure, and never calls `show`."""

from gradfit.plot.animation import animate
from gradfit.plot.checks import gradient_check, loss_shapes
from gradfit.plot.contours import landscape
from gradfit.plot.data import fit, residuals
from gradfit.plot.histories import convergence, params
from gradfit.plot.influence import diagnostics
from gradfit.plot.panels import overview
from gradfit.plot.scans import cross_validation, penalty_path, sweep

__all__ = [
    "animate",
    "convergence",
    "cross_validation",
    "diagnostics",
    "fit",
    "gradient_check",
    "landscape",
    "loss_shapes",
    "overview",
    "params",
    "penalty_path",
    "residuals",
    "sweep",
]
