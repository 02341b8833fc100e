"""Curve fitting from poor and good starts, against `curve_fit` and lmfit at their defaults."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import jax.numpy as jnp
import lmfit
import numpy as np
from scipy.optimize import curve_fit

import gradfit as gf
from benchmarks.timing import format_duration, print_table, time_call, time_interleaved
from tests import curve_corpus
from tests.curve_corpus import Run

SEEDS = (10, 11, 12)
"""Not those of the tests, on which the restarts were developed."""

type Outcome = tuple[dict[str, float], bool]
"""The parameters, and whether the library reports success."""


def fit_with_gradfit(run: Run) -> Outcome:
    model = lambda params, x: run.curve.function(jnp, x, **params)  # noqa: E731
    fit = gf.solve(gf.Problem(run.x, run.y, model=model, init=run.init))
    return {name: float(value) for name, value in fit.params.items()}, fit.status == "converged"


def fit_with_curve_fit(run: Run) -> Outcome:
    def predict(x: np.ndarray, *values: float) -> np.ndarray:
        return run.curve.function(np, x, **dict(zip(run.init, values, strict=True)))

    values, _ = curve_fit(predict, run.x, run.y, list(run.init.values()))
    return dict(zip(run.init, values, strict=True)), True


def fit_with_lmfit(run: Run) -> Outcome:
    def compute_residuals(params: lmfit.Parameters) -> np.ndarray:
        values = {name: np.float64(value) for name, value in params.valuesdict().items()}
        return run.curve.function(np, run.x, **values) - run.y

    result = lmfit.minimize(compute_residuals, lmfit.create_params(**run.init))
    return result.params.valuesdict(), result.success


LIBRARIES: dict[str, Callable[[Run], Outcome]] = {
    "gradfit": fit_with_gradfit,
    "`curve_fit`": fit_with_curve_fit,
    "lmfit": fit_with_lmfit,
}


def try_fit(fit: Callable[[Run], Outcome], run: Run) -> Outcome:
    """An exception is a reported failure."""
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError, ValueError):
        return fit(run)
    return run.init, False


def generate_reliability_rows() -> Iterator[list[str]]:
    runs = [run for seed in SEEDS for run in curve_corpus.generate_runs(seed)]
    is_from_ones = np.array([run.name.endswith("ones") for run in runs])
    for name, fit in LIBRARIES.items():
        timed = [time_call(partial(try_fit, fit, run)) for run in runs]
        is_optimal, false_count = [], 0
        for run, ((params, is_success), _) in zip(runs, timed, strict=True):
            is_optimal.append(curve_corpus.reaches_optimum(run, params))
            false_count += is_success and curve_corpus.can_be_lowered(run, params)
        groups = [np.array(is_optimal)[rows] for rows in (is_from_ones, ~is_from_ones, slice(None))]
        yield [
            name,
            *(f"{group.sum()} of {len(group)} ({group.mean():.0%})" for group in groups),
            str(false_count),
            format_duration(float(np.median([seconds for _, seconds in timed]))),
        ]


def generate_speed_rows() -> Iterator[list[str]]:
    curve = next(curve for curve in curve_corpus.CURVES if curve.name == "newton_cooling")
    for row_count in (50, 100_000):
        x = np.linspace(curve.x.min(), curve.x.max(), row_count)
        y = curve.function(np, x, **curve.truth) + curve.noise * np.random.default_rng(
            0
        ).standard_normal(row_count)
        init = {name: 1.2 * value for name, value in curve.truth.items()}
        run = Run(name=curve.name, curve=curve, x=x, y=y, init=init, best_loss=np.nan)
        timings = time_interleaved({name: partial(fit, run) for name, fit in LIBRARIES.items()})
        seconds = [timings["gradfit"].first_seconds, *(t.warm_seconds for t in timings.values())]
        yield [f"{row_count:,}", *map(format_duration, seconds)]


def benchmark_curves() -> None:
    header = ["library", "from all ones", "from starts up to 100× off", "all runs"]
    header += ["false successes", "median time"]
    print_table(
        "Curves: runs that reach the best known optimum", header, generate_reliability_rows()
    )
    header = ["rows", "gradfit, first call", *LIBRARIES]
    print_table("A cooling curve from a good start", header, generate_speed_rows())
