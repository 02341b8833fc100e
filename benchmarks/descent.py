"""`fit` with its history, against a manual Python loop and a manual `lax.scan`."""

import time
from collections.abc import Callable, Iterator

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.linear_model import SGDRegressor

import gradfit as gf
from benchmarks.least_squares import make_data
from benchmarks.timing import format_duration, print_table, time_sequentially

type Loss = Callable[[jax.Array, jax.Array], jax.Array]
type State = tuple[chex.ArrayTree, optax.OptState]


# The tables print this function's name as a row label.
def pseudo_huber(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean(jnp.sqrt(1 + (predictions - targets) ** 2))


def make_step(
    loss: Loss, optimizer: optax.GradientTransformation
) -> Callable[[State, jax.Array, jax.Array], tuple[State, chex.ArrayTree]]:
    def apply_step(state: State, x: jax.Array, y: jax.Array) -> tuple[State, chex.ArrayTree]:
        params, optimizer_state = state
        value, grads = jax.value_and_grad(lambda p: loss(x @ p["slope"] + p["intercept"], y))(
            params
        )
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), (params, value)

    return apply_step


def make_initial_state(optimizer: optax.GradientTransformation, x: np.ndarray) -> State:
    params = {"intercept": jnp.zeros((), x.dtype), "slope": jnp.zeros(x.shape[1], x.dtype)}
    return params, optimizer.init(params)


def make_scan(
    loss: Loss, optimizer: optax.GradientTransformation, steps: int
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return a function from `(x, y)` to the loss at each step."""
    apply_step = make_step(loss, optimizer)

    @jax.jit
    def run_scan(initial_state: State, *data: jax.Array) -> tuple[State, chex.ArrayTree]:
        return jax.lax.scan(lambda state, _: apply_step(state, *data), initial_state, length=steps)

    return lambda x, y: np.asarray(run_scan(make_initial_state(optimizer, x), x, y)[1][1])


def measure_descent(
    row_count: int, column_count: int, steps: int, loss: Loss, dtype: type[np.floating]
) -> list[str]:
    x, y = (array.astype(dtype) for array in make_data(row_count, column_count))
    optimizer = optax.adam(0.01)
    apply_step, run_scan = jax.jit(make_step(loss, optimizer)), make_scan(loss, optimizer, steps)

    def run_python_loop() -> list[chex.ArrayTree]:
        state, data, history = make_initial_state(optimizer, x), jax.device_put((x, y)), []
        for _ in range(steps):
            state, entry = apply_step(state, *data)
            history.append(entry)
        return [history[50][1], state]

    gradfit, loop, scan = time_sequentially(
        {
            "gradfit": lambda: (
                gf.fit(gf.Problem(x, y, loss=loss), optimizer, steps=steps).history.loss
            ),
            "loop": run_python_loop,
            "scan": lambda: run_scan(x, y),
        },
        min_repeats=2,
    ).values()
    return [
        f"{loss.__name__}, {row_count:,} × {column_count}, {x.dtype}, {steps:,} steps",
        f"{format_duration(gradfit.first_seconds)} / {format_duration(scan.first_seconds)}",
        format_duration(gradfit.warm_seconds),
        f"{abs(gradfit.result[50] / loop.result[0] - 1):.0e}",
        *(f"{baseline.warm_seconds / gradfit.warm_seconds:.1f}x" for baseline in (loop, scan)),
    ]


def benchmark_descent() -> None:
    sizes = [(100, 1, 10_000), (10**4, 20, 1000), (10**6, 20, 100)]
    mse_only_sizes = [(10**5, 500, 100), (200, 5000, 1000), (10**7, 10, 60)]
    cases = [(*size, gf.losses.mse, np.float64) for size in sizes + mse_only_sizes]
    cases += [(*size, pseudo_huber, np.float64) for size in sizes]
    cases += [(10**6, 20, 100, loss, np.float32) for loss in (gf.losses.mse, pseudo_huber)]
    print_table(
        "Adam with its history",
        ["work", "first call / scan's", "gradfit", "gap at step 50", "vs loop", "vs scan"],
        (measure_descent(*case) for case in cases),
    )


def benchmark_minibatches() -> None:
    x, y = make_data(10**6, 20)
    regressor = SGDRegressor(
        penalty=None, learning_rate="constant", eta0=1e-4, max_iter=1, tol=None
    )
    timings = time_sequentially(
        {
            "gradfit, batches of 32": lambda: gf.fit(
                gf.Problem(x, y), gf.sgd(16e-4), steps=len(x) // 32, batch_size=32
            ).params["slope"],
            "SGDRegressor": lambda: regressor.fit(x, y).coef_,
        }
    )
    optimal_slopes = gf.solve(gf.Problem(x, y)).params["slope"]
    baseline_seconds = timings["SGDRegressor"].warm_seconds
    print_table(
        "One epoch of minibatch SGD, 1,000,000 × 20",
        ["", "first call", "warm", "distance from the optimum", "speed-up"],
        (
            [
                name,
                format_duration(timing.first_seconds),
                format_duration(timing.warm_seconds),
                f"{np.linalg.norm(timing.result - optimal_slopes):.3f}",
                f"{baseline_seconds / timing.warm_seconds:.1f}x",
            ]
            for name, timing in timings.items()
        ),
    )


def generate_sweep_rows() -> Iterator[list[str]]:
    learning_rates = np.geomspace(1e-4, 1, 50).tolist()
    for row_count, column_count in ((100, 1), (10**4, 20)):
        x, y = make_data(row_count, column_count)
        for loss in (gf.losses.mse, pseudo_huber):
            jax.clear_caches()
            start_time = time.perf_counter()
            fits = gf.sweep(gf.Problem(x, y, loss=loss), optax.adam, learning_rates).fits
            sweep_seconds = time.perf_counter() - start_time
            scan_losses = [make_scan(loss, optax.adam(rate), 1000)(x, y) for rate in learning_rates]
            scan_seconds = time.perf_counter() - start_time - sweep_seconds
            max_difference = max(
                abs(fit.history.loss[50] / losses[50] - 1)
                for fit, losses in zip(fits.values(), scan_losses, strict=True)
            )
            yield [
                f"{loss.__name__}, {row_count:,} × {column_count}",
                format_duration(sweep_seconds),
                format_duration(scan_seconds),
                f"{max_difference:.0e}",
                f"{scan_seconds / sweep_seconds:.1f}x",
            ]


def benchmark_sweeps() -> None:
    print_table(
        "50 Adam rates, 1,000 steps each, compilation included",
        ["work", "sweep", "a scan compiled for each", "gap at step 50", "speed-up"],
        generate_sweep_rows(),
    )
