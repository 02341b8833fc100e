"""The solvers for a linear model with a separable loss, and at most an elastic net."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from gradfit._bounds import Bounds
from gradfit._solvers import interior_point, structure
from gradfit._solvers.lbfgs import minimize_lbfgs
from gradfit._solvers.linear_objective import LinearObjective, has_sparse_curvature
from gradfit._solvers.linear_problem import (
    MAX_WHITENED_PARAMETERS,
    LinearProblem,
    prepare_linear_problem,
)
from gradfit._solvers.newton import minimize_newton
from gradfit._solvers.result import Iterate, SolverResult
from gradfit._solvers.working_set import minimize_on_working_set
from gradfit._threads import limit_blas_threads_for
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import ElasticNet

MAX_LASSO_HESSIAN_SIZE = 6000
"""A lasso solves with only the part of the Hessian that belongs to its non-zero parameters."""
MAX_NEWTON_STEPS = 2000
SAMPLE_TOLERANCE = 1e-6
"""A sample's optimum is only a start, so this relative excess over it is close enough."""


class _LinearSolver(ABC):
    def supports_problem(self, traced: TracedProblem) -> bool:
        linear = prepare_linear_problem(traced)
        return linear is not None and self._supports(traced, linear)

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        linear = prepare_linear_problem(traced)
        assert linear is not None
        with limit_blas_threads_for(len(traced.data.x), traced.layout.size):
            return linear.convert_result(self._minimize(traced, linear, start))

    @abstractmethod
    def _supports(self, traced: TracedProblem, linear: LinearProblem) -> bool: ...

    @abstractmethod
    def _minimize(
        self, traced: TracedProblem, linear: LinearProblem, start: np.ndarray
    ) -> SolverResult:
        """Return a result in the coordinates of `linear`."""


class InteriorPointSolver(_LinearSolver):
    """Requires a convex, piecewise-linear loss."""

    def _supports(self, traced: TracedProblem, linear: LinearProblem) -> bool:
        return traced.layout.size <= MAX_WHITENED_PARAMETERS and structure.has_hinge_loss(traced)

    def _minimize(
        self, traced: TracedProblem, linear: LinearProblem, start: np.ndarray
    ) -> SolverResult:
        breakpoints, left_slopes, jumps, *_, origin_value = structure.expand_loss_pieces(traced)
        result = _minimize_hinges(linear, linear.penalty, left_slopes[0], breakpoints, jumps)
        origin = structure.get_prediction_origin(traced).ravel()
        constant = origin_value - np.vdot(jumps, np.maximum(origin - breakpoints, 0))

        def evaluate_form(params: np.ndarray) -> Iterate:
            predictions = params @ linear.matrix + linear.design.offsets
            distances = predictions - breakpoints
            active_jumps = jumps * (distances > 0)
            loss = left_slopes[0] @ (predictions - origin) + np.vdot(active_jumps, distances)
            gradient = linear.matrix @ (left_slopes[0] + active_jumps.sum(axis=0))
            penalty, penalty_gradient = linear.penalty.value_and_grad(params)
            return Iterate(params, float(constant + loss + penalty), gradient + penalty_gradient)

        # The convergence check compares the value that the form predicts with the real one.
        last, earlier = evaluate_form(result.params), result.iterates[:-1]
        iterates = (*(evaluate_form(iterate.params) for iterate in earlier), last)
        return replace(result, loss=last.loss, iterates=iterates)


class WorkingSetSolver(_LinearSolver):
    """Requires a convex loss and a lasso, on very many columns."""

    def _supports(self, traced: TracedProblem, linear: LinearProblem) -> bool:
        return (
            traced.layout.size > MAX_WHITENED_PARAMETERS
            and bool(linear.penalty.l1.any())
            and structure.is_convex(traced)
            and not structure.has_hinge_loss(traced)
        )

    def _minimize(
        self, traced: TracedProblem, linear: LinearProblem, start: np.ndarray
    ) -> SolverResult:
        def minimize_subset(
            subset: np.ndarray, penalty: ElasticNet, start: np.ndarray
        ) -> SolverResult:
            matrix, offsets = linear.matrix[subset], linear.design.offsets
            loss = LinearObjective.from_matrix(matrix, offsets, linear.loss.loss)
            return _run_newton(
                linear,
                loss,
                penalty,
                start,
                True,
                bounds=linear.bounds and linear.bounds.select(subset),
            )

        return minimize_on_working_set(
            linear.loss,
            linear.penalty,
            minimize_subset,
            MAX_LASSO_HESSIAN_SIZE,
            linear.bounds,
            None
            if np.array_equal(start, traced.initial_params)
            else linear.transform.transform(start),
        )


class LinearNewtonSolver(_LinearSolver):
    """Requires a Hessian that fits in memory."""

    def _supports(self, traced: TracedProblem, linear: LinearProblem) -> bool:
        is_whitened = traced.layout.size <= MAX_WHITENED_PARAMETERS
        return _fits_hessian(traced, linear) and not (
            is_whitened and structure.has_hinge_loss(traced)
        )

    def _minimize(
        self, traced: TracedProblem, linear: LinearProblem, start: np.ndarray
    ) -> SolverResult:
        is_convex = structure.is_convex(traced)
        starts = [linear.transform.transform(start)]
        is_default = np.array_equal(start, traced.initial_params)
        if len(linear.guesses) and (is_default or (is_convex and not _is_warm(linear, starts[0]))):
            starts = _choose_starts(traced, linear, starts[0], is_convex)
        results = [_run_newton(linear, linear.loss, linear.penalty, s, is_convex) for s in starts]
        best = min(results, key=lambda result: result.loss)
        return best if structure.is_locally_regular(traced) else replace(best, excess_bound=np.inf)


class LinearLBFGSSolver(_LinearSolver):
    """For more parameters than Newton's method can take."""

    def _supports(self, traced: TracedProblem, linear: LinearProblem) -> bool:
        return not _fits_hessian(traced, linear)

    def _minimize(
        self, traced: TracedProblem, linear: LinearProblem, start: np.ndarray
    ) -> SolverResult:
        objective, scale = linear.penalty.add_ridge_to(linear.loss), linear.prediction_scale
        start = linear.transform.transform(start)
        return minimize_lbfgs(
            objective, linear.penalty.l1, start, np.full(len(start), scale), 10_000, linear.bounds
        )


def _fits_hessian(traced: TracedProblem, linear: LinearProblem) -> bool:
    has_lasso = linear.penalty.l1.any()
    return traced.layout.size <= (MAX_LASSO_HESSIAN_SIZE if has_lasso else MAX_WHITENED_PARAMETERS)


def _is_warm(linear: LinearProblem, start: np.ndarray) -> bool:
    """Return whether Newton's method can continue from this result of a similar problem."""
    terms = linear.loss.compute_terms(start)
    return bool(np.isfinite(terms.value)) and not has_sparse_curvature(terms.curvatures, len(start))


def _choose_starts(
    traced: TracedProblem, linear: LinearProblem, init: np.ndarray, is_convex: bool
) -> list[np.ndarray]:
    """Return the best least-squares guess, and also `init` if there may be several minima."""
    loss = linear.sample_loss or linear.loss
    values = [loss.value(guess) for guess in linear.guesses] if len(linear.guesses) > 1 else [0]
    index = int(np.argmin(np.nan_to_num(values, nan=np.inf)))
    starts = [linear.guesses[index]]
    if not np.isfinite(loss.value(starts[0])):
        return [init]
    curvatures = loss.compute_terms(starts[0]).curvatures
    if not is_convex and not (
        structure.is_locally_regular(traced)
        and min(curvatures.min(), loss.compute_terms(init).curvatures.min()) >= 0
    ):
        starts.insert(0, init)

    if (
        index == 0
        and not linear.is_evaluated_in_place
        and has_sparse_curvature(curvatures, len(init))
    ):
        # Newton's method would take a step for each row that it crosses. The median fit is close.
        median = _fit_median(traced, linear)
        starts[-1] = min(median, starts[-1], key=lambda u: loss.value(u) + linear.penalty.value(u))
    elif linear.sample_loss is not None:
        # The long early steps are cheap on a sample. It may be separable where the whole is not.
        results = [
            _run_newton(linear, loss, linear.penalty, s, is_convex, SAMPLE_TOLERANCE)
            for s in starts
        ]
        best = min(results, key=lambda result: result.loss)
        distance = np.linalg.norm(best.params - starts[-1])
        if not best.is_unbounded and distance < 30 * max(linear.prediction_scale, 1):
            return [best.params]
    return starts


def _run_newton(
    linear: LinearProblem,
    loss: LinearObjective,
    penalty: ElasticNet,
    start: np.ndarray,
    is_convex: bool,
    tolerance: float = 0.0,
    bounds: Bounds | None = None,
) -> SolverResult:
    return minimize_newton(
        penalty.add_ridge_to(loss),
        penalty.l1,
        start,
        np.ones(len(start)),
        radius=100 * max(linear.prediction_scale, 1, float(np.linalg.norm(start))),
        max_steps=MAX_NEWTON_STEPS,
        is_convex=is_convex,
        tolerance=tolerance,
        bounds=bounds or linear.bounds,
    )


def _fit_median(traced: TracedProblem, linear: LinearProblem) -> np.ndarray:
    y, weights = structure.get_prediction_origin(traced).ravel(), linear.design.rows.weights
    weights = np.ones(len(y)) if weights is None else weights
    no_penalty = ElasticNet(0 * linear.penalty.l1, 0 * linear.penalty.l2)
    return _minimize_hinges(linear, no_penalty, -weights, y[None], 2 * weights[None]).params


def _minimize_hinges(
    linear: LinearProblem,
    penalty: ElasticNet,
    first_slopes: np.ndarray,
    breakpoints: np.ndarray,
    jumps: np.ndarray,
) -> SolverResult:
    """Make one hinge for each jump. A prediction's first hinge also carries its first slope."""
    has_jump = jumps > 0
    ranks, elements = np.nonzero(has_jump)
    heights, is_first = jumps[ranks, elements], has_jump.cumsum(axis=0)[ranks, elements] == 1
    is_one_to_one, is_linear = len(jumps) == 1 and has_jump.all(), ~has_jump.any(axis=0)
    hinges = interior_point.Hinges(
        (linear.matrix if is_one_to_one else linear.matrix[:, elements]) * heights,
        (breakpoints - linear.design.offsets)[ranks, elements] * heights,
        np.where(is_first, -first_slopes[elements] / heights, 0),
        linear.matrix[:, is_linear] @ first_slopes[is_linear],
        penalty.l2,
    )
    return interior_point.minimize_hinges(hinges, penalty.l1, linear.guesses[0], linear.bounds)
