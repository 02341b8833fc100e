"""Reference results computed without gradfit. Coefficients are the intercept, then the slopes."""

from fractions import Fraction

import numpy as np


def add_intercept_column(x):
    return np.column_stack([np.ones(len(x)), x])


def solve_lstsq(x, y):
    """Return the least-squares coefficients from `np.linalg.lstsq`."""
    return np.linalg.lstsq(add_intercept_column(x), y)[0]


def solve_rational_least_squares(x, y):
    """Return the least-squares coefficients, computed in rational arithmetic and rounded once."""
    rows = np.frompyfunc(Fraction, 1, 1)(np.column_stack([add_intercept_column(x), y]))
    system = rows[:, :-1].T @ rows
    for i in range(len(system)):
        pivot_row = system[i] / system[i, i]
        system = system - np.outer(system[:, i], pivot_row)
        system[i] = pivot_row
    return system[:, -1].astype(float)


def run_numpy_descent(x, y, learning_rate, steps):
    """Return the iterates and losses of gradient descent from zero on the mean squared error."""
    design = add_intercept_column(x)
    iterates = [np.zeros(design.shape[1])]
    for _ in range(steps):
        residuals = design @ iterates[-1] - y
        iterates.append(iterates[-1] - learning_rate * 2 * design.T @ residuals / len(y))
    losses = [np.mean((design @ theta - y) ** 2) for theta in iterates]
    return np.array(iterates), np.array(losses)


def flatten_linear_params(params):
    """Return the parameters of `models.linear` in the order that the oracles use."""
    return np.append(params["intercept"], params["slope"])


def get_coefficients(fit):
    return flatten_linear_params(fit.params)


def get_iterates(fit):
    """Return the coefficients of a linear fit at each recorded step, one step per row."""
    return np.column_stack([fit.history.params["intercept"], fit.history.params["slope"]])
