"""Generated problems, each with the optimum and largest eigenvalue that determine its runs."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

import gradfit as gf

from . import reference

ROW_COUNT = 64

# Name: (loss, key in `reference.SMOOTH_LOSSES`, ratio of the loss to that reference's mean).
LOSSES = {
    "mse": (gf.losses.mse, "mse", 1),
    "sse": (gf.losses.sse, "mse", None),  # The ratio is the sum of the weights.
    "l2": (optax.l2_loss, "mse", 0.5),
    "huber": (gf.losses.huber(1.0), "huber", 1),
    "log_cosh": (gf.losses.log_cosh, "log_cosh", 1),
    "poisson": (gf.losses.poisson, "poisson", 1),
    "logistic": (gf.losses.logistic, "logistic", 1),
}

# Name: (loss, unit cost of under-prediction, unit cost of over-prediction).
PINBALL_LOSSES = {
    "mae": (gf.losses.mae, 1, 1),
    "median": (gf.losses.quantile(0.5), 0.5, 0.5),
    "q20": (gf.losses.quantile(0.2), 0.2, 0.8),
    "q90": (gf.losses.quantile(0.9), 0.9, 0.1),
    "custom_abs": (lambda z, y: jnp.abs(z - y), 1, 1),
    "custom_pinball": (lambda z, y: jnp.maximum(3 * (y - z), z - y), 3, 1),
}

# Maps from three independent features z to x. The signal is a function of z, so it has a large
# component along the eigenvectors whose eigenvalues the map makes small.
FEATURE_MAPS = {
    "isotropic": lambda rng, z: z,
    "univariate": lambda rng, z: z[:, 0],
    "years": lambda rng, z: rng.uniform(1950, 2020) + 10 * z[:, 0],
    "uncentered": lambda rng, z: z + rng.uniform(20, 60, 3),
    "scaled": lambda rng, z: z * [1, rng.uniform(200, 1000), 0.1],
    "small_column": lambda rng, z: z * [1, 1, rng.uniform(1e-3, 3e-3)],
    "correlated": lambda rng, z: z[:, :1] + z * [0, 1, 1] * rng.uniform(0.005, 0.015),
    "repeated": lambda rng, z: z[:, [0, 1, 0]],
    "summed": lambda rng, z: z[:, :2] @ [[1, 0, 1], [0, 1, 1]],
    "dummies": lambda rng, z: np.eye(3)[z.argmax(axis=1)],
}

# Name: (formula for either array library xp, typical parameters, range of t).
CURVES = {
    "decay": (lambda xp, t, a, k: a * xp.exp(-k * t), {"a": 2, "k": 1}, (0, 3)),
    "slow_decay": (lambda xp, t, a, k: a * xp.exp(-k * t), {"a": 80, "k": 0.02}, (0, 150)),
    "sinusoid": (lambda xp, t, a, w: a * xp.sin(w * t), {"a": 1, "w": 3}, (-2, 2)),
    "long_sinusoid": (lambda xp, t, a, w: a * xp.sin(w * t), {"a": 1, "w": 3}, (-6, 6)),
    "saturation": (lambda xp, t, h, c: h * xp.tanh(t - c), {"h": 2, "c": 1}, (-2, 4)),
    "michaelis_menten": (lambda xp, t, v, km: v * t / (km + t), {"v": 3, "km": 400}, (10, 2000)),
    "harmonic": (lambda xp, t, c, s: c * xp.cos(t) + s * xp.sin(t), {"c": 2, "s": -3}, (0, 12)),
    "gaussian": (lambda xp, t, h, c: h * xp.exp(-((t - c) ** 2)), {"h": 3, "c": 3}, (-6, 6)),
}
MODELS = {
    name: lambda params, t, formula=formula: formula(jnp, t, **params)
    for name, (formula, _, _) in CURVES.items()
}


@dataclass(frozen=True)
class ReferenceProblem:
    """The keyword arguments of a `gf.Problem`, and reference values computed without gradfit.

    `max_eigenvalue` is the largest Gauss-Newton eigenvalue at `init` or at the optimum.
    """

    name: str
    arguments: dict[str, object]
    optimal_loss: float | None = None
    max_eigenvalue: float | None = None


def sample_smooth_problem(rng, spec):
    """`spec` is "family loss [weighted] [ridge] [noiseless]", such as "uncentered huber"."""
    family, loss_name, *flags = spec.split()
    if family in CURVES:
        return sample_curve_problem(rng, spec)
    x, design, signal, arguments = sample_features(rng, family)
    if loss_name == "poisson":
        signal = 1 + 0.25 * signal
        y = rng.poisson(np.exp(signal))
    elif loss_name == "logistic":
        signal = 0.4 * signal
        y = 1.0 * (rng.rand(ROW_COUNT) < special.expit(signal))
    else:
        scale = 10 ** rng.uniform(-2, 3) if loss_name in ("sse", "l2") else 1
        signal = scale * signal
        y = signal + scale * rng.randn(ROW_COUNT) * (0 if "noiseless" in flags else 0.5)
    true_params = np.linalg.lstsq(design, signal)[0]
    return build_smooth_problem(
        rng, spec, x, y, lambda w: design @ w, 0 * true_params, true_params, arguments
    )


def sample_features(rng, family):
    """Return x, its design matrix, a signal in that matrix's span, and the model's arguments."""
    z = rng.randn(ROW_COUNT, 3)
    slopes = rng.uniform(1, 2, 3) * rng.choice([-1, 1], 3)
    if family in ("quadratic", "cubic"):  # Well-conditioned and ill-conditioned, respectively.
        degree, domain = (2, (-1.5, 1.5)) if family == "quadratic" else (3, (0, 10))
        x = np.linspace(*domain, ROW_COUNT)
        signal = np.polynomial.Legendre([2, *slopes[:degree]], domain=domain)(x)
        arguments = {"model": gf.models.polynomial, "init": gf.models.polynomial_init(degree)}
        return x, np.vander(x, degree + 1, increasing=True), signal, arguments
    x = FEATURE_MAPS[family](rng, z)
    design = np.column_stack([np.ones(ROW_COUNT), x])
    return x, design, design @ np.linalg.lstsq(design, 2 + z @ slopes)[0], {}


def sample_curve_problem(rng, spec, init_factors=None, extra_signal=lambda t: 0):
    """`init` is the true parameters times `init_factors`, by default from 0.75 to 0.85."""
    family = spec.split()[0]
    formula, typical_params, domain = CURVES[family]
    t = np.linspace(*domain, ROW_COUNT)
    true_params = np.array([*typical_params.values()]) * rng.uniform(0.95, 1.05, 2)
    noise = 0.03 * true_params[0] * rng.randn(ROW_COUNT)
    y = formula(np, t, *true_params) + extra_signal(t) + noise
    start = true_params * (rng.uniform(0.75, 0.85, 2) if init_factors is None else init_factors)
    init = dict(zip(typical_params, start.tolist(), strict=True))
    arguments = {"model": MODELS[family], "init": init}
    return build_smooth_problem(
        rng, spec, t, y, lambda w: formula(np, t, *w), start, true_params, arguments
    )


def build_smooth_problem(rng, spec, x, y, predict, start, true_params, model_arguments):
    """Add the loss, weights and ridge of `spec` to a model, and solve the problem with SciPy."""
    family, loss_name, *flags = spec.split()
    loss, reference_name, ratio = LOSSES[loss_name]
    weights, normalized_weights = sample_row_weights(rng, flags)
    sample_weights = normalized_weights * (
        ratio or (ROW_COUNT if weights is None else weights.sum())
    )
    strength = rng.uniform(0.02, 0.1) * sample_weights.sum() if "ridge" in flags else 0
    ridge_strengths = np.full(len(start), strength)
    if family not in CURVES:
        ridge_strengths[0] = 0  # The intercept is not penalized.
    objective = reference.Objective(
        predict, y, reference.SMOOTH_LOSSES[reference_name], sample_weights, ridge_strengths
    )
    optimum = objective.minimize(true_params)
    penalty = gf.penalties.ridge(strength) if strength else None
    arguments = {"x": x, "y": y, "loss": loss, "weights": weights, "penalty": penalty}
    max_eigenvalue = max(
        np.linalg.eigvalsh(objective.compute_gauss_newton_matrix(w))[-1] for w in (start, optimum)
    )
    return ReferenceProblem(
        spec.replace(" ", "-"),
        arguments | model_arguments,
        objective.compute_value(optimum),
        float(max_eigenvalue),
    )


def sample_row_weights(rng, flags):
    """Return the `weights` argument, and the same weights normalized to a sum of one."""
    if "weighted" not in flags:
        return None, np.full(ROW_COUNT, 1 / ROW_COUNT)
    weights = rng.randint(1, 4, ROW_COUNT).astype(float)
    return weights, weights / weights.sum()


def sample_nonsmooth_problem(rng, spec):
    """Return a well-conditioned problem whose loss or L1 penalty is nonsmooth at the optimum."""
    family, loss_name, *flags = spec.split()
    x, design, signal, arguments = sample_features(rng, family)
    weights, sample_weights = sample_row_weights(rng, flags)
    y = signal + 0.5 * rng.laplace(size=ROW_COUNT)
    if loss_name == "lasso":  # Remove the last feature's effect, so that its optimal slope is zero.
        y -= np.linalg.lstsq(design, y)[0][-1] * design[:, -1]
        strength = rng.uniform(0.7, 1)
        arguments = {"penalty": lambda params: strength * jnp.abs(params["slope"]).sum()}
        strengths = strength * np.array([0, 1, 1, 1])
        optimal_loss = reference.compute_lasso_minimum(design, y, sample_weights, strengths)
    else:
        arguments["loss"], *costs = PINBALL_LOSSES[loss_name]
        optimal_loss = reference.compute_pinball_minimum(design, y, sample_weights, *costs)
    arguments |= {"x": x, "y": y, "weights": weights}
    return ReferenceProblem(spec.replace(" ", "-"), arguments, optimal_loss)
