"""The Hessian's extreme eigenvalues, and the learning rates that they allow."""

from dataclasses import dataclass

import numpy as np

from gradfit._descent.spectrum import compute_spectrum
from gradfit._formatting import format_count
from gradfit._pytree import Params, convert_params
from gradfit._reports import Printable, Report, Table
from gradfit._scope import open_call_scope
from gradfit._solvers.restarts import find_minimum
from gradfit._solvers.solve import build_convergence_warning
from gradfit._traced_problem import trace_problem
from gradfit._validation.arguments import validate_boolean
from gradfit.problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Curvature(Printable):
    """The Hessian of the objective at one point."""

    eigenvalues: np.ndarray
    """Ascending. Beyond 300 parameters, unless it is least squares, these are Lanczos estimates."""
    condition_number: float
    """The largest eigenvalue over the smallest. Infinite if that is zero or negative."""
    max_learning_rate: float
    """2 / largest. Above it, plain descent diverges along that eigenvector."""
    best_learning_rate: float
    """2 / (largest + smallest positive), at which the errors along both shrink equally fast."""
    where: str
    notes: tuple[str, ...]

    def _build_report(self) -> Report:
        rows = [
            ["smallest eigenvalue", self.eigenvalues[0]],
            ["largest eigenvalue", self.eigenvalues[-1]],
            ["condition number of the Hessian", self.condition_number],
            ["largest stable rate for plain descent", self.max_learning_rate],
            ["best rate for plain descent", self.best_learning_rate],
        ]
        return Report(f"Curvature {self.where}", [Table(["", "value"], rows), *self.notes])


@open_call_scope
def curvature(
    problem: Problem, params: Params | None = None, *, standardize: bool = False
) -> Curvature:
    """Compute the Hessian's eigenvalues λ. Plain descent multiplies each error by 1 − ηλ per step.

    Args:
        problem: The objective.
        params: Where to look. The default is the optimum.
        standardize: Use the coordinates of `fit(..., standardize=True)`.

    Returns:
        The eigenvalues, their condition number, and the rates that follow from them.

    >>> import gradfit as gf
    >>> gf.curvature(gf.Problem(*gf.datasets.line())).eigenvalues.round(3).tolist()
    [0.507, 6568.493]
    """
    traced, standardize, notes = (
        trace_problem(problem),
        validate_boolean(standardize, "standardize"),
        [],
    )
    if params is None:
        result = find_minimum(traced)
        vector, where = result.params, "at the optimum"
        if not result.is_converged:
            where, notes = (
                "at the lowest point found",
                [build_convergence_warning(traced, result).message],
            )
    else:
        fitted = convert_params(traced.parameters.select_fitted(params), float, "params")
        vector, where = traced.layout.flatten(fitted), "at the given parameters"
    spectrum = compute_spectrum(traced, standardize, vector.astype(float))
    values, largest = spectrum.values, spectrum.largest
    if not np.isfinite(values).all():
        raise ValueError(
            f"the Hessian is NaN or infinite {where}, as that of a root or a norm is at 0. "
            "Pass other params, or run check_loss on the loss."
        )
    if not values.any():
        notes.append("There is no curvature here: the objective is flat, or linear between kinks.")
    elif values[0] < 0:
        notes.append("An eigenvalue is negative, so this point is not a minimum.")
    elif flat_count := int(np.sum(values == 0)) * spectrum.is_complete:
        notes.append(f"The objective is flat in {format_count(flat_count, 'direction')}.")
    if spectrum.is_complete and (held_count := len(vector) - len(values)):
        notes.append(f"This leaves out {format_count(held_count, 'parameter')} that bounds hold.")
    if not spectrum.is_complete:
        notes.append(
            f"These are estimates from {len(values)} Hessian-vector products. The largest is "
            "accurate, but the smallest may be too high, and the condition number too low."
        )
    return Curvature(
        values,
        largest / float(values[0]) if values[0] > 0 else np.inf,
        2 / largest if largest > 0 else np.inf,
        2 / (largest + spectrum.smallest_positive) if largest > 0 else np.inf,
        where + ", standardized" * standardize,
        tuple(notes),
    )
