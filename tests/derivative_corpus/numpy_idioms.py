"""Correct NumPy derivatives that use Python loops, scalar math and in-place operations."""

import math

import numpy as np

from . import batch_norm, logistic, networks, softmax
from .schema import Model


def compute_relu_gradient_in_place(xp, params, x, labels, l2):
    w1, b1, w2, b2 = params
    h = x @ w1 + b1
    h[h < 0] = 0
    d_scores = h @ w2 + b2
    d_scores -= d_scores.max(axis=1, keepdims=True)
    xp.exp(d_scores, out=d_scores)
    d_scores /= d_scores.sum(axis=1, keepdims=True)
    d_scores[xp.arange(len(x)), labels] -= 1
    d_scores /= len(x)
    dh = d_scores @ w2.T
    dh[h <= 0] = 0
    return x.T @ dh + l2 * w1, dh.sum(axis=0), h.T @ d_scores + l2 * w2, d_scores.sum(axis=0)


def compute_softmax_loss_by_row(params, x, y, l2):
    loss = 0.0
    for row, one_hot in zip(x, y, strict=True):
        scores = row @ params["w"] + params["b"]
        scores -= scores.max()
        loss -= np.log(np.exp(scores[one_hot.argmax()]) / np.exp(scores).sum())
    return loss / len(x) + l2 * np.sum(params["w"] ** 2)


def compute_softmax_gradient_by_row(xp, params, x, y, l2):
    dw, db = xp.zeros_like(params["w"]), xp.zeros_like(params["b"])
    for row, one_hot in zip(x, y, strict=True):
        exponentials = xp.exp(row @ params["w"] + params["b"])
        for class_index in range(len(db)):
            error = exponentials[class_index] / exponentials.sum() - one_hot[class_index]
            dw[:, class_index] += error * row
            db[class_index] += error
    return {"w": dw / len(x) + 2 * l2 * params["w"], "b": db / len(x)}


def compute_logistic_loss_with_scalars(theta, x, y, l2):
    loss = l2 / 2 * sum(float(weight) ** 2 for weight in theta[1:])
    for row, label in zip(x, y, strict=True):
        p = 1 / (1 + math.exp(-float(row @ theta)))
        loss -= math.log(max(p if label == 1 else 1 - p, 1e-12))
    return loss / len(y)


def compute_logistic_gradient_in_place(xp, theta, x, y, l2):
    gradient = x.T @ (1 / (1 + xp.exp(-x @ theta)) - y)
    gradient[1:] += l2 * theta[1:]
    gradient /= len(y)
    return gradient


def compute_batch_norm_gradient_by_column(xp, params, targets, eps):
    gradient = {key: xp.empty_like(value) for key, value in params.items()}
    for index, column in enumerate(params["x"].T):
        std = xp.sqrt(column.var() + eps)
        normalized = (column - column.mean()) / std
        gamma = params["gamma"][index]
        d_output = gamma * normalized + params["beta"][index] - targets[:, index]
        gradient["beta"][index] = d_output.sum()
        gradient["gamma"][index] = d_output @ normalized
        d_output -= d_output.mean() + normalized * (d_output * normalized).mean()
        gradient["x"][:, index] = gamma / std * d_output
    return gradient


MODELS = (
    Model(
        "in_place_relu_network",
        "network",
        None,
        networks.compute_relu_loss_numpy,
        compute_relu_gradient_in_place,
        networks.make_relu_inputs,
    ),
    Model(
        "loop_softmax",
        "softmax",
        None,
        compute_softmax_loss_by_row,
        compute_softmax_gradient_by_row,
        softmax.make_plain_inputs,
    ),
    Model(
        "scalar_logistic",
        "logistic",
        None,
        compute_logistic_loss_with_scalars,
        compute_logistic_gradient_in_place,
        logistic.make_entropy_inputs,
    ),
    Model(
        "loop_batch_norm",
        "batch_norm",
        None,
        batch_norm.compute_staged_loss_numpy,
        compute_batch_norm_gradient_by_column,
        batch_norm.make_staged_inputs,
    ),
)
