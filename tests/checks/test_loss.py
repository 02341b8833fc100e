"""`check_loss`, and the same diagnoses in the warnings of `fit`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradfit as gf


def make_residual_loss(formula):
    return lambda predictions, targets: formula(predictions - targets)


FAULTY_LOSSES = [
    ("nan_gradient", "norm", make_residual_loss(jnp.linalg.norm)),
    ("nan_gradient", "sqrt", make_residual_loss(lambda r: jnp.sqrt(jnp.mean(r**2)))),
    ("nan_gradient", "pow", make_residual_loss(lambda r: jnp.abs(r) ** 0.5)),
    (
        "nan_gradient",
        "sqrt has argument -1.*second where",
        make_residual_loss(lambda r: jnp.where(r > 0, jnp.sqrt(r), -r)),
    ),
    (
        "nan_gradient",
        "exp overflows",
        make_residual_loss(lambda r: jnp.where(r > 20, r, jnp.log1p(jnp.exp(r)))),
    ),
    ("nan_gradient", "negative residuals.*jnp.abs", make_residual_loss(lambda r: r**1.5)),
    ("overflow", "cosh gives infinity", make_residual_loss(lambda r: jnp.log(jnp.cosh(r)))),
    ("overflow", "softplus", lambda z, y: jnp.log(1 + jnp.exp(z)) - y * z),
    (
        "overflow",
        "log_sigmoid",
        lambda z, y: -y * jnp.log(jax.nn.sigmoid(z)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(z)),
    ),
    ("zero_gradient", "round", make_residual_loss(lambda r: jnp.round(r) ** 2)),
    ("zero_gradient", "comparison", lambda p, y: (p > 0.5) != (y > 0.5)),
    ("unbounded", "square", make_residual_loss(jnp.mean)),
    ("unbounded", "square", make_residual_loss(lambda r: 1e-12 * r**3)),
    ("unbounded", "sign", make_residual_loss(lambda r: -(r**2))),
    ("unbounded", "log1p", make_residual_loss(lambda r: jnp.log(r**2))),
    ("unbounded", "sign", lambda z, y: y * z - jnp.exp(z)),
    ("not_traceable", "jax.numpy", make_residual_loss(lambda r: np.abs(r).mean())),
    ("not_traceable", "jnp.where", make_residual_loss(lambda r: r**2 if r[0] > 0 else -r)),
    ("not_traceable", "jnp.exp", make_residual_loss(lambda r: math.sqrt(r @ r))),
    ("not_traceable", "mask", make_residual_loss(lambda r: r[r > 0].sum())),
    ("shape", r"\(7, 7\)", lambda p, y: (p[:, None] - y) ** 2),
    ("shape", "every prediction with", lambda p, y: jnp.mean((p[:, None] - y) ** 2)),
    ("unbounded", "approach 0", lambda p, y: y * jnp.log(p) + (1 - y) * jnp.log(1 - p)),
    ("unbounded", "approach 1", lambda p, y: -y * jnp.log(p) + (1 - y) * jnp.log(1 - p)),
    ("not_traceable", "jnp.maximum", lambda p, y: max(0, 1 - p * y)),
    ("not_traceable", "jnp.exp", lambda p, y: math.log(p) - y),
    ("shape", "tuple", make_residual_loss(lambda r: (r @ r, r))),
    ("shape", "None", lambda p, y: None),
]


@pytest.mark.parametrize(("kind", "message", "loss"), FAULTY_LOSSES)
def test_fault_is_reported_with_kind_and_suggestion(kind, message, loss):
    assert [mistake.kind for mistake in gf.check_loss(loss).mistakes] == [kind]
    with pytest.raises(AssertionError, match="(?s)" + message.replace(" ", r"\s")):
        gf.testing.assert_loss(loss)


@pytest.mark.parametrize(
    ("loss", "expected_properties"),
    [
        (optax.l2_loss, ("mean", True, True, False)),
        (optax.huber_loss, ("mean", True, True, False)),
        (optax.hinge_loss, ("mean", False, True, True)),
        (make_residual_loss(lambda r: 1e-12 * jnp.sum(r**4)), ("sum", True, True, False)),
        (make_residual_loss(lambda r: jnp.sqrt(jnp.sum(r**2) + 1e-12)), (None, True, True, False)),
        (
            make_residual_loss(lambda r: jnp.maximum(jnp.abs(r) - 0.3, 0)),
            ("mean", True, True, True),
        ),
        (make_residual_loss(lambda r: jnp.max(jnp.abs(r))), (None, True, True, True)),
        (make_residual_loss(lambda r: 1 - jnp.exp(-(r**2))), ("mean", True, False, False)),
        (make_residual_loss(lambda r: jnp.exp(r) - r - 1), ("mean", False, True, False)),
        (
            make_residual_loss(lambda r: jnp.where(r > 0, jnp.sqrt(jnp.where(r > 0, r, 1)), -r)),
            ("mean", False, False, True),
        ),
        (lambda p, y: p - y * jnp.log(p), ("mean", False, True, False)),
        (lambda p, y: -y * jnp.log(p) - (1 - y) * jnp.log1p(-p), ("mean", False, True, False)),
        (lambda p, y: (jnp.log1p(p) - jnp.log1p(y)) ** 2, ("mean", False, False, False)),
        (lambda p, y: jnp.abs((p - y) / y), ("mean", True, True, True)),
    ],
)
def test_valid_loss_passes_and_reports_its_properties(loss, expected_properties):
    check = gf.check_loss(loss)
    assert check.ok, check
    assert (check.reduction, check.symmetric, check.convex, check.kinked) == expected_properties


def test_given_predictions_and_targets_are_used(rng):
    labels = rng.randint(2, size=20)
    gf.testing.assert_loss(optax.sigmoid_binary_cross_entropy, targets=labels)
    gf.testing.assert_loss(gf.losses.poisson, rng.randn(20), rng.poisson(2, 20))
    gf.testing.assert_loss(optax.softmax_cross_entropy, rng.randn(20, 2), np.eye(2)[labels])
    assert gf.check_loss(gf.losses.logistic, targets=2 * labels - 1).mistakes[0].kind == "unbounded"
    assert gf.check_loss(optax.huber_loss, np.ones((4, 1)), np.ones(4)).mistakes[0].kind == "shape"


def test_dict_predictions_are_checked_on_given_examples(rng):
    def compute_gaussian_loss(p, y):
        return p["log_scale"] + ((y - p["mean"]) / jnp.exp(p["log_scale"])) ** 2 / 2

    examples = {"mean": rng.randn(9), "log_scale": rng.randn(9)}, rng.randn(9)
    gf.testing.assert_loss(compute_gaussian_loss, *examples)
    unsquared_check = gf.check_loss(
        lambda p, y: (y - p["mean"]) / jnp.exp(p["log_scale"]), *examples
    )
    assert [mistake.kind for mistake in unsquared_check.mistakes] == ["unbounded"]
    with pytest.raises(Exception, match="pass examples"):
        gf.check_loss(compute_gaussian_loss)


@pytest.mark.parametrize(
    ("loss", "initial_slope", "message"),
    [
        (make_residual_loss(lambda r: jnp.where(r > 0, jnp.sqrt(r), -r)), 0, "Add a second where"),
        (make_residual_loss(jnp.linalg.norm), 2, "norm is 0. Its derivative is infinite"),
        (make_residual_loss(lambda r: jnp.round(r) ** 2), 0, "The gradient is zero everywhere"),
        (make_residual_loss(jnp.mean), 100, "no lower bound and no best fit"),
        (make_residual_loss(lambda r: -(r**2)), 0, "no lower bound and no best fit"),
    ],
)
def test_fit_warns_with_message_of_check_loss(loss, initial_slope, message):
    x = np.arange(100)
    problem = gf.Problem(x, 2 * x, loss=loss, init={"intercept": 0, "slope": initial_slope})
    with pytest.warns(UserWarning, match=message):
        gf.fit(problem, gf.sgd(1e-4), steps=50)
    assert message in gf.check_loss(loss).mistakes[0].message


def test_fit_error_explains_overflow_at_init():
    problem = gf.Problem(
        *gf.datasets.engel(), loss=make_residual_loss(lambda r: jnp.log(jnp.cosh(r)))
    )
    with pytest.raises(ValueError, match=r"overflows .* losses\.log_cosh"):
        gf.fit(problem, gf.sgd(1e-4))
