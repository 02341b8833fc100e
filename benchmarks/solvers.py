"""`solve` against other libraries at their best settings, on correlated and unscaled features."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize
import scipy.special
import statsmodels.api as sm
from sklearn import linear_model
from sklearn.base import BaseEstimator

import gradfit as gf
from benchmarks.least_squares import make_data
from benchmarks.timing import format_duration, print_table, time_sequentially
from tests import nist
from tests.oracles import add_intercept_column, get_coefficients

OBJECTIVE_TOLERANCE = 1e-8
"""Baselines whose relative excess over the lowest objective is below this are ranked by time."""


class Case(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    arguments: dict[str, object]
    """The other arguments of `gf.Problem`."""
    baselines: dict[str, Callable[[], np.ndarray]]
    """Functions that return another library's intercept and slopes."""


def fit_estimator(estimator: BaseEstimator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.append(estimator.fit(x, y).intercept_, estimator.coef_)


def solve_huber_with_scipy(x: np.ndarray, y: np.ndarray, method: str) -> np.ndarray:
    """Start from the least-squares solution, and use exact derivatives."""
    design = add_intercept_column(x)
    start = np.linalg.lstsq(design, y)[0]
    if method == "least_squares":
        options = {"loss": "huber", "x_scale": "jac", "ftol": 1e-10}
        return scipy.optimize.least_squares(
            lambda w: design @ w - y, start, lambda _: design.copy(), **options
        ).x

    def compute_value_and_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        residuals = design @ w - y
        return scipy.special.huber(1, residuals).mean(), np.clip(residuals, -1, 1) @ design / len(y)

    def compute_hessian(w: np.ndarray) -> np.ndarray:
        quadratic_rows = design[np.abs(design @ w - y) < 1]
        return quadratic_rows.T @ quadratic_rows / len(y)

    return scipy.optimize.minimize(
        compute_value_and_gradient, start, jac=True, hess=compute_hessian, method=method
    ).x


def generate_cases(row_count: int, column_count: int) -> Iterator[Case]:
    x, signal = make_data(row_count, column_count, correlated=True)
    rng = np.random.default_rng(1)
    y, z_scores = signal + rng.standard_t(2, row_count), (signal - signal.mean()) / signal.std()
    baselines = {
        "SciPy least_squares": lambda: solve_huber_with_scipy(x, y, "least_squares"),
        "SciPy trust-exact, own Hessian": lambda: solve_huber_with_scipy(x, y, "trust-exact"),
    }
    yield Case("Huber", x, y, {"loss": gf.losses.huber(1.0)}, baselines)
    baselines = {"statsmodels": lambda: sm.QuantReg(y, add_intercept_column(x)).fit(q=0.8).params}
    yield Case("quantile", x, y, {"loss": gf.losses.quantile(0.8)}, baselines)

    counts = rng.poisson(np.exp(1 + z_scores / 2)).astype(float)
    labels = (rng.random(row_count) < scipy.special.expit(2 * z_scores)).astype(float)
    for name, targets, make_estimator in (
        ("poisson", counts, partial(linear_model.PoissonRegressor, alpha=0)),
        ("logistic", labels, partial(linear_model.LogisticRegression, C=np.inf)),
    ):
        baselines = {
            f"scikit-learn {solver}": partial(
                fit_estimator, make_estimator(solver=solver, tol=tol), x, targets
            )
            for solver, tol in (("newton-cholesky", 1e-4), ("lbfgs", 1e-8))
        }
        yield Case(name, x, targets, {"loss": getattr(gf.losses, name)}, baselines)

    baselines = {
        f"scikit-learn, Gram, tol {tol:g}": partial(
            fit_estimator, linear_model.Lasso(1.0, precompute=True, tol=tol, max_iter=10**5), x, y
        )
        for tol in (1e-4, 1e-6, 1e-8)
    }
    yield Case("lasso", x, y, {"penalty": gf.penalties.lasso(2.0)}, baselines)


def measure_case(case: Case) -> list[str]:
    def solve_with_gradfit() -> np.ndarray:
        return get_coefficients(gf.solve(gf.Problem(case.x, case.y, **case.arguments)))

    with warnings.catch_warnings(action="ignore"):
        timings = time_sequentially(
            {"gradfit": solve_with_gradfit, **case.baselines}, min_repeats=2
        )
    problem = gf.Problem(case.x, case.y, **case.arguments)
    objectives = {
        name: float(problem.objective({"intercept": timing.result[0], "slope": timing.result[1:]}))
        for name, timing in timings.items()
    }
    min_objective = min(objectives.values())
    excess = {name: (value - min_objective) / abs(value) for name, value in objectives.items()}
    gradfit = timings.pop("gradfit")
    baseline_name = min(
        timings,
        key=lambda name: (max(excess[name], OBJECTIVE_TOLERANCE), timings[name].warm_seconds),
    )
    baseline = timings[baseline_name]
    return [
        f"{case.name}, {case.x.shape[0]:,} × {case.x.shape[1]}",
        format_duration(gradfit.first_seconds),
        f"{format_duration(gradfit.warm_seconds)} ({excess['gradfit']:.0e})",
        baseline_name,
        f"{format_duration(baseline.warm_seconds)} ({excess[baseline_name]:.0e})",
        f"{baseline.warm_seconds / gradfit.warm_seconds:.1f}x",
    ]


def generate_nist_rows() -> Iterator[list[str]]:
    digits_by_solver: dict[str, list[float]] = {"gradfit": [], "SciPy least_squares": []}
    for name in nist.NONLINEAR_NAMES:
        x, y, model, starts, certified_params, _ = nist.load_nonlinear_dataset(name)
        compute_residuals = jax.jit(lambda b, model=model, x=x, y=y: model(b, x) - y)
        for start in starts:
            with warnings.catch_warnings(action="ignore"):
                solutions = (
                    gf.solve(gf.Problem(x, y, model=model, init=start)).params,
                    scipy.optimize.least_squares(compute_residuals, start).x,
                )
            for digits, solution in zip(digits_by_solver.values(), solutions, strict=True):
                digits.append(nist.count_correct_digits(solution, certified_params))
    for solver, digits in digits_by_solver.items():
        run_counts = (sum(value >= threshold for value in digits) for threshold in (6, 8))
        yield [solver, *map(str, run_counts), f"{min(digits):.1f}"]


def benchmark_solve() -> None:
    shapes = (200_000, 20), (1000, 5)
    print_table(
        "solve: warm time (objective above the best found, relatively)",
        ["problem", "first call", "gradfit", "best peer", "its time", "speed-up"],
        (measure_case(case) for shape in shapes for case in generate_cases(*shape)),
    )


def benchmark_nist_nonlinear() -> None:
    if nist.DATA_DIRECTORY.exists():
        header = ["at their defaults", "6 digits", "8 digits", "worst"]
        print_table("NIST nonlinear problems: how many of 54 runs", header, generate_nist_rows())
