"""Coordinates that remove the offsets and correlations of a model's features.

On features such as timestamps, a kinked objective's valley is too narrow for a gradient or a
sampled direction to find. So the general solvers and the convergence check both work in these.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradfit._exceptions import UnsupportedStructureError
from gradfit._linalg import preconditioning
from gradfit._linalg.design import Block, Design
from gradfit._linalg.least_squares import Refinement, minimize_squares
from gradfit._sharding import is_resident
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import build_stacked_design, find_intercepts, linearize_model
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit._tracing.flat_objective import FlatObjective

MAX_PRECONDITIONED_PARAMETERS = 400
MAX_RAW_CONDITION_NUMBER = 30
"""Below this, and as far from centred, the user's own coordinates are good enough."""
MAX_RAW_JACOBIAN_CONDITION_NUMBER = 1e3
"""A nonlinear model's Jacobian changes along a long step, so it is used only where it must be."""
MAX_JACOBIAN_VALUES = 2**24


class Preconditioner(NamedTuple):
    """The parameters are `basis @ coordinates`. Each coordinate moves the predictions by about 1.

    With a penalty or bounds they are only centred and scaled, so each slope keeps its coordinate.
    """

    basis: np.ndarray
    inverse: np.ndarray

    @property
    def cancellation(self) -> float:
        """The factor by which the user's parameters amplify the rounding error of a step."""
        return float(np.max(np.abs(self.inverse) @ np.abs(self.basis)))


@dataclass(frozen=True, eq=False)
class PreconditionedObjective(FlatObjective):
    objective: FlatObjective
    basis: np.ndarray

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.objective.value_and_grad(self.basis @ params)
        return value, gradient @ self.basis

    def hessian_vector_product(self, params: np.ndarray, vector: np.ndarray) -> np.ndarray:
        product = self.objective.hessian_vector_product(self.basis @ params, self.basis @ vector)
        return product @ self.basis


def find_preconditioner(traced: TracedProblem, params: np.ndarray) -> Preconditioner | None:
    """Return None where none is needed. That of a nonlinear model holds near `params`."""
    if traced.layout.size > MAX_PRECONDITIONED_PARAMETERS or is_resident(traced.data):
        return None
    if not traced.problem._has_rows:
        return None
    if structure.is_linear_model(traced):
        return _get_linear_preconditioner(traced)
    size = traced.layout.size
    if structure.is_locally_regular(traced) or size * traced.target_count > MAX_JACOBIAN_VALUES:
        return None  # a smooth objective's Hessian does the same job
    _, jacobian = linearize_model(
        traced.get_objective().model, traced.layout, params, traced.data.x
    )
    if not (np.isfinite(jacobian).all() and jacobian.any()):
        return None
    intercepts = find_intercepts(
        jacobian.T[:, None], traced.layout, structure.find_restricted(traced)
    )
    order = np.append(intercepts, np.setdiff1d(np.arange(size), intercepts))
    ones, features = np.hsplit(jacobian[order].T, [len(intercepts)])
    rows = Block(ones, features, np.zeros((len(ones), 1)), None)
    design = Design(rows, np.zeros(features.shape[1]), 1, 0, order, traced.input_epsilons.max())
    return _build_preconditioner(traced, design, MAX_RAW_JACOBIAN_CONDITION_NUMBER)


@cache_on_problem
def _get_linear_preconditioner(traced: TracedProblem) -> Preconditioner | None:
    try:
        design = build_stacked_design(traced)
    except UnsupportedStructureError:
        return None
    return _build_preconditioner(traced, design, MAX_RAW_CONDITION_NUMBER)


def _build_preconditioner(
    traced: TracedProblem, design: Design, max_condition_number: float
) -> Preconditioner | None:
    transform = preconditioning.compute_scaling(design)
    shift, scales = transform.shift, transform.matrix
    assert shift is not None
    assert scales is not None
    transform = replace(transform, inverse_matrix=1 / scales)  # a constant column may move too
    condition_number = np.max(np.abs(shift) / scales[len(shift) :], initial=0)
    if traced.widest_traces.penalty is None and not traced.has_bounds:
        quadratic = minimize_squares(design, Refinement.NEVER)
        if not quadratic.factors.dependent_columns:
            transform = preconditioning.compute_whitening(design, quadratic)
            condition_number = max(condition_number, quadratic.factors.condition_number)
    if condition_number < max_condition_number:
        return None
    identity, order = np.eye(traced.layout.size), design.order.argsort()
    return Preconditioner(
        transform.inverse_transform(identity).T[:, order], transform.transform(identity).T[order]
    )
