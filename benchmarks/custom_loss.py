"""`solve` with a user-defined loss, against the mathematically identical built-in loss.

Every time includes constructing the `Problem`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special

import gradfit as gf
from benchmarks.least_squares import make_data
from benchmarks.timing import format_duration, print_table, time_interleaved

type Loss = Callable[[jax.Array, jax.Array], jax.Array]

SHAPES = ((200_000, 30), (100, 30))


class Case(NamedTuple):
    label: str
    y: np.ndarray
    builtin_loss: Loss
    custom_loss: Loss


def compute_huber_loss(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    magnitude = jnp.abs(predictions - targets)
    return jnp.mean(jnp.where(magnitude <= 1, magnitude**2 / 2, magnitude - 0.5))


def compute_poisson_loss(log_rates: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.mean(jnp.exp(log_rates) - counts * log_rates)


def compute_logistic_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(jnp.logaddexp(0, logits) - labels * logits)


def compute_log_cosh_loss(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    residuals = predictions - targets
    return jnp.mean(jnp.logaddexp(residuals, -residuals) - jnp.log(2))


def compute_cauchy_loss(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean(jnp.log1p((predictions - targets) ** 2))


def make_cases(signal: np.ndarray) -> list[Case]:
    """Sample heavy-tailed targets, counts and labels that depend on `signal`."""
    rng = np.random.default_rng(1)
    y = signal + rng.standard_t(2, len(signal))
    # A small effect keeps the labels of 100 rows and 30 features from being separable.
    linear_predictor = 0.5 * (signal - signal.mean()) / signal.std()
    counts = rng.poisson(np.exp(1 + linear_predictor)).astype(float)
    labels = (rng.random(len(signal)) < scipy.special.expit(linear_predictor)).astype(float)
    return [
        Case("Huber, optax.huber_loss", y, gf.losses.huber(1.0), optax.huber_loss),
        Case("Huber, jnp.where", y, gf.losses.huber(1.0), compute_huber_loss),
        Case("Poisson", counts, gf.losses.poisson, compute_poisson_loss),
        Case("logistic, jnp.logaddexp", labels, gf.losses.logistic, compute_logistic_loss),
        Case("log-cosh, jnp.logaddexp", y, gf.losses.log_cosh, compute_log_cosh_loss),
        Case("Cauchy", y, gf.losses.cauchy(1.0), compute_cauchy_loss),
    ]


def measure_case(x: np.ndarray, case: Case) -> list[str]:
    def solve_with_loss(loss: Loss) -> tuple[float, str]:
        fit = gf.solve(gf.Problem(x, case.y, loss=loss))
        return (
            fit.loss,
            fit.status,
        )  # Read inside the timed call, in case either is computed lazily.

    builtin, custom = time_interleaved(
        {
            "builtin": lambda: solve_with_loss(case.builtin_loss),
            "custom": lambda: solve_with_loss(case.custom_loss),
        }
    ).values()
    (builtin_objective, builtin_status), (custom_objective, custom_status) = (
        builtin.result,
        custom.result,
    )
    difference = f"{abs(custom_objective / builtin_objective - 1):.0e}"
    if {builtin_status, custom_status} != {"converged"}:
        difference += f" ({builtin_status} / {custom_status})"
    return [
        f"{case.label}, {x.shape[0]:,} × {x.shape[1]}",
        f"{format_duration(builtin.first_seconds)} / {format_duration(custom.first_seconds)}",
        format_duration(builtin.warm_seconds),
        format_duration(custom.warm_seconds),
        f"{custom.warm_seconds / builtin.warm_seconds:.2f}x",
        difference,
    ]


def generate_rows() -> Iterator[list[str]]:
    for shape in SHAPES:
        x, signal = make_data(*shape, correlated=True)
        for case in make_cases(signal):
            yield measure_case(x, case)


def benchmark_custom_losses() -> None:
    header = [
        "loss",
        "first call: built-in / custom",
        "built-in",
        "custom",
        "custom ÷ built-in",
        "relative difference of objectives",
    ]
    print_table("solve with a custom loss: warm time", header, generate_rows())
