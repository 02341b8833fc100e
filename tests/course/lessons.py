"""The paths of the lessons."""

from pathlib import Path

import pytest

LESSON_DIRECTORY = Path(__file__).parents[2] / "tutorials"
LESSONS = sorted(LESSON_DIRECTORY.glob("*.py"))
parametrize_lessons = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
