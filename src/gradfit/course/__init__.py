"""Check answers to the tutorials' exercises. The worked solutions are in tutorials/solutions."""

import jax
import numpy as np

from gradfit.course.exercises import EXERCISES


def check(exercise: str, answer: object) -> bool:
    """Check the answer to an exercise, and print the result.

    Args:
        exercise: Its number, such as "1.1".
        answer: A value or a function. None, or a function that returns None, is not yet tried.

    Returns:
        True if the answer is right, and False if it is not yet tried.

    Raises:
        AssertionError: If the answer is wrong, with a hint at the mistake.

    >>> check("1.1", lambda predictions, targets: abs(predictions - targets).mean())
    Exercise 1.1: right.
    True
    """
    __tracebackhide__ = True
    if exercise not in EXERCISES:
        raise ValueError(f"there is no exercise {exercise!r}. They are {', '.join(EXERCISES)}.")
    grading = None if answer is None else EXERCISES[exercise](answer)
    if grading is None or not jax.tree.leaves(grading.actual):
        print(f"Exercise {exercise}: not tried yet.")
        return False

    def matches(values: object) -> bool:
        actual, expected = _flatten_values(grading.actual), _flatten_values(values)
        absolute_tolerance = 1e-9 * np.abs(expected).max()
        return actual.shape == expected.shape and np.allclose(
            actual, expected, grading.tolerance, absolute_tolerance
        )

    if not matches(grading.expected):
        hint = next(
            (hint for hint, values in grading.mistakes.items() if matches(values)), grading.hint
        )
        raise AssertionError(f"Exercise {exercise} is not right yet. {hint}")
    print(f"Exercise {exercise}: right.")
    return True


def _flatten_values(tree: object) -> np.ndarray:
    return np.concatenate([np.ravel(np.asarray(leaf, float)) for leaf in jax.tree.leaves(tree)])
