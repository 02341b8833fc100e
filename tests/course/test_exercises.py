"""`course.check` accepts the solutions, and rejects incorrect answers with a hint."""

import runpy

import jax
import jax.numpy as jnp
import pytest

from gradfit import course
from tests.course.lessons import LESSON_DIRECTORY, parametrize_lessons


def perturb_answer(answer):
    """Scale a value, or a function's result, by 1.05."""
    if callable(answer):
        return lambda *args: perturb_answer(answer(*args))
    return jax.tree.map(lambda leaf: 1.05 * leaf, answer)


@parametrize_lessons
def test_solutions_pass_and_perturbed_answers_fail(lesson, monkeypatch):
    answers, check_answer = {}, course.check
    monkeypatch.setattr(course, "check", answers.__setitem__)
    runpy.run_path(str(LESSON_DIRECTORY / "solutions" / lesson.name))
    assert len(answers) == 2

    for exercise, answer in answers.items():
        assert f'check("{exercise}"' in lesson.read_text(encoding="utf-8")
        assert check_answer(exercise, answer)
        with pytest.raises(AssertionError, match=r"not right yet\. \w"):
            check_answer(exercise, perturb_answer(answer))


@pytest.mark.parametrize(
    ("exercise", "answer", "hint"),
    [
        ("1.1", lambda p, y: abs(p - y).sum(), "That is the sum"),
        ("3.2", 1e-2, "the rate must fall"),
        ("7.2", lambda r: jnp.where(r > 0, r**0.5, 0.0), "second where"),
        ("10.1", lambda v: (v**2).mean() - v.mean() ** 2, "Subtract the mean"),
    ],
)
def test_known_mistake_gets_specific_hint(exercise, answer, hint):
    with pytest.raises(AssertionError, match=hint):
        course.check(exercise, answer)
