"""Per-row boosting losses in JAX and NumPy, each with its correct gradient and hessian."""

import jax.numpy as jnp
import numpy as np

POSITIVE_WEIGHT = 3.0
POWER = 1.3
DELTA = 1.5
FOCUS = 2.0


def compute_logistic_loss_jax(z, y):
    p = 1 / (1 + jnp.exp(-z))  # step: sigmoid
    positive = -POSITIVE_WEIGHT * y * jnp.log(p)  # step: positive
    negative = -(1 - y) * jnp.log(1 - p)  # step: negative
    return positive + negative


def compute_logistic_loss_numpy(z, y):
    p = np.clip(1 / (1 + np.exp(-z)), 1e-15, 1 - 1e-15)
    return -POSITIVE_WEIGHT * y * np.log(p) - (1 - y) * np.log(1 - p)


def differentiate_logistic(xp, z, y):
    p = 1 / (1 + xp.exp(-z))
    weights = POSITIVE_WEIGHT * y + 1 - y
    return weights * (p - y), weights * p * (1 - p)


def compute_poisson_loss_jax(z, y):
    rate = jnp.exp(z)  # step: rate
    linear = y * z  # step: linear
    return rate - linear  # step: total


def compute_poisson_loss_numpy(z, y):
    return np.exp(z) - y * z


def differentiate_poisson(xp, z, y):
    rate = xp.exp(z)
    gradient = rate - y
    hessian = rate
    return gradient, hessian


def compute_gamma_loss_jax(z, y):
    mean = jnp.exp(z)  # step: mean
    ratio = y / mean  # step: ratio
    log_mean = jnp.log(mean)  # step: log
    return ratio + log_mean  # step: total


def compute_gamma_loss_numpy(z, y):
    return y * np.exp(-z) + z


def differentiate_gamma(xp, z, y):
    ratio = y * xp.exp(-z)
    gradient = 1 - ratio
    hessian = ratio
    return gradient, hessian


def compute_tweedie_loss_jax(z, y):
    first = -y * jnp.exp((1 - POWER) * z) / (1 - POWER)  # step: first
    second = jnp.exp((2 - POWER) * z) / (2 - POWER)  # step: second
    return first + second


def compute_tweedie_loss_numpy(z, y):
    mean = np.exp(z)
    return -y * mean ** (1 - POWER) / (1 - POWER) + mean ** (2 - POWER) / (2 - POWER)


def differentiate_tweedie(xp, z, y):
    first = -y * xp.exp((1 - POWER) * z)
    second = xp.exp((2 - POWER) * z)
    return first + second, (1 - POWER) * first + (2 - POWER) * second


def compute_pseudo_huber_loss_jax(z, y):
    residual = z - y  # step: residual
    scale = 1 + (residual / DELTA) ** 2  # step: scale
    root = jnp.sqrt(scale)  # step: root
    return DELTA**2 * (root - 1)  # step: total


def compute_pseudo_huber_loss_numpy(z, y):
    return DELTA**2 * (np.sqrt(1 + ((z - y) / DELTA) ** 2) - 1)


def differentiate_pseudo_huber(xp, z, y):
    residual = z - y
    scale = 1 + (residual / DELTA) ** 2
    return residual / xp.sqrt(scale), scale**-1.5


def compute_huber_loss_jax(z, y):
    residual = z - y  # step: residual
    magnitude = jnp.abs(residual)  # step: magnitude
    quadratic = 0.5 * residual**2  # step: quadratic
    linear = DELTA * (magnitude - 0.5 * DELTA)  # step: linear
    return jnp.where(magnitude <= DELTA, quadratic, linear)  # step: branch


def compute_huber_loss_numpy(z, y):
    magnitude = np.abs(z - y)
    losses = 0.5 * magnitude**2
    is_outlier = magnitude > DELTA
    losses[is_outlier] = DELTA * (magnitude[is_outlier] - 0.5 * DELTA)
    return losses


def differentiate_huber(xp, z, y):
    residual = z - y
    is_quadratic = xp.abs(residual) <= DELTA
    gradient = xp.where(is_quadratic, residual, DELTA * xp.sign(residual))
    return gradient, is_quadratic.astype(z.dtype)


def compute_squared_log_loss_jax(z, y):
    log_prediction = jnp.log1p(z)  # step: log
    error = log_prediction - jnp.log1p(y)  # step: error
    return 0.5 * error**2  # step: square


def compute_squared_log_loss_numpy(z, y):
    return 0.5 * (np.log1p(z) - np.log1p(y)) ** 2


def differentiate_squared_log(xp, z, y):
    error = xp.log1p(z) - xp.log1p(y)
    return error / (1 + z), (1 - error) / (1 + z) ** 2


def compute_focal_loss_jax(z, y):
    margin = (2 * y - 1) * z  # step: margin
    p = 1 / (1 + jnp.exp(-margin))  # step: sigmoid
    modulation = (1 - p) ** FOCUS  # step: modulation
    entropy = -jnp.log(p)  # step: entropy
    return modulation * entropy  # step: product


def compute_focal_loss_numpy(z, y):
    p = 1 / (1 + np.exp(-z))
    p_true = np.where(y == 1, p, 1 - p)
    return -((1 - p_true) ** FOCUS) * np.log(p_true + 1e-12)


def differentiate_focal(xp, z, y):
    sign = 2 * y - 1
    p = 1 / (1 + xp.exp(-sign * z))
    q = 1 - p
    inner = FOCUS * p * xp.log(p) - q
    d_inner = p * q * (FOCUS * xp.log(p) + FOCUS + 1)
    gradient = sign * q**FOCUS * inner
    hessian = q**FOCUS * (d_inner - FOCUS * p * inner)
    return gradient, hessian


def compute_asymmetric_loss_jax(z, y):
    residual = y - z  # step: residual
    squares = residual**2  # step: square
    return jnp.where(residual > 0, 10 * squares, squares)  # step: branch


def compute_asymmetric_loss_numpy(z, y):
    return np.array([10 * residual**2 if residual > 0 else residual**2 for residual in y - z])


def differentiate_asymmetric(xp, z, y):
    residual = y - z
    weights = xp.where(residual > 0, 10, 1).astype(z.dtype)
    return -2 * weights * residual, 2 * weights


def compute_log_cosh_loss_jax(z, y):
    residual = z - y
    cosh = jnp.cosh(residual)  # step: cosh
    return jnp.log(cosh)  # step: log


def compute_log_cosh_loss_numpy(z, y):
    return np.log(np.cosh(z - y))


def differentiate_log_cosh(xp, z, y):
    residual = z - y
    return xp.tanh(residual), 1 / xp.cosh(residual) ** 2
