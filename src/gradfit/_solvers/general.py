"""The solvers that require no structure, or only a squared error. Each finds a local minimum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import get_epsilon, get_widest_float
from gradfit._pytree import FlatLayout
from gradfit._solvers import structure
from gradfit._solvers.bfgs import minimize_bfgs
from gradfit._solvers.faults import find_finite_start
from gradfit._solvers.lbfgs import minimize_lbfgs
from gradfit._solvers.neighborhood import find_lower_neighbor
from gradfit._solvers.newton import minimize_newton
from gradfit._solvers.objectives import (
    compute_parameter_scale,
    compute_prediction_scale,
    drop_penalty,
    get_autodiff_objective,
    get_objective,
    split_objective,
)
from gradfit._solvers.preconditioner import PreconditionedObjective, find_preconditioner
from gradfit._solvers.result import Iterate, Method, SolverResult
from gradfit._solvers.tolerance import EXCESS_TOLERANCE, compute_loss_scale
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import AutodiffObjective, FlatObjective, compute_jacobian
from gradfit.core.objective import Data, Objective

MAX_HESSIAN_SIZE = 400
MAX_JACOBIAN_VALUES = 2**26
MAX_NEWTON_STEPS = 3000
WORK_LIMIT = 2e10
"""About the multiplications that one solver may spend, if that allows it a hundred steps."""


@dataclass(frozen=True)
class LevenbergMarquardtSolver:
    """Requires a squared error. It cannot leave a saddle, and is slow if residuals are large."""

    max_steps: int = MAX_NEWTON_STEPS

    def supports_problem(self, traced: TracedProblem) -> bool:
        return (
            traced.layout.size <= MAX_HESSIAN_SIZE
            and traced.layout.size * traced.target_count <= MAX_JACOBIAN_VALUES
            and structure.get_elastic_net(traced) is not None
            and structure.get_squared_error(traced) is not None
        )

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        squares, penalty = structure.get_squared_error(traced), structure.get_elastic_net(traced)
        assert squares is not None
        assert penalty is not None
        loss = drop_penalty(get_autodiff_objective(traced))
        roots = (squares.weights**0.5).astype(get_widest_float())
        objective = penalty.add_ridge_to(_GaussNewtonObjective(loss, roots))
        start = find_finite_start(traced, start)
        scale, bounds = compute_parameter_scale(traced, start), traced.bounds_or_none
        result = _run_newton(
            traced.target_count, self.max_steps, objective, penalty.l1, start, scale, bounds=bounds
        )
        return replace(result, methods=(Method.LEVENBERG_MARQUARDT,))


@dataclass(frozen=True)
class NewtonSolver:
    """Requires a Hessian that fits in memory."""

    max_steps: int = MAX_NEWTON_STEPS

    def supports_problem(self, traced: TracedProblem) -> bool:
        return traced.layout.size <= MAX_HESSIAN_SIZE

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        minimize = partial(_run_newton, traced.target_count, self.max_steps)
        result = _run_preconditioned(minimize, traced, find_finite_start(traced, start))
        return replace(result, methods=(Method.DAMPED_NEWTON,))


@dataclass(frozen=True)
class BFGSSolver:
    """For kinks. On one the gradient may give no descent direction, so the start is perturbed."""

    perturbation: float
    max_steps: int = MAX_NEWTON_STEPS

    def supports_problem(self, traced: TracedProblem) -> bool:
        return traced.layout.size <= MAX_HESSIAN_SIZE

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        return _run_preconditioned(self._run_bfgs, traced, start)

    def _run_bfgs(
        self,
        objective: FlatObjective,
        l1: np.ndarray,
        start: np.ndarray,
        scale: np.ndarray,
        bounds: Bounds | None,
    ) -> SolverResult:
        noise = np.random.default_rng(0).standard_normal(len(start))
        start = start + self.perturbation * scale * noise
        return minimize_bfgs(
            objective, l1, start, scale, min(self.max_steps, 20 * len(start) + 500), bounds
        )


class LBFGSSolver:
    """For more parameters than a Hessian allows."""

    def supports_problem(self, traced: TracedProblem) -> bool:
        return traced.layout.size > MAX_HESSIAN_SIZE

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        start = find_finite_start(traced, start)
        max_steps = int(np.clip(WORK_LIMIT / (len(start) * traced.target_count), 500, 5000))
        scale = compute_parameter_scale(traced, start)
        return minimize_lbfgs(
            *split_objective(traced), start, scale, max_steps, traced.bounds_or_none
        )


class NeighborhoodSolver:
    """For jumps and concave kinks: move to a lower neighbour and descend, until there is none."""

    max_searches = 30
    required_failures = 3
    """The first of these searches is the one that the convergence check repeats."""

    def supports_problem(self, traced: TracedProblem) -> bool:
        return traced.layout.size <= MAX_HESSIAN_SIZE and not structure.is_locally_regular(traced)

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        objective, scale = get_objective(traced), compute_parameter_scale(traced, start)
        params, value, step_count, failure_count = start, objective.value(start), 0, 0
        iterates = [Iterate(start)]
        for _ in range(self.max_searches):
            threshold = value - EXCESS_TOLERANCE * compute_loss_scale(traced, params, value) / 10
            lower = find_lower_neighbor(
                objective,
                params,
                scale,
                threshold,
                traced.target_count,
                failure_count,
                traced.bounds,
            )
            if lower is None:
                if (failure_count := failure_count + 1) == self.required_failures:
                    break
                continue
            minimize = partial(minimize_bfgs, max_steps=10 * len(start) + 50)
            result = _run_preconditioned(minimize, traced, lower)
            params = min(result.params, lower, key=objective.value)
            value, failure_count = objective.value(params), 0
            step_count += 1
            iterates.append(Iterate(params))
        return SolverResult(
            params, value, step_count, (Method.NEIGHBORHOOD_SEARCH,), iterates=tuple(iterates)
        )


@dataclass(frozen=True, eq=False)
class _GaussNewtonObjective(FlatObjective):
    """A squared error whose `hessian` is 2JᵀWJ, without the term that the residuals multiply."""

    loss: AutodiffObjective
    weight_roots: np.ndarray

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        return self.loss.value_and_grad(params)

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.hessian(params) @ vector

    def hessian(self, params: np.ndarray) -> np.ndarray:
        (matrix,) = self._compiled(params.astype(self.loss.dtype), self.weight_roots)
        return np.asarray(matrix, float)

    @cached_property
    def _compiled(self) -> Callable[..., tuple[jax.Array]]:
        return self.loss.compile_derivative(_compute_gauss_newton_matrix)


def _compute_gauss_newton_matrix(
    layout: FlatLayout, function: Objective, data: Data, params: jax.Array, roots: jax.Array
) -> tuple[jax.Array]:
    def predict_weighted(params: jax.Array) -> jax.Array:
        return jnp.ravel(roots * jnp.asarray(function.model(layout.unflatten(params), data.x)))

    jacobian = compute_jacobian(predict_weighted, params)
    return (2 * jacobian @ jacobian.T,)


def _run_preconditioned(
    minimize: Callable[..., SolverResult],
    traced: TracedProblem,
    start: np.ndarray,
) -> SolverResult:
    """Call `minimize(objective, l1, start, scale, bounds=)`, in better coordinates if any exist."""
    (objective, l1), bounds = split_objective(traced), traced.bounds_or_none
    if (preconditioner := find_preconditioner(traced, start)) is None:
        return minimize(objective, l1, start, compute_parameter_scale(traced, start), bounds=bounds)
    basis, inverse = preconditioner
    result = minimize(
        PreconditionedObjective(objective, basis),
        l1 * basis.diagonal(),
        inverse @ start,
        compute_prediction_scale(traced, start),
        bounds=bounds and bounds.rescale(inverse.diagonal()),
    )
    return result.convert_coordinates(lambda u: u @ basis.T, lambda gradient: gradient @ inverse)


def _run_newton(
    target_count: int,
    max_steps: int,
    objective: FlatObjective,
    l1: np.ndarray,
    start: np.ndarray,
    scale: np.ndarray,
    bounds: Bounds | None,
) -> SolverResult:
    """Measure steps relative to the start. If that finds no minimum, measure them by `scale`."""
    size = len(start)
    max_steps = min(max_steps, int(max(WORK_LIMIT / (size**2 * (target_count + 300 * size)), 100)))
    best, step_scales = None, [np.where(start == 0, scale, np.abs(start)), scale]
    for step_scale in step_scales if max_steps >= 1000 else step_scales[:1]:
        result = minimize_newton(
            objective, l1, start, step_scale, radius=0.3, max_steps=max_steps, bounds=bounds
        )
        if (distant := _find_distant_minimum(objective, l1, result, bounds)) is not None:
            rest = _run_newton(target_count, max_steps, objective, l1, distant, scale, bounds)
            result = replace(
                rest,
                iterates=result.iterates + rest.iterates,
                step_count=result.step_count + rest.step_count + 1,
            )
        if result.is_unbounded and np.all(np.abs(result.params) < scale / 1e3):
            result = replace(result, recession=None)  # from beside zero, every step is long
        best = result if best is None or result.is_lower_than(best) else best
        if best.excess_bound <= get_epsilon() * abs(best.loss):
            break
    assert best is not None
    return replace(best, excess_bound=np.inf)  # a decrement bounds nothing for an arbitrary model


def _find_distant_minimum(
    objective: FlatObjective, l1: np.ndarray, result: SolverResult, bounds: Bounds | None
) -> np.ndarray | None:
    """Look far along a recession: a parameter that is far below its scale seems to run off too."""
    if result.recession is None:
        return None
    direction = result.recession.direction * result.recession.find_runaways(result.params)
    points = result.params + np.outer(10.0 ** np.arange(1, 40), direction)
    points = bounds.project(points) if bounds else points
    values = np.array([objective.value(point) + l1 @ np.abs(point) for point in points])
    index = int(np.argmin(np.where(np.isfinite(values), values, np.inf)))
    margin = EXCESS_TOLERANCE * abs(result.loss)
    rises_again = (values[index:][np.isfinite(values[index:])] > result.loss + margin).any()
    return points[index] if values[index] < result.loss - margin and rises_again else None
