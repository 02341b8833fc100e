"""Hand-derived gradients and hessians, both correct and with exactly one slip.

The cases and their labels are model-written and model-labelled, apart from the checker: the
author did not read or run the checker. Each label was verified against automatic differentiation
or central differences in float64.

`CASES` is the list of all `Case` objects. The cases require JAX's float64 mode.
"""

from . import batch_norm, boosting, logistic, networks, numpy_idioms, softmax
from .assembly import make_cases
from .schema import Case

__all__ = ["CASES", "Case"]

CASES = [
    case
    for module in (networks, softmax, logistic, batch_norm, boosting, numpy_idioms)
    for model in module.MODELS
    for case in make_cases(model)
]
