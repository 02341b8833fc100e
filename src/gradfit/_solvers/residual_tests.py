"""Statistical tests on a model's residuals. They decide whether other starts are worth trying."""

import numpy as np

from gradfit._solvers import structure
from gradfit._solvers.design_matrix import linearize_model
from gradfit._solvers.objectives import (
    compute_penalty,
    compute_predictions,
    get_objective,
    get_prediction_loss,
)
from gradfit._solvers.row_sample import interpolate_rows, move_to_host, splits_into_rows
from gradfit._solvers.tolerance import compute_misfit
from gradfit._traced_problem import TracedProblem, cache_on_problem

MIN_SERIAL_Z = 2.0
MIN_ROWS_FOR_DIFFERENCES = 20
MIN_ENCOMPASSING_T = 5.0
"""High, since the two fits that it compares were selected from many."""


@cache_on_problem
def get_link_targets(traced: TracedProblem) -> np.ndarray | None:
    """Return flattened predictions that would fit well: y, or its logarithm or logit."""
    if (squares := structure.get_squared_error(traced)) is not None:
        return np.asarray(squares.center, float).ravel()
    if not structure.has_matching_targets(traced):
        return None
    y = np.asarray(traced.data.y, float).ravel()
    if structure.analyze_loss(traced).is_function_of_residual or y.min() < 0:
        return y
    floored = np.where(y > 0, y, 0.1 * min(y.mean(), 5))
    candidates = [y, floored, np.log(floored), *[0.1 + 0.8 * y, 4 * y - 2] * bool(y.max() <= 1)]
    values = np.array(list(map(get_prediction_loss(traced).value, candidates)))
    return candidates[np.argmin(np.where(np.isfinite(values), values, np.inf))]


@cache_on_problem
def compute_constant_loss(traced: TracedProblem) -> float:
    """Return the loss of a good constant prediction for each output. NaN if that is unknown."""
    traced = move_to_host(traced)
    if (targets := get_link_targets(traced)) is None:
        return np.nan
    table = targets.reshape(len(traced.data.x), -1)
    if (table == table[0]).all():  # the model is a set of equations, and no curve through data
        return np.nan
    if (squares := structure.get_squared_error(traced)) is not None:
        weights = squares.element_weights.reshape(table.shape)
        means = np.sum(weights * table, axis=0) / np.sum(weights, axis=0)
        return float(np.sum(weights * (table - means) ** 2)) + squares.constant
    constants, objective = (
        (table.mean(axis=0), np.median(table, axis=0)),
        get_prediction_loss(traced),
    )
    return np.fmin(*(objective.value(np.tile(constant, len(table))) for constant in constants))


def compute_explained_fraction(traced: TracedProblem, params: np.ndarray, loss: float) -> float:
    """Return R² for any loss: 0 at a constant's loss, and 1 at a perfect fit's. NaN if unknown."""
    if (host := move_to_host(traced)) is not traced:
        return compute_explained_fraction(host, params, get_objective(host).value(params))
    if np.isnan(constant_loss := compute_constant_loss(traced)):
        return np.nan
    loss -= compute_penalty(traced, params)
    unexplained = compute_misfit(traced, params, loss)
    return float(1 - unexplained / max(unexplained + constant_loss - loss, np.finfo(float).tiny))


def has_serial_correlation(traced: TracedProblem, params: np.ndarray) -> bool:
    """Return whether neighbouring residuals share their signs, as they do around a wrong curve.

    Reference: Wald and Wolfowitz (1940), "On a test whether two samples are from the same
    population".
    """
    traced = move_to_host(traced)
    if (targets := get_link_targets(traced)) is None:
        return False
    x = np.asarray(traced.data.x).reshape(len(traced.data.x), -1)
    predictions, targets = (
        a.reshape(len(x), -1) for a in (compute_predictions(traced, params), targets)
    )
    residuals = predictions - targets
    if np.abs(residuals).max() <= 1e-7 * np.ptp(targets):
        return False
    keys = [x[:, 0]] if x.shape[1] == 1 else [predictions[:, 0], *x.T[:4]]
    for key in keys:
        signs = np.sign(residuals - np.median(residuals, axis=0))[np.argsort(key, kind="stable")]
        products = signs[1:] * signs[:-1]
        if products.sum() > MIN_SERIAL_Z * np.sqrt(products.size):
            return True
    return False


def is_aliased(traced: TracedProblem, params: np.ndarray) -> bool:
    """Return whether a curve fits the rows, but between them is worse than a constant."""
    if traced.data.x[0].size > 1 or not splits_into_rows(traced):
        return False
    on_rows, between = (
        compute_explained_fraction(rows, params, get_objective(rows).value(params))
        for rows in (traced, interpolate_rows(traced))
    )
    return on_rows > 0 > between


def explains_another_feature(traced: TracedProblem, params: np.ndarray, best: np.ndarray) -> bool:
    """Return whether the fit at `params` predicts residuals of the fit at `best`.

    A fit to a second peak does. A fit that has merely missed what `best` found does not.

    Reference: Davidson and MacKinnon (1981), "Several tests for model specification in the
    presence of alternative hypotheses".
    """
    traced = move_to_host(traced)
    predictions = compute_predictions(traced, best)
    if (targets := get_link_targets(traced)) is None:
        residuals = -get_prediction_loss(traced).value_and_grad(predictions)[1]
    elif np.abs(residuals := targets - predictions).max() <= 1e-7 * np.ptp(targets):
        return False
    jacobian = np.asarray(
        linearize_model(traced.get_objective().model, traced.layout, best, traced.data.x)[1]
    )
    alternative = compute_predictions(traced, params) - predictions
    squares, roots = structure.get_squared_error(traced), np.ones(1)
    if squares is not None:
        roots = np.sqrt(squares.element_weights).ravel()
    columns = np.nan_to_num(jacobian * roots / np.linalg.norm(jacobian * roots, axis=1)[:, None]).T
    pair = np.nan_to_num(
        np.column_stack([alternative * roots, residuals * roots]), posinf=0, neginf=0
    )
    alternative, residuals = (pair - columns @ np.linalg.lstsq(columns, pair, 1e-8)[0]).T
    effect = alternative @ residuals
    unexplained = residuals - alternative * effect / (alternative @ alternative)
    pooled = (
        (alternative @ alternative)
        * (unexplained @ unexplained)
        / max(len(pair) - len(best) - 1, 1)
    )
    # Further peaks would inflate that variance, but not one from differences between neighbours.
    x = np.asarray(traced.data.x)
    order = np.argsort(x.ravel() if x.size == len(pair) == len(x) else alternative)
    local = np.sum((alternative[order][1:-1] * np.diff(residuals[order], 2)) ** 2) / 6
    variance = min(pooled, local) if len(pair) >= MIN_ROWS_FOR_DIFFERENCES else pooled
    return bool(effect > MIN_ENCOMPASSING_T * np.sqrt(variance))


def has_similar_shape(traced: TracedProblem, first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two curves overlap, whatever their heights and baselines."""
    curves = [compute_predictions(move_to_host(traced), params) for params in (first, second)]
    if not np.ptp(curves[0]):
        return bool((first == 0).any())  # a height of 0 hides the start's position
    return bool(abs(np.corrcoef([c / np.abs(c).max() for c in curves])[0, 1]) > 0.2)
