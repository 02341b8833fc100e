"""`check_jacobian`, `check_hessian`, `check_vjp` and `check_loss_derivatives`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradfit as gf

_rng = np.random.default_rng(0)
T, X = np.linspace(0.1, 3, 9), _rng.normal(size=(12, 3))
pytestmark = pytest.mark.parametrize("xp", [jnp, np], ids=["jax", "numpy"])


def list_kinds(check):
    return [mistake.kind for mistake in check.mistakes]


def scale_entry(matrix):
    matrix[4, 1] *= 1.05
    return matrix


@pytest.mark.parametrize(
    ("change", "kinds", "text"),
    [
        (np.array, [], "The Jacobian is right"),
        (np.negative, ["sign"], "The Jacobian for params has its sign"),
        (np.transpose, ["transposed"], "Add .T"),
        (lambda j: j[:, 0], ["shape"], "must have (9, 2)"),
        (scale_entry, ["wrong"], "params[1]    4"),
    ],
)
def test_jacobian(xp, change, kinds, text):
    def compute_jacobian(p, t):
        return change(np.column_stack([np.exp(-p[1] * t), -p[0] * t * np.exp(-p[1] * t)]))

    check = gf.check_jacobian(
        lambda p, t: p[0] * xp.exp(-p[1] * t) - 1, compute_jacobian, np.ones(2), t=T
    )
    assert list_kinds(check) == kinds
    assert text in str(check)


def test_square_jacobian_and_list_of_parameters(xp):
    def fn(p):
        return [p[0] * p[1], xp.sin(p[0])]

    def compute_jacobian(p):
        return np.array([[p[1], p[0]], [np.cos(p[0]), 0]])

    gf.testing.assert_jacobian(fn, compute_jacobian, [1.0, 2.0])
    assert list_kinds(gf.check_jacobian(fn, lambda p: compute_jacobian(p).T, [1.0, 2.0])) == [
        "transposed"
    ]


@pytest.mark.parametrize(
    ("ridge", "factor", "is_right"), [(0.2, 1, True), (0, 1, False), (0.2, 2, False)]
)
def test_hessian(xp, ridge, factor, is_right):
    def compute_hessian(w):
        p = 1 / (1 + np.exp(-X @ w))
        return factor * ((X.T * p * (1 - p)) @ X + ridge * np.eye(3))

    check = gf.check_hessian(
        lambda w: xp.logaddexp(0, X @ w).sum() + 0.1 * (w**2).sum(), compute_hessian, np.zeros(3)
    )
    assert check.ok == is_right
    assert ("factor" in list_kinds(check)) == (factor == 2)


def test_hessian_of_a_pytree_with_kinks(xp):
    def fn(p, xp=xp):
        r = xp.abs(X @ p["w"] + p["b"])
        return xp.where(r < 1, r**2 / 2, r - 0.5).sum()

    gf.testing.assert_hessian(
        fn, jax.jit(jax.hessian(lambda p: fn(p, jnp))), {"w": np.ones(3), "b": 0.5}
    )


@pytest.mark.parametrize("has_mask", [True, False])
def test_vjp(xp, has_mask):
    def forward(x, w, rows):
        return xp.maximum(x[rows] @ w, 0)

    def backward(cotangent, x, w, rows):
        inner = cotangent * (x[rows] @ w > 0) if has_mask else cotangent
        return None, x[rows].T @ inner, None

    check = gf.check_vjp(forward, backward, X, _rng.normal(size=(3, 2)), np.array([0, 3, 3, 5, 7]))
    assert [mistake.leaf for mistake in check.mistakes] == ["w"] * (not has_mask)
    assert check.notes == ("The gradient for x is None, so it is unchecked.",)


def test_vjp_of_one_input_and_wrong_count(xp):
    gf.testing.assert_vjp(lambda x: xp.tanh(x), lambda g, x: g / np.cosh(x) ** 2, X)
    assert list_kinds(
        gf.check_vjp(lambda a, b: a * xp.sin(b), lambda g, a, b: g * np.sin(b), X, X)
    ) == ["shape"]


@pytest.mark.parametrize(
    "reduce", [lambda v: v, lambda v: v.mean(), lambda v: v.sum()], ids=["rows", "mean", "sum"]
)
def test_loss_derivatives_are_those_of_each_row(xp, reduce):
    def loss(z, y):
        return reduce(xp.exp(z) - y * z)

    gf.testing.assert_loss_derivatives(loss, lambda z, y: (np.exp(z) - y, np.exp(z)))
    (mistake,) = gf.check_loss_derivatives(
        loss, lambda z, y: (np.exp(z) - y, 2 * np.exp(z))
    ).mistakes
    assert (mistake.leaf, mistake.kind) == ("hessian", "factor")


def test_loss_derivatives_of_several_classes(xp):
    def loss(z, y):
        return xp.log(xp.exp(z).sum(axis=1)) - z[np.arange(len(y)), y]

    def differentiate(z, y):
        p = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
        return p - np.eye(3)[y], p * (1 - p)

    gf.testing.assert_loss_derivatives(loss, differentiate, X, np.arange(12) % 3)


def test_negative_hessian_is_right_but_warns(xp):
    def differentiate(z, y):
        r = z - y
        return 2 * r / (1 + r**2), 2 * (1 - r**2) / (1 + r**2) ** 2

    with pytest.warns(UserWarning, match="Hessian is negative"):
        gf.testing.assert_loss_derivatives(lambda z, y: xp.log1p((z - y) ** 2), differentiate)
