"""Evaluate a loss along rays through a perfect fit, in one dtype, to look for a counterexample."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gradfit._formatting import format_number
from gradfit._pytree import FlatLayout
from gradfit._tracing.flat_objective import AutodiffObjective
from gradfit.core.objective import Loss, Pytree


class Ray(NamedTuple):
    """The predictions `origin + distance * direction`. `template` describes them."""

    origin: np.ndarray
    direction: np.ndarray
    template: str

    def get_point(self, distance: float) -> np.ndarray:
        return self.origin + distance * self.direction

    def format_point(self, distance: float) -> str:
        return self.template.format(format_number(distance, 3))


class LossProbe:
    """A traced loss as a function of the flattened predictions, for fixed targets."""

    def __init__(self, loss: Loss, predictions: Pytree, targets: Pytree, dtype: np.dtype) -> None:
        self.dtype, self.layout = dtype, FlatLayout.from_pytree(predictions)
        self.targets = jax.tree.map(self._convert, targets)
        self.predictions = self._convert(self.layout.flatten(predictions)).astype(float)
        is_array = hasattr(predictions, "shape") and hasattr(targets, "shape")
        self.has_residuals = is_array and self.layout.shapes == (np.shape(self.targets),)
        self.origin = (
            np.ravel(self.targets).astype(float) if self.has_residuals else self.predictions
        )
        self.function = Partial(_compute_mean, loss)
        self._objective = AutodiffObjective(
            self.function, jax.device_put(self.targets), self.layout, dtype
        )

    def value_and_grad(self, predictions: np.ndarray) -> tuple[float, np.ndarray]:
        return self._objective.value_and_grad(self._convert(predictions))

    def value(self, predictions: np.ndarray) -> float:
        return self.value_and_grad(predictions)[0]

    def get_arguments(self, predictions: np.ndarray) -> tuple[Pytree, Pytree]:
        """Return the arguments of `function` at these flattened predictions."""
        return self.layout.unflatten(self._convert(predictions)), self.targets

    def generate_rays(self) -> Iterator[Ray]:
        """Yield rays from a perfect fit. Predictions with several leaves move one at a time."""
        ones = np.ones_like(self.origin)
        if self.has_residuals:
            yield Ray(self.origin, ones, "at residuals of {}")
            yield Ray(self.origin, -ones, "at residuals of -{}")
            yield Ray(self.origin, np.resize([1.0, -1.0], len(ones)), "at residuals of ±{}")
            return
        for name, part in self.layout.slices.items():
            direction = 0 * ones
            direction[part] = 1 + np.arange(part.stop - part.start) % 2  # a softmax ignores a shift
            name = name.replace("params", "predictions").replace("{", "{{").replace("}", "}}")
            yield Ray(self.origin, direction, f"with {name} raised by {{}}")
            yield Ray(self.origin, -direction, f"with {name} lowered by {{}}")

    def generate_special_points(self) -> Iterator[tuple[np.ndarray, str]]:
        """Yield the points at which a singularity is likely, each with its description."""
        if self.has_residuals:
            yield self.origin, "at a perfect fit"
            yield np.append(self.origin[:1], self.predictions[1:]), "where a residual is 0"
            yield 0 * self.origin, "at predictions of 0"
        for name, part in ({} if self.has_residuals else self.layout.slices).items():
            for target in jax.tree.leaves(self.targets):
                if target.size == part.stop - part.start and target.all():
                    point = self.predictions.copy()
                    point[part] = np.ravel(target)
                    yield point, f"where {name} equals the targets"
        yield self.predictions, "at the given predictions"

    def _convert(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(values, self.dtype)


def _compute_mean(loss: Loss, predictions: Pytree, targets: Pytree) -> jax.Array:
    return jnp.mean(loss(predictions, targets))
