"""What `analyze_jaxpr` proves about a function of its first argument, and what it must not."""

from math import inf

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive

from gradfit._tracing.analysis import analyze_jaxpr
from gradfit._tracing.traced_function import trace

VECTOR = np.array([1.0, 2.0, 3.0])
MATRIX = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]])

unknown_primitive = Primitive("unknown_operation")
unknown_primitive.def_abstract_eval(lambda operand: operand)


@jax.custom_jvp
def cube_with_linear_rule(p):
    return p**3


cube_with_linear_rule.defjvp(lambda primals, tangents: (primals[0] ** 3, tangents[0]))


def analyze_function(function):
    return analyze_jaxpr(trace(function, VECTOR, VECTOR).program)


def run_scan(step, init, elements):
    return lax.scan(lambda carry, element: (step(carry, element), carry), init, elements)[1]


def run_while(step, init, should_continue=lambda index, value: index < 3):
    return lax.while_loop(
        lambda carry: should_continue(*carry), lambda c: (c[0] + 1, step(c[1])), (0, init)
    )[1]


def parametrize_cases(names, cases):
    return pytest.mark.parametrize(names, cases.values(), ids=cases)


@parametrize_cases(
    ("function", "degree"),
    {
        "constant": (lambda p, y: jnp.abs(y), 0),
        "affine": (lambda p, y: MATRIX @ p / jnp.exp(y) - jnp.abs(y), 1),
        "indexing": (lambda p, y: p[y.astype(int)] + jnp.cumsum(p[::-1]), 1),
        "scatter": (lambda p, y: y.at[0].set(p[1]).at[1].add(p[2]), 1),
        "constant_mask": (lambda p, y: jnp.where(y > 0, p, -2 * p), 1),
        "right_hand_side": (lambda p, y: jnp.linalg.solve(MATRIX, p), 1),
        "polyval_coefficients": (lambda p, y: jnp.polyval(p, y), 1),
        "interp_values": (lambda p, y: jnp.interp(y, VECTOR, p), 1),
        "unused_branch": (lambda p, y: (jnp.abs(p), p)[1], 1),
        "product": (lambda p, y: p[0] * p[1], 2),
        "quadratic_form": (lambda p, y: p @ MATRIX @ p, 2),
        "float_exponent": (lambda p, y: (p - y) ** 2.0, 2),
        "squared_abs": (lambda p, y: jnp.abs(p - y) ** 2, 2),
        "squared_norm": (lambda p, y: jnp.linalg.norm(p - y) ** 2, 2),
        "nan_test": (lambda p, y: jnp.nanmean((p - y) ** 2), 2),
        "tiny_cubic": (lambda p, y: p + 1e-300 * p**3, 3),
        "nested_powers": (lambda p, y: (p**2 + y) ** 3 * p, 7),
        "custom_jvp": (lambda p, y: cube_with_linear_rule(p), 3),
        "stop_gradient": (lambda p, y: lax.stop_gradient(p) * p, 2),
        "linear_scan": (lambda p, y: run_scan(lambda c, e: c / 2 + e * p[0], p[1], y), 1),
        "scan_of_squares": (lambda p, y: run_scan(lambda c, e: c + e**2, 0.0, p), 2),
        "linear_while": (lambda p, y: run_while(lambda value: MATRIX @ value + y, p), 1),
        "constant_cond": (lambda p, y: lax.cond(y[0] > 0, lambda: p, lambda: p**2), 2),
    },
)
def test_polynomial_degree_is_proved(function, degree):
    properties = analyze_function(function)
    assert properties.is_polynomial(degree)
    assert not properties.is_polynomial(degree - 1)
    assert properties.first_nonpolynomial_operation is None


@parametrize_cases(
    ("function", "operation"),
    {
        "exponential": (lambda p, y: jnp.exp(p), "exp"),
        "divisor": (lambda p, y: y / p, "div"),
        "negative_power": (lambda p, y: p**-2, "integer_pow"),
        "fractional_power": (lambda p, y: p**1.5, "pow"),
        "variable_exponent": (lambda p, y: p**y, "pow"),
        "softplus": (lambda p, y: jax.nn.softplus(p), "logaddexp"),
        "polyval_point": (lambda p, y: jnp.polyval(y, p), "polynomial"),
        "product_scan": (lambda p, y: run_scan(lambda c, e: c * p[0] + e, 0.0, y), "scan"),
        "squaring_while": (lambda p, y: run_while(lambda value: value**2, p), "while"),
    },
)
def test_smooth_function_has_no_degree(function, operation):
    properties = analyze_function(function)
    assert (properties.degree, properties.is_piecewise) == (inf, False)
    assert properties.first_nonpolynomial_operation == operation


@parametrize_cases(
    ("function", "degree", "branch_names"),
    {
        "abs": (lambda p, y: jnp.abs(p - y), 1, ["abs"]),
        "custom_jvp": (lambda p, y: jax.nn.relu(p), 1, ["max"]),
        "distant_cap": (lambda p, y: jnp.minimum(p, 1e300), 1, ["min"]),
        "step": (lambda p, y: jnp.exp(jnp.sign(p)), 0, ["sign"]),
        "where": (lambda p, y: jnp.where(p > y, p**2, p), 2, ["gt"]),
        "select": (lambda p, y: jnp.select([p < 0, p > 1], [-p, p**3], 0), 3, ["lt", "gt"]),
        "piecewise": (
            lambda p, y: jnp.piecewise(p, [p < 0], [jnp.negative, jnp.square]),
            2,
            ["lt"],
        ),
        "cond": (lambda p, y: lax.cond(p[0] > 0, lambda: p, lambda: 2 * p), 1, ["gt"]),
        "cond_of_constants": (lambda p, y: lax.cond(p[0] > 0, lambda: y, lambda: -y), 0, ["gt"]),
        "huber": (optax.huber_loss, 2, ["abs", "min"]),
        "map": (lambda p, y: lax.map(jnp.abs, p), 1, ["abs"]),
    },
)
def test_piecewise_polynomial_lists_its_branches(function, degree, branch_names):
    properties = analyze_function(function)
    assert (properties.degree, properties.is_piecewise) == (degree, True)
    assert [equation.primitive.name for equation in properties.branches] == branch_names
    assert not properties.is_polynomial(degree)


@parametrize_cases(
    ("function", "degree"),
    {
        "quadratic_switch": (lambda p, y: jnp.abs(p**2 - 1), 2),
        "floor": (lambda p, y: jnp.floor(p), inf),
        "sort": (lambda p, y: jnp.sort(p), inf),
        "integer_cast": (lambda p, y: p.astype(int), inf),
        "narrowing_cast": (lambda p, y: p.astype(jnp.float16), inf),
        "nan_test_of_log": (lambda p, y: jnp.where(jnp.isnan(jnp.log(p)), y, p), 1),
        "interp_point": (lambda p, y: jnp.interp(p, VECTOR, y), inf),
        "interp_knots": (lambda p, y: jnp.interp(y, p, VECTOR), inf),
        "interp_period": (lambda p, y: jnp.interp(y, VECTOR, y, period=p[0]), inf),
        "complex_modulus": (lambda p, y: jnp.abs(jnp.fft.rfft(p)), inf),
        "iterative_solve": (lambda p, y: jax.scipy.sparse.linalg.cg(MATRIX, p, maxiter=1)[0], inf),
        "scatter_max": (lambda p, y: y.at[0].max(p[0]), inf),
        "inside_scan": (lambda p, y: run_scan(lambda c, e: jnp.abs(c) + e, p[0], y), 1),
        "inside_cond": (lambda p, y: lax.cond(y[0] > 0, jnp.abs, jnp.negative, p), 1),
        "while_predicate": (lambda p, y: run_while(lambda v: v / 2, p, lambda _, v: v[0] > 1), inf),
    },
)
def test_branches_that_cannot_be_located_are_unknown(function, degree):
    properties = analyze_function(function)
    assert (properties.degree, properties.is_piecewise, properties.branches) == (degree, True, None)


def test_scan_follows_the_argument_through_several_carried_values():
    def rotate(carry, _):
        first, second, _ = carry
        return (first, first**2, second), None

    properties = analyze_function(lambda p, y: lax.scan(rotate, (p, y, y), length=5)[0][2])
    assert properties.degree == 2


def test_unknown_primitive_proves_nothing():
    properties = analyze_function(lambda p, y: unknown_primitive.bind(p) - y)
    assert (properties.degree, properties.is_piecewise, properties.branches) == (inf, True, None)
    assert not properties.is_separable
    assert not properties.is_function_of_residual
    assert properties.first_nonlinear_operation == "unknown_operation"


def test_unknown_primitive_of_a_constant_is_a_constant():
    properties = analyze_function(lambda p, y: p * unknown_primitive.bind(y))
    assert properties.is_polynomial(1)
    assert properties.is_separable


def test_first_nonlinear_operation_can_precede_the_first_nonpolynomial_one():
    properties = analyze_function(lambda p, y: jnp.sin(jnp.exp(p**3)))
    assert properties.first_nonlinear_operation == "integer_pow"
    assert properties.first_nonpolynomial_operation == "exp"


@parametrize_cases(
    ("function", "is_separable"),
    {
        "elementwise": (lambda p, y: jnp.exp(p) - y * p, True),
        "mean": (lambda p, y: jnp.mean((p - y) ** 2), True),
        "inner_product": (lambda p, y: (p - y) @ (p - y), True),
        "linear_map_of_terms": (lambda p, y: MATRIX @ jnp.exp(p), True),
        "equal_slices": (lambda p, y: p[1:] * jnp.exp(p[1:]), True),
        "maximum_of_stack": (lambda p, y: jnp.stack([p, -2 * p]).max(axis=0), True),
        "broadcast": (lambda p, y: jnp.exp(p[:, None] * y) * p[:, None], True),
        "nanmean": (lambda p, y: jnp.nanmean(jnp.abs(p - y)), True),
        "mapped_logaddexp": (lambda p, y: jax.vmap(lambda a: jnp.logaddexp(a, y))(p) * p, False),
        "square_of_sum": (lambda p, y: jnp.sum(p) ** 2, False),
        "centered": (lambda p, y: (p - p.mean()) ** 2, False),
        "quadratic_form": (lambda p, y: p @ MATRIX @ p, False),
        "outer_product": (lambda p, y: p[:, None] * p, False),
        "transposed": (lambda p, y: (p[:, None] * y) * (p[:, None] * y).T, False),
        "different_slices": (lambda p, y: p[1:] * p[:-1], False),
        "different_elements": (lambda p, y: p[0] * p[1], False),
        "reversed": (lambda p, y: p * p[::-1], False),
        "gathered": (lambda p, y: p * p[np.array([1, 2, 0])], False),
        "rolled": (lambda p, y: p * jnp.roll(p, 1), False),
        "padded": (lambda p, y: jnp.pad(p, (1, 0)) * jnp.pad(p, (0, 1)), False),
        "cumulative": (lambda p, y: jnp.cumsum(p) ** 2, False),
        "maximum": (lambda p, y: jnp.max(p), False),
        "logsumexp": (lambda p, y: jax.nn.logsumexp(p), False),
        "other_predicate": (lambda p, y: jnp.where(p[0] > 0, p, 0), False),
    },
)
def test_separability(function, is_separable):
    assert analyze_function(function).is_separable == is_separable


@pytest.mark.parametrize(("combine", "is_separable"), [(jnp.add, True), (jnp.multiply, False)])
def test_leaves_of_the_argument_are_different_elements(combine, is_separable):
    traced = trace(lambda p: combine(p["a"] ** 2, p["b"]), {"a": VECTOR, "b": VECTOR})
    assert analyze_jaxpr(traced.program).is_separable == is_separable


@parametrize_cases(
    ("function", "is_function_of_residual"),
    {
        "difference": (lambda p, y: jnp.cosh(y - p), True),
        "comparison": (lambda p, y: jnp.where(p > y, p - y, 2 * (y - p)), True),
        "huber": (optax.huber_loss, True),
        "relative": (lambda p, y: (p - y) ** 2 / y, False),
        "sum": (lambda p, y: (p + y) ** 2, False),
        "transformed": (lambda p, y: jnp.log(p) - jnp.log(y), False),
        "threshold": (lambda p, y: jnp.where(p > 0, p - y, 0), False),
        "offset": (lambda p, y: (p - y) * (p - 1), False),
        "identity": (lambda p, y: p, False),
    },
)
def test_residual_form(function, is_function_of_residual):
    assert analyze_function(function).is_function_of_residual == is_function_of_residual
