"""Each lesson runs with its own assertions, and its notebook matches its script."""

import runpy

import jupytext
import matplotlib.pyplot as plt
import pytest

from tests.course.lessons import LESSON_DIRECTORY, LESSONS, parametrize_lessons


def test_lessons_are_collected():
    assert len(LESSONS) >= 10


@parametrize_lessons
@pytest.mark.sampled(3)
def test_lesson_runs_and_draws_figures(lesson, capsys, monkeypatch):
    rendered_figures = []

    def render_figure():
        plt.gcf().canvas.draw()
        rendered_figures.append(plt.gcf())
        plt.close("all")

    monkeypatch.setattr(plt, "show", render_figure)
    runpy.run_path(str(lesson))
    assert rendered_figures
    assert all(figure.axes for figure in rendered_figures)
    assert capsys.readouterr().out.count("not tried yet") == 2


@parametrize_lessons
def test_notebook_matches_script(lesson):
    script_cells, notebook_cells = (
        [(cell.cell_type, cell.source) for cell in jupytext.read(path).cells]
        for path in (lesson, LESSON_DIRECTORY / "notebooks" / f"{lesson.stem}.ipynb")
    )
    assert script_cells == notebook_cells, "run: python docs/generate.py"
