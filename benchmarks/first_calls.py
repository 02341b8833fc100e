"""Start-up time in a new process, and the first and warm times of the other public calls."""

import io
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import jax
import matplotlib.pyplot as plt
import optax

import gradfit as gf
from benchmarks.descent import Loss, pseudo_huber
from benchmarks.least_squares import make_data
from benchmarks.timing import format_duration, print_table, time_sequentially

CURVE_FIT_SCRIPT = """
import time, jax, jax.numpy as jnp, numpy as np, gradfit as gf, optimistix as optx
t = np.linspace(0, 10, 50)
y = 80 * np.exp(-0.4 * t) + np.random.RandomState(0).randn(50)
model, init = lambda p, t: p[0] * jnp.exp(-p[1] * t), jnp.array([50.0, 0.1])
solver = optx.LevenbergMarquardt(1e-10, 1e-10)
start_time = time.perf_counter()
params = jax.block_until_ready({})
print(time.perf_counter() - start_time, params[1])
"""
SOLVER_EXPRESSIONS = (
    "gf.solve(gf.Problem(t, y, model=model, init=init)).params",
    "optx.least_squares(lambda p, _: model(p, t) - y, solver, init).value",
)


def run_python(*arguments: str) -> tuple[float, str]:
    """Return the wall time and the output of a new interpreter."""
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    return time.perf_counter() - start_time, output


def time_first_curve_fit(expression: str) -> tuple[float, float]:
    """Return the time of `expression` in a new interpreter, and the decay rate that it finds."""
    seconds, decay_rate = run_python("-c", CURVE_FIT_SCRIPT.format(expression))[1].split()
    return float(seconds), float(decay_rate)


def format_row(label: str, seconds: float, baseline_seconds: float) -> list[str]:
    durations = map(format_duration, (seconds, baseline_seconds))
    return [label, *durations, f"{seconds / baseline_seconds:.1f}x"]


def generate_new_process_rows() -> Iterator[list[str]]:
    seconds, baseline_seconds = (
        min(run_python(*arguments)[0] for _ in range(3))
        for arguments in (["-m", "gradfit"], ["-c", "import jax, optax"])
    )
    yield format_row("the `gradfit` command / `import jax, optax`", seconds, baseline_seconds)
    (seconds, decay_rate), (baseline_seconds, baseline_decay_rate) = (
        min(time_first_curve_fit(expression) for _ in range(3)) for expression in SOLVER_EXPRESSIONS
    )
    difference = abs(decay_rate / baseline_decay_rate - 1)
    label = f"a first curve fit / optimistix's, which agree to {difference:.0e}"
    yield format_row(label, seconds, baseline_seconds)


def benchmark_new_process() -> None:
    header = ["work", "gradfit", "other", "time taken"]
    print_table("In a new process", header, generate_new_process_rows())


def make_calls(row_count: int, column_count: int, loss: Loss) -> dict[str, Callable[[], object]]:
    x, y = make_data(row_count, column_count, correlated=True)
    problem = gf.Problem(x, y, loss=loss)
    fit, optimum = gf.fit(problem, gf.sgd(0.01), steps=100, standardize=True), gf.solve(problem)

    plot_overview = gf.plot.overview  # Imports the lazily loaded module outside the timed call.

    def render_overview() -> None:
        plot_overview(fit).figure.savefig(io.BytesIO())
        plt.close("all")

    return {
        "Problem": lambda: gf.Problem(x, y, loss=loss),
        "solve": lambda: gf.solve(problem),
        "predict": lambda: optimum.predict(x),
        "record, and its status": lambda: gf.record(problem, [problem.init, optimum.params]).status,
        "compare": lambda: str(gf.compare(problem, {"adam": optax.adam(0.1)}, steps=100)),
        "penalty_path, 5 strengths": lambda: gf.penalty_path(
            problem, gf.penalties.lasso, range(1, 6)
        ),
        "curvature": lambda: gf.curvature(problem),
        "explain": lambda: gf.explain(fit),
        "summary": lambda: gf.summary(optimum),
        "check_gradient": lambda: gf.check_gradient(problem.objective, None, optimum.params),
        "plot.overview": render_overview,
    }


def benchmark_public_calls() -> None:
    plt.switch_backend("agg")
    cases = [
        (*shape, loss)
        for shape in ((100, 1), (10**5, 20))
        for loss in (gf.losses.mse, pseudo_huber)
    ]
    header, cells_by_call = ["call"], {}
    for row_count, column_count, loss in cases:
        header.append(f"{loss.__name__}, {row_count:,} × {column_count}")
        calls = make_calls(row_count, column_count, loss)
        jax.clear_caches()
        with warnings.catch_warnings(action="ignore"):
            timings = time_sequentially(calls, min_repeats=1)
        for name, (_, first_seconds, warm_seconds) in timings.items():
            cell = f"{format_duration(first_seconds)} / {format_duration(warm_seconds)}"
            cells_by_call.setdefault(name, []).append(cell)
    rows = ([f"`{name}`", *cells] for name, cells in cells_by_call.items())
    print_table("Other calls: first / warm", header, rows)
