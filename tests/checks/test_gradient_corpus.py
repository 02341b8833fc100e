"""`check_gradient` on every case of the model-labelled gradient corpus."""

import pytest

import gradfit as gf
from tests.gradient_corpus import generate_cases

CASES = generate_cases()


def test_corpus_has_at_least_200_correct_and_200_incorrect_cases():
    correct_count = sum(case.kind is None for case in CASES)
    assert min(correct_count, len(CASES) - correct_count) >= 200
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.sampled(13)
def test_reported_kind_matches_label(case):
    check = gf.check_gradient(case.fn, case.gradient, case.params, *case.args)
    assert check.ok == (case.kind is None), check
    if case.kind not in (None, "wrong"):  # For "wrong", a more specific kind is also correct.
        assert {mistake.kind for mistake in check.mistakes} == {case.kind}, check
