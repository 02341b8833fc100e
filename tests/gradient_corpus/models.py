"""Models with a manual vector-Jacobian product.

`xp` is numpy or jax.numpy, `params` a dict of leaves, and `cotangent` the derivative of the loss
with respect to the predictions. `error` names a derivation error to make, or is None.
"""

import numpy as np


class Model:
    derivation_errors = ()
    is_linear = False  # Linear in its parameters, so inputs of any scale do not overflow.
    positive_leaves = ()

    def sample_inputs(self, rng, row_count):
        return rng.normal(size=(row_count, 3))

    def sample_params(self, rng):
        return {
            key: rng.uniform(0.5, 2, shape)
            if key in self.positive_leaves
            else rng.normal(0, 0.6, shape)
            for key, shape in self.shapes.items()
        }


class UnivariateModel(Model):
    """A model of one positive input."""

    def sample_inputs(self, rng, row_count):
        return rng.uniform(0.2, 2, row_count)


class Line(UnivariateModel):
    is_linear, derivation_errors = True, ("no_input_factor",)

    def __init__(self):
        self.name, self.shapes = "line", {"w": (), "b": ()}

    def predict(self, xp, params, x):
        return params["w"] * x + params["b"]

    def compute_vjp(self, xp, params, x, cotangent, error):
        return {
            "w": xp.sum(cotangent if error == "no_input_factor" else cotangent * x),
            "b": xp.sum(cotangent),
        }


class Linear(Model):
    is_linear, derivation_errors = True, ("bias_from_first_row",)

    def __init__(self, *output_shape):
        self.name = f"linear{output_shape[0]}" if output_shape else "linear"
        self.shapes = {"w": (3, *output_shape), "b": output_shape}

    def predict(self, xp, params, x):
        return x @ params["w"] + params["b"]

    def compute_vjp(self, xp, params, x, cotangent, error):
        return {
            "w": x.T @ cotangent,
            "b": cotangent[0] if error == "bias_from_first_row" else cotangent.sum(axis=0),
        }


class Polynomial(UnivariateModel):
    is_linear, derivation_errors = True, ("powers_off_by_one", "differentiated_in_x")

    def __init__(self):
        self.name, self.shapes = "cubic", {"w": (4,)}

    def predict(self, xp, params, x):
        w = params["w"]
        return w[0] + x * (w[1] + x * (w[2] + x * w[3]))

    def compute_vjp(self, xp, params, x, cotangent, error):
        if error == "differentiated_in_x":
            return {"w": xp.stack([k * cotangent @ x ** max(k - 1, 0) for k in range(4)])}
        first_power = 1 if error == "powers_off_by_one" else 0
        return {"w": xp.stack([cotangent @ x ** (first_power + k) for k in range(4)])}


class Decay(UnivariateModel):
    derivation_errors = ("no_inner_derivative", "no_amplitude")

    def __init__(self):
        self.name, self.shapes = "decay", {"w": (), "rate": (), "b": ()}

    def predict(self, xp, params, x):
        return params["w"] * xp.exp(-params["rate"] * x) + params["b"]

    def compute_vjp(self, xp, params, x, cotangent, error):
        decay = xp.exp(-params["rate"] * x)
        inner_derivative = -1 if error == "no_inner_derivative" else -x
        amplitude = 1 if error == "no_amplitude" else params["w"]
        return {
            "w": cotangent @ decay,
            "rate": amplitude * xp.sum(cotangent * decay * inner_derivative),
            "b": cotangent.sum(),
        }


class Sinusoid(UnivariateModel):
    derivation_errors = ("sin_for_cos", "no_inner_derivative")

    def __init__(self):
        self.name, self.shapes = "sinusoid", {"w": (), "frequency": (), "phase": ()}

    def predict(self, xp, params, x):
        return params["w"] * xp.sin(params["frequency"] * x + params["phase"])

    def compute_vjp(self, xp, params, x, cotangent, error):
        angle = params["frequency"] * x + params["phase"]
        angle_cotangent = (
            cotangent * params["w"] * (xp.sin(angle) if error == "sin_for_cos" else xp.cos(angle))
        )
        frequency = angle_cotangent.sum() if error == "no_inner_derivative" else angle_cotangent @ x
        return {
            "w": cotangent @ xp.sin(angle),
            "frequency": frequency,
            "phase": angle_cotangent.sum(),
        }


class LogRoot(UnivariateModel):
    positive_leaves = ("scale", "spread")
    derivation_errors = ("no_inner_log_derivative", "root_not_inverted")

    def __init__(self):
        self.name, self.shapes = "logroot", {"w": (), "scale": (), "spread": ()}

    def predict(self, xp, params, x):
        return params["w"] * xp.log(params["scale"] * x) + xp.sqrt(params["spread"] * x)

    def compute_vjp(self, xp, params, x, cotangent, error):
        root = xp.sqrt(params["spread"] * x)
        log_derivative = (
            1 / (params["scale"] * x) if error == "no_inner_log_derivative" else 1 / params["scale"]
        )
        root_derivative = x * root / 2 if error == "root_not_inverted" else x / (2 * root)
        return {
            "w": cotangent @ xp.log(params["scale"] * x),
            "scale": params["w"] * xp.sum(cotangent * log_derivative),
            "spread": cotangent @ root_derivative,
        }


class Network(Model):
    derivation_errors = ("no_activation_derivative", "derivative_at_activation")

    def __init__(self, activation):
        self.name, self.shapes = activation, {"w": (3, 3), "c": (3,), "v": (3,), "b": ()}

    def compute_hidden_layer(self, xp, params, x):
        preactivation = x @ params["w"] + params["c"]
        is_tanh = self.name == "tanh"
        return preactivation, xp.tanh(preactivation) if is_tanh else xp.maximum(preactivation, 0)

    def predict(self, xp, params, x):
        return self.compute_hidden_layer(xp, params, x)[1] @ params["v"] + params["b"]

    def compute_vjp(self, xp, params, x, cotangent, error):
        preactivation, hidden = self.compute_hidden_layer(xp, params, x)
        derivative = 1 - hidden**2 if self.name == "tanh" else preactivation > 0
        if error == "derivative_at_activation":
            derivative = 1 - xp.tanh(hidden) ** 2 if self.name == "tanh" else hidden
        hidden_cotangent = xp.outer(cotangent, params["v"]) * (
            1 if error == "no_activation_derivative" else derivative
        )
        return {
            "w": x.T @ hidden_cotangent,
            "c": hidden_cotangent.sum(axis=0),
            "v": hidden.T @ cotangent,
            "b": cotangent.sum(),
        }


class Factorization(Model):
    """Each input is the (row, column) index of an observed entry of w @ v.T."""

    derivation_errors = ("swapped_factors",)

    def __init__(self):
        self.name, self.shapes = "factorization", {"w": (3, 2), "v": (3, 2)}

    def sample_inputs(self, rng, row_count):
        return rng.integers(3, size=(row_count, 2))

    def predict(self, xp, params, x):
        return xp.sum(params["w"][x[:, 0]] * params["v"][x[:, 1]], axis=1)

    def compute_vjp(self, xp, params, x, cotangent, error):
        rows, columns = (x[:, k] == np.arange(3)[:, None] for k in range(2))
        left, right = params["w"][x[:, 0]], params["v"][x[:, 1]]
        if error == "swapped_factors":
            left, right = right, left
        return {"w": (rows * cotangent) @ right, "v": (columns * cotangent) @ left}


MODELS = (
    Line(),
    Linear(),
    Linear(2),
    Linear(3),
    Polynomial(),
    Decay(),
    Sinusoid(),
    LogRoot(),
    Network("tanh"),
    Network("relu"),
    Factorization(),
)
