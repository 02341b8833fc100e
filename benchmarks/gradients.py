"""Three gradient checkers on the model-labelled corpora, and the growth of a check's time."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import gradfit as gf
from benchmarks.timing import format_duration, print_table, time_call
from tests import derivative_corpus
from tests.checks.test_derivative_corpus import check_case as check_derivative_case
from tests.checks.test_derivative_corpus import is_located
from tests.gradient_corpus import Case, generate_cases

SEED = 2027


def get_float_params(case: Case) -> chex.ArrayTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, case.params)


def check_with_gradfit(case: Case) -> set[str]:
    check = gf.check_gradient(case.fn, case.gradient, case.params, *case.args)
    return {mistake.kind for mistake in check.mistakes}


def check_with_jax(case: Case) -> set[str]:
    """Install the manual gradient as a `custom_vjp`, and check it at the default tolerances."""

    def compute_vjp(params: chex.ArrayTree, cotangent: jax.Array) -> tuple[chex.ArrayTree]:
        grads = case.gradient(params, *case.args)
        return (jax.tree.map(lambda g, p: jnp.asarray(cotangent * g, p.dtype), grads, params),)

    fn = jax.custom_vjp(lambda params: case.fn(params, *case.args))
    fn.defvjp(lambda params: (case.fn(params, *case.args), params), compute_vjp)
    check_grads(fn, (get_float_params(case),), order=1, modes=["rev"])
    return set()


def check_with_scipy(case: Case) -> set[str]:
    """`check_grad` returns only an error norm. Accept a relative 1e-4, or 1e-2 in float32."""
    flat_params, unravel = ravel_pytree(get_float_params(case))
    dtype = flat_params.dtype

    def compute_gradient(vector: np.ndarray) -> np.ndarray:
        grads = case.gradient(unravel(jnp.asarray(vector, dtype)), *case.args)
        return np.asarray(ravel_pytree(grads)[0], float)

    def compute_value(vector: np.ndarray) -> float:
        return float(case.fn(unravel(jnp.asarray(vector, dtype)), *case.args))

    point, step = np.asarray(flat_params, float), np.finfo(dtype).eps ** 0.5
    error = scipy.optimize.check_grad(compute_value, compute_gradient, point, epsilon=step)
    relative_tolerance = 1e-4 if dtype == np.float64 else 1e-2
    tolerance = 1e-6 + relative_tolerance * np.linalg.norm(compute_gradient(point))
    return set() if error <= tolerance else {"differs"}


CHECKERS = {
    "gradfit": check_with_gradfit,
    "jax.test_util.check_grads": check_with_jax,
    "scipy.optimize.check_grad": check_with_scipy,
}


def measure_checker(name: str, check_case: Callable[[Case], set[str]]) -> list[str]:
    generate_cases.cache_clear()  # Each checker gets new function objects, and so no cached trace.
    results, start_time = [], time.perf_counter()
    for case in generate_cases(SEED):
        try:
            with warnings.catch_warnings(action="ignore"):
                results.append((case.kind, check_case(case)))
        except AssertionError, TypeError, ValueError:  # JAX and SciPy report failure by raising.
            results.append((case.kind, {"raised"}))
    seconds_per_case = (time.perf_counter() - start_time) / len(results)
    columns = [
        [bool(reported) for kind, reported in results if kind],
        [reported == {kind} for kind, reported in results if kind not in (None, "wrong")],
        [bool(reported) for kind, reported in results if kind is None],
    ]
    counts = (f"{sum(column)} of {len(column)}" for column in columns)
    return [name, *counts, format_duration(seconds_per_case)]


def benchmark_gradient_checkers() -> None:
    header = ["checker", "wrong ones caught", "named", "false alarms", "time per check"]
    print_table("Gradient checkers", header, (measure_checker(*item) for item in CHECKERS.items()))


def call_with_numpy_arrays(function: Callable[..., object], *args: object) -> chex.ArrayTree:
    return jax.tree.map(jnp.asarray, function(*jax.tree.map(np.array, args)))


def convert_to_gradient_case(case: derivative_corpus.Case) -> Case:
    """The peers take one scalar function, so an objective's gradient is all that they check."""
    fn, derivative, (params, *args), kwargs = case.build()
    if case.kind == "objective":
        pair = lambda *a: fn(*a).sum(), lambda *a: derivative(*a)[0]
    elif derivative is True:
        pair = lambda *a: fn(*a, **kwargs)[0], lambda *a: fn(*a, **kwargs)[1]
    else:
        pair = partial(fn, **kwargs), partial(derivative, **kwargs)
    if case.backend == "numpy":
        pair = [partial(call_with_numpy_arrays, function) for function in pair]
    return SimpleNamespace(fn=pair[0], gradient=pair[1], params=params, args=args)


def measure_on_derivative_corpus(name: str, check_case: Callable[[Case], set[str]]) -> list[str]:
    caught, located, false_alarms, start_time = [], [], [], time.perf_counter()
    for case in derivative_corpus.CASES:
        if check_case is check_with_gradfit:
            check = check_derivative_case(case)
            is_flagged = not check.ok
            located += [is_located(case, check)] * bool(case.lines)
        else:
            try:
                with warnings.catch_warnings(action="ignore"):
                    is_flagged = bool(check_case(convert_to_gradient_case(case)))
            except AssertionError, TypeError, ValueError:
                is_flagged = True
        (false_alarms if case.is_right else caught).append(is_flagged)
    seconds_per_case = (time.perf_counter() - start_time) / len(derivative_corpus.CASES)
    counts = [f"{sum(c)} of {len(c)}" if c else "-" for c in (caught, located, false_alarms)]
    return [name, *counts, format_duration(seconds_per_case)]


def benchmark_derivative_corpus() -> None:
    header = ["checker", "wrong ones caught", "located, in JAX", "false alarms", "time per check"]
    rows = (measure_on_derivative_corpus(*item) for item in CHECKERS.items())
    print_table("Slips in derivations", header, rows)


def benchmark_check_growth() -> None:
    """Each is a first call, on a function that has not been seen."""
    rng = np.random.default_rng(0)

    def time_leaves(count: int, factor: float) -> str:
        params = {f"w{index}": rng.normal(size=3) for index in range(count)}
        _, seconds = time_call(
            lambda: (
                gf.check_gradient(
                    lambda p: sum(jnp.sum(jnp.sin(w) ** 2) for w in p.values()),
                    lambda p: {name: factor * np.sin(2 * w) for name, w in p.items()},
                    params,
                ).ok
            )
        )
        return format_duration(seconds)

    rows = ([f"{n} leaves", time_leaves(n, 1), time_leaves(n + 1, 0.5)] for n in (3, 30, 300))
    print_table("The time of a check", ["function", "right", "wrong"], rows)
    x, y = rng.normal(size=(64, 150)), rng.normal(size=64)

    def run_network(p: dict[str, np.ndarray], factor: float) -> tuple[float, dict[str, np.ndarray]]:
        hidden = np.maximum(x @ p["w1"], 0)
        errors = hidden @ p["w2"] - y
        inner = factor * np.outer(errors, p["w2"]) * (hidden > 0)
        return errors @ errors / 2, {"w1": x.T @ inner, "w2": hidden.T @ errors}

    params = {"w1": rng.normal(size=(150, 200)) / 12, "w2": rng.normal(size=200) / 14}
    results = [
        time_call(lambda f=f: gf.check_gradient(run_network, True, params, f).ok) for f in (1, 2)
    ]
    assert [is_right for is_right, _ in results] == [True, False]
    print("| NumPy, 30,200 parameters |", " | ".join(format_duration(s) for _, s in results), "|")
