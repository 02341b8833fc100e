"""`explain` on every run of the model-labelled run corpus."""

import warnings

import pytest

import gradfit as gf
from tests.run_corpus import generate_cases

CASES = generate_cases()
OPTIMAL_CAUSES = ("converged", "not_unique")


def test_corpus_has_at_least_100_runs_that_require_advice():
    count = sum(c.cause not in OPTIMAL_CAUSES and c.optimal_loss is not None for c in CASES)
    assert count >= 100
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.sampled(13)
def test_first_finding_matches_label_and_advice_reaches_optimum(case):
    problem = case.build_problem()
    with warnings.catch_warnings(action="ignore"):
        fit = gf.fit(problem, case.optimizer, **case.options)
    explanation = gf.explain(fit)
    kinds = [finding.kind for finding in explanation.findings]
    assert ("converged" in kinds) == (case.cause in OPTIMAL_CAUSES)
    assert kinds[0] == case.cause
    if case.cause in OPTIMAL_CAUSES:
        assert explanation.advice is None
    elif case.optimal_loss is not None:
        assert explanation.advice is not None
        excess = gf.fit(problem, **explanation.advice).loss - case.optimal_loss
        assert excess <= 1e-6 * (fit.history.loss[0] - case.optimal_loss)
