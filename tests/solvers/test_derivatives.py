"""Models whose derivatives autodiff gives as NaN, or gives in forward mode only."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit, newton

import gradfit as gf
from tests.helpers import normalize_whitespace

DOSES = np.array([0, 0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100])
CURVES = {
    "power": lambda xp, x, a, k, h: a / (1 + (x / k) ** h),
    "inverse_power": lambda xp, x, a, k, h: a / (1 + (k / x) ** h),
    "log_dose": lambda xp, x, a, k, h: a / (1 + xp.exp(h * (xp.log(x) - xp.log(k)))),
    "root": lambda xp, x, a, k, h: a * xp.sqrt(k * x / (1 + h * x)),
    "where": lambda xp, x, a, k, h: xp.where(x > 0, a * xp.log(x * k) ** 2 + h * x, 0),
    "overflow": lambda xp, x, a, k, h: a / (1 + xp.exp((x - k) / (0.1 * h))) + 50 * xp.exp(-h * x),
}


def make_problem(name, rng):
    with np.errstate(all="ignore"):
        y = CURVES[name](np, DOSES, 90, 1.5, 0.7) + 0.1 * rng.randn(len(DOSES))
    return gf.Problem(
        DOSES, y, model=lambda p, x: CURVES[name](jnp, x, *p), init=np.array([80, 1.1, 0.9])
    )


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.sampled(3)
def test_estimates_and_errors_match_curve_fit(name, rng):
    problem = make_problem(name, rng)
    if name == "root":  # a and k are redundant
        problem = problem.replace(fixed=["params[1]"])
    assert not np.isfinite(jax.grad(problem.objective)(problem.init)).all()
    result, free = gf.summary(gf.solve(problem)), [0, 2] if name == "root" else [0, 1, 2]

    def predict(x, *values):
        params = np.array(problem.init)
        params[free] = values
        return CURVES[name](np, x, *params)

    with np.errstate(all="ignore"):
        options = {"method": "trf", "jac": "3-point", "xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
        expected, covariance = curve_fit(
            predict, DOSES, problem.y, np.array(problem.init)[free], **options
        )
    assert_allclose(np.array(result.fit.params)[free], expected, rtol=1e-6)
    assert_allclose(result.stderr[free], np.sqrt(covariance.diagonal()), rtol=1e-5)
    assert np.isfinite(result.confidence_band(DOSES)).all()


def test_root_of_a_matrix_product_with_a_zero_row_is_solved():
    x = np.column_stack([DOSES, DOSES**2])
    fit = gf.solve(
        gf.Problem(x, np.sqrt(x @ [3, 0.2]), model=lambda w, x: jnp.sqrt(x @ w), init=np.ones(2))
    )
    assert_allclose(fit.params, [3, 0.2])


def test_isolated_point_where_the_zero_rule_is_wrong_is_not_converged():
    problem = gf.Problem([1, 2], [3, 6], model=lambda p, x: jnp.sqrt(p) ** 2 * x, init=0)
    assert gf.record(problem, 0).status == "stopped"
    assert gf.solve(problem).params == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "expected", "absent"),
    [
        ("power", "pow has base 0 at rows 0 and 1.", ["sqrt", "second where", "log"]),
        ("root", "sqrt has argument 0 at rows 0 and 1.", ["pow", "second where", "norm"]),
        ("where", "log has argument 0 at rows 0 and 1, and gives infinity", ["sqrt", "pow"]),
        ("overflow", "exp overflows at row 10,", ["where", "sqrt", "log"]),
    ],
)
@pytest.mark.sampled(4)
def test_fit_and_check_gradient_name_the_operation_and_the_rows(name, expected, absent, rng):
    problem = make_problem(name, rng)
    with pytest.warns(gf.DivergenceWarning) as caught:
        fit = gf.fit(problem, optax.adam(0.01))
    check = gf.check_gradient(problem.objective, None, problem.init)
    for message in (
        caught[0].message,
        gf.explain(fit).findings[0].message,
        check.mistakes[0].message,
    ):
        assert expected in normalize_whitespace(message)
        assert not any(word in str(message) for word in absent)


def test_rows_are_numbered_as_the_user_passed_them(rng):
    problem = make_problem("power", rng).replace(weights=np.arange(len(DOSES)))
    with pytest.warns(gf.DivergenceWarning, match="pow has base 0 at row 1[.]"):
        gf.fit(problem, optax.adam(0.01))


def predict_orbit(p, t):
    mean_anomaly = p["motion"] * t

    def compute_error(anomaly):
        return anomaly - p["eccentricity"] * jnp.sin(anomaly) - mean_anomaly

    def take_newton_step(anomaly):
        return anomaly - compute_error(anomaly) / (1 - p["eccentricity"] * jnp.cos(anomaly))

    is_far = lambda anomaly: jnp.abs(compute_error(anomaly)).max() > 1e-13  # noqa: E731
    return p["axis"] * jnp.cos(jax.lax.while_loop(is_far, take_newton_step, mean_anomaly))


@pytest.mark.slow
def test_model_with_a_while_loop_fits_in_forward_mode(rng):
    def predict(t, axis, eccentricity, motion):
        anomaly = newton(lambda e: e - eccentricity * np.sin(e) - motion * t, motion * t, tol=1e-14)
        return axis * np.cos(anomaly)

    t, init = np.linspace(0.1, 10, 40), {"axis": 1.5, "eccentricity": 0.2, "motion": 0.95}
    y = predict(t, 2, 0.3, 1) + 0.01 * rng.randn(40)
    expected, covariance = curve_fit(predict, t, y, list(init.values()))
    problem = gf.Problem(t, y, model=predict_orbit, init=init)
    result = gf.summary(gf.solve(problem))
    assert_allclose(result.fit.history.vectors[-1], expected, rtol=1e-6)
    assert_allclose(result.covariance, covariance, rtol=1e-4)
    assert gf.fit(problem, optax.lbfgs(), steps=60).status == "converged"


def test_search_survives_parameters_at_which_a_loop_never_ends(rng):
    def sum_series(p, t):
        def add_term(state):
            total, term, count = state
            return total + term, -term * p["k"] * t / count, count + 1

        first = 0 * t, 0 * t + 1, 1.0
        return (
            p["a"] * jax.lax.while_loop(lambda s: jnp.abs(s[1]).max() > 1e-16, add_term, first)[0]
        )

    t = np.linspace(0, 10, 25)
    y = 3 * np.exp(-0.4 * t) + 0.02 * rng.randn(25)
    fit = gf.solve(gf.Problem(t, y, model=sum_series, init={"a": 2.0, "k": 0.5}))
    assert [finding.kind for finding in gf.explain(fit).findings] == ["converged"]
