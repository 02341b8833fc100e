"""Projected descent: after each step, move to the nearest point within the bounds."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradfit._bounds import Bounds
from gradfit._pytree import FlatLayout, Params
from gradfit.core.descent import ObjectiveFunction, Record, State, take_step


def take_projected_step(
    objective: ObjectiveFunction,
    update: optax.TransformUpdateExtraArgsFn,
    state: State,
    bounds: Bounds,
) -> tuple[State, Record]:
    """As `take_step`. The recorded gradient norm leaves out what the bounds block."""
    layout, norms = FlatLayout.from_pytree(state.params), []

    def project(params: Params) -> Params:
        return layout.unflatten(bounds.project(layout.flatten(params)))

    def update_within_bounds(
        updates: Params, state: optax.OptState, params: Params | None = None, **extra_args: object
    ) -> tuple[Params, optax.OptState]:
        projected = bounds.project_gradient(layout.flatten(params), layout.flatten(updates))
        norms.append(jnp.linalg.norm(projected))
        if _has_curvature_memory(state):  # it would turn a blocked component into a wrong step
            updates = extra_args["grad"] = layout.unflatten(projected)
        return update(updates, state, params, **extra_args | {"value_fn": objective})

    def evaluate_inside(params: Params) -> jax.Array:
        """At a bound of zero, take the slope from within: that of |w| is 1 there, and not 0."""
        vector = layout.flatten(params)
        inwards = (vector == 0) * (1 * (bounds.lower == 0) - 1 * (bounds.upper == 0))
        offsets = inwards.astype(vector.dtype) * jnp.finfo(vector.dtype).tiny ** 0.5
        return objective(layout.unflatten(vector + offsets))

    state, record = take_step(evaluate_inside, update_within_bounds, state)
    return state._replace(params=project(state.params)), record._replace(grad_norm=norms[0])


def restrict_to_bounds(params: Params, bounds: Bounds) -> Params:
    """Project for a line search. Differentiating this gives the projected gradient."""
    layout = FlatLayout.from_pytree(params)
    return layout.unflatten(_project(jnp.asarray(layout.flatten(params)), bounds))


def _has_curvature_memory(state: optax.OptState) -> bool:
    def is_lbfgs(node: object) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    return any(map(is_lbfgs, jax.tree.leaves(state, is_leaf=is_lbfgs)))


@jax.custom_vjp
def _project(vector: jax.Array, bounds: Bounds) -> jax.Array:
    return vector.clip(*bounds)


def _pull_back(saved: tuple[jax.Array, Bounds], cotangent: jax.Array) -> tuple[jax.Array, None]:
    vector, bounds = saved
    projected = bounds.project_gradient(cast("np.ndarray", vector), cast("np.ndarray", cotangent))
    return jnp.where(vector == vector.clip(*bounds), projected, 0), None


_project.defvjp(lambda vector, bounds: (_project(vector, bounds), (vector, bounds)), _pull_back)
