"""Seeded simulations of how often the default 95% intervals cover the truth.

Each has an intercept, a normal feature, and a dummy for a group of rows. The tests run a few
replicates, and the benchmark many.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import optax
from scipy import special, stats

import gradfit as gf

INTERCEPT, SLOPE, GROUP_EFFECT = 1.0, 0.5, 0.3


def gamma_loss(log_means, targets):
    return targets * jnp.exp(-log_means) + log_means


def huber_loss(predictions, targets):
    return optax.huber_loss(predictions, targets, delta=1.345)


@dataclass(frozen=True)
class Scenario:
    loss: Callable
    draw_targets: Callable
    """Takes a generator, the true predictions, x and the weights."""
    row_count: int = 200
    group_size: int = 100
    weights: str | None = None
    """"precision" or "frequency"."""
    true_effects: tuple[float, float] = (SLOPE, GROUP_EFFECT)
    is_tied: bool = False
    """Whether the feature has no effect and the targets are ratings."""

    def draw(self, seed):
        """Return x, y and the weights."""
        rng = np.random.default_rng(seed)
        x = np.column_stack(
            [rng.normal(size=self.row_count), np.arange(self.row_count) < self.group_size]
        )
        if self.is_tied:
            x[:, 0] = np.arange(self.row_count) % 2
        weights = np.exp(rng.uniform(-1, 1, len(x))) if self.weights == "precision" else None
        y = self.draw_targets(rng, INTERCEPT + x @ self.true_effects, x, weights)
        if self.weights != "frequency":
            return x, y, weights
        rows, counts = np.unique(np.column_stack([x, y]), axis=0, return_counts=True)
        return rows[:, :2], rows[:, 2], counts

    def compute_intervals(self, seed):
        """Return the lower and upper ends for the slope and the dummy. NaN if they are omitted."""
        x, y, weights = self.draw(seed)
        with warnings.catch_warnings(action="ignore", category=gf.ConvergenceWarning):
            fit = gf.solve(gf.Problem(x, y, loss=self.loss, weights=weights))
        if fit.status != "converged":  # such as a group with only zero counts
            return np.full((2, 2), np.nan)
        summary = gf.summary(fit, weight_type=self.weights)
        if self.loss is not gf.losses.softmax:
            return np.array([end["slope"] for end in summary.conf_int()])
        value, stderr = summary.propagate_error(lambda p: p["slope"][:, 1] - p["slope"][:, 0])
        return value + np.outer([-1, 1], stats.norm.ppf(0.975) * stderr)


def measure_coverage(intervals, truth):
    """Return each parameter's coverage among the reported intervals, and the share reported."""
    lower, upper = np.moveaxis(np.asarray(intervals), 1, 0)
    reported_counts = np.isfinite(lower).sum(axis=0)
    covered_counts = ((lower <= truth) & (np.asarray(truth) <= upper)).sum(axis=0)
    coverage = np.where(reported_counts, covered_counts, np.nan) / np.maximum(reported_counts, 1)
    return coverage, reported_counts / len(lower)


def _get_precisions(weights):
    return 1.0 if weights is None else weights


def draw_normal(rng, means, x, weights):
    return means + rng.normal(size=len(x)) / np.sqrt(_get_precisions(weights))


def draw_heavy_tailed(rng, means, x, weights):
    return means + rng.standard_t(3, len(x)) / np.sqrt(_get_precisions(weights))


def draw_wide(rng, means, x, weights):
    return means + 4 * rng.normal(size=len(x))


def draw_heteroscedastic(rng, means, x, weights):
    return means + rng.normal(size=len(x)) * (0.5 + 0.5 * np.abs(x[:, 0]) + 0.5 * x[:, 1])


def draw_rounded(step):
    return lambda rng, means, x, weights: step * np.round(draw_normal(rng, means, x, None) / step)


def draw_counts(level=1.0, excess=0.0, factor=1.0):
    """Counts whose variance is factor × mean + excess × mean², where one of the two is neutral."""

    def draw(rng, log_means, x, weights):
        exposures = _get_precisions(weights)
        means = level * np.exp(log_means) * exposures
        if excess:
            means = rng.gamma(1 / excess, excess * means)
        if factor > 1:
            means = rng.gamma(means / (factor - 1), factor - 1)
        return rng.poisson(means) / exposures

    return draw


def draw_counts_overdispersed_in_group(rng, log_means, x, weights):
    return rng.poisson(5 * np.exp(log_means) * np.where(x[:, 1], rng.gamma(3, 1 / 3, len(x)), 1))


def draw_labels(rng, logits, x, weights):
    return rng.random(len(x)) < special.expit(logits - INTERCEPT)


def draw_classes(rng, logits, x, weights):
    table = np.column_stack([0 * logits, logits - INTERCEPT, -0.3 * x[:, 0]])
    return (table + rng.gumbel(size=table.shape)).argmax(axis=1)


def draw_gamma(rng, log_means, x, weights):
    shapes = 3 * _get_precisions(weights)
    return rng.gamma(shapes, np.exp(log_means) / shapes)


_losses = gf.losses
_NO_EFFECTS = {"is_tied": True, "true_effects": (0.0, 0.0)}
SCENARIOS = {
    "mse": Scenario(_losses.mse, draw_normal),
    "mse, group of 1": Scenario(_losses.mse, draw_normal, group_size=1),
    "sse, precisions": Scenario(_losses.sse, draw_normal, weights="precision"),
    "mse, frequencies of ratings": Scenario(
        _losses.mse, draw_rounded(1), weights="frequency", **_NO_EFFECTS
    ),
    "logistic": Scenario(_losses.logistic, draw_labels),
    "logistic, group of 20": Scenario(_losses.logistic, draw_labels, group_size=20),
    "logistic, group of 5": Scenario(_losses.logistic, draw_labels, group_size=5),
    "logistic, frequencies": Scenario(
        _losses.logistic, draw_labels, weights="frequency", is_tied=True
    ),
    "logistic, sampling weights": Scenario(_losses.logistic, draw_labels, weights="precision"),
    "softmax": Scenario(_losses.softmax, draw_classes, 300, 150),
    "softmax, group of 30": Scenario(_losses.softmax, draw_classes, 300, 30),
    "poisson": Scenario(_losses.poisson, draw_counts()),
    "poisson, 20 rows": Scenario(_losses.poisson, draw_counts(3), 20, 10),
    "poisson, group of 1": Scenario(_losses.poisson, draw_counts(7), group_size=1),
    "poisson, group of 3": Scenario(_losses.poisson, draw_counts(), group_size=3),
    "poisson, variance 4 × mean": Scenario(_losses.poisson, draw_counts(3, factor=4)),
    "poisson, negative binomial": Scenario(_losses.poisson, draw_counts(5, excess=0.5)),
    "poisson, negative binomial, group of 1": Scenario(
        _losses.poisson, draw_counts(5, excess=0.5), group_size=1
    ),
    "poisson, negative binomial, group of 3": Scenario(
        _losses.poisson, draw_counts(5, excess=0.5), group_size=3
    ),
    "poisson, one overdispersed group": Scenario(
        _losses.poisson, draw_counts_overdispersed_in_group, group_size=60
    ),
    "poisson, one overdispersed group of 5": Scenario(
        _losses.poisson, draw_counts_overdispersed_in_group, group_size=5
    ),
    "poisson, rates with exposures": Scenario(_losses.poisson, draw_counts(), weights="precision"),
    "poisson, frequencies": Scenario(
        _losses.poisson, draw_counts(excess=0.5), weights="frequency", is_tied=True
    ),
    "huber": Scenario(_losses.huber(), draw_heavy_tailed),
    "huber, 25 rows": Scenario(_losses.huber(), draw_heavy_tailed, 25, 12),
    "huber, group of 5": Scenario(_losses.huber(), draw_heavy_tailed, group_size=5),
    "huber, ratings": Scenario(_losses.huber(), draw_rounded(1), **_NO_EFFECTS),
    "log_cosh": Scenario(_losses.log_cosh, draw_heteroscedastic),
    "log_cosh, group of 3": Scenario(_losses.log_cosh, draw_heavy_tailed, group_size=3),
    "log_cosh, wide noise, group of 5": Scenario(_losses.log_cosh, draw_wide, group_size=5),
    "log_cosh, wide noise, group of 20": Scenario(_losses.log_cosh, draw_wide, group_size=20),
    "cauchy, wide noise, group of 30": Scenario(_losses.cauchy(2), draw_wide, group_size=30),
    "cauchy": Scenario(_losses.cauchy(2), draw_heavy_tailed),
    "cauchy, group of 5": Scenario(_losses.cauchy(2), draw_heavy_tailed, group_size=5),
    "own Huber": Scenario(huber_loss, draw_heteroscedastic),
    "own Huber, group of 1": Scenario(huber_loss, draw_normal, group_size=1),
    "own Huber, group of 3": Scenario(huber_loss, draw_normal, group_size=3),
    "own Huber, precisions": Scenario(huber_loss, draw_heavy_tailed, weights="precision"),
    "own gamma": Scenario(gamma_loss, draw_gamma),
    "own gamma, 30 rows": Scenario(gamma_loss, draw_gamma, 30, 15),
    "own gamma, group of 2": Scenario(gamma_loss, draw_gamma, group_size=2),
    "own gamma, group of 5": Scenario(gamma_loss, draw_gamma, group_size=5),
    "own gamma, precisions": Scenario(gamma_loss, draw_gamma, weights="precision"),
    "mae": Scenario(_losses.mae, draw_heteroscedastic),
    "mae, group of 3": Scenario(_losses.mae, draw_normal, group_size=3),
    "mae, group of 8": Scenario(_losses.mae, draw_normal, group_size=8),
    "mae, precisions": Scenario(_losses.mae, draw_heavy_tailed, weights="precision"),
    "mae, ratings": Scenario(_losses.mae, draw_rounded(1), **_NO_EFFECTS),
    "mae, rounded to 0.1": Scenario(_losses.mae, draw_rounded(0.1), **_NO_EFFECTS),
    "quantile(0.9)": Scenario(_losses.quantile(0.9), draw_normal),
    "quantile(0.9), group of 15": Scenario(_losses.quantile(0.9), draw_normal, group_size=15),
}
