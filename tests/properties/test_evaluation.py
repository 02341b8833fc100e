"""The counterexample searches find known violations, and report none for sound functions."""

import numpy as np
import pytest

from tests.properties import evaluation
from tests.properties.generators import Case, prepend_ones, select_cases
from tests.properties.reference_solvers import solve_least_squares
from tests.properties.sampling import OFFSET_SCALE

REFERENCE_CASES = select_cases(
    "squared_error.expanded",
    "piecewise_linear.where",
    "maximum",
    "coupling_penalty.ordered_slopes",
)

SEARCHES = {
    "convex": evaluation.refutes_convexity,
    "smooth": evaluation.refutes_smoothness,
    "symmetric": evaluation.refutes_symmetry,
    "separable": evaluation.refutes_separability,
}

# The properties that each loss lacks, model-labelled from its algebra.
MISSING_PROPERTIES = {
    "squared_error": set(),
    "smooth_loss": set(),
    "piecewise_linear.clip": {"smooth"},
    "piecewise_linear.relu": {"smooth", "symmetric"},
    "threshold.fixed_window": {"convex", "smooth"},
    "threshold.narrow_window": {"convex", "smooth"},
    "threshold.distant_window": {"convex", "smooth"},
    "threshold.truncated_square": {"convex", "smooth"},
    "sort.trimmed_mean": {"convex", "smooth", "separable"},
    "maximum": {"smooth", "separable"},
    "group_mean": {"separable"},
    "jump.fixed_charge_loss": {"convex", "smooth", "symmetric"},
    "control_flow.cond_loss": {"convex", "smooth", "separable"},
    "control_flow.piecewise_loss": {"symmetric"},
}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param(case, expected, id=str(case))
        for prefix, expected in MISSING_PROPERTIES.items()
        for case in select_cases(prefix)
        if case.scale is not OFFSET_SCALE
    ],
)
def test_searches_refute_exactly_the_missing_properties(case: Case, expected: set[str]) -> None:
    assert {name for name, refutes in SEARCHES.items() if refutes(case)} == expected


@pytest.mark.parametrize("case", REFERENCE_CASES, ids=str)
def test_local_search_distinguishes_optimum_from_perturbed_point(case: Case) -> None:
    optimum = case.structure.solve_reference(prepend_ones(case.data.x), case.data)
    perturbed = optimum + case.scale.unit * np.array([0, 0, 0.5, 0])

    assert evaluation.find_local_improvement(case, optimum) is None
    assert evaluation.find_local_improvement(case, perturbed) is not None


@pytest.mark.parametrize(
    "case", select_cases("threshold", "jump.count_penalty", "coupling_penalty"), ids=str
)
def test_quadratic_search_rejects_partly_quadratic_objective(case: Case) -> None:
    point = solve_least_squares(prepend_ones(case.data.x), case.data)

    assert evaluation.find_quadratic_violation(case, point) is not None
