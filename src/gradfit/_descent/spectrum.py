"""The Hessian's eigenvalues and eigenvectors, in the coordinates that a run descends in."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gradfit._descent import compression
from gradfit._descent.objectives import get_transformed_objective
from gradfit._descent.standardization import get_transform
from gradfit._dtypes import get_epsilon, get_widest_float
from gradfit._linalg import eigenvalues
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.objectives import get_objective
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit._tracing.flat_objective import FlatObjective
from gradfit.core.objective import Data, Model, Objective, Pytree


class Spectrum(NamedTuple):
    """Eigenvalues, ascending. Those that are zero to within rounding are exactly zero."""

    values: np.ndarray
    vectors: np.ndarray
    """Eigenvectors in columns, for the non-zero eigenvalues."""
    is_complete: bool = True
    """False for Lanczos estimates, which lie within the true range."""

    @property
    def nonzero_values(self) -> np.ndarray:
        return self.values[self.values != 0]

    @property
    def largest(self) -> float:
        return float(self.values[-1])

    @property
    def smallest_positive(self) -> float:
        """Descent need not move along a direction of zero curvature, so those do not count."""
        return float(self.values[self.values > 0].min(initial=np.inf))

    @property
    def condition_number(self) -> float:
        return self.largest / self.smallest_positive


def compute_spectrum(traced: TracedProblem, standardize: bool, params: np.ndarray) -> Spectrum:
    """Return the spectrum at the user's flat parameters."""
    quadratic = get_quadratic(traced)
    if quadratic and (rows := compression.compress_rows(traced, standardize)):
        spectrum = _decompose_root(np.sqrt(2) * rows.x, quadratic.factors.rank)
        if (output_count := rows.y.shape[1]) == 1:
            return spectrum
        vectors = np.kron(spectrum.vectors, np.eye(output_count))
        return Spectrum(np.repeat(spectrum.values, output_count), vectors)
    objective = get_transformed_objective(traced, standardize, get_widest_float())
    coordinates = get_transform(traced, standardize).transform(params)
    return _decompose_free_hessian(objective, coordinates, _find_moving_parameters(traced, params))


def compute_model_spectrum(
    traced: TracedProblem, standardize: bool, params: np.ndarray
) -> Spectrum:
    """Return the spectrum of 2JᵀJ/n, for a loss that has no curvature of its own."""
    objective = get_transformed_objective(traced, standardize, get_widest_float())
    function = Partial(_compute_squared_displacement, cast("Objective", objective.function).model)
    coordinates = get_transform(traced, standardize).transform(params)
    objective = replace(objective, function=function)
    return _decompose_free_hessian(objective, coordinates, _find_moving_parameters(traced, params))


@cache_on_problem
def compute_initial_curvature(traced: TracedProblem, standardize: bool) -> float:
    """Return the Hessian's largest eigenvalue at the initial parameters."""
    if (rows := compression.compress_for_descent(traced, standardize)) is not None:
        return eigenvalues.compute_largest_eigenvalue(
            lambda v: 2 * (rows.x @ v) @ rows.x, rows.x.shape[1]
        )
    objective = get_transformed_objective(traced, standardize, get_widest_float())
    start = get_transform(traced, standardize).transform(traced.initial_params)
    product = partial(objective.hessian_vector_product, start)
    return eigenvalues.compute_largest_eigenvalue(product, len(start))


def _compute_squared_displacement(model: Model, params: Pytree, data: Data) -> jax.Array:
    """The squared error against the predictions themselves: zero, with Hessian 2JᵀJ/n."""
    weights, total = data.sample_weights, jnp.zeros(())
    for leaf in jax.tree.leaves(model(params, data.x)):
        squares = (leaf - jax.lax.stop_gradient(leaf)) ** 2
        total += jnp.mean(squares if weights is None else squares.T * weights / weights.mean())
    return total


def _find_moving_parameters(traced: TracedProblem, params: np.ndarray) -> np.ndarray:
    """Return the parameters that descent moves from here: those that no bound holds."""
    if not traced.has_bounds:
        return np.ones(len(params), bool)
    is_held = traced.bounds.find_active(params, get_objective(traced).value_and_grad(params)[1])
    return ~is_held | is_held.all()


def _decompose_free_hessian(
    objective: FlatObjective, coordinates: np.ndarray, is_free: np.ndarray
) -> Spectrum:
    def multiply(vector: np.ndarray) -> np.ndarray:
        padded = np.zeros(len(coordinates))
        padded[is_free] = vector
        return objective.hessian_vector_product(coordinates, padded)[is_free]

    spectrum = _decompose_hessian(multiply, int(is_free.sum()))
    vectors = np.zeros((len(coordinates), spectrum.vectors.shape[1]))
    vectors[is_free] = spectrum.vectors
    return spectrum._replace(vectors=vectors)


def _decompose_hessian(product: eigenvalues.LinearOperator, size: int) -> Spectrum:
    epsilon = get_epsilon()
    if size > eigenvalues.MAX_DENSE_SIZE:
        values, vectors = eigenvalues.compute_eigenpairs(product, size)
        values[np.abs(values) < 100 * epsilon * np.abs(values).max()] = 0
        return Spectrum(values, vectors[:, values != 0], is_complete=False)
    columns = np.array(list(map(product, np.eye(size))))
    hessian = columns / 2 + columns.T / 2
    if not np.isfinite(hessian).all():
        return Spectrum(np.full(size, np.nan), np.eye(size))
    # Scaling first tells a zero eigenvalue from one that is small only because of the units.
    scale = np.sqrt(np.abs(hessian.diagonal()))
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    if values[0] < -np.sqrt(epsilon) * values[-1]:
        values, vectors = np.linalg.eigh(hessian)
        return Spectrum(values, vectors[:, values != 0])
    is_nonzero = values > max(50 * epsilon * values[-1], -3 * values[0])
    root = (vectors[:, is_nonzero] * np.sqrt(values[is_nonzero])).T * scale
    return _decompose_root(root, int(is_nonzero.sum()))


def _decompose_root(root: np.ndarray, rank: int) -> Spectrum:
    """Decompose the Hessian rootᵀroot. Its small eigenvalues keep twice the digits this way."""
    _, singular_values, vectors = np.linalg.svd(root, full_matrices=False)
    values = np.append(np.zeros(root.shape[1] - rank), singular_values[:rank][::-1] ** 2)
    return Spectrum(values, vectors[:rank][::-1].T)
