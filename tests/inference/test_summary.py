"""Standard errors against statsmodels and asymptotic formulas. NIST's are in `solvers/`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets

import gradfit as gf
from tests.oracles import add_intercept_column, flatten_linear_params

X, Y = datasets.load_diabetes(return_X_y=True, scaled=False)
DESIGN = add_intercept_column(X)
WEIGHTS = np.random.RandomState(0).uniform(0.2, 3, len(Y))
LABELS = 1.0 * (Y > 140)

# Name: (arguments of `Problem`, cov, a function that returns statsmodels' result).
STATSMODELS_CASES = {
    "ols": ({}, None, lambda: sm.OLS(Y, DESIGN).fit()),
    "optax_l2": ({"loss": optax.l2_loss}, None, lambda: sm.OLS(Y, DESIGN).fit()),
    "wls": ({"weights": WEIGHTS}, None, lambda: sm.WLS(Y, DESIGN, WEIGHTS).fit()),
    "ols_robust": ({}, "robust", lambda: sm.OLS(Y, DESIGN).fit(cov_type="HC0")),
    "wls_robust": (
        {"weights": WEIGHTS},
        "robust",
        lambda: sm.WLS(Y, DESIGN, WEIGHTS).fit(cov_type="HC0"),
    ),
    "poisson": ({"loss": gf.losses.poisson}, "likelihood", lambda: sm.Poisson(Y, DESIGN).fit()),
    "poisson_robust": (
        {"loss": gf.losses.poisson},
        "robust",
        lambda: sm.Poisson(Y, DESIGN).fit(cov_type="HC0"),
    ),
    "logistic": (
        {"y": LABELS, "loss": gf.losses.logistic},
        None,
        lambda: sm.Logit(LABELS, DESIGN).fit(),
    ),
    "weighted_custom_poisson": (
        {"loss": lambda z, y: jnp.sum(jnp.exp(z) - y * z), "weights": WEIGHTS},
        "likelihood",
        lambda: sm.GLM(Y, DESIGN, sm.families.Poisson(), var_weights=WEIGHTS).fit(tol=1e-13),
    ),
}


@pytest.mark.parametrize(
    ("arguments", "cov", "fit_reference"), STATSMODELS_CASES.values(), ids=STATSMODELS_CASES
)
def test_inference_matches_statsmodels(arguments, cov, fit_reference):
    summary = gf.summary(gf.solve(gf.Problem(**{"x": X, "y": Y, **arguments})), cov=cov)
    reference = fit_reference()
    assert_allclose(flatten_linear_params(summary.stderr), reference.bse, rtol=1e-7)
    pvalues = flatten_linear_params(summary.pvalues)
    assert_allclose(pvalues, reference.pvalues, rtol=1e-5, atol=1e-300)
    intervals = np.column_stack([flatten_linear_params(bound) for bound in summary.conf_int(0.9)])
    assert_allclose(intervals, reference.conf_int(0.1), rtol=1e-6)
    if hasattr(reference, "rsquared"):
        assert summary.r2 == pytest.approx(reference.rsquared)


def test_stderr_and_confidence_band_match_statsmodels_for_each_output():
    y = np.column_stack([Y, 1e3 * np.log(Y)])
    summary = gf.summary(gf.solve(gf.Problem(X, y)))
    for output in range(2):
        reference = sm.OLS(y[:, output], DESIGN).fit()
        assert_allclose(summary.stderr["slope"][:, output], reference.bse[1:])
        band = np.column_stack([bound[:, output] for bound in summary.confidence_band(X[:5], 0.8)])
        assert_allclose(band, reference.get_prediction(DESIGN[:5]).conf_int(alpha=0.2))


def test_r2_without_intercept_is_centered():
    x, y = gf.datasets.engel()
    summary = gf.summary(gf.solve(gf.Problem(x, y, model=lambda w, x: w * x, init=0)))
    assert summary.r2 == pytest.approx(1 - np.mean((x * (x @ y) / (x @ x) - y) ** 2) / y.var())
    assert "centred" in str(summary)


@pytest.fixture
def median_fit(rng):
    x = rng.randn(2000)
    return gf.solve(gf.Problem(x, x + rng.randn(2000), loss=gf.losses.mae))


def test_nonsmooth_loss_defaults_to_bootstrap_and_matches_asymptotic_stderr(median_fit):
    summary = gf.summary(median_fit)
    assert summary.cov == "bootstrap"
    assert_allclose(flatten_linear_params(summary.stderr), np.sqrt(np.pi / 2 / 2000), rtol=0.3)


def test_nonsmooth_loss_rejects_sandwich_covariance(median_fit):
    with pytest.raises(ValueError, match="kink"):
        gf.summary(median_fit, cov="robust")


def test_bootstrap_is_determined_by_seed(median_fit):
    stderr, same_seed_stderr, other_seed_stderr = (
        flatten_linear_params(gf.summary(median_fit, resamples=5, seed=seed).stderr)
        for seed in (3, 3, 4)
    )
    assert_array_equal(stderr, same_seed_stderr)
    assert (stderr != other_seed_stderr).all()


def test_huber_with_negligible_delta_has_stderr_of_mae():
    huber_summary, mae_summary = (
        gf.summary(gf.solve(gf.Problem(X, 1e4 * Y, loss=loss)), resamples=30)
        for loss in (gf.losses.huber(1.0), gf.losses.mae)
    )
    assert_allclose(
        flatten_linear_params(huber_summary.stderr),
        flatten_linear_params(mae_summary.stderr),
        rtol=0.01,
    )


def test_bootstrap_of_nonlinear_model_approximates_sandwich(rng):
    t = np.linspace(0, 3, 300)
    y = 2 * np.exp(-t) + 0.1 * rng.randn(300)
    fit = gf.solve(gf.Problem(t, y, model=lambda p, t: p[0] * jnp.exp(-p[1] * t), init=np.ones(2)))
    bootstrap_stderr = gf.summary(fit, cov="bootstrap", resamples=80).stderr
    sandwich_stderr = gf.summary(fit, cov="robust").stderr
    assert_allclose(bootstrap_stderr, sandwich_stderr, rtol=0.25)
    assert not np.allclose(bootstrap_stderr, sandwich_stderr, rtol=1e-4)  # It did resample.


@pytest.mark.filterwarnings("ignore::gradfit.SingularWarning")
@pytest.mark.parametrize(
    ("fit_problem", "options", "message"),
    [
        (lambda p: gf.fit(p, gf.sgd(1e-6), steps=5), {}, "only at the optimum"),
        (lambda p: gf.solve(p.replace(penalty=gf.penalties.ridge(1))), {}, "biases"),
        (lambda p: gf.solve(p.replace(x=X[:, [0, 1, 0]])), {}, r"slope\[0\] and slope\[2\]"),
        (lambda p: gf.solve(p.replace(x=X[:2, 0], y=Y[:2])), {}, "no residuals"),
        (lambda p: gf.solve(p.replace(loss=gf.losses.poisson)), {"cov": "classical"}, "squared"),
        (gf.solve, {"cov": "HC0"}, "must be one of"),
    ],
    ids=["unconverged", "penalized", "singular", "saturated", "classical_poisson", "unknown_cov"],
)
def test_invalid_inference_is_rejected(fit_problem, options, message):
    fit = fit_problem(gf.Problem(X, Y))
    with pytest.raises(ValueError, match=message):
        gf.summary(fit, **options)
