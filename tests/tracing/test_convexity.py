"""The composition rules prove common convex losses, and no function that is not convex."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive

from gradfit._tracing.convexity import prove_convexity
from gradfit._tracing.traced_function import trace

TARGETS = np.array([0.0, 0.5, 1.0])
SIGNS = np.array([1.0, -1.0, 1.0])
MATRIX = np.array([[1.0, -2, 0], [3, 1, -1]])

CONVEX_FUNCTIONS = {
    "affine": lambda p, y: MATRIX @ (p - y),
    "mean_square": lambda p, y: jnp.mean((MATRIX @ p) ** 2),
    "inner_product": lambda p, y: (r := p - y) @ r,
    "fourth_power": lambda p, y: (p - y) ** 4,
    "fractional_power": lambda p, y: jnp.abs(p - y) ** 1.5,
    "norm": lambda p, y: jnp.linalg.norm(p - y),
    "maximum_error": lambda p, y: jnp.max(jnp.abs(p - y)),
    "pseudo_huber": lambda p, y: jnp.sqrt(1 + (p - y) ** 2),
    "hypot": lambda p, y: jnp.hypot(p - y, 1),
    "pinball": lambda p, y: jnp.maximum(0.9 * (y - p), -0.1 * (y - p)),
    "squared_hinge": lambda p, y: jnp.maximum(0, 1 - SIGNS * p) ** 2,
    "negated_minimum": lambda p, y: -jnp.minimum(p, y),
    "poisson": lambda p, y: jnp.exp(p) - y * p,
    "poisson_identity_link": lambda p, y: p - y * jnp.log(p),
    "linex": lambda p, y: jnp.expm1(p - y) - (p - y),
    "logistic": lambda p, y: jnp.log1p(jnp.exp(-SIGNS * p)),
    "log_sigmoid": lambda p, y: -jnp.log(jax.nn.sigmoid(p)),
    "cross_entropy": optax.sigmoid_binary_cross_entropy,
    "log_cosh": lambda p, y: jnp.log(jnp.cosh(p - y)),
    "logsumexp": lambda p, y: jax.nn.logsumexp(p) - p @ y,
    "log_softmax": lambda p, y: -y * jax.nn.log_softmax(p),
    "negative_divisor": lambda p, y: jnp.log(p) / -2,
    "constant_mask": lambda p, y: jnp.where(y > 0, p**2, jnp.abs(p)),
}
NONCONVEX_FUNCTIONS = {
    "negated_square": lambda p, y: -(p**2),
    "negative_divisor": lambda p, y: p**2 / -2,
    "mixed_signs": lambda p, y: SIGNS * p**2,
    "mixed_signs_in_matrix": lambda p, y: MATRIX @ p**2,
    "mixed_signs_in_divisor": lambda p, y: p**2 / SIGNS,
    "computed_sign": lambda p, y: (y - 0.75) * p**2,
    "unknown_sign": lambda p, y: jnp.cos(3 * y) * p**2,
    "tiny_concave_term": lambda p, y: jnp.abs(p) - 1e-3 * p**2,
    "nan_in_factor": lambda p, y: jnp.where(y > 0, np.array([np.nan, -1, 1]), 0) * p**2,
    "negative_fill": lambda p, y: y.at[np.arange(1, 4)].get(mode="fill", fill_value=-1.0) * p**2,
    "integer_division": lambda p, y: (jax.lax.div(np.ones(3, int), 2) - 0.25) * p**2,
    "wrapped_integer": lambda p, y: jnp.asarray(np.full(3, 200)).astype(jnp.int8) * p**2,
    "derivative_of_hypot": lambda p, y: jax.grad(jnp.hypot)(p[0], 1.0),
    "cube": lambda p, y: p**3,
    "product": lambda p, y: p * p[::-1],
    "outer_product": lambda p, y: jnp.tensordot(p, p, axes=0),
    "double_well": lambda p, y: (p**2 - 1) ** 2,
    "abs_of_convex": lambda p, y: jnp.abs(jnp.exp(p) - 1),
    "root_of_abs": lambda p, y: jnp.sqrt(jnp.abs(p)),
    "small_power_of_square": lambda p, y: (p**2) ** 0.4,
    "root_of_square_plus_abs": lambda p, y: jnp.sqrt(p**2 + jnp.abs(p)),
    "cauchy": lambda p, y: jnp.log1p(p**2),
    "welsch": lambda p, y: -jnp.exp(-(p**2)),
    "gaussian": lambda p, y: jnp.exp(-(p**2)),
    "reciprocal": lambda p, y: 1 / p,
    "reciprocal_of_convex": lambda p, y: 1 / (1 + p**2),
    "truncated": lambda p, y: jnp.minimum(p**2, 1),
    "clipped": lambda p, y: jnp.clip(p, -1, 1),
    "variable_mask": lambda p, y: jnp.where(p > 0, p, 2 * p),
    "concave_case": lambda p, y: jnp.where(y > 0, p**2, -(p**2)),
    "concatenated": lambda p, y: jnp.concatenate([p**2, -(p**2)]),
    "sigmoid": lambda p, y: jax.nn.sigmoid(p),
    "log_of_log_concave_sum": lambda p, y: -jnp.log(jnp.exp(p) + jnp.exp(-p)),
    "log_softmax": lambda p, y: jax.nn.log_softmax(p),
    "log_softmax_of_convex": lambda p, y: -jax.nn.log_softmax(p**2),
    "logsumexp_of_concave": lambda p, y: jax.nn.logsumexp(-(p**2)),
    "logsumexp_with_signs": lambda p, y: jax.nn.logsumexp(p, b=SIGNS),
    "rounded": lambda p, y: p.astype(int) * 1.0,
    "sine": lambda p, y: jnp.sin(p),
}


def is_proved_convex(function, targets=TARGETS):
    return prove_convexity(trace(function, targets, targets), targets)


@pytest.mark.parametrize("name", CONVEX_FUNCTIONS)
def test_convex_function_is_proved(name):
    assert is_proved_convex(CONVEX_FUNCTIONS[name])


@pytest.mark.parametrize("name", NONCONVEX_FUNCTIONS)
def test_nonconvex_function_is_not_proved(name):
    assert not is_proved_convex(NONCONVEX_FUNCTIONS[name])


def test_proof_depends_on_the_targets():
    loss = optax.sigmoid_binary_cross_entropy
    assert is_proved_convex(lambda p, y: y * jnp.exp(p), TARGETS)
    assert not is_proved_convex(lambda p, y: y * jnp.exp(p), SIGNS)
    assert not is_proved_convex(lambda p, y: loss(p, y) * (1 - y), 2 * TARGETS)


def test_proof_depends_on_the_constants_of_a_shared_program():
    convex, concave = (trace(lambda p, a=a: a * p**2, TARGETS) for a in (2.0, -2.0))
    assert convex.program is concave.program
    assert prove_convexity(convex)
    assert not prove_convexity(concave)


def test_unknown_primitive_is_not_proved():
    primitive = Primitive("unknown_operation")
    primitive.def_abstract_eval(lambda operand: operand)
    assert not is_proved_convex(lambda p, y: primitive.bind(p) ** 2)
