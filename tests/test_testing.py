"""The assertions in `gradfit.testing`."""

from pathlib import Path

import pytest

import gradfit as gf
from tests.helpers import normalize_whitespace


@pytest.mark.parametrize(
    ("assertion", "arguments", "message"),
    [
        (gf.testing.assert_gradient, (lambda w: w**2, lambda w: -2 * w, 1.0), "sign flipped"),
        (gf.testing.assert_loss, (lambda p, y: p - y,), "no lower bound"),
    ],
    ids=["assert_gradient", "assert_loss"],
)
def test_failure_shows_report_without_library_frames(assertion, arguments, message):
    with pytest.raises(AssertionError) as error:
        assertion(*arguments)
    assert message in normalize_whitespace(error.value)
    # pytest applies this filter, which honors `__tracebackhide__`, when it prints a failure.
    visible_frames = error.traceback.filter(error)
    assert [Path(frame.path) for frame in visible_frames] == [Path(__file__)]
