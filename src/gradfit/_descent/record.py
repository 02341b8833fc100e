"""Make a `Fit` from parameters that were found some other way."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np

from gradfit._descent.history import GRAD_NORM, LOSS
from gradfit._descent.objectives import evaluate_path
from gradfit._descent.status import evaluate_status
from gradfit._parameters import ParameterSpec
from gradfit._pytree import Params, copy_numpy_leaves, is_fitted_leaf
from gradfit._scope import open_call_scope
from gradfit._solvers.objectives import get_objective
from gradfit._traced_problem import TracedProblem, trace_problem
from gradfit._validation.constraints import select_feasible
from gradfit.problem import Problem
from gradfit.results import Fit, Trajectory


@open_call_scope
def record(problem: Problem, params: Params | Iterable[Params]) -> Fit:
    """Evaluate the parameters from a loop of your own, or a single guess.

    Args:
        problem: What the loop minimised.
        params: The parameters after each step, start first, or one pytree.

    Returns:
        A fit with that history, up to its first row that is not finite.

    >>> import gradfit as gf
    >>> guesses = [{"intercept": 0, "slope": 0}, {"intercept": 1, "slope": 2}]
    >>> gf.record(gf.Problem([0, 1], [1, 3]), guesses).history.loss.tolist()
    [5.0, 0.0]
    """
    traced = trace_problem(problem)
    rows = _list_pytrees(traced.parameters, params)
    if not rows:
        raise ValueError("there is nothing to record. Pass a list of parameters, start first.")
    _validate_distinct_rows(traced, rows)
    everything = traced.parameters.unconstrained
    numbers = [everything.select_fitted(row, f"params[{k}]") for k, row in enumerate(rows)]
    vectors = np.array([everything.layout.flatten(row) for row in numbers])
    if np.iscomplexobj(vectors):
        raise TypeError("params holds complex numbers. Parameters must be real.")
    with np.errstate(over="ignore"):
        vectors = select_feasible(traced.parameters, vectors.astype(problem.dtype), "the path")
    return build_recorded_fit(traced, np.arange(len(rows)), vectors, "recorded steps")


def build_recorded_fit(
    traced: TracedProblem, steps: np.ndarray, vectors: np.ndarray, method: str
) -> Fit:
    """Return a fit with this path, up to its first row that is not finite."""
    rows = evaluate_path(traced, vectors)
    if not np.isfinite(np.append(vectors[0], rows[0, LOSS])).all():
        raise ValueError("the first parameters, or the objective there, are NaN or infinite.")
    if np.isfinite(rows[:, LOSS]).all() and not np.isfinite(rows[:, GRAD_NORM]).all():
        # The path was found without autodiff, so a 0 × ∞ in that is no failure of the path.
        objective, rows = get_objective(traced), rows.copy()
        for index in np.flatnonzero(~np.isfinite(rows[:, GRAD_NORM])):
            gradient = objective.value_and_grad(vectors[index])[1]
            rows[index, GRAD_NORM] = np.linalg.norm(
                traced.bounds.project_gradient(vectors[index], gradient)
            )
    failures = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    history = Trajectory(steps, vectors, rows[:, LOSS], rows[:, GRAD_NORM], None, traced.parameters)
    if not failures.size:
        return Fit(traced, history, method, evaluate_status)
    history = history.head(max(1, int(failures[0])))
    return Fit(traced, history, method, evaluate_status, failed_at=vectors[failures[0]])


def _list_pytrees(parameters: ParameterSpec, params: Params | Iterable[Params]) -> list[Params]:
    if isinstance(params, Mapping) or not isinstance(params, Iterable):
        return [params]
    if isinstance(params, list | tuple) or is_fitted_leaf(params):
        try:
            parameters.select_fitted(params)
        except TypeError, ValueError:
            return list(params)
        return [params]
    # A generator may yield one array again and again, edited in place.
    return list(map(copy_numpy_leaves, params))


def _validate_distinct_rows(traced: TracedProblem, rows: list[Params]) -> None:
    """A loop that edits in place appends one object every time. A leaf that stays at init may."""
    if len(rows) < 2:
        return
    is_same_container = isinstance(rows[0], dict | list | np.ndarray) and all(
        r is rows[0] for r in rows
    )
    leaves = zip(jax.tree.leaves(traced.parameters.init), *map(jax.tree.leaves, rows), strict=False)
    if is_same_container or any(
        isinstance(first, np.ndarray)
        and all(isinstance(a, np.ndarray) and a.ctypes.data == first.ctypes.data for a in others)
        and not np.array_equal(first.astype(start.dtype), start)
        for start, first, *others in leaves
        if is_fitted_leaf(start)
    ):
        raise ValueError(
            "every row of params is the same array or container, so all hold the last step's "
            "values. That happens when a loop edits in place, as w -= step does. Append a copy at "
            "each step: history.append(copy.deepcopy(params))."
        )
