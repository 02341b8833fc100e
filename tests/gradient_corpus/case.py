"""One entry of the corpus."""

from collections.abc import Callable
from dataclasses import dataclass

import chex


@dataclass(frozen=True)
class Case:
    """A function `fn(params, *args)` and a candidate `gradient(params, *args)` for it.

    `kind` is None if the candidate is correct. Otherwise it is the expected `Mistake.kind`: sign,
    factor, transposed, swapped, missing, shape, not_finite, wrong, or autodiff (`gradient` is
    correct, and autodiff of `fn` is not).
    """

    name: str
    fn: Callable
    gradient: Callable
    params: chex.ArrayTree
    args: tuple
    kind: str | None
