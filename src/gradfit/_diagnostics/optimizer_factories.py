"""Optimisers that can be both built and printed, so that the advice shown is the advice tried."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

from gradfit._descent.momentum_rule import MomentumRule
from gradfit._descent.optimizers import sgd
from gradfit._descent.side_effects import inspect_optimizer
from gradfit._dtypes import is_close
from gradfit._formatting import format_number

OPTAX_NAMES = (
    *("adam", "adamw", "nadam", "adamax", "radam", "amsgrad", "adabelief", "yogi"),
    *("rmsprop", "adagrad", "adadelta", "lion", "sign_sgd"),
)


class Expression[T](NamedTuple):
    """A value, and the Python code that evaluates to it."""

    value: T
    code: str


type _Rate = Expression[optax.ScalarOrSchedule]
type _Optimizer = Expression[optax.GradientTransformation]


class OptimizerFactory(NamedTuple):
    """A kind of optimiser, as a function of its rate, which may be a schedule."""

    make: Callable[[_Rate], _Optimizer]
    rate: float | None
    """The run's own. For an optimiser that is not identified it is 1, a factor on its updates."""
    rule: MomentumRule | None = None
    is_identified: bool = True

    def build(self, rate: float, steps: int, decay: float | None) -> _Optimizer:
        """With `decay`, the rate falls exponentially to that fraction of itself over `steps`."""
        if decay is None:
            return self.make(Expression(float(rate), format_number(rate)))
        code = f"optax.exponential_decay({format_number(rate)}, {steps}, {format_number(decay)})"
        return self.make(Expression(optax.exponential_decay(rate, steps, decay), code))


LBFGS_FACTORY = OptimizerFactory(lambda _: Expression(optax.lbfgs(), "optax.lbfgs()"), None)


def make_momentum_factory(rule: MomentumRule) -> OptimizerFactory:
    momentum = float(f"{rule.momentum:.6g}")
    keywords = {"momentum": momentum, "nesterov": rule.nesterov}
    keywords = {name: value for name, value in keywords.items() if value and momentum}

    def make(rate: _Rate) -> _Optimizer:
        if not keywords and isinstance(rate.value, float):
            return Expression(sgd(rate.value), f"gf.sgd({rate.code})")
        code = "".join(f", {name}={value}" for name, value in keywords.items())
        return Expression(optax.sgd(rate.value, **keywords), f"optax.sgd({rate.code}{code})")

    return OptimizerFactory(make, float(f"{rule.rate:.6g}"), rule)


def make_optax_factory(name: str, own_rate: float | None) -> OptimizerFactory:
    def make(rate: _Rate) -> _Optimizer:
        return Expression(getattr(optax, name)(rate.value), f"optax.{name}({rate.code})")

    return OptimizerFactory(make, own_rate)


def identify_factory(
    optimizer: optax.GradientTransformation | None, rule: MomentumRule | None
) -> OptimizerFactory:
    """Name the optimiser if it updates as one of optax's does by default. If not, wrap it."""
    if rule is not None or optimizer is None:
        return make_momentum_factory(rule or MomentumRule(0.0, 0.0, False))
    structure = None if inspect_optimizer(optimizer).has_user_code else _describe_state(optimizer)
    if structure == _describe_state(optax.lbfgs()):
        return LBFGS_FACTORY
    for name in OPTAX_NAMES:
        if _describe_state(reference := getattr(optax, name)(1.0)) == structure:
            unit_updates, updates = _compute_updates(reference), _compute_updates(optimizer)
            rate = float(f"{np.sum(unit_updates * updates) / np.sum(unit_updates**2):.6g}")
            if rate > 0 and is_close(updates, rate * unit_updates, 2e5 * np.abs(updates)):
                return make_optax_factory(name, rate)

    def make_scaled(factor: _Rate) -> _Optimizer:
        if factor.value == 1:
            return Expression(optimizer, "optimizer")
        scale = "scale_by_schedule" if callable(factor.value) else "scale"
        code = f"optax.chain(optimizer, optax.{scale}({factor.code}))"
        return Expression(optax.chain(optimizer, getattr(optax, scale)(factor.value)), code)

    return OptimizerFactory(make_scaled, 1.0, is_identified=False)


def _describe_state(optimizer: optax.GradientTransformation) -> str | None:
    try:
        return str(jax.tree.structure(jax.eval_shape(optimizer.init, np.ones(3))))
    except TypeError, ValueError, KeyError, AttributeError:
        return None  # it needs the problem's own pytree


def _compute_updates(optimizer: optax.GradientTransformation) -> np.ndarray:
    """Return its updates for a seeded sequence of gradients."""

    def step(state: optax.OptState, grads: jax.Array) -> tuple[optax.OptState, optax.Updates]:
        updates, state = optimizer.update(grads, state, np.ones(3))
        return state, updates

    grads = np.random.RandomState(0).standard_normal((8, 3)) * [1, 1e-6, 1e6]
    return np.asarray(jax.lax.scan(step, optimizer.init(np.ones(3)), jax.device_put(grads))[1])
