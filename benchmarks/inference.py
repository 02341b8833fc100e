"""The coverage of the default intervals, and the speed of cross-validation and of summaries."""

import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import starmap
from multiprocessing import get_context

import numpy as np
import statsmodels.api as sm
from sklearn import linear_model

import gradfit as gf
from benchmarks.timing import format_duration, format_ratio, print_table, time_sequentially
from tests import coverage_scenarios
from tests.coverage_scenarios import SCENARIOS, Scenario, measure_coverage

REPLICATES, BOOTSTRAP_REPLICATES = 1000, 200
STRENGTH_COUNT, FOLD_COUNT = 50, 5


def benchmark_coverage() -> None:
    header = ["scenario", "gradfit: slope", "group", "statsmodels: slope", "group"]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        print_table("Coverage of 95% intervals", header, pool.map(measure_scenario, SCENARIOS))


def measure_scenario(name: str) -> list[str]:
    scenario, cells = SCENARIOS[name], [name]
    seeds = range(BOOTSTRAP_REPLICATES if name.startswith(("mae", "quantile")) else REPLICATES)
    for compute in (scenario.compute_intervals, lambda s: compute_peer_intervals(scenario, s)):
        results = measure_coverage(list(map(compute, seeds)), scenario.true_effects)
        cells += starmap(format_coverage, zip(*results, strict=True))
    return cells


def format_coverage(coverage: float, reported_share: float) -> str:
    if reported_share < 0.05:
        return "none"
    return f"{100 * coverage:.1f}" + f" (of {reported_share:.0%})" * bool(reported_share < 0.99)


def compute_peer_intervals(scenario: Scenario, seed: int) -> np.ndarray:
    """Use the nearest model of statsmodels, with its default covariance. NaN if it has none."""
    (x, y, weights), loss, losses = scenario.draw(seed), scenario.loss, gf.losses
    if scenario.weights == "frequency":
        x, y, weights = np.repeat(x, weights, axis=0), np.repeat(y, weights), None
    design, y, name = sm.add_constant(x), 1.0 * y, getattr(loss, "factory", loss).__name__
    families = {
        losses.poisson: sm.families.Poisson(),
        losses.logistic: sm.families.Binomial(),
        coverage_scenarios.gamma_loss: sm.families.Gamma(sm.families.links.Log()),
    }
    with warnings.catch_warnings(action="ignore"):
        if loss in families:
            result = sm.GLM(y, design, families[loss], var_weights=weights).fit()
        elif name in ("mse", "sse"):
            result = sm.WLS(y, design, 1.0 if weights is None else weights).fit()
        elif name == "softmax":
            return sm.MNLogit(y, design).fit(disp=False).conf_int()[0, 1:].T
        elif weights is None and name.startswith("huber"):
            result = sm.RLM(y, design).fit()
        elif weights is None and name in ("mae", "quantile"):
            result = sm.QuantReg(y, design).fit(getattr(loss, "constant", 0.5))
        else:
            return np.full((2, 2), np.nan)
        return np.asarray(result.conf_int())[1:].T


def benchmark_cross_validation() -> None:
    header = ["size", "penalty", "peer", "gradfit, first / warm", "peer", "speed-up", "difference"]
    sizes = ((200, 10), (5000, 100), (200_000, 30))
    rows = (row for size in sizes for row in measure_cross_validation(*size))
    print_table(f"{STRENGTH_COUNT} strengths and {FOLD_COUNT} folds", header, rows)


def measure_cross_validation(row_count: int, column_count: int) -> list[list[str]]:
    """Each time includes building the problem, and the final fit at the best strength."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count)) + 0.5 * rng.normal(size=(row_count, 1))
    y = x @ (rng.normal(size=column_count) * (rng.random(column_count) < 0.4))
    y += 3 * rng.normal(size=row_count)
    alphas, ridges = np.geomspace(3, 3e-4, STRENGTH_COUNT), np.geomspace(1e5, 1e-2, STRENGTH_COUNT)

    def run_gradfit(loss: object, make_penalty: object, strengths: np.ndarray) -> np.ndarray:
        path = gf.penalty_path(gf.Problem(x, y, loss=loss), make_penalty, strengths, cv=FOLD_COUNT)
        return np.asarray(path.best_fit.params["slope"])

    scoring = "neg_mean_squared_error"
    cases = {
        "lasso": (
            lambda: run_gradfit(gf.losses.mse, gf.penalties.lasso, 2 * alphas),
            {"LassoCV": linear_model.LassoCV(alphas=alphas, cv=FOLD_COUNT, tol=1e-8)},
        ),
        "ridge": (
            lambda: run_gradfit(gf.losses.sse, gf.penalties.ridge, ridges),
            {
                "RidgeCV": linear_model.RidgeCV(ridges, cv=FOLD_COUNT, scoring=scoring),
                "RidgeCV, leave-one-out": linear_model.RidgeCV(ridges),
            },
        ),
    }
    rows = []
    for penalty, (run, peers) in cases.items():
        functions = {name: lambda peer=peer: peer.fit(x, y).coef_ for name, peer in peers.items()}
        timings = time_sequentially({"gradfit": run, **functions})
        ours = timings.pop("gradfit")
        for name, timing in timings.items():
            difference = np.abs(ours.result - timing.result).max()
            rows.append(
                [
                    f"{row_count:,} × {column_count}",
                    penalty,
                    name,
                    f"{format_duration(ours.first_seconds)} / {format_duration(ours.warm_seconds)}",
                    format_duration(timing.warm_seconds),
                    format_ratio(timing.warm_seconds / ours.warm_seconds),
                    "other folds" if "," in name else f"{difference:.0e}",
                ]
            )
    return rows
