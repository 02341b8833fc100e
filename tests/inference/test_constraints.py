"""Standard errors with `sigma`, `bounds` and `fixed`, against SciPy's `curve_fit`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import gradfit as gf
from tests.helpers import normalize_whitespace

T = np.linspace(0, 10, 25)
SIGMA = 0.1 + 0.05 * T
INIT = {"a": 8.0, "c": 0.5, "k": 0.3}


def compute_decay(t, a, c, k, xp=np):
    return a * xp.exp(-k * t) + c


def fit_reference(function, x, y, start, **options):
    tolerances = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    return curve_fit(function, x, y, start, method="trf", jac="cs", **tolerances, **options)


@pytest.fixture
def problem(rng):
    y = compute_decay(T, 10, -0.4, 0.5) + SIGMA * rng.randn(len(T))
    return gf.Problem(T, y, model=lambda p, t: compute_decay(t, **p, xp=jnp), init=INIT)


@pytest.mark.parametrize("loss", [gf.losses.mse, gf.losses.sse, optax.l2_loss])
@pytest.mark.parametrize("sigma", [SIGMA, 0.2], ids=["by_row", "scalar"])
def test_known_errors_are_absolute(sigma, loss, problem):
    result = gf.summary(gf.solve(problem.replace(sigma=sigma, loss=loss)))
    errors = np.broadcast_to(sigma, T.shape)
    expected, covariance = fit_reference(
        compute_decay, T, problem.y, [8, 0.5, 0.3], sigma=errors, absolute_sigma=True
    )
    assert_allclose(result.fit.history.vectors[-1], expected, rtol=1e-7)
    assert_allclose(result.covariance, covariance, rtol=1e-7)
    chi_square = np.sum(((compute_decay(T, *expected) - problem.y) / sigma) ** 2)
    assert (result.chi_square, result.degrees_of_freedom) == (pytest.approx(chi_square), np.inf)
    assert "on 22 degrees of freedom" in normalize_whitespace(result)
    if loss is not optax.l2_loss:
        assert result.fit.loss == pytest.approx(chi_square / (25 if loss is gf.losses.mse else 1))


def test_report_says_when_sigma_is_too_small(problem):
    assert "too large for this sigma" in normalize_whitespace(
        gf.summary(gf.solve(problem.replace(sigma=0.01)))
    )
    assert "for this sigma" not in normalize_whitespace(
        gf.summary(gf.solve(problem.replace(sigma=SIGMA)))
    )
    assert gf.summary(gf.solve(problem)).chi_square is None


def test_sigma_for_each_element_of_several_outputs(rng):
    def predict(t, a, c, k, xp=np):
        return xp.stack([compute_decay(t, a, c, k, xp), compute_decay(t, -a, 2 * c, k, xp)], axis=1)

    sigma = rng.uniform(0.1, 1, (len(T), 2))
    y = predict(T, 10, 1, 0.5) + sigma * rng.randn(*sigma.shape)
    fit = gf.solve(
        gf.Problem(T, y, model=lambda p, t: predict(t, **p, xp=jnp), init=INIT, sigma=sigma)
    )
    options = {"sigma": sigma.ravel(), "absolute_sigma": True}
    expected, covariance = fit_reference(
        lambda *a: predict(*a).ravel(), T, y.ravel(), [8, 1, 0.3], **options
    )
    assert_allclose(fit.history.vectors[-1], expected, rtol=1e-7)
    assert_allclose(gf.summary(fit).covariance, covariance, rtol=1e-7)
    assert fit.loss_on(T, y) == pytest.approx(np.mean((fit.predict(T) - y) ** 2))


def test_sigma_with_a_model_that_mixes_rows(problem):
    def convolve(t, a, c, k, xp=np):
        return xp.convolve(compute_decay(t, a, c, k, xp), xp.array([0.2, 0.6, 0.2]), "same")

    fit = gf.solve(problem.replace(model=lambda p, t: convolve(t, **p, xp=jnp), sigma=SIGMA))
    _, covariance = fit_reference(
        convolve, T, problem.y, [8, 0.5, 0.3], sigma=SIGMA, absolute_sigma=True
    )
    assert_allclose(gf.summary(fit).covariance.diagonal(), covariance.diagonal(), rtol=1e-6)


def test_known_errors_of_a_line_need_no_residuals():
    result = gf.summary(gf.normal_equation(gf.Problem([0, 1], [1, 3], sigma=[0.3, 0.4])))
    assert_allclose([result.stderr["intercept"], result.stderr["slope"]], [0.3, 0.5])


@pytest.mark.parametrize("constraint", ["fixed", "equal_bounds", "active_bound"])
def test_held_parameter_counts_as_no_degree_of_freedom(constraint, problem):
    arguments = {
        "fixed": {"fixed": ["c"]},
        "equal_bounds": {"bounds": {"c": (0.5, 0.5)}},
        "active_bound": {"bounds": {"c": (0.5, None)}},
    }[constraint]
    result = gf.summary(gf.solve(problem.replace(**arguments)))
    expected, covariance = fit_reference(
        lambda t, a, k: compute_decay(t, a, 0.5, k), T, problem.y, [8, 0.3]
    )
    assert_allclose(
        [result.fit.params[name] for name in "ack"], np.insert(expected, 1, 0.5), rtol=1e-7
    )
    assert_allclose(
        [result.stderr["a"], result.stderr["k"]], np.sqrt(covariance.diagonal()), rtol=1e-7
    )
    assert result.degrees_of_freedom == len(T) - 2
    assert np.isnan(result.pvalues["c"])
    if constraint == "active_bound":
        assert np.isnan([result.stderr["c"], *(end["c"] for end in result.conf_int())]).all()
        assert "c 0.5 at lower bound" in normalize_whitespace(result)
    else:
        assert result.stderr["c"] == 0
        assert "Fixed: c = 0.5." in normalize_whitespace(result)


def test_inactive_bounds_change_only_the_intervals_that_cross_them(problem):
    free = gf.summary(gf.solve(problem))
    limit = float(free.fit.params["k"] + free.stderr["k"])
    bounded = gf.summary(gf.solve(problem.replace(bounds={"k": (0, limit)})))
    assert_allclose(bounded.covariance, free.covariance, rtol=1e-7)
    assert bounded.conf_int()[1]["k"] == limit < free.conf_int()[1]["k"]


@pytest.mark.parametrize("cov", ["robust", "bootstrap"])
def test_other_covariances_leave_out_a_parameter_at_a_bound(cov, regression_data):
    problem = gf.Problem(*regression_data, loss=gf.losses.huber(3.0))
    bounded, fixed = (
        gf.summary(gf.solve(problem.replace(**arguments)), cov=cov, resamples=20).stderr["slope"]
        for arguments in ({"bounds": {"slope": (0, None)}}, {"fixed": "slope[1]"})
    )
    assert (np.isnan(bounded[1]), fixed[1]) == (True, 0)
    assert bounded[0] == pytest.approx(fixed[0], rel=1e-6 if cov == "robust" else 0.1)
