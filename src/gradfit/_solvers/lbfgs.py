"""Minimise over many parameters with SciPy's L-BFGS-B.

Reference: Byrd, Lu, Nocedal and Zhu (1995), "A limited memory algorithm for bound constrained
optimization".
"""

import numpy as np
lazy from scipy.optimize import minimize

from gradfit._bounds import Bounds
from gradfit._solvers.result import Iterate, Method, SolverResult
from gradfit._threads import limit_blas_threads
from gradfit._tracing.flat_objective import FlatObjective

MAX_PATH_VALUES = 2**23
"""A path with more numbers than this is thinned."""


def minimize_lbfgs(
    objective: FlatObjective,
    l1: np.ndarray,
    start: np.ndarray,
    scale: np.ndarray,
    max_steps: int,
    bounds: Bounds | None = None,
) -> SolverResult:
    """Minimise objective(w) + Σ l1·|w|, with each parameter measured in its `scale`.

    A lasso's parameter is split as w = a − b with a, b ≥ 0, whose bounds give exact zeros.
    """
    size, penalized = len(start), np.flatnonzero(l1)
    box = bounds or Bounds.make_infinite(size)
    start = box.project(start)
    initial_value, initial_gradient = objective.value_and_grad(start)
    initial_value += l1 @ np.abs(start)
    value_scale = float(np.linalg.norm(initial_gradient * scale)) or 1.0
    latest = Iterate(start, initial_value, initial_gradient + l1 * np.sign(start))
    iterates, stride, pending_count = [latest], 1, 0

    def record_iterate(parts: np.ndarray) -> None:
        nonlocal stride, pending_count
        if (pending_count := pending_count + 1) < stride:
            return
        is_current = np.array_equal(latest.params, params := join_parts(parts))
        iterates.append((latest if is_current else Iterate(params))._replace(step_count=stride))
        pending_count = 0
        if len(iterates) * size > MAX_PATH_VALUES and len(iterates) % 2:
            stride *= 2
            iterates[1:] = [iterate._replace(step_count=stride) for iterate in iterates[2::2]]

    def join_parts(parts: np.ndarray) -> np.ndarray:
        params = parts[:size].copy()
        params[penalized] -= parts[size:]
        return box.snap(params * scale) if bounds else params * scale

    def evaluate(parts: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        value, gradient = objective.value_and_grad(params := join_parts(parts))
        latest = Iterate(params, value + l1 @ np.abs(params), gradient + l1 * np.sign(params))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # The line search backtracks from a high value, but fails on an infinite one.
            return (initial_value + abs(initial_value)) / value_scale + 1, np.zeros_like(parts)
        value += (l1 * scale)[penalized] @ (parts[penalized] + parts[size:])
        gradient = np.append((l1 + gradient) * scale, ((l1 - gradient) * scale)[penalized])
        return value / value_scale, gradient / value_scale

    def split_parts(params: np.ndarray, negated: np.ndarray) -> np.ndarray:
        positive = np.where(l1 > 0, np.maximum(params, 0), params) / scale
        return np.append(positive, (np.maximum(-negated, 0) / scale)[penalized])

    parts, limits = split_parts(start, start), None
    if penalized.size or bounds:
        limits = np.column_stack([split_parts(*box), split_parts(box.upper, box.lower)])
    options = {"maxiter": max_steps, "maxfun": 3 * max_steps, "ftol": 0, "gtol": 0, "maxcor": 30}
    with limit_blas_threads():
        result = minimize(
            evaluate,
            parts,
            jac=True,
            method="L-BFGS-B",
            bounds=limits,
            callback=record_iterate,
            options=options,
        )
    params = join_parts(result.x)
    iterates += [Iterate(params, step_count=pending_count)] * (pending_count > 0)
    value = objective.value(params) + l1 @ np.abs(params)
    return SolverResult(params, float(value), result.nit, (Method.LBFGS,), iterates=tuple(iterates))
