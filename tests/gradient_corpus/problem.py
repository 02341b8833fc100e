"""A random regression problem: a model, a loss, data, a point and a style of manual gradient."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from .losses import LOSSES, PENALTIES, Loss
from .models import MODELS, Model
from .trees import LAYOUTS

PENALTY_ERROR_FACTORS = {"no_penalty": 0, "half_penalty": 0.5, "penalty_subtracted": -1}


@dataclass(frozen=True)
class Problem:
    model: Model
    loss: Loss
    penalty: str
    objective_scale: float
    layout: str
    style: str
    x: np.ndarray
    y: np.ndarray
    point: dict
    label: str

    def compute_objective(self, params, x, y, transform_predictions=lambda z: z):
        """Evaluate the objective in JAX."""
        terms = self.loss.terms(transform_predictions(self.model.predict(jnp, params, x)), y)
        data_loss = terms.mean() if self.loss.is_mean else terms.sum()
        return self.objective_scale * (data_loss + PENALTIES[self.penalty][0](params["w"]))

    def compute_gradient(self, params, x, y, style, error=None):
        """Return the manual gradient as a dict of leaves, with the derivation error `error`."""
        xp = jnp if style.startswith("jnp") else np
        params = {key: xp.asarray(leaf) for key, leaf in params.items()}
        x, y = xp.asarray(x), xp.asarray(y)
        divisor = y.size if self.loss.is_mean else 1
        if error == "last_row_omitted":
            x, y = x[:-1], y[:-1]
        elif error == "first_row_omitted":
            x, y = x[1:], y[1:]
        elif error == "last_row_only":
            x, y = x[-1:], y[-1:]
        derivative = self.loss.incorrect_derivatives.get(error, self.loss.derivative)
        cotangent = derivative(xp, self.model.predict(xp, params, x), y) / divisor

        if style == "loops":
            gradient = {key: np.zeros_like(leaf) for key, leaf in params.items()}
            for index in range(len(x)):
                row = slice(index, index + 1)
                row_gradient = self.model.compute_vjp(np, params, x[row], cotangent[row], error)
                for key, leaf in row_gradient.items():
                    gradient[key] += leaf
        else:
            gradient = self.model.compute_vjp(xp, params, x, cotangent, error)

        penalty_factor = PENALTY_ERROR_FACTORS.get(error, 1)
        for key in ("w", "b") if error == "penalized_bias" and "b" in params else ("w",):
            term = penalty_factor * PENALTIES[self.penalty][1](xp, params[key])
            leaf = gradient[key]
            gradient[key] = leaf.at[...].add(term) if style == "jnp_at" else leaf + term
        return {key: self.objective_scale * gradient[key] for key in params}


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def sample_targets(rng, loss, mean):
    match loss.name:
        case "poisson":
            return rng.poisson(mean).astype(float)
        case "logistic":
            return rng.binomial(1, mean).astype(float)
        case "softmax":
            return rng.multinomial(1, mean).astype(float)
    return mean + rng.normal(size=mean.shape) * (0.5 * mean.std() + 0.3)


def sample_problem(rng):
    loss = choose_option(rng, LOSSES)
    model = choose_option(rng, MODELS)
    while loss.name == "softmax" and not model.shapes.get("b"):
        model = choose_option(rng, MODELS)

    x, input_scale = model.sample_inputs(rng, choose_option(rng, (8, 13))), "unit"
    if model.is_linear and loss.name in ("sse", "mse", "mae", "huber", "quantile"):
        input_scale = choose_option(rng, ("unit", "small", "large", "mixed"))
        mixed = np.array([1e-3, 1, 1e3]) if x.ndim == 2 else 10 ** rng.uniform(-2, 1, len(x))
        x = x * {"unit": 1, "small": 1e-2, "large": 1e2, "mixed": mixed}[input_scale]
    elif model.name == "cubic":
        x = x / 2  # Prevents overflow in exp and cosh of the predictions.

    true_params = model.sample_params(rng)
    y = model.predict(np, true_params, x)
    y = loss.inverse_link(np, y) if loss.inverse_link else y
    point_kind = choose_option(rng, ("zero", "random", "random", "optimum"))
    if point_kind == "optimum":  # All residuals are zero, where mae and quantile are nonsmooth.
        point, penalty = true_params, "unpenalized"
    else:
        y, point = sample_targets(rng, loss, y), model.sample_params(rng)
        penalty = choose_option(rng, ("unpenalized", "unpenalized", "ridge", "lasso"))
    if point_kind == "zero":
        point = {
            key: leaf if key in model.positive_leaves else np.zeros_like(leaf)
            for key, leaf in point.items()
        }

    objective_scale = choose_option(rng, (1.0, 1.0, 1.0, 1.0, 1e-12, 1e-5, 1e5, 1e12))
    layout = choose_option(rng, LAYOUTS[:-1] if len(point) > 1 else ("bare", "bare", "dict"))
    style = choose_option(rng, ("jnp", "jnp_at", "numpy", "loops"))
    label = (
        f"{model.name}-{loss.name}-{penalty}-{point_kind}-{input_scale}-x{objective_scale:g}"
        f"-{layout}-{style}"
    )
    return Problem(model, loss, penalty, objective_scale, layout, style, x, y, point, label)
