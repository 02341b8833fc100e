"""Equal computations share a `Program`, and a trace keeps what its function computed then."""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from gradfit._tracing.traced_function import (
    SMALL_ARRAY_SIZE,
    are_traces_equal,
    bind_first_argument,
    call_compiled,
    trace,
    trace_user_function,
)

VECTOR = np.array([1.0, 2.0, 3.0])
SCALE = 2.0


def multiply_by_scale(p):
    return SCALE * p


def scale_carry(carry, _):
    return SCALE * carry, None


def build_custom_jvp(factor):
    identity = jax.custom_jvp(lambda p: p)
    identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
    return identity


def build_custom_vjp(factor):
    identity = jax.custom_vjp(lambda p: p)
    identity.defvjp(lambda p: (p, None), lambda _, cotangent: (factor * cotangent,))
    return identity


def test_equal_computations_share_a_program():
    first, second = trace(multiply_by_scale, VECTOR), trace(lambda q: 2.0 * q, -VECTOR)
    assert first.program is second.program
    assert are_traces_equal(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(jnp.sin, jnp.cos, id="primitive"),
        pytest.param(lambda p: p**2, lambda p: p**3, id="parameter"),
        pytest.param(lambda p: p**1.5, lambda p: p**2.5, id="exponent"),
        pytest.param(lambda p: p - jnp.sin(p), lambda p: jnp.sin(p) - p, id="operand_order"),
        pytest.param(lambda p: {"a": p}, lambda p: {"b": p}, id="output_tree"),
        pytest.param(jax.jit(lambda p: p + 1), jax.jit(lambda p: p + 2), id="inner_literal"),
        pytest.param(build_custom_jvp(2.0), build_custom_jvp(3.0), id="derivative_rule"),
    ],
)
def test_different_computations_have_different_programs(first, second):
    assert trace(first, VECTOR).program is not trace(second, VECTOR).program


@pytest.mark.parametrize("other", [VECTOR[:2], VECTOR.astype(np.float32)], ids=["shape", "dtype"])
def test_different_argument_types_have_different_programs(other):
    assert trace(jnp.sin, VECTOR).program is not trace(jnp.sin, other).program


def test_equal_custom_rules_share_a_program():
    first, second = (trace(build_custom_jvp(2.0), VECTOR) for _ in range(2))
    assert first.program is second.program


def test_changed_constants_reuse_the_compilation(compilation_events):
    first, second = (trace(lambda p, a=a: a * p + a * VECTOR, VECTOR) for a in (2.0, -5.0))
    assert first.program is second.program
    assert not are_traces_equal(first, second)
    assert_array_equal(call_compiled(first, VECTOR), 4 * VECTOR)
    compilation_events.clear()
    assert_array_equal(call_compiled(second, VECTOR), -10 * VECTOR)
    assert not compilation_events


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(multiply_by_scale, id="direct"),
        pytest.param(lambda p: lax.scan(scale_carry, p, length=1)[0], id="scan"),
        pytest.param(lambda p: lax.cond(p[0] > 0, multiply_by_scale, jnp.negative, p), id="cond"),
        pytest.param(lambda p: jnp.piecewise(p, [p > 0], [multiply_by_scale]), id="piecewise"),
        pytest.param(jax.checkpoint(multiply_by_scale), id="checkpoint"),
    ],
)
def test_changed_global_affects_only_later_traces(function, monkeypatch):
    before = trace_user_function(function, VECTOR)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 7.0)
    after = trace_user_function(function, VECTOR)
    assert not are_traces_equal(before, after)
    assert_array_equal(call_compiled(before, VECTOR), 2 * VECTOR)
    assert_array_equal(call_compiled(after, VECTOR), 7 * VECTOR)


@pytest.mark.parametrize("is_nested", [False, True], ids=["direct", "cond"])
def test_closure_edited_in_place_affects_only_later_traces(is_nested):
    weights = np.ones(3)

    def apply_weights(p):
        return weights * p

    def apply_weights_in_cond(p):
        return lax.cond(p[0] > 0, apply_weights, jnp.negative, p)

    function = apply_weights_in_cond if is_nested else apply_weights
    before = trace_user_function(function, VECTOR)
    weights[1] = 10
    after = trace_user_function(function, VECTOR)
    assert_array_equal(call_compiled(before, VECTOR), [1, 2, 3])
    assert_array_equal(call_compiled(after, VECTOR), [1, 20, 3])


@pytest.mark.parametrize("build_function", [build_custom_jvp, build_custom_vjp])
def test_each_trace_keeps_its_own_derivative_rule(build_function):
    traces = [trace_user_function(build_function(factor), np.float64(1)) for factor in (2.0, 3.0)]
    assert [jax.grad(traced)(np.float64(1)) for traced in traces] == [2, 3]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(build_custom_jvp(2.0), True, id="custom_jvp"),
        pytest.param(build_custom_vjp(2.0), True, id="custom_vjp"),
        pytest.param(jax.jit(lambda p: lax.stop_gradient(p)), True, id="stop_gradient"),
        pytest.param(jax.nn.relu, False, id="library_rule"),
        pytest.param(jax.nn.logsumexp, False, id="library_stop_gradient"),
    ],
)
def test_only_a_users_rule_is_a_custom_derivative(function, expected):
    assert trace(function, VECTOR).program.has_custom_derivative == expected


def test_trace_accepts_and_returns_pytrees():
    params = {"a": VECTOR, "b": np.float64(2)}
    traced = trace(lambda p, x: {"sum": p["a"] + x + 1.5, "b": p["b"]}, params, VECTOR)
    assert traced.program.input_slices == [slice(1, 3), slice(3, 4)]
    expected = {"sum": 2 * VECTOR + 1.5, "b": np.float64(2)}
    chex.assert_trees_all_equal_shapes_and_dtypes(traced.output, expected)
    chex.assert_trees_all_equal(call_compiled(traced, params, VECTOR), expected)


def test_bound_trace_uses_the_constants_of_its_first_argument():
    def add_one(function, p):
        return function(p) + 1

    for factor in (2.0, 3.0):
        bound = bind_first_argument(add_one, trace(lambda p, a=factor: a * p, VECTOR), VECTOR)
        assert_array_equal(call_compiled(bound, VECTOR), factor * VECTOR + 1)


def test_program_with_a_large_intermediate_or_a_loop_is_optimized():
    assert trace(jnp.sin, VECTOR).program.can_skip_optimization
    assert not trace(
        lambda p: jnp.tile(p, SMALL_ARRAY_SIZE).sum(), VECTOR
    ).program.can_skip_optimization
    assert not trace(
        lambda p: lax.scan(scale_carry, p, length=2)[0], VECTOR
    ).program.can_skip_optimization
