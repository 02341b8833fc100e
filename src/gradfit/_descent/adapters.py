"""Give an optimiser what its documentation asks for beyond a gradient, or refuse it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

from gradfit._descent.side_effects import inspect_optimizer
from gradfit._descent.standardization import get_transform
from gradfit._formatting import get_function_name
from gradfit._pytree import Params
from gradfit._solvers import structure
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.analysis import analyze_jaxpr

type _Optimizer = optax.GradientTransformationExtraArgs
type _Update = tuple[Params, optax.OptState]

_OWN_LOOP = "Run it in a loop of your own, and pass {} to record(problem, [params, ...])."
REFUSALS = {
    "lookahead": "optax.lookahead keeps two copies of the parameters, and fit follows one. "
    + _OWN_LOOP.format("the slow parameters"),
    "differentially_private_aggregate": "optax.contrib.dpsgd clips each row's gradient, and fit "
    "passes only their sum. " + _OWN_LOOP.format("the parameters"),
}


def adapt_optimizer(
    optimizer: optax.GradientTransformation, traced: TracedProblem, standardize: bool
) -> _Optimizer:
    """Return an optimiser that takes the loop's `value`, `grad` and `value_fn`."""
    parts = inspect_optimizer(optimizer).library_functions
    for name in parts & REFUSALS.keys():
        raise TypeError(REFUSALS[name])
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    adapted = optax.with_extra_args_support(optimizer)
    if "scale_by_sm3" in parts:
        adapted = _promote_scalars(adapted)
    if "sam" in parts:
        adapted = _replace_arguments(adapted, lambda f, _: {"grad_fn": lambda p, _: jax.grad(f)(p)})
    if "hutchinson_estimator_diag_hessian" in parts:
        adapted = _replace_arguments(adapted, lambda f, extra: extra | {"obj_fn": f})
    if "proximal_gradient" in parts:
        adapted = _separate_lasso(adapted, traced, standardize)
    if "schedule_free" in parts:
        if traced.has_bounds:
            raise TypeError(
                "a schedule-free optimiser keeps two more sequences of parameters, which fit "
                "cannot hold within the bounds. Use another optimiser, or solve(problem)."
            )
        adapted = _follow_evaluation_params(adapted)
    return adapted


def _replace_arguments(
    optimizer: _Optimizer, build: Callable[[Any, dict[str, Any]], dict[str, Any]]
) -> _Optimizer:
    def update(
        updates: Params, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> _Update:
        return optimizer.update(updates, state, params, **build(extra["value_fn"], extra))

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _promote_scalars(optimizer: _Optimizer) -> _Optimizer:
    """SM3 keeps a statistic for each axis of a leaf, so pass it scalars as vectors."""

    def promote(tree: Params | None) -> Params:
        return jax.tree.map(jnp.atleast_1d, tree)

    def update(
        updates: Params, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> _Update:
        promoted, state = optimizer.update(promote(updates), state, promote(params), **extra)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), promoted, updates), state

    return optax.GradientTransformationExtraArgs(
        lambda params: optimizer.init(promote(params)), update
    )


class _TrainingState(NamedTuple):
    params: Params
    inner: optax.OptState


def _follow_evaluation_params(optimizer: _Optimizer) -> _Optimizer:
    """A schedule-free method takes gradients along one sequence, and its result is another."""

    def is_schedule_free(node: object) -> bool:
        return isinstance(node, contrib.ScheduleFreeState)

    def update(updates: Params, state: Any, params: Params | None = None, **extra: Any) -> _Update:
        value, grads = jax.value_and_grad(extra["value_fn"])(state.params)
        extra |= {"value": value, "grad": grads}
        updates, inner = optimizer.update(grads, state.inner, state.params, **extra)
        training = optax.apply_updates(state.params, updates)
        found = list(filter(is_schedule_free, jax.tree.leaves(inner, is_leaf=is_schedule_free)))
        if len(found) != 1 or jax.tree.structure(found[0].z) != jax.tree.structure(training):
            raise TypeError(
                "a schedule-free optimiser covers only some of the parameters. "
                + _OWN_LOOP.format("the result of schedule_free_eval_params")
            )
        evaluated = contrib.schedule_free_eval_params(found[0], training)
        return optax.tree.sub(evaluated, params), _TrainingState(training, inner)

    return optax.GradientTransformationExtraArgs(
        lambda params: _TrainingState(params, optimizer.init(params)), update
    )


def _separate_lasso(optimizer: _Optimizer, traced: TracedProblem, standardize: bool) -> _Optimizer:
    """Pass the lasso's strengths, in the run's coordinates, and the gradient of all the rest."""
    layout, penalty = traced.layout, traced.widest_traces.penalty
    l1 = slopes_at_zero = np.zeros(layout.size)
    net, transform = structure.get_elastic_net(traced), get_transform(traced, standardize)
    if penalty is not None and net is None and analyze_jaxpr(penalty.program).is_piecewise:
        raise ValueError(
            "proximal_gradient knows the proximal step of a lasso, but the penalty "
            f"{get_function_name(traced.problem.penalty)} has other kinks. Use solve(problem)."
        )
    if penalty is not None and net is not None and net.l1.any():
        if transform.shift is not None and net.l1[layout.slices["intercept"]].any():
            raise ValueError(
                "standardize=True mixes the intercept with the slopes, so a lasso on it has no "
                "simple proximal step. Skip the intercept in the penalty, or leave out standardize."
            )
        # The slope that autodiff gives |w| at zero depends on how it is written, and on a bound.
        slopes = layout.flatten(jax.grad(penalty)(layout.unflatten(np.zeros(layout.size))))
        lower, upper = traced.bounds
        slopes = np.where(lower == 0, net.l1, np.where(upper == 0, -net.l1, slopes))
        scale = 1 if transform.matrix is None else transform.matrix
        l1, slopes_at_zero = net.l1 / scale, slopes / scale
    strengths, at_zero = (
        layout.unflatten(v.astype(traced.problem.dtype)) for v in (l1, slopes_at_zero)
    )

    def subtract_lasso(
        grad: jax.Array, value: jax.Array, l1: jax.Array, slope: jax.Array
    ) -> jax.Array:
        return grad - jnp.where(value == 0, slope, l1 * jnp.sign(value))

    def update(
        updates: Params, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> _Update:
        smooth = jax.tree.map(subtract_lasso, updates, params, strengths, at_zero)
        return optimizer.update(smooth, state, params, **extra, l1=strengths)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
