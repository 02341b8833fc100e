"""Decide whether weights are counts or precisions, which changes only the standard errors."""

from typing import Literal, NamedTuple

import numpy as np

from gradfit import losses
from gradfit._labels import is_whole
from gradfit._solvers import structure
from gradfit._traced_problem import TracedProblem

type WeightType = Literal["precision", "frequency"]

ROUNDED_PROPORTION = 1e-6
MEANINGS = (
    '"frequency" if a row of weight 3 stands for 3 identical observations, or "precision" if it '
    "is one observation that counts 3 times as much, such as a mean of 3"
)


class RowWeights(NamedTuple):
    """For each row of non-zero weight."""

    kind: WeightType | None
    """None without weights, or if all are 0 or 1."""
    values: np.ndarray
    """As the user passed them, or ones."""
    is_kept: np.ndarray
    """Which of the problem's rows these are."""
    is_trials: bool = False
    """Whether the frequencies count the trials of proportions, which are no identical rows."""

    @property
    def counts(self) -> np.ndarray:
        """How many observations each row stands for."""
        return (
            self.values
            if self.kind == "frequency" and not self.is_trials
            else np.ones(len(self.values))
        )


def interpret_weights(
    traced: TracedProblem, weight_type: WeightType | None, is_needed: bool
) -> RowWeights:
    """Apply `weight_type`, or else a convention. If there is none and it `is_needed`, raise."""
    if weight_type not in (None, "precision", "frequency"):
        raise ValueError(f"weight_type must be {MEANINGS}, but it is {weight_type!r}.")
    problem = traced.problem
    passed = np.ones(len(problem.x)) if problem.weights is None else np.asarray(problem.weights)
    values = passed[passed != 0].astype(float)
    if (values == 1).all():
        return RowWeights(None, values, passed != 0)
    if not is_whole(values):
        if weight_type == "frequency":
            row = int(np.argmax(passed % 1 != 0))
            raise ValueError(
                f'weight_type="frequency" needs counts, but weights is {passed[row]:g} at row '
                f'{row}. Pass the counts themselves, or weight_type="precision".'
            )
        weight_type = "precision"
    elif weight_type != "precision" and is_classification(traced):
        y = np.asarray(traced.problem.y, float)[passed != 0]
        successes = y.T * values
        if (
            is_whole(y)
            or (np.abs(successes - successes.round()) < ROUNDED_PROPORTION * values).all()
        ):
            return RowWeights("frequency", values, passed != 0, is_trials=not is_whole(y))
    elif weight_type is None and is_needed and structure.get_squared_error(traced) is None:
        raise ValueError(
            "the weights are whole numbers, and the standard errors depend on what they mean. "
            f"Pass weight_type={MEANINGS}."
        )
    return RowWeights(weight_type or "precision", values, passed != 0)


def is_classification(traced: TracedProblem) -> bool:
    return traced.problem.loss is losses.logistic or traced.problem.loss is losses.softmax


def has_binomial_likelihood(traced: TracedProblem, weights: RowWeights) -> bool:
    """Return whether each row is a count of labels, or a proportion of `weights` trials."""
    return weights.is_trials or (
        weights.kind != "precision" and is_whole(np.asarray(traced.data.y))
    )
