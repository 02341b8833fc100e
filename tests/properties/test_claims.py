"""Evaluation never contradicts a property that gradfit claims or relies on."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradfit as gf
from tests.properties import evaluation
from tests.properties.generators import (
    CASES,
    GROUP_SIZE,
    NORMAL_EQUATION,
    Case,
    compute_mean_square,
    sample_scales,
    sample_structures,
)
from tests.properties.sampling import OFFSET_SCALE, SCALES, Scale, create_rng

# With y near 1000, rounding hides the smallest second differences of a loss.
LOSS_CASES = sample_scales(
    [
        case
        for case in CASES
        if case.structure.loss is not compute_mean_square and case.scale is not OFFSET_SCALE
    ],
    3,
)
WEIGHTED_CASES = sample_scales(CASES, 4)
WEIGHTED_SOLVE_CASES = [case for case in sample_structures(WEIGHTED_CASES) if case.structure.method]


def generate_weights(case: Case) -> np.ndarray:
    """Return integer weights for a subset of the rows, of which 8 are zero.

    Their mean is 2.5, so that a sum differs from a mean. They add up to `case.row_count`, so that
    the repeated rows reuse the compiled objective.
    """
    rng = create_rng("weights", str(case))
    positive_count = case.row_count * 2 // 5 - 8
    probabilities = rng.dirichlet(np.ones(positive_count))
    positive = 1 + rng.multinomial(case.row_count - positive_count, probabilities)
    return rng.permutation(np.pad(positive, (0, 8)))


def create_grouped_problem(scale: Scale, *, is_weighted: bool) -> gf.Problem:
    """Create a loss that couples the rows of each of 500 groups, with the group ids in y.

    It accepts any subset of the rows, and a small sample rarely holds two rows of one group.
    """
    group_count = 500
    group_ids = np.repeat(np.arange(group_count), GROUP_SIZE)
    x, noise = create_rng("groups").normal(size=(2, len(group_ids)))

    def compute_loss(predictions: jax.Array, targets: dict[str, jax.Array]) -> jax.Array:
        residuals, ids = predictions - targets["value"], targets["group"].astype(int)
        sums = jax.ops.segment_sum(residuals, ids, group_count)
        counts = jax.ops.segment_sum(jnp.ones_like(residuals), ids, group_count)
        return (residuals - 0.9 * sums[ids] / counts[ids]) ** 2

    return gf.Problem(
        x,
        {"value": scale.unit * (2 * x + noise) + scale.offset, "group": group_ids},
        model=lambda params, x: params["intercept"] + params["slope"] * x,
        init={"intercept": 0.0, "slope": 0.0},
        loss=compute_loss,
        weights=np.ones(len(x)) if is_weighted else None,
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_normal_equation_accepts_only_quadratic_objectives(case: Case) -> None:
    problem = case.create_problem()
    try:
        with warnings.catch_warnings(action="ignore", category=gf.SingularWarning):
            result = gf.normal_equation(problem)
    except ValueError:
        if case.structure.method == NORMAL_EQUATION:
            raise
        return

    evaluation.assert_objective_value(case, result.params, result.loss)
    violation = evaluation.find_quadratic_violation(case, evaluation.flatten_params(result.params))
    assert violation is None, violation
    assert case.structure.is_quadratic


@pytest.mark.parametrize("case", WEIGHTED_CASES, ids=str)
@pytest.mark.sampled(2)
def test_integer_weights_equal_repeated_rows(case: Case) -> None:
    weights = generate_weights(case)
    rows = np.arange(len(weights))
    repeated = case.data.take_rows(np.repeat(rows, weights))
    try:
        problem = case.create_problem(case.data.take_rows(rows), weights)
        result = None
        # A refusal may come as late as the result, so a problem that allows one is solved.
        if case in WEIGHTED_SOLVE_CASES or not case.structure.supports_weights:
            with warnings.catch_warnings(action="ignore", category=gf.ConvergenceWarning):
                result = gf.solve(problem)
    except ValueError as error:
        if case.structure.supports_weights or "weight" not in str(error):
            raise
        return

    init = case.create_init()
    start = evaluation.flatten_params(init)
    step = case.scale.unit * create_rng("step", str(case)).normal(0, 2, start.size)
    for point in [start, start + step]:
        params = evaluation.unflatten_params(point, init)
        evaluation.assert_objective_value(case, params, float(problem.objective(params)), repeated)
    if result is not None:
        evaluation.assert_objective_value(case, result.params, result.loss, repeated)
    if case in WEIGHTED_SOLVE_CASES:
        design = case.structure.model.create_design(repeated.x)
        optimum = case.structure.solve_reference(design, repeated)
        expected = float(evaluation.evaluate_objective(case, optimum, repeated))
        assert result.status == "converged"
        assert result.loss == pytest.approx(expected, rel=evaluation.CONVERGENCE_TOLERANCE, abs=0)


@pytest.mark.parametrize("scale", SCALES, ids=lambda scale: scale.name)
def test_weights_are_refused_for_group_means(scale: Scale) -> None:
    with pytest.raises(ValueError, match="weight"):
        gf.solve(create_grouped_problem(scale, is_weighted=True))


@pytest.mark.parametrize("scale", SCALES, ids=lambda scale: scale.name)
def test_minibatches_are_refused_for_group_means(scale: Scale) -> None:
    problem = create_grouped_problem(scale, is_weighted=False)

    with pytest.raises(ValueError, match="batch"):
        gf.fit(problem, gf.sgd(0.01), steps=10, batch_size=40)


@pytest.mark.parametrize("case", LOSS_CASES, ids=str)
@pytest.mark.sampled(3)
def test_check_loss_claims_are_not_refuted(case: Case) -> None:
    data = case.data
    predictions = data.y + data.unit * create_rng("predictions").normal(size=case.row_count)

    check = gf.check_loss(lambda p, y: case.structure.loss(p, y, data), predictions, data.y)

    refutations = {
        "convex=True": check.convex is True and evaluation.refutes_convexity(case),
        "symmetric=True": check.symmetric is True and evaluation.refutes_symmetry(case),
        "kinked=False": check.kinked is False and evaluation.refutes_smoothness(case),
        f"reduction={check.reduction}": check.reduction is not None
        and (
            evaluation.refutes_separability(case)
            or not np.isclose(
                evaluation.compute_duplication_ratio(case), {"mean": 1, "sum": 2}[check.reduction]
            )
        ),
    }
    assert [claim for claim, is_refuted in refutations.items() if is_refuted] == []


def test_check_loss_does_not_call_gaussian_likelihood_convex() -> None:
    def compute_likelihood_loss(predictions: dict[str, jax.Array], targets: jax.Array) -> jax.Array:
        residuals = (predictions["mean"] - targets) * jnp.exp(-predictions["log_scale"])
        return predictions["log_scale"] + residuals**2 / 2

    # Along this segment the loss at the midpoint exceeds the mean of the losses at the ends.
    segment = {"mean": np.array([0.5, 1.0, 1.5]), "log_scale": np.array([-0.5, 0.0, 0.5])}
    start, midpoint, end = compute_likelihood_loss(segment, 0.0)
    assert midpoint > (start + end) / 2
    mean, log_scale, targets = create_rng("likelihood").uniform(0, 1, (3, 20))

    check = gf.check_loss(compute_likelihood_loss, {"mean": mean, "log_scale": log_scale}, targets)

    assert check.convex is not True
