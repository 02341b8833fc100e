"""A model-written corpus of curve fits, with reference results from NumPy and SciPy only."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from .curves import CURVES, Curve

__all__ = [
    "CURVES",
    "Curve",
    "Run",
    "can_be_lowered",
    "compute_loss",
    "generate_runs",
    "reaches_optimum",
]

_MAX_START_FACTOR = 100.0
_OPTIMUM_RTOL = 1e-6
_DESCENT_RTOL = 1e-5
_MAX_DESCENT_ITERATIONS = 40
_MAX_NONLINEARITY = 0.05
_SOLVER_TOLERANCES = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}


@dataclass(frozen=True, eq=False)
class Run:
    """One dataset and one starting point.

    Attributes:
        name: A unique identifier, usable as a pytest id. It ends in `-ones` or `-start<index>`.
        curve: The curve that generated the data.
        x: The values of the independent variable (read-only).
        y: The curve at `curve.truth`, plus Gaussian noise (read-only).
        init: The starting parameters.
        best_loss: The lowest known mean squared residual for the dataset.
    """

    name: str
    curve: Curve
    x: np.ndarray
    y: np.ndarray
    init: dict[str, float]
    best_loss: float


def generate_runs(seed: int, starts_per_curve: int = 5) -> list[Run]:
    """Return, for each curve, one run from all ones and `starts_per_curve` perturbed runs.

    A perturbed start multiplies each true parameter by an independent log-uniform factor between
    1/100 and 100. The runs of a curve share one dataset. Each curve has its own random stream,
    so adding a curve or raising `starts_per_curve` leaves the existing runs unchanged.
    """
    runs = []
    for curve in CURVES:
        rng = np.random.default_rng([seed, zlib.crc32(curve.name.encode())])
        truth = _pack_params(curve, curve.truth)
        y = curve.function(np, curve.x, **curve.truth) + rng.normal(0, curve.noise, curve.x.size)
        y.flags.writeable = False
        best_loss = _compute_best_loss(curve, y)
        starts = {"ones": np.ones_like(truth)}
        for index in range(starts_per_curve):
            starts[f"start{index}"] = truth * _MAX_START_FACTOR ** rng.uniform(-1, 1, truth.size)
        for label, values in starts.items():
            init = dict(zip(curve.truth, values.tolist(), strict=True))
            runs.append(Run(f"{curve.name}-seed{seed}-{label}", curve, curve.x, y, init, best_loss))
    return runs


def compute_loss(run: Run, params: dict) -> float:
    """Return the mean squared residual at `params`, or `inf` if it is not finite."""
    residuals = _compute_residuals(run.curve, run.x, run.y, _pack_params(run.curve, params))
    with np.errstate(all="ignore"):
        loss = float(np.mean(residuals**2))
    return loss if math.isfinite(loss) else math.inf


def reaches_optimum(run: Run, params: dict) -> bool:
    """Return whether the loss at `params` is at most `run.best_loss * (1 + 1e-6)`."""
    return compute_loss(run, params) <= run.best_loss * (1 + _OPTIMUM_RTOL)


def can_be_lowered(run: Run, params: dict) -> bool:
    """Return whether local descent from `params` lowers the loss by more than a relative 1e-5.

    Each iteration minimises within a box in which the residuals are nearly linear in each
    parameter, so that a step does not leave the basin of a local minimum. The result is False on
    a plateau, such as a saturated exponential, even if the loss falls beyond the plateau. It is
    True if the loss at `params` is not finite, since such a point is not a minimum.
    """
    initial_loss = compute_loss(run, params)
    if initial_loss == math.inf:
        return True
    if initial_loss == 0:
        return False
    residual_norm = math.sqrt(initial_loss) * math.sqrt(run.y.size)

    def compute_normalised_residuals(values):
        return _compute_residuals(run.curve, run.x, run.y, values) / residual_norm

    values = _pack_params(run.curve, params)
    relative_loss = 1.0
    with np.errstate(all="ignore"):
        for _ in range(_MAX_DESCENT_ITERATIONS):
            values, next_loss = _minimise_in_box(compute_normalised_residuals, values)
            if next_loss < 1 - _DESCENT_RTOL:
                return True
            if next_loss > relative_loss - 1e-13:
                break
            relative_loss = next_loss
    return False


def _pack_params(curve, params):
    """Return `params` as a float64 vector, in the order of `curve.truth`."""
    return np.array([float(params[name]) for name in curve.truth])


def _compute_residuals(curve, x, y, values):
    """Return prediction minus `y`. NumPy scalars yield inf or NaN where Python floats raise."""
    with np.errstate(all="ignore"):
        return curve.function(np, x, **dict(zip(curve.truth, values, strict=True))) - y


def _compute_best_loss(curve, y):
    """Return the mean squared residual at the optimum that SciPy reaches from the truth."""
    truth = _pack_params(curve, curve.truth)
    # Optimising multiples of the truth scales the finite-difference steps too; x_scale does not.
    result = least_squares(
        lambda factors: _compute_residuals(curve, curve.x, y, factors * truth) / curve.noise,
        np.ones_like(truth),
        jac="3-point",
        x_scale="jac",
        **_SOLVER_TOLERANCES,
    )
    if not result.success:
        raise RuntimeError(f"the reference fit of {curve.name} failed: {result.message}")
    return float(np.mean(_compute_residuals(curve, curve.x, y, result.x * truth) ** 2))


def _find_linear_radius(compute_residuals, values, index):
    """Return how far `values[index]` can move either way with nearly linear residuals.

    The residuals must have a norm of about 1. The radius grows geometrically until they change
    by more than that norm, or the second difference is significant relative to the first. It is
    0 if no step is valid, or if no valid step changes the residuals.
    """
    centre = compute_residuals(values)
    step = np.zeros_like(values)
    step[index] = max(1e-12 * abs(values[index]), 1e-40)
    radius = 0.0
    while step[index] < 1e12 * max(abs(values[index]), 1.0):
        forward = compute_residuals(values + step) - centre
        backward = compute_residuals(values - step) - centre
        change = np.linalg.norm(forward - backward) / 2
        nonlinearity = np.linalg.norm(forward + backward) / 2
        # The absolute term allows for rounding error. NaN fails both comparisons.
        if not (change <= 1 and nonlinearity <= _MAX_NONLINEARITY * change + 1e-11):
            break
        if change > 0:
            radius = step[index]
        step[index] *= 4
    return radius


def _minimise_in_box(compute_residuals, values):
    """Return the minimiser within the linear radii of `values`, and its sum of squares."""
    radii = np.array(
        [_find_linear_radius(compute_residuals, values, index) for index in range(values.size)]
    )

    def compute_box_residuals(coordinates):
        residuals = compute_residuals(values + (coordinates - 1) * radii)
        # A finite penalty keeps the finite-difference Jacobian finite at the edge of the domain.
        return np.where(np.isfinite(residuals), residuals, 1e3)

    # SciPy derives the initial trust radius from the norm of x0, so the box is centred on 1.
    result = least_squares(
        compute_box_residuals,
        np.ones_like(values),
        jac="3-point",
        bounds=(0, 2),
        diff_step=1e-3,
        max_nfev=30,
        **_SOLVER_TOLERANCES,
    )
    return values + (result.x - 1) * radii, 2 * result.cost
