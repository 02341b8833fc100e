"""Correct and incorrect manual gradients, written independently of the checker that they test.

The labels are model-labelled. The caller must enable `jax_enable_x64`.
"""

from functools import cache

import numpy as np

from .case import Case
from .composed import generate_composed_cases
from .exercises import generate_exercise_cases

__all__ = ["Case", "generate_cases"]


@cache
def generate_cases(seed=0) -> tuple[Case, ...]:
    """Return the corpus, built once per process. `seed` selects the data and the combinations."""
    rng = np.random.default_rng(seed)
    return (*generate_composed_cases(rng), *generate_exercise_cases(rng))
