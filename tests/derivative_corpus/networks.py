"""Two-layer networks with L2 penalties."""

import jax.numpy as jnp
import numpy as np

from .schema import Model, Slip


def compute_tanh_loss_jax(params, x, y, l2):
    z = x @ params["w1"]  # step: product1
    z = z + params["b1"]  # step: bias1
    h = jnp.tanh(z)  # step: activation
    output = h @ params["w2"]  # step: product2
    output = output + params["b2"]  # step: bias2
    error = output - y  # step: error
    squares = error**2  # step: square
    loss = jnp.sum(squares) / len(x)  # step: mean
    penalty1 = l2 * jnp.sum(params["w1"] ** 2)  # step: penalty1
    penalty2 = l2 * jnp.sum(params["w2"] ** 2)  # step: penalty2
    return loss + penalty1 + penalty2


def compute_tanh_loss_numpy(params, x, y, l2):
    output = np.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
    penalty = l2 * (np.sum(params["w1"] ** 2) + np.sum(params["w2"] ** 2))
    return np.sum((output - y) ** 2) / len(x) + penalty


def compute_tanh_gradient(xp, params, x, y, l2):
    w1, b1, w2, b2 = (params[key] for key in ("w1", "b1", "w2", "b2"))
    z = x @ w1 + b1
    h = xp.tanh(z)
    output = h @ w2 + b2
    d_output = 2 * (output - y) / len(x)
    dz = (d_output @ w2.T) * (1 - h**2)
    return {
        "w1": x.T @ dz + 2 * l2 * w1,
        "b1": dz.sum(axis=0),
        "w2": h.T @ d_output + 2 * l2 * w2,
        "b2": d_output.sum(axis=0),
    }


TANH_SLIPS = (
    Slip("missing tanh derivative", "activation", " * (1 - h**2)", ""),
    Slip("tanh derivative evaluated at the pre-activation", "activation", "h**2", "z**2"),
    Slip("tanh applied twice in its derivative", "activation", "h**2", "xp.tanh(h) ** 2"),
    Slip("missing square in the tanh derivative", "activation", "h**2", "h"),
    Slip("sigmoid derivative used for tanh", "activation", "(1 - h**2)", "h * (1 - h)"),
    Slip("missing factor 2 of the squared error", "square", "2 * (output", "(output"),
    Slip("reversed sign of the residual", "error square", "output - y", "y - output"),
    Slip("missing 1/n", "mean", " / len(x)", ""),
    Slip("divided by the element count instead of the row count", "mean", "len(x)", "y.size"),
    Slip("halved L2 term of the first layer", "penalty1", "2 * l2 * w1", "l2 * w1"),
    Slip("missing L2 term of the second layer", "penalty2", " + 2 * l2 * w2", ""),
    Slip("hidden bias gradient averaged twice", "bias1", "dz.sum", "dz.mean"),
    Slip("pre-activation used in the output weight gradient", "product2", "h.T @", "z.T @"),
)


def compute_relu_loss_jax(params, x, labels, l2):
    w1, b1, w2, b2 = params
    z = x @ w1 + b1  # step: layer1
    h = jnp.maximum(z, 0)  # step: activation
    scores = h @ w2 + b2  # step: layer2
    shifted = scores - jnp.max(scores, axis=1, keepdims=True)
    log_normalizer = jnp.log(jnp.sum(jnp.exp(shifted), axis=1))  # step: normalizer
    losses = log_normalizer - shifted[jnp.arange(len(x)), labels]  # step: entropy
    loss = jnp.mean(losses)  # step: mean
    penalty = 0.5 * l2 * (jnp.sum(w1 * w1) + jnp.sum(w2 * w2))  # step: penalty
    return loss + penalty


def compute_relu_loss_numpy(params, x, labels, l2):
    w1, b1, w2, b2 = params
    scores = np.maximum(x @ w1 + b1, 0) @ w2 + b2
    scores -= scores.max(axis=1, keepdims=True)
    losses = np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(x)), labels]
    return losses.mean() + 0.5 * l2 * (np.sum(w1 * w1) + np.sum(w2 * w2))


def compute_relu_gradient(xp, params, x, labels, l2):
    w1, b1, w2, b2 = params
    z = x @ w1 + b1
    h = xp.maximum(z, 0)
    scores = h @ w2 + b2
    exponentials = xp.exp(scores - scores.max(axis=1, keepdims=True))
    p = exponentials / exponentials.sum(axis=1, keepdims=True)
    one_hot = xp.eye(len(b2), dtype=x.dtype)[labels]
    d_scores = (p - one_hot) / len(x)
    dh = d_scores @ w2.T
    dz = dh * (z > 0)
    return x.T @ dz + l2 * w1, dz.sum(axis=0), h.T @ d_scores + l2 * w2, d_scores.sum(axis=0)


RELU_SLIPS = (
    Slip("missing ReLU mask", "activation", " * (z > 0)", ""),
    Slip("ReLU mask true for every activation", "activation", "z > 0", "h >= 0"),
    Slip("ReLU applied to the upstream gradient", "activation", "z > 0", "dh > 0"),
    Slip("inverted ReLU mask", "activation", "z > 0", "z < 0"),
    Slip("activation used as the ReLU derivative", "activation", "(z > 0)", "h"),
    Slip("hidden bias gradient taken before the mask", "activation layer1", "dz.sum", "dh.sum"),
    Slip("missing 1/n", "mean", " / len(x)", ""),
    Slip("doubled L2 term of the second layer", "penalty", "l2 * w2", "2 * l2 * w2"),
    Slip("missing L2 term of the first layer", "penalty", " + l2 * w1", ""),
    Slip("penalised hidden bias", "penalty", "dz.sum(axis=0)", "dz.sum(axis=0) + l2 * b1"),
    Slip("one-hot labels not subtracted", "entropy", "p - one_hot", "p"),
    Slip("output bias gradient averaged twice", "layer2", "d_scores.sum", "d_scores.mean"),
)


def compute_sigmoid_loss_jax(params, x, y, l2):
    (w1, b1), (w2, b2) = params
    z1 = x @ w1 + b1  # step: layer1
    h = 1 / (1 + jnp.exp(-z1))  # step: activation1
    z2 = h @ w2 + b2  # step: layer2
    output = 1 / (1 + jnp.exp(-z2))  # step: activation2
    squares = 0.5 * (output - y) ** 2  # step: square
    loss = jnp.sum(squares)  # step: sum
    penalty = l2 / 2 * (jnp.sum(w1**2) + jnp.sum(w2**2))  # step: penalty
    return loss + penalty


def compute_sigmoid_loss_numpy(params, x, y, l2):
    activation, penalty = x, 0.0
    for w, b in params:
        activation = 1 / (1 + np.exp(-(activation @ w + b)))
        penalty += l2 / 2 * np.sum(w**2)
    return 0.5 * np.sum((activation - y) ** 2) + penalty


def compute_sigmoid_gradient(xp, params, x, y, l2):
    (w1, b1), (w2, b2) = params
    z1 = x @ w1 + b1
    h = 1 / (1 + xp.exp(-z1))
    output = 1 / (1 + xp.exp(-(h @ w2 + b2)))
    d_output = output - y
    dz2 = d_output * output * (1 - output)
    dz1 = (dz2 @ w2.T) * h * (1 - h)
    dw1 = x.T @ dz1 + l2 * w1
    dw2 = h.T @ dz2 + l2 * w2
    return [(dw1, dz1.sum(axis=0)), (dw2, dz2.sum(axis=0))]


SIGMOID_SLIPS = (
    Slip("missing output sigmoid derivative", "activation2", " * output * (1 - output)", ""),
    Slip("missing hidden sigmoid derivative", "activation1", " * h * (1 - h)", ""),
    Slip("sigmoid derivative at the pre-activation", "activation1", "h * (1 - h)", "z1 * (1 - z1)"),
    Slip("tanh derivative used for a sigmoid", "activation1", "h * (1 - h)", "(1 - h**2)"),
    Slip("missing transpose of square weights", "layer2", "w2.T", "w2"),
    Slip("transposed first-layer weight gradient", "layer1", "x.T @ dz1", "dz1.T @ x"),
    Slip("extra factor 2 for half the squared error", "square", "output - y", "2 * (output - y)"),
    Slip("mean in place of sum", "sum", "output - y", "(output - y) / len(x)"),
    Slip("subtracted L2 term of the first layer", "penalty", "+ l2 * w1", "- l2 * w1"),
    Slip("L2 term uses the other layer's weights", "penalty", "l2 * w2", "l2 * w1"),
    Slip("bias gradient from the last row only", "layer2", "dz2.sum(axis=0)", "dz2[-1]"),
    Slip("output sigmoid skipped for the hidden layer", "activation2", "(dz2 @", "(d_output @"),
)


def draw_layers(sampler, input_count, hidden_count, output_count):
    return (
        sampler.draw_weights(input_count, hidden_count),
        sampler.draw_weights(hidden_count),
        sampler.draw_weights(hidden_count, output_count),
        sampler.draw_weights(output_count),
    )


def make_tanh_inputs(sampler):
    params = dict(zip(("w1", "b1", "w2", "b2"), draw_layers(sampler, 3, 5, 2), strict=True))
    return (params, sampler.draw_features(12, 3), sampler.rng.normal(size=(12, 2))), {"l2": 0.01}


def make_relu_inputs(sampler):
    params = draw_layers(sampler, 4, 6, 3)
    return (params, sampler.draw_features(10, 4), sampler.draw_labels(10, 3)), {"l2": 0.05}


def make_sigmoid_inputs(sampler):
    w1, b1, w2, b2 = draw_layers(sampler, 3, 3, 3)
    y = np.eye(3)[sampler.draw_labels(8, 3)]
    return ([(w1, b1), (w2, b2)], sampler.draw_features(8, 3), y), {"l2": 0.1}


MODELS = (
    Model(
        "tanh_network",
        "network",
        compute_tanh_loss_jax,
        compute_tanh_loss_numpy,
        compute_tanh_gradient,
        make_tanh_inputs,
        TANH_SLIPS,
    ),
    Model(
        "relu_network",
        "network",
        compute_relu_loss_jax,
        compute_relu_loss_numpy,
        compute_relu_gradient,
        make_relu_inputs,
        RELU_SLIPS,
    ),
    Model(
        "sigmoid_network",
        "network",
        compute_sigmoid_loss_jax,
        compute_sigmoid_loss_numpy,
        compute_sigmoid_gradient,
        make_sigmoid_inputs,
        SIGMOID_SLIPS,
    ),
)
