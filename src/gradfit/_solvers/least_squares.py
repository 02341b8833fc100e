"""The solver for a linear model with a squared error and at most a ridge penalty."""

from dataclasses import replace

import numpy as np

from gradfit._exceptions import SingularWarning, UnsupportedStructureError
from gradfit._formatting import format_count, format_list, get_function_name
from gradfit._linalg.gram import GramFactors
from gradfit._linalg.least_squares import FactoredQuadratic, minimize_squares
from gradfit._linalg.svd import WideFactors
from gradfit._solvers import structure
from gradfit._solvers.design_matrix import build_design
from gradfit._solvers.result import Method, SolverResult
from gradfit._traced_problem import TracedProblem, cache_on_problem, is_cached
from gradfit._tracing.analysis import FunctionProperties, analyze_jaxpr

MAX_FACTOR_BYTES = 10**9


class LeastSquaresSolver:
    def supports_problem(self, traced: TracedProblem) -> bool:
        return get_quadratic(traced) is not None

    def minimize(self, traced: TracedProblem, start: np.ndarray) -> SolverResult:
        quadratic = require_quadratic(traced)
        if isinstance(factors := quadratic.factors, GramFactors):
            method = Method.NORMAL_EQUATION
        elif isinstance(factors, WideFactors):
            method = Method.ROW_SVD
        else:
            method = Method.LEAST_NORM_QR if factors.dependent_columns else Method.QR
        warning = build_singular_warning(traced, quadratic, quadratic.estimate.shape[1])
        return SolverResult(
            quadratic.minimizer, quadratic.minimum, 0, (method,), singular_warning=warning
        )


def get_quadratic(traced: TracedProblem) -> FactoredQuadratic | None:
    """Return the factored objective, or None if the problem is not proved to be least squares."""
    result = _factorize_problem(traced)
    return result if isinstance(result, FactoredQuadratic) else None


def get_certified_quadratic(traced: TracedProblem) -> FactoredQuadratic | None:
    """Return it only if its error bound lets it stand in for the user's own objective."""
    quadratic = get_quadratic(traced)
    return quadratic if quadratic and isinstance(quadratic.factors, GramFactors) else None


def validate_data_if_needed(traced: TracedProblem) -> None:
    """Raise if the data have changed, unless certified factors have already replaced them."""
    if not (is_cached(_factorize_problem, traced) and get_certified_quadratic(traced)):
        traced.validate_data_unchanged()


def require_quadratic(traced: TracedProblem) -> FactoredQuadratic:
    traced.problem._require_rows("the normal equation needs")
    if isinstance(result := _factorize_problem(traced), FactoredQuadratic):
        return result
    raise UnsupportedStructureError(
        f"the normal equation solves linear least squares, but as far as its operations prove, "
        f"{result}. Use solve(problem), which finds the optimum of any problem."
    )


def build_singular_warning(
    traced: TracedProblem, quadratic: FactoredQuadratic, target_count: int
) -> SingularWarning | None:
    """Name the dependent columns of a design matrix that `target_count` outputs share."""
    problem, factors, order = traced.problem, quadratic.factors, quadratic.transform.order
    if not factors.dependent_columns or order is None:
        return None
    indices = np.sort(order[list(factors.dependent_columns)])
    parameters = tuple(traced.parameters.get_name(index * target_count) for index in indices)
    intercept_count = traced.layout.sizes[0] // target_count
    if problem._uses_linear_model and indices[0] >= intercept_count:
        columns, labels = np.unique(indices // intercept_count - 1), problem.feature_names
        names = [repr(labels[column]) if labels else str(column) for column in columns]
        subject = f"Column{'s' * (len(names) > 1)} {format_list(names)} of x"
    else:
        names = list(parameters)
        subject = f"The column{'s' * (len(names) > 1)} for {format_list(names)}"

    row_count = int(np.prod(structure.get_prediction_shape(traced) or ())) // target_count
    if row_count < len(order):
        cause = f"cannot be told apart with only {format_count(row_count, 'row')}"
        remedy = "Add rows, or a ridge penalty."
    elif len(names) == 1:
        cause, remedy = "is constant, to within rounding", "Drop it."
    else:
        cause = "are constant or depend on one another"
        remedy = "Drop the redundant ones, or add a ridge penalty."
    if problem.x.dtype == np.float32:
        remedy += " If only float32's rounding hides the difference, pass x as float64."
    return SingularWarning(
        f"{subject} {cause} (rank {factors.rank} of {len(order)}), so many parameters fit equally "
        f"well. The exact solvers return the slopes of least norm. {remedy}",
        rank=factors.rank,
        column_count=len(order),
        parameters=parameters,
    )


@cache_on_problem
def _factorize_problem(traced: TracedProblem) -> FactoredQuadratic | str:
    """Return the factored objective, or the reason to give the user for its absence."""
    problem = traced.problem
    if (squares := structure.get_squared_error(traced)) is None:
        operation = _format_operation(structure.analyze_loss(traced), max_degree=2)
        return f"the loss {get_function_name(problem.loss)} is not a squared error{operation}"
    if (penalty := structure.get_elastic_net(traced)) is None or penalty.l1.any():
        function = traced.widest_traces.penalty
        operation = _format_operation(analyze_jaxpr(function.program), 2) if function else ""
        return f"the penalty {get_function_name(problem.penalty)} is not a ridge{operation}"
    if not structure.is_linear_model(traced):
        operation = _format_operation(structure.analyze_model(traced), max_degree=1)
        name = get_function_name(problem.model)
        return f"the model {name} is not linear in its parameters{operation}"
    if traced.has_bounds:
        names = traced.parameters.list_names(traced.bounds.is_bounded)
        return f"this problem has bounds on {format_list(names, 6)}"
    try:
        design = build_design(traced, squares, penalty.l2)
    except UnsupportedStructureError as error:
        return str(error)
    column_count = len(design.order)
    row_count = design.row_count + (0 if design.is_wide_ridge else np.count_nonzero(design.ridge))
    if (size := 8 * column_count * min(column_count, row_count)) > MAX_FACTOR_BYTES:
        return f"with {column_count:,} columns its matrix would take {size / 1e9:,.1f} GB"
    return minimize_squares(replace(design, constant=design.constant + penalty.constant))


def _format_operation(properties: FunctionProperties, max_degree: int) -> str:
    operation = properties.first_nonpolynomial_operation
    if max_degree == 1:
        operation = properties.first_nonlinear_operation
    elif not (operation or properties.is_separable):
        return ": it is not proved to be a sum of one term for each element"
    return f": it uses {operation}" if operation else ""
