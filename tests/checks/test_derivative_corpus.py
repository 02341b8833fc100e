"""The checkers on every case of the model-labelled derivative corpus."""

import pytest

import gradfit as gf
from tests.derivative_corpus import CASES


def check_case(case):
    fn, derivative, args, kwargs = case.build()
    check = gf.check_gradient if case.kind == "gradient" else gf.check_loss_derivatives
    return check(fn, derivative, *args, **kwargs)


def is_located(case, check):
    locations = {f"{name}:{line}" for name, line in case.lines}
    return bool(check.mistakes) and all(m.location in locations for m in check.mistakes)


@pytest.mark.parametrize("case", [case for case in CASES if not case.lines], ids=lambda c: c.name)
@pytest.mark.sampled(40)
def test_verdict_matches_label(case):
    check = check_case(case)
    assert check.ok == case.is_right, check


@pytest.mark.slow
def test_slips_in_jax_functions_are_caught_and_nine_in_ten_located():
    results = [(case, check_case(case)) for case in CASES if case.lines]
    assert [case.name for case, check in results if len(check.mistakes) != 1] == []
    assert sum(is_located(*result) for result in results) >= 0.9 * len(results)
