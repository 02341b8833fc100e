"""What to know about an optimum. `solve` and `explain` say it in the same words."""

import numpy as np

from gradfit._formatting import format_list, format_number
from gradfit._solvers import structure
from gradfit._solvers.convergence import describe_local_shape
from gradfit._solvers.neighborhood import find_step_parameters
from gradfit._solvers.result import SolverResult
from gradfit._traced_problem import TracedProblem


def describe_bounds_reached(traced: TracedProblem, params: np.ndarray) -> str | None:
    parameters = traced.parameters
    phrases = [
        f"{parameters.get_name(index)} is at its {side} bound of {format_number(params[index])}"
        for index, side in parameters.find_bounds_reached(params).items()
    ]
    if not phrases:
        return None
    return (
        f"This is the optimum within the bounds: {format_list(phrases, 6)}. "
        "Wider bounds may give a lower loss."
    )


def describe_flatness(traced: TracedProblem, result: SolverResult) -> str | None:
    """Name the parameters of a converged result that could have other values at no cost."""
    if names := traced.parameters.list_names(find_step_parameters(traced, result.params)):
        return (
            f"The optimum is not unique: the gradient for {format_list(names, 6)} is zero "
            "everywhere, and the loss is the same up to the next jump."
        )
    if result.is_centered is not None and (
        result.is_flat is None or not result.is_flat[~result.is_centered].any()
    ):
        leaves = [
            name for name, part in traced.layout.slices.items() if result.is_centered[part].any()
        ]
        return (
            "The optimum is not unique: adding one number to every output's logit changes nothing. "
            f"In this one, the {' and each '.join(leaves)} sum{'s' * (len(leaves) == 1)} to 0 over "
            "the outputs."
        )
    is_flat = result.is_flat
    if is_flat is None:
        if result.is_isolated or result.singular_warning or structure.has_known_kink(traced):
            return None
        is_flat = describe_local_shape(traced, result.params, result.loss).is_flat
    if not (names := traced.parameters.list_names(is_flat)):
        return None
    if len(names) == 1:
        cause = f"{names[0]} has no effect on the loss here, so its value depends on the start"
    else:
        cause = (
            f"the loss is flat in a direction made up of {format_list(names, 6)}, so those values "
            "depend on the start"
        )
    return f"The optimum is not unique: {cause}. Drop a redundant parameter, or pass it in fixed."
