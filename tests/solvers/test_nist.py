"""Estimates and standard errors against NIST's certified values."""

from functools import cache

import numpy as np
import pytest

import gradfit as gf
from tests import nist

pytestmark = pytest.mark.skipif(not nist.DATA_DIRECTORY.exists(), reason=nist.SKIP_REASON)

# These fit exactly: their certified standard errors are zero, or reflect only rounding error.
EXACT_FIT_NAMES = ("Wampler1", "Wampler2", "Lanczos1")


@cache
def count_linear_digits(name):
    dataset = nist.load_linear_dataset(name)
    fit = gf.normal_equation(gf.Problem(dataset.x, dataset.y, **dataset.model_arguments))
    return nist.count_correct_digits(fit.history.vectors[-1], dataset.certified_params)


@pytest.mark.parametrize(
    ("category", "names", "expected_count"),
    [("linear", nist.LINEAR_NAMES, 11), ("nonlinear", nist.NONLINEAR_NAMES, 27)],
    ids=["linear", "nonlinear"],
)
def test_every_dataset_is_covered(category, names, expected_count):
    assert {path.stem for path in (nist.DATA_DIRECTORY / category).glob("*.dat")} == set(names)
    assert len(names) == expected_count


@pytest.mark.parametrize("name", nist.LINEAR_NAMES)
def test_linear_estimates_have_7_correct_digits(name):
    assert count_linear_digits(name) >= 7


def test_linear_estimates_average_at_least_12_5_correct_digits():
    digits = {name: count_linear_digits(name) for name in nist.LINEAR_NAMES}
    assert np.mean(list(digits.values())) >= 12.5, digits


@pytest.mark.parametrize("name", [n for n in nist.LINEAR_NAMES if n not in EXACT_FIT_NAMES])
def test_linear_standard_errors_have_6_correct_digits(name):
    dataset = nist.load_linear_dataset(name)
    fit = gf.solve(gf.Problem(dataset.x, dataset.y, **dataset.model_arguments))
    stderr = [record["stderr"] for record in gf.summary(fit).to_records()]
    assert nist.count_correct_digits(stderr, dataset.certified_stderr) > 6


@pytest.mark.parametrize("start_index", [0, 1], ids=["start1", "start2"])
@pytest.mark.parametrize("name", nist.NONLINEAR_NAMES)
@pytest.mark.sampled(3)
def test_nonlinear_estimates_have_8_correct_digits_and_standard_errors_6(name, start_index):
    dataset = nist.load_nonlinear_dataset(name)
    init = dataset.starts[start_index]
    fit = gf.solve(gf.Problem(dataset.x, dataset.y, model=dataset.model, init=init))
    assert fit.status == "converged"
    assert nist.count_correct_digits(fit.params, dataset.certified_params) > 8
    # Both starts reach the same optimum, so one summary per dataset suffices.
    if start_index == 1 and name not in EXACT_FIT_NAMES:
        assert nist.count_correct_digits(gf.summary(fit).stderr, dataset.certified_stderr) > 6
