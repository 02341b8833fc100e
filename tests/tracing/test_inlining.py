"""A flattened jaxpr has fewer equations, and computes the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun
from numpy.testing import assert_allclose

from gradfit._tracing.inlining import inline_jaxpr, interpret_jaxpr
from gradfit._tracing.traced_function import trace

P, Y = np.array([-1.5, 0.5, 2.0]), np.array([0.25, -1.0, 3.0])


def multiply_by_constant(p):
    return jax.jit(lambda value: value * Y)(p)


CASES = {
    "nested_calls": (
        lambda p, y: jax.jit(jax.checkpoint(jax.nn.relu))(p),
        np.maximum(P, 0),
        "max",
    ),
    "identities": (lambda p, y: -jnp.real(jnp.copy(lax.stop_gradient(p))), -P, "neg"),
    "inner_constant": (
        lambda p, y: multiply_by_constant(multiply_by_constant(p)),
        P * Y**2,
        "mul mul",
    ),
    "unused": (lambda p, y: (jnp.exp(p), p - y)[1], P - Y, "sub"),
    "repeated": (lambda p, y: (p - y) * (p - y), (P - Y) ** 2, "sub square"),
    "swapped_operands": (lambda p, y: (p - y) * (y - p), -((P - Y) ** 2), "sub sub mul"),
    "different_literals": (
        lambda p, y: jax.jit(lambda: (p + 1) * (p + 2))(),
        (P + 1) * (P + 2),
        "add add mul",
    ),
    "different_parameters": (lambda p, y: p**3 + p**4, P**3 + P**4, "integer_pow integer_pow add"),
    "equal_cases": (lambda p, y: lax.select(p > y, -p, -p), -P, "neg"),
    "squared_abs": (lambda p, y: (jnp.abs(p) / jnp.abs(y)) ** 2, (P / Y) ** 2, "div square"),
    "abs_in_sum": (lambda p, y: (jnp.abs(p) + y) ** 2, (abs(P) + Y) ** 2, "abs add square"),
    "cubed_abs": (lambda p, y: jnp.abs(p) ** 3, abs(P) ** 3, "abs integer_pow"),
    "complex_abs": (
        lambda p, y: jnp.abs(lax.complex(p, y)) ** 2,
        P**2 + Y**2,
        "complex abs square",
    ),
    "squared_norm": (lambda p, y: jnp.linalg.norm(p) ** 2, P @ P, "square reduce_sum"),
    "root_of_negative": (lambda p, y: jnp.sqrt(p) ** 2, [np.nan, 0.5, 2], "sqrt square"),
    "library_function": (lambda p, y: jnp.hypot(p, y), np.hypot(P, Y), "jit"),
    "map": (lambda p, y: lax.map(lambda pair: pair[0] - pair[1], (p, y)), P - Y, "sub"),
    "carrying_scan": (lambda p, y: lax.scan(lambda c, e: (e, c), 0.0, p)[1], [0, *P[:2]], "scan"),
}


@pytest.mark.parametrize(("function", "expected", "operations"), CASES.values(), ids=CASES)
def test_flat_form_has_these_operations_and_the_same_values(function, expected, operations):
    traced = trace(function, P, Y)
    flat = inline_jaxpr(traced.program.jaxpr)
    assert [equation.primitive.name for equation in flat.eqns] == operations.split()
    assert_allclose(jaxpr_as_fun(flat)(*traced.constants, P, Y)[0], expected, rtol=1e-14)


def test_user_function_with_a_library_name_is_inlined():
    @jax.jit
    def hypot(p, y):
        return p - y

    flat = inline_jaxpr(trace(hypot, P, Y).program.jaxpr)
    assert [equation.primitive.name for equation in flat.eqns] == ["sub"]


def test_interpreter_applies_the_rules_in_data_flow_order():
    def format_equation(equation, operands):
        return [f"{equation.primitive.name}({', '.join(operands)})"]

    jaxpr = jax.make_jaxpr(lambda p, y: (jax.jit(jnp.sin)(y - p) / 2, y))(P, Y)
    outputs = interpret_jaxpr(jaxpr, ["p", "y"], format_equation, lambda _, a: str(float(a)))
    assert outputs == ["div(sin(sub(y, p)), 2.0)", "y"]
