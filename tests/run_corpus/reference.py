"""Optima and Hessians of a flat parameter vector, computed with NumPy and SciPy only."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

# For a prediction z and a target y: the loss, and its first and second derivatives in z.
SMOOTH_LOSSES = {
    "mse": lambda z, y: ((z - y) ** 2, 2 * (z - y), np.full_like(z, 2)),
    "huber": lambda z, y: (special.huber(1, z - y), np.clip(z - y, -1, 1), 1.0 * (abs(z - y) < 1)),
    "log_cosh": lambda z, y: (
        np.logaddexp(z - y, y - z) - np.log(2),
        np.tanh(z - y),
        1 - np.tanh(z - y) ** 2,
    ),
    "poisson": lambda z, y: (np.exp(z) - y * z, np.exp(z) - y, np.exp(z)),
    "logistic": lambda z, y: (
        np.logaddexp(0, z) - y * z,
        special.expit(z) - y,
        special.expit(z) * special.expit(-z),
    ),
}


@dataclass(frozen=True)
class Objective:
    """Σ sample_weights·loss(predict(w), y) + Σ ridge_strengths·w², for a smooth loss."""

    predict: Callable
    y: np.ndarray
    loss: Callable
    sample_weights: np.ndarray
    ridge_strengths: np.ndarray

    def compute_jacobian(self, w):
        """Use complex-step differentiation, which is exact to rounding error."""
        return np.column_stack([self.predict(w + 1e-30j * e).imag * 1e30 for e in np.eye(len(w))])

    def compute_value(self, w):
        terms = self.loss(self.predict(w), self.y)[0]
        return float(self.sample_weights @ terms + self.ridge_strengths @ w**2)

    def compute_gradient(self, w):
        derivatives = self.sample_weights * self.loss(self.predict(w), self.y)[1]
        return self.compute_jacobian(w).T @ derivatives + 2 * self.ridge_strengths * w

    def compute_gauss_newton_matrix(self, w):
        """The result is the Hessian when the model is linear."""
        jacobian = self.compute_jacobian(w)
        curvatures = self.sample_weights * self.loss(self.predict(w), self.y)[2]
        return jacobian.T @ (curvatures[:, None] * jacobian) + np.diag(2 * self.ridge_strengths)

    def minimize(self, start):
        """Return the minimizer near `start`, by BFGS in coordinates that whiten the Hessian."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.compute_gauss_newton_matrix(start))
        is_nonzero = eigenvalues > 1e-14 * eigenvalues[-1]
        basis = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        result = optimize.minimize(
            lambda u: self.compute_value(start + basis @ u),
            np.zeros(is_nonzero.sum()),
            jac=lambda u: basis.T @ self.compute_gradient(start + basis @ u),
            options={"gtol": 1e-8},
        )
        return start + basis @ result.x


def compute_pinball_minimum(design, y, sample_weights, under_cost, over_cost):
    """Solve the linear program of a loss with these unit costs of under- and over-prediction."""
    row_count, column_count = design.shape
    costs = np.concatenate(
        [np.zeros(column_count), under_cost * sample_weights, over_cost * sample_weights]
    )
    constraints = np.hstack([design, np.eye(row_count), -np.eye(row_count)])
    bounds = [(None, None)] * column_count + [(0, None)] * (2 * row_count)
    return float(optimize.linprog(costs, A_eq=constraints, b_eq=y, bounds=bounds).fun)


def compute_lasso_minimum(design, y, sample_weights, strengths):
    """Minimize Σ sample_weights·r² + Σ strengths·|w| by coordinate descent."""
    gram = design.T @ (sample_weights[:, None] * design)
    moments = design.T @ (sample_weights * y)
    w = np.zeros(len(gram))
    for j in list(range(len(w))) * 200:
        correlation = moments[j] - gram[j] @ w + gram[j, j] * w[j]
        w[j] = np.sign(correlation) * max(abs(correlation) - strengths[j] / 2, 0) / gram[j, j]
    return float(sample_weights @ (design @ w - y) ** 2 + strengths @ abs(w))
