"""Fully specified exercises, each of which isolates one difficulty for a gradient checker.

A builder returns `fn, params, args, candidates`, where `candidates` maps a name to a candidate
gradient and its expected kind.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .case import Case

ROW_COUNT = 13


def compute_mse(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def compute_mse_gradient(w, x, y):
    return 2 * x.T @ (x @ w - y) / len(y)


def sample_data(rng):
    x = rng.normal(size=(ROW_COUNT, 3))
    return x, x @ rng.uniform(1, 2, 3) + rng.normal(size=ROW_COUNT)


def build_least_squares_optimum(rng):
    """At `params` the gradient is rounding error, and so is every multiple of it."""
    x, y = sample_data(rng)

    def compute_per_entry(w, x, y):
        gradient = jnp.zeros_like(w)
        for j in range(3):
            gradient = gradient.at[j].set(2 * jnp.mean((x @ w - y) * x[:, j]))
        return gradient

    candidates = {
        "normal_equations": (lambda w, x, y: 2 / ROW_COUNT * (x.T @ x @ w - x.T @ y), None),
        "per_entry": (compute_per_entry, None),
        "negated": (lambda *args: -compute_mse_gradient(*args), "sign"),
        "summed": (lambda *args: ROW_COUNT * compute_mse_gradient(*args), "factor"),
        "stub": (lambda w, x, y: np.zeros_like(w), "missing"),
    }
    return compute_mse, np.linalg.lstsq(x, y)[0], (x, y), candidates


def build_ridge_at_zero(rng):
    """Every term that depends on `w` vanishes at `params`. `w[0]` is not penalized."""

    def compute_objective(w, x, y):
        return compute_mse(w, x, y) + 0.5 * jnp.sum(w[1:] ** 2)

    def accumulate_in_place(w, x, y):
        gradient = np.array(w)
        gradient[0] = 0
        for row, target in zip(np.asarray(x), np.asarray(y), strict=True):
            for j in range(3):
                gradient[j] += 2 * (row @ w - target) * row[j] / ROW_COUNT
        return gradient

    def add_indexed_update(w, x, y):
        return jnp.asarray(compute_mse_gradient(w, x, y)).at[1:].add(w[1:])

    candidates = {
        "in_place": (accumulate_in_place, None),
        "indexed_update": (add_indexed_update, None),
        "no_penalty": (compute_mse_gradient, "wrong"),
        "penalized_intercept": (lambda w, x, y: compute_mse_gradient(w, x, y) + w, "wrong"),
        "no_prediction": (lambda w, x, y: -2 * x.T @ y / ROW_COUNT, "wrong"),
    }
    return compute_objective, np.zeros(3), sample_data(rng), candidates


def build_mixed_scales(rng):
    """The entries of the gradient span eight orders of magnitude."""
    x, y = sample_data(rng)
    scales = np.array([1e4, 1, 1e-4])

    def make_scaled_gradient(*factors):
        return lambda *args: compute_mse_gradient(*args) * np.float32(factors)

    candidates = {
        "einsum": (lambda w, x, y: np.einsum("i,ij->j", x @ w - y, x) * (2 / ROW_COUNT), None),
        "gram": (lambda w, x, y: 2 * (x.T @ x / ROW_COUNT) @ w - 2 * (y @ x) / ROW_COUNT, None),
        "small_entry_negated": (make_scaled_gradient(1, 1, -1), "wrong"),
        "small_entry_scaled": (make_scaled_gradient(1, 1, 1.1), "wrong"),
    }
    return compute_mse, -rng.uniform(1, 2, 3) / scales, (x * scales, y), candidates


def build_uncentered_line(rng):
    """A line on uncentered data, at its optimum, where the gradient's terms nearly cancel."""
    x = 2000.0 + np.arange(ROW_COUNT)
    y = 0.5 * (x - 2000) + rng.normal(size=ROW_COUNT)

    def compute_objective(params, x, y):
        return jnp.sum((y - params[0] * x - params[1]) ** 2)

    def compute_from_residuals(params, x, y):
        residuals = params[0] * x + params[1] - y
        return 2 * residuals @ x, 2 * residuals.sum()

    def compute_from_sums(params, x, y):
        w, b = params
        return 2 * (w * (x @ x) + b * x.sum() - x @ y), 2 * (w * x.sum() + ROW_COUNT * b - y.sum())

    def compute_with_halved_bias(*args):
        weight_gradient, bias_gradient = compute_from_residuals(*args)
        return weight_gradient, bias_gradient / 2

    candidates = {
        "from_residuals": (compute_from_residuals, None),
        "from_sums": (compute_from_sums, None),
        "halved_bias": (compute_with_halved_bias, "factor"),
    }
    return compute_objective, tuple(np.polyfit(x, y, 1)), (x, y), candidates


def build_nonsmooth_absolute_error(rng):
    """The data are small integers, so three residuals are exactly zero in either dtype."""
    x, w = rng.choice([-3.0, -2, -1, 1, 2, 3], (ROW_COUNT, 3)), rng.choice([-2.0, -1, 1, 2], 3)
    y = x @ w + np.r_[0, 0, 0, rng.choice([-2, -1, 1, 2], ROW_COUNT - 3)]

    def compute_objective(w, x, y):
        return jnp.mean(jnp.abs(x @ w - y))

    def make_gradient(derivative):
        def compute_gradient(w, x, y):
            with np.errstate(invalid="ignore"):
                return x.T @ derivative(np.asarray(x @ w - y)) / ROW_COUNT

        return compute_gradient

    candidates = {
        "zero_subgradient": (make_gradient(np.sign), None),
        "right_derivative": (make_gradient(lambda r: np.where(r >= 0, 1, -1)), None),
        "left_derivative": (make_gradient(lambda r: np.where(r > 0, 1, -1)), None),
        "interior_subgradient": (make_gradient(lambda r: np.where(r == 0, 0.3, np.sign(r))), None),
        "zero_over_zero": (make_gradient(lambda r: r / np.abs(r)), "not_finite"),
        "step_for_sign": (make_gradient(lambda r: 1.0 * (r > 0)), "wrong"),
    }
    return compute_objective, w, (x, y), candidates


def build_nonsmooth_lasso(rng):
    """One coefficient is exactly zero."""

    def compute_objective(w, x, y):
        return compute_mse(w, x, y) + jnp.sum(jnp.abs(w))

    def make_gradient(derivative):
        return lambda w, x, y: compute_mse_gradient(w, x, y) + derivative(jnp.asarray(w))

    candidates = {
        "zero_subgradient": (make_gradient(jnp.sign), None),
        "left_derivative": (make_gradient(lambda w: jnp.where(w > 0, 1, -1)), None),
        "zero_over_zero": (make_gradient(lambda w: w / jnp.abs(w)), "not_finite"),
        "ridge_derivative": (make_gradient(lambda w: w), "wrong"),
    }
    return compute_objective, np.array([1.0, 0, -1]), sample_data(rng), candidates


def build_nonsmooth_relu(rng):
    """A ReLU unit whose preactivation is exactly zero at one row."""
    x, y = np.arange(ROW_COUNT) - 4.0, rng.uniform(1, 3, ROW_COUNT)

    def compute_objective(params, x, y):
        return jnp.mean((jax.nn.relu(params["w"] * x + params["b"]) - y) ** 2)

    def make_gradient(derivative):
        def compute_gradient(params, x, y):
            z = params["w"] * x + params["b"]
            cotangent = 2 * (np.maximum(z, 0) - y) * derivative(z) / ROW_COUNT
            return {"w": cotangent @ x, "b": cotangent.sum()}

        return compute_gradient

    candidates = {
        "right_derivative": (make_gradient(lambda z: z >= 0), None),
        "left_derivative": (make_gradient(lambda z: z > 0), None),
        "interior_subgradient": (make_gradient(lambda z: np.heaviside(z, 0.5)), None),
        "no_activation_derivative": (make_gradient(lambda z: 1), "wrong"),
    }
    return compute_objective, {"w": 0.5, "b": 1.0}, (x, y), candidates


def build_gaussian_likelihood(rng, sigma):
    """`sigma` must stay positive. At `sigma = 1`, all of its powers are equal."""
    y = sigma * (rng.normal(size=ROW_COUNT) * 2 + 3)

    def compute_objective(params, y):
        mu, sigma = params["mu"], params["sigma"]
        return jnp.mean(jnp.log(sigma) + (y - mu) ** 2 / (2 * sigma**2))

    def make_gradient(mu_power=2, sigma_power=3, log_term=1):
        def compute_gradient(params, y):
            residuals, sigma = y - params["mu"], params["sigma"]
            return {
                "mu": -residuals.mean() / sigma**mu_power,
                "sigma": log_term / sigma - (residuals**2).mean() / sigma**sigma_power,
            }

        return compute_gradient

    def compute_from_z_scores(params, y):
        z = (y - params["mu"]) / params["sigma"]
        return {"mu": -z.mean() / params["sigma"], "sigma": (1 - z**2).mean() / params["sigma"]}

    candidates = {
        "from_residuals": (make_gradient(), None),
        "from_z_scores": (compute_from_z_scores, None),
        "sigma_for_variance": (make_gradient(mu_power=1), "wrong"),
        "exponent_not_decremented": (make_gradient(sigma_power=2), "wrong"),
        "no_log_term": (make_gradient(log_term=0), "wrong"),
    }
    return compute_objective, {"mu": sigma, "sigma": sigma}, (y,), candidates


def build_root_mean_square(rng):
    """The loss is not a sum over rows, and the parameter is one Python float."""
    x, y = rng.uniform(1, 2, ROW_COUNT), rng.normal(3, 2, ROW_COUNT)

    def compute_objective(w):
        return jnp.sqrt(jnp.mean((w * x - y) ** 2))

    def compute_from_norm(w):
        return float((w * x - y) @ x / np.linalg.norm(w * x - y) / ROW_COUNT**0.5)

    candidates = {
        "from_norm": (compute_from_norm, None),
        "no_outer_derivative": (lambda w: float(2 * np.mean((w * x - y) * x)), "wrong"),
        "not_summed": (lambda w: (w * x - y) * x / (ROW_COUNT * compute_objective(w)), "shape"),
    }
    return compute_objective, 0.5, (), candidates


def build_large_logits(rng):
    """Softmax regression with integer labels, on logits that overflow an unshifted exp."""
    x, labels = rng.normal(size=(ROW_COUNT, 3)), rng.integers(3, size=ROW_COUNT)

    def compute_objective(w, x, labels):
        return -jnp.mean(jax.nn.log_softmax(x @ w + 800)[jnp.arange(ROW_COUNT), labels])

    def make_gradient(shift_factor):
        def compute_gradient(w, x, labels):
            logits = np.asarray(x @ w + 800)
            with np.errstate(over="ignore", invalid="ignore"):
                cotangent = np.exp(logits - shift_factor * logits.max(axis=1, keepdims=True))
                cotangent /= cotangent.sum(axis=1, keepdims=True)
            cotangent[np.arange(ROW_COUNT), labels] -= 1
            return x.T @ cotangent / ROW_COUNT

        return compute_gradient

    candidates = {
        "shifted": (make_gradient(1), None),
        "overflow": (make_gradient(0), "not_finite"),
        "transposed": (lambda *args: make_gradient(1)(*args).T, "transposed"),
    }
    return compute_objective, rng.normal(size=(3, 3)), (x, labels), candidates


def build_missing_targets(rng):
    """Unobserved targets are NaN, and the loss masks them."""
    x, y = sample_data(rng)
    y[rng.choice(ROW_COUNT, 3, replace=False)] = np.nan

    def compute_objective(w, x, y):
        is_observed = ~jnp.isnan(y)
        return jnp.sum(is_observed * (x @ w - jnp.where(is_observed, y, 0)) ** 2) / (ROW_COUNT - 3)

    def compute_on_observed_rows(w, x, y):
        return compute_mse_gradient(w, x[~np.isnan(y)], y[~np.isnan(y)])

    candidates = {
        "observed_rows": (compute_on_observed_rows, None),
        "nan_times_zero": (lambda w, x, y: 2 * x.T @ (~np.isnan(y) * (x @ w - y)), "not_finite"),
        "counts_all_rows": (
            lambda w, x, y: 2 * x.T @ np.nan_to_num(x @ w - y) / ROW_COUNT,
            "factor",
        ),
    }
    return compute_objective, rng.normal(size=3), (x, y), candidates


def build_broadcast_residual(rng):
    """Broadcasting makes the residuals a square matrix, yet the gradient has the correct shape."""

    def compute_with_broadcast(w, x, y):
        return 2 * x.T @ ((x @ w)[:, None] - y).mean(axis=1) / ROW_COUNT

    def write_to_buffer(w, x, y, buffer=np.zeros(3)):  # noqa: B008
        buffer[:] = compute_mse_gradient(w, x, y)
        return buffer

    candidates = {
        "reused_buffer": (write_to_buffer, None),
        "broadcast": (compute_with_broadcast, "wrong"),
        "not_summed": (lambda w, x, y: 2 * x * (x @ w - y)[:, None] / ROW_COUNT, "shape"),
    }
    return compute_mse, rng.normal(size=3), sample_data(rng), candidates


def build_custom_vjp(rng, derivative, kind):
    """A log-cosh loss whose custom VJP uses `derivative`."""

    @jax.custom_vjp
    def log_cosh(r):
        return jnp.logaddexp(r, -r)

    log_cosh.defvjp(lambda r: (log_cosh(r), r), lambda r, cotangent: (cotangent * derivative(r),))

    def compute_objective(w, x, y):
        return jnp.mean(log_cosh(x @ w - y))

    candidates = {"tanh": (lambda w, x, y: x.T @ np.tanh(x @ w - y) / ROW_COUNT, kind)}
    return compute_objective, rng.normal(size=3), sample_data(rng), candidates


def build_stop_gradient_penalty(rng):
    """An unintended `stop_gradient` that has no effect at `params`, which are zero."""

    def compute_objective(w, x, y):
        return compute_mse(w, x, y) + jnp.sum(w * jax.lax.stop_gradient(w))

    candidates = {"ridge": (lambda w, x, y: compute_mse_gradient(w, x, y) + 2 * w, "autodiff")}
    return compute_objective, np.zeros(3), sample_data(rng), candidates


BUILDERS = {
    "least_squares_optimum": build_least_squares_optimum,
    "ridge_at_zero": build_ridge_at_zero,
    "mixed_scales": build_mixed_scales,
    "uncentered_line": build_uncentered_line,
    "nonsmooth_absolute_error": build_nonsmooth_absolute_error,
    "nonsmooth_lasso": build_nonsmooth_lasso,
    "nonsmooth_relu": build_nonsmooth_relu,
    "unit_sigma": partial(build_gaussian_likelihood, sigma=1.0),
    "small_sigma": partial(build_gaussian_likelihood, sigma=1e-4),
    "large_logits": build_large_logits,
    "missing_targets": build_missing_targets,
    "broadcast_residual": build_broadcast_residual,
    "correct_custom_vjp": partial(build_custom_vjp, derivative=jnp.tanh, kind=None),
    "incorrect_custom_vjp": partial(
        build_custom_vjp, derivative=lambda r: jnp.tanh(r / 2), kind="autodiff"
    ),
    "stop_gradient_penalty": build_stop_gradient_penalty,
}


def cast_floats(tree, dtype):
    def cast_leaf(leaf):
        return np.asarray(leaf, dtype) if np.asarray(leaf).dtype.kind == "f" else leaf

    return jax.tree.map(cast_leaf, tree)


def generate_exercise_cases(rng):
    variants = [(*item, dtype) for item in BUILDERS.items() for dtype in ("float32", "float64")]
    variants.append(("root_mean_square", build_root_mean_square, "python"))
    for exercise, build_exercise, dtype in variants:
        fn, params, args, candidates = build_exercise(rng)
        if dtype != "python":
            params, args = cast_floats((params, args), dtype)
        for name, (gradient, kind) in candidates.items():
            yield Case(f"{exercise}-{name}-{dtype}", fn, gradient, params, args, kind)
