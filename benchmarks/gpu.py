"""The fraction of a GPU's memory bandwidth that one pass over the rows achieves."""

import jax
import jax.numpy as jnp

import gradfit as gf
from benchmarks.descent import pseudo_huber
from benchmarks.timing import format_duration, print_table, time_sequentially

STEPS = 20


def benchmark_bandwidth(row_count: int = 10**8) -> None:
    """The baseline is `jnp.sum(x)`, which reads `x` once at the device's full bandwidth."""
    if jax.default_backend() != "gpu":
        print("\nThe bandwidth table is skipped: there is no GPU.")
        return
    header = ["work", "one pass", "share"]
    print_table(f"{row_count:,} × 20 on the device", header, measure_bandwidth(row_count))


def measure_bandwidth(row_count: int) -> list[list[str]]:
    x = jax.random.normal(jax.random.key(0), (row_count, 20))
    y = x.sum(axis=1) + jax.random.normal(jax.random.key(1), (row_count,))
    mse_problem, custom_problem = gf.Problem(x, y), gf.Problem(x, y, loss=pseudo_huber)
    timings = time_sequentially(
        {
            "a plain sum": lambda: jnp.sum(x),
            "the exact fit": lambda: gf.normal_equation(mse_problem).params,
            "a custom loss's gradient": lambda: (
                gf.fit(custom_problem, gf.sgd(0.1), steps=STEPS).params
            ),
        }
    )
    pass_durations = [
        timing.warm_seconds / pass_count
        for timing, pass_count in zip(timings.values(), (1, 1, STEPS + 1), strict=True)
    ]
    return [
        [name, format_duration(seconds), f"{pass_durations[0] / seconds:.0%}"]
        for name, seconds in zip(timings, pass_durations, strict=True)
    ]
