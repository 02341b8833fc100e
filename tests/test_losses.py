"""The built-in losses, against reference formulas and other libraries."""

import decimal

import chex
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, huber
from sklearn import metrics

import gradfit as gf
from gradfit import losses

# For predictions z and targets y: (loss, reference value, row count × derivative in z).
REFERENCES = {
    "mse": (losses.mse, metrics.mean_squared_error, lambda z, y: 2 * (z - y)),
    "sse": (losses.sse, lambda z, y: np.sum((z - y) ** 2), lambda z, y: 2 * len(y) * (z - y)),
    "mae": (losses.mae, metrics.mean_absolute_error, lambda z, y: np.sign(z - y)),
    "huber": (
        losses.huber(0.7),
        lambda z, y: huber(0.7, z - y).mean(),
        lambda z, y: np.clip(z - y, -0.7, 0.7),
    ),
    "log_cosh": (
        losses.log_cosh,
        lambda z, y: np.log(np.cosh(z - y)).mean(),
        lambda z, y: np.tanh(z - y),
    ),
    "quantile": (
        losses.quantile(0.8),
        lambda z, y: metrics.mean_pinball_loss(y, z, alpha=0.8),
        lambda z, y: (z > y) - 0.8,
    ),
    "cauchy": (
        losses.cauchy(2),
        lambda z, y: np.log(1 + (z - y) ** 2 / 4).mean(),
        lambda z, y: 2 * (z - y) / (4 + (z - y) ** 2),
    ),
    "poisson": (
        losses.poisson,
        lambda z, y: (np.exp(z) - y * z).mean(),
        lambda z, y: np.exp(z) - y,
    ),
    "logistic": (
        losses.logistic,
        lambda z, y: metrics.log_loss(y, expit(z)),
        lambda z, y: expit(z) - y,
    ),
}
LOSS_FACTORIES = [losses.huber, losses.quantile, losses.cauchy]


@pytest.mark.parametrize("name", REFERENCES)
def test_value_and_gradient_match_reference(name, rng):
    loss, compute_value, compute_derivative = REFERENCES[name]
    x, y = rng.randn(30, 3), rng.randint(2, size=30).astype(float)
    problem, params = gf.Problem(x, y, loss=loss), {"intercept": 0.3, "slope": rng.randn(3)}

    def compute_gradient(params):
        # By the chain rule through z = Xw + b: ∂L/∂w = Xᵀℓ′ / n, and ∂L/∂b = Σℓ′ / n.
        derivatives = compute_derivative(x @ params["slope"] + params["intercept"], y)
        return {"intercept": derivatives.sum() / len(y), "slope": x.T @ derivatives / len(y)}

    value, gradient = jax.jit(jax.value_and_grad(problem.objective))(params)
    assert_allclose(value, compute_value(x @ params["slope"] + 0.3, y), rtol=1e-12)
    chex.assert_trees_all_close(gradient, compute_gradient(params), rtol=1e-7)
    gf.testing.assert_gradient(problem.objective, compute_gradient, problem.init)


@pytest.mark.parametrize("name", REFERENCES)
def test_check_loss_passes_and_reports_properties(name):
    check = gf.check_loss(REFERENCES[name][0])
    assert check.ok, check
    assert check.reduction == ("sum" if name == "sse" else "mean")
    assert check.symmetric == (name not in ("quantile", "poisson", "logistic"))
    assert check.convex == (name != "cauchy")
    assert check.kinked == (name in ("mae", "quantile"))


@pytest.mark.parametrize("name", REFERENCES)
def test_broadcasting_is_rejected(name):
    loss = REFERENCES[name][0]
    with pytest.raises(ValueError, match=r"\(3,\), but y has shape \(3, 1\)"):
        loss(np.ones(3), np.ones((3, 1)))
    with pytest.raises(ValueError, match=r"\(3, 1\), but y has shape \(3,\)"):
        loss(np.ones((3, 1)), np.ones(3))


@pytest.mark.parametrize("loss", [losses.mse, losses.sse])
def test_integer_inputs_do_not_overflow(loss):
    assert loss(np.uint8([0]), np.uint8([200])) == 40_000


@pytest.mark.parametrize("residual", [1e-20, -1e-8, 0.999, 1.001, -30, 1e4])
def test_log_cosh_is_accurate_at_every_magnitude(residual):
    with decimal.localcontext(prec=80):
        expected = ((decimal.Decimal(residual).exp() + decimal.Decimal(-residual).exp()) / 2).ln()
    value, derivative = jax.value_and_grad(losses.log_cosh)(float(residual), 0.0)
    assert_allclose([value, derivative], [float(expected), np.tanh(residual)], rtol=1e-14)


@pytest.mark.parametrize("make_loss", LOSS_FACTORIES)
def test_invalid_hyperparameter_is_rejected(make_loss):
    for value in (0, -1, np.nan, "1", *[90] * (make_loss is losses.quantile)):
        with pytest.raises((TypeError, ValueError), match="must be"):
            make_loss(value)


@pytest.mark.parametrize("make_loss", LOSS_FACTORIES)
def test_new_hyperparameter_does_not_recompile(make_loss, line_problem, compilation_events):
    gf.fit(line_problem.replace(loss=make_loss(0.3)), optax.lbfgs(), steps=5)
    compilation_events.clear()
    fit = gf.fit(line_problem.replace(loss=make_loss(0.6)), optax.lbfgs(), steps=5)
    assert compilation_events == []
    assert fit.loss == pytest.approx(make_loss(0.6)(fit.predict(line_problem.x), line_problem.y))
