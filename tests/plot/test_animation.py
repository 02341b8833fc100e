"""`plot.animate`."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import gradfit as gf
from tests.helpers import get_labeled_artists


@pytest.fixture
def long_fit(line_problem):
    """The slope converges within 15 steps, and the intercept takes tens of thousands."""
    return gf.fit(line_problem, gf.sgd(1e-4), steps=50_000)


def test_frames_cover_early_and_late_steps(long_fit):
    steps = gf.plot.animate(long_fit).steps
    assert len(steps) <= 60
    assert min(np.sum(steps < 15), np.sum(steps > 25_000)) >= 5


def test_gif_and_html_are_saved_without_ffmpeg(long_fit, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    animation = gf.plot.animate(long_fit, frames=6)
    assert len(animation.steps) > 1
    animation.save(tmp_path / "fit.gif")
    with Image.open(tmp_path / "fit.gif") as image:
        assert image.n_frames == len(animation.steps)
    line_x, line_y = get_labeled_artists(animation.figure.axes[0])["descent"].get_data()
    assert_allclose(line_y, long_fit.predict(line_x))
    animation.save(tmp_path / "fit.html")
    page = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert page.count("data:image/png") == len(animation.steps)
    assert "https:" not in page
    with pytest.raises(RuntimeError, match="needs ffmpeg"):
        animation.save(tmp_path / "fit.mp4")


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_mp4_is_saved_with_ffmpeg(regression_data, tmp_path):
    fit = gf.fit(gf.Problem(*regression_data), gf.sgd(0.01), steps=3)
    gf.plot.animate(fit).save(tmp_path / "fit.mp4")
    assert (tmp_path / "fit.mp4").read_bytes()[4:8] == b"ftyp"
