"""Solve a lasso on very many columns. Most slopes stay zero, so solve for a few and check the rest.

Reference: Massias, Gramfort and Salmon (2018), "Celer: a fast solver for the lasso with dual
extrapolation", for working sets that grow by the violation of the optimality conditions.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradfit._bounds import Bounds
from gradfit._solvers.result import Iterate, Method, Recession, SolverResult
from gradfit._tracing.flat_objective import ElasticNet, FlatObjective

VIOLATION_TOLERANCE = 1e-9
"""A zero is optimal while its gradient is within the lasso's strength, by this relative margin."""


def minimize_on_working_set(
    loss: FlatObjective,
    penalty: ElasticNet,
    minimize_subset: Callable[[np.ndarray, ElasticNet, np.ndarray], SolverResult],
    max_size: int,
    bounds: Bounds | None = None,
    start: np.ndarray | None = None,
) -> SolverResult:
    """Minimise a convex loss plus the penalty.

    Args:
        loss: A function of all parameters.
        penalty: The strengths of all parameters.
        minimize_subset: Takes a mask of the free parameters, their penalty and their start.
        max_size: The search ends, without an `excess_bound`, if more must be free.
        bounds: The limits on all parameters, which `minimize_subset` applies to the free ones.
        start: A sparse solution at another strength. The default is zero.

    Returns:
        The last subproblem's result, with zeros for the other parameters.
    """
    l1, bounds = penalty.l1, bounds or Bounds.make_infinite(len(penalty.l1))
    start = 0 * l1 if start is None or np.count_nonzero(start) > max_size / 2 else start
    result = SolverResult(bounds.project(start), np.inf, 0, (Method.ACTIVE_SET_NEWTON,))
    while True:
        is_free = (result.params != 0) | (l1 == 0)
        gradient = bounds.project_gradient(result.params, loss.value_and_grad(result.params)[1])
        ratios = np.abs(gradient) / np.where(is_free, np.inf, l1)
        violation_count = int(np.sum(ratios > 1 + VIOLATION_TOLERANCE))
        if result.loss < np.inf and (not violation_count or result.is_unbounded):
            return result
        is_free[np.argsort(-ratios)[: max(1, min(violation_count, 50 + is_free.sum()))]] = True
        if is_free.sum() > max_size:
            return replace(result, excess_bound=np.inf)
        subset_penalty = ElasticNet(l1[is_free], penalty.l2[is_free], penalty.constant)
        subset = minimize_subset(is_free, subset_penalty, result.params[is_free])
        if not subset.loss < result.loss:
            return replace(result, excess_bound=np.inf)
        result = replace(
            subset,
            params=_scatter(subset.params, is_free),
            step_count=result.step_count + 1,
            iterates=(*result.iterates, Iterate(_scatter(subset.params, is_free))),
            recession=subset.recession and Recession(_scatter(subset.recession.direction, is_free)),
        )


def _scatter(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    vector = np.zeros(len(mask))
    vector[mask] = values
    return vector
