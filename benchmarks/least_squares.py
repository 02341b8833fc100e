"""`normal_equation` against other least-squares solvers.

gradfit's times include constructing the `Problem`.
"""

import warnings
from collections.abc import Iterator

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression, Ridge

import gradfit as gf
from benchmarks.timing import format_duration, format_ratio, print_table, time_sequentially
from tests import nist
from tests.oracles import add_intercept_column, get_coefficients


def make_data(
    row_count: int, column_count: int, correlated: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Features are standard normal, or have correlation 0.9 and widely varying scales and means."""
    rng = np.random.default_rng(row_count + column_count)
    x, slopes = rng.standard_normal((row_count, column_count)), rng.standard_normal(column_count)
    if correlated:
        scales = 10 ** rng.uniform(-2, 3, column_count)
        x += 3 * rng.standard_normal((row_count, 1)) + rng.uniform(0, 100, column_count)
        x *= scales
        slopes /= scales
    y = x @ slopes
    for block in np.array_split(y, 100):  # A full-size temporary would raise the peak memory.
        block += 3 + rng.standard_normal(len(block))
    return x, y


def solve_with_scikit_learn(x: np.ndarray, y: np.ndarray, has_intercept: bool = True) -> np.ndarray:
    """The default rank cutoff, 1e-6, truncates full-rank data, so use it only for wide data."""
    cutoff = 1e-6 if len(x) < np.shape(x)[1] else 1e-16
    estimator = LinearRegression(fit_intercept=has_intercept, tol=cutoff).fit(x, y)
    return np.append([estimator.intercept_] * has_intercept, estimator.coef_)


def compute_reference_solution(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Apply iterative refinement in the platform's long double."""
    design = add_intercept_column(x)
    if len(x) < design.shape[1]:
        return np.linalg.lstsq(design, y)[0]
    r = np.linalg.qr(design, mode="r")
    extended_design, theta = design.astype(np.longdouble), np.zeros(len(r), np.longdouble)
    for _ in range(4):
        gradient = ((y - extended_design @ theta) @ extended_design).astype(float)
        theta += np.linalg.solve(r, np.linalg.solve(r.T, gradient))
    return theta.astype(float)


def count_solution_digits(actual: np.ndarray, expected: np.ndarray, design: np.ndarray) -> float:
    """Compare the parameters, or the predictions where the system is underdetermined."""
    if len(design) < len(expected):
        return nist.count_correct_digits(design @ actual, design @ expected)
    return nist.count_correct_digits(actual, expected)


def format_time_and_digits(seconds: float, digits: float) -> str:
    return f"{format_duration(seconds)} ({digits:.1f})"


def measure_normal_equation(row_count: int, column_count: int, correlated: bool) -> list[str]:
    x, y = make_data(row_count, column_count, correlated)
    design = add_intercept_column(x)
    timings = time_sequentially(
        {
            "gradfit": lambda: get_coefficients(gf.normal_equation(gf.Problem(x, y))),
            "scikit-learn": lambda: solve_with_scikit_learn(x, y),
            "statsmodels": lambda: sm.OLS(y, design).fit().params,
            "lstsq": lambda: np.linalg.lstsq(design, y)[0],
            "Ridge": lambda: Ridge(1e-9, solver="cholesky").fit(x, y).coef_,
        },
        min_repeats=2,
    )
    ridge, expected = timings.pop("Ridge"), compute_reference_solution(x, y)
    cells = [
        format_time_and_digits(seconds, count_solution_digits(solution, expected, design))
        for solution, _, seconds in timings.values()
    ]
    gradfit = timings.pop("gradfit")
    baseline_seconds = min(timing.warm_seconds for timing in timings.values())
    return [
        f"{row_count:,} × {column_count}{', correlated' * correlated}",
        format_duration(gradfit.first_seconds),
        *cells,
        format_ratio(baseline_seconds / gradfit.warm_seconds),
        format_ratio(ridge.warm_seconds / gradfit.warm_seconds),
    ]


def generate_input_type_rows() -> Iterator[list[str]]:
    """Pass the same features in each container type, to both gradfit and scikit-learn."""
    x, y = make_data(10**6, 20, correlated=True)
    custom_functions = {
        "model": lambda p, x: x @ p[1] + p[0],
        "init": (0, np.zeros(20)),
        "loss": optax.l2_loss,
    }
    cases = {
        "NumPy": (x, {}),
        "Fortran order": (np.asfortranarray(x), {}),
        "JAX": (jax.device_put(x), {}),
        "pandas": (pd.DataFrame(x), {}),
        "polars": (pl.DataFrame(x), {}),
        "float32": (x.astype(np.float32), {}),
        "own functions": (x, custom_functions),
    }
    for name, (features, arguments) in cases.items():
        gradfit, baseline = time_sequentially(
            {
                "gradfit": lambda x=features, arguments=arguments: gf.normal_equation(
                    gf.Problem(x, y, **arguments)
                ).history.vectors[0],
                "scikit-learn": lambda x=features: solve_with_scikit_learn(x, y),
            },
            min_repeats=2,
        ).values()
        expected = compute_reference_solution(np.asarray(features, float), y)
        cells = [
            format_time_and_digits(seconds, nist.count_correct_digits(solution, expected))
            for solution, _, seconds in (gradfit, baseline)
        ]
        speedup = baseline.warm_seconds / gradfit.warm_seconds
        yield [name, format_duration(gradfit.first_seconds), *cells, f"{speedup:.1f}x"]


def generate_nist_rows() -> Iterator[list[str]]:
    warnings.filterwarnings("ignore", "The design matrix is rank-deficient")  # From statsmodels.
    digit_rows = []
    for name in nist.LINEAR_NAMES:
        dataset = nist.load_linear_dataset(name)
        x, y = dataset.x, dataset.y
        design = add_intercept_column(x) if dataset.has_intercept else x
        solutions = [
            gf.normal_equation(gf.Problem(x, y, **dataset.model_arguments)).history.vectors[0],
            solve_with_scikit_learn(x, y, dataset.has_intercept),
            sm.OLS(y, design).fit().params,
            sm.OLS(y, design).fit(method="qr").params,
        ]
        digit_rows.append(
            [nist.count_correct_digits(theta, dataset.certified_params) for theta in solutions]
        )
        yield [name, *(f"{digits:.1f}" for digits in digit_rows[-1])]
    for label, aggregate in (("average", np.mean), ("worst", np.min)):
        yield [f"**{label}**", *(f"{digits:.1f}" for digits in aggregate(digit_rows, axis=0))]


def benchmark_normal_equation() -> None:
    shapes = [(100, 1), (10**4, 20), (10**6, 10), (10**6, 20), (10**6, 50), (10**5, 500)]
    cases = [(*shape, correlated) for shape in shapes for correlated in (False, True)]
    cases += [(10**7, 10, False), (200, 5000, False)]
    solver_names = ["gradfit", "scikit-learn", "statsmodels", "lstsq"]
    print_table(
        "Exact fit: warm time (correct digits)",
        ["data", "first call", *solver_names, "speed-up", "vs Ridge"],
        (measure_normal_equation(*case) for case in cases),
    )


def benchmark_input_types() -> None:
    print_table(
        "Exact fit of 1,000,000 × 20, correlated, by form of input",
        ["input", "first call", "gradfit", "scikit-learn", "speed-up"],
        generate_input_type_rows(),
    )


def benchmark_nist_linear() -> None:
    if not nist.DATA_DIRECTORY.exists():
        print("\nThe NIST problems are skipped: set GRADFIT_STRD to their directory.")
        return
    header = ["problem", "gradfit", "scikit-learn", "statsmodels", "statsmodels, QR"]
    print_table("NIST linear problems: correct digits", header, generate_nist_rows())
