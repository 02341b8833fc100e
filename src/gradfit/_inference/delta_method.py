"""The delta method: to first order, a function with gradient c has the variance cᵀ Σ c."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.special import stdtrit

from gradfit._dtypes import get_widest_float
from gradfit._formatting import get_function_name
from gradfit._inference.degrees_of_freedom import DegreesOfFreedom
from gradfit._parameters import ParameterSpec
from gradfit._pytree import FlatLayout, Params
from gradfit._tracing.traced_objective import trace_and_explain
from gradfit._validation.arguments import validate_positive
from gradfit.core.objective import Pytree


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """A covariance `root @ root.T`, and what limits its use."""

    root: np.ndarray
    degrees_of_freedom: DegreesOfFreedom = field(default_factory=DegreesOfFreedom)
    is_tied: np.ndarray | None = None

    def measure(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's standard error and degrees of freedom, or NaN for both."""
        degrees = self.degrees_of_freedom.compute(contrasts)
        if self.is_tied is not None:
            degrees[contrasts[self.is_tied].any(axis=0)] = np.nan
        errors = np.hypot.reduce(self.root.T @ contrasts, axis=0, initial=0)
        return np.where(np.isnan(degrees), np.nan, errors), degrees


def compute_critical_values(level: float, degrees_of_freedom: np.ndarray) -> np.ndarray:
    if not validate_positive(level, "level") < 1:
        raise ValueError(f"level must be between 0 and 1, but it is {level!r}. 95% is 0.95.")
    distinct, indices = np.unique(degrees_of_freedom, return_inverse=True)
    return -stdtrit(distinct, (1 - level) / 2)[indices]


def differentiate_function(
    parameters: ParameterSpec, function: Callable[..., Pytree], estimates: np.ndarray
) -> tuple[FlatLayout, np.ndarray, np.ndarray]:
    """Return the layout of a user's function's result, its values, and a gradient for each."""
    vector = estimates.astype(get_widest_float())

    def evaluate(fitted: Params) -> Pytree:
        result = function(parameters.restore_fixed(fitted))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, vector.dtype), result)

    traced = trace_and_explain(evaluate, "the function", parameters.layout.unflatten(vector))
    layout = FlatLayout.from_pytree(traced.output)

    def evaluate_flat(vector: jax.Array) -> np.ndarray:
        return layout.flatten(traced(parameters.layout.unflatten(vector)))

    values = np.asarray(evaluate_flat(jnp.asarray(vector)), float)
    jacobian = np.asarray(jax.jacrev(evaluate_flat)(vector), float).T
    if not (np.isfinite(values).all() and np.isfinite(jacobian).all()):
        raise ValueError(
            f"the function {get_function_name(function)} or its gradient is NaN or infinite at "
            "the estimates, so the delta method does not apply."
        )
    return layout, values, jacobian
