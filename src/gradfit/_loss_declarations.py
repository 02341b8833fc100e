"""What a built-in loss declares about itself. Everything else is derived from its jaxpr."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradfit._validation.arguments import get_signature
from gradfit._validation.arrays import Targets


class TargetDomain(NamedTuple):
    """The range of a likelihood's targets, and the text that messages use for it."""

    lower: float
    upper: float
    mean_name: str
    requirement: str
    no_optimum_reason: str


class LossDeclaration(NamedTuple):
    is_convex: bool
    inverse_link: Callable[[np.ndarray], np.ndarray] | None = None
    """Maps predictions to the scale of the targets, if theirs is another."""
    target_domain: TargetDomain | None = None
    """Set if the loss is a negative log-likelihood."""


# The key is a function's id, since a user's loss may be unhashable, and whether it is a factory.
_declarations: dict[tuple[int, bool], LossDeclaration] = {}


def declare_loss[F: Callable[..., object]](declaration: LossDeclaration) -> Callable[[F], F]:
    """Decorate a loss or a loss's factory. A wrapper of it does not inherit the declaration."""

    def register(function: F) -> F:
        is_factory = "predictions" not in get_signature(function).parameters
        _declarations[id(function), is_factory] = declaration
        return function

    return register


def get_declaration(loss: object) -> LossDeclaration | None:
    """Return None for a user's own loss."""
    is_parameterized = type(loss).__module__ == "gradfit.losses"
    function = vars(loss)["factory"] if is_parameterized else loss
    return _declarations.get((id(function), is_parameterized))


def get_target_domain(loss: object) -> TargetDomain | None:
    return None if (declaration := get_declaration(loss)) is None else declaration.target_domain


def apply_inverse_link(loss: object, predictions: np.ndarray) -> np.ndarray:
    """Return predictions on the scale of y: rates for `poisson`, probabilities for `logistic`."""
    declaration = get_declaration(loss)
    if declaration is None or declaration.inverse_link is None:
        return predictions
    return declaration.inverse_link(np.asarray(predictions))


def validate_target_domain(loss: object, y: Targets) -> None:
    """Refuse targets for which a built-in loss is undefined, or has no minimum."""
    if isinstance(y, dict):
        if get_declaration(loss):
            raise TypeError("y is a dict, so pass a loss of your own that reads its entries.")
        return
    domain = get_target_domain(loss)
    if domain and (y.min() < domain.lower or y.max() > domain.upper):
        index = np.unravel_index(int(((y < domain.lower) | (y > domain.upper)).argmax()), y.shape)
        raise ValueError(f"y is {float(y[index]):g} at row {index[0]}, but {domain.requirement}")
