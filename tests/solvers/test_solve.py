"""`solve` without a penalty, against other libraries and linear programs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from sklearn import datasets

import gradfit as gf
from tests.oracles import add_intercept_column, get_coefficients
from tests.run_corpus.reference import compute_pinball_minimum
from tests.solvers.assertions import assert_loss_matches_reference, solve_and_verify

DATASETS = {
    "diabetes": datasets.load_diabetes(return_X_y=True, scaled=False),
    "engel": gf.datasets.engel(),
    "stackloss": gf.datasets.stackloss(),
}
parametrize_datasets = pytest.mark.parametrize(("x", "y"), DATASETS.values(), ids=DATASETS)


@parametrize_datasets
@pytest.mark.parametrize("delta", [1.0, 30.0])
def test_huber_matches_scipy(x, y, delta):
    design = add_intercept_column(x)
    options = {"ftol": 1e-15, "xtol": 1e-15, "x_scale": "jac", "max_nfev": 10**4}
    reference = scipy.optimize.least_squares(
        lambda w: design @ w - y,
        np.linalg.lstsq(design, y)[0],
        lambda _: design.copy(),
        loss="huber",
        f_scale=delta,
        **options,
    )
    assert_loss_matches_reference(solve_and_verify(x, y, loss=gf.losses.huber(delta)), reference.x)


@parametrize_datasets
@pytest.mark.parametrize(
    ("loss", "under_cost", "over_cost"),
    [
        (gf.losses.mae, 1, 1),
        (gf.losses.quantile(0.9), 0.9, 0.1),
        (lambda p, y: jnp.where(p < y, 5 * (y - p), 2 * (p - y)), 5, 2),
    ],
    ids=["mae", "quantile", "custom"],
)
def test_weighted_pinball_loss_matches_linear_program(x, y, loss, under_cost, over_cost, rng):
    weights = rng.randint(0, 4, len(y))
    expected = compute_pinball_minimum(
        add_intercept_column(x), y, weights / weights.sum(), under_cost, over_cost
    )
    fit = solve_and_verify(x, y, loss=loss, weights=weights)
    assert fit.loss == pytest.approx(expected, rel=1e-10)


def test_epsilon_insensitive_loss_matches_linear_program():
    x, y = DATASETS["stackloss"]
    design, row_count = add_intercept_column(x), len(y)
    constraints = np.block([[design, -np.eye(row_count)], [-design, -np.eye(row_count)]])
    costs = np.append(np.zeros(4), np.ones(row_count) / row_count)
    bounds = [(None, None)] * 4 + [(0, None)] * row_count
    program = scipy.optimize.linprog(costs, constraints, np.append(y + 1.5, 1.5 - y), bounds=bounds)
    fit = solve_and_verify(x, y, loss=lambda p, y: jnp.maximum(jnp.abs(p - y) - 1.5, 0))
    assert (fit.method, fit.loss) == ("interior point", pytest.approx(program.fun, rel=1e-10))


def test_maximum_absolute_error_matches_linear_program():
    x, y = DATASETS["stackloss"]
    design, column = add_intercept_column(x), -np.ones((len(y), 1))
    constraints = np.block([[design, column], [-design, column]])
    program = scipy.optimize.linprog(
        [0, 0, 0, 0, 1], constraints, np.append(y, -y), bounds=(None, None)
    )
    fit = solve_and_verify(x, y, loss=lambda p, y: jnp.abs(p - y).max())
    assert fit.loss == pytest.approx(program.fun, rel=1e-8)


def test_quantile_on_many_rows_satisfies_subgradient_condition(rng):
    x = rng.randn(40_000, 3) * [1, 100, 1e-3] + 50
    y = x[:, 0] + rng.standard_t(2, len(x)) * (1 + np.abs(x[:, 0] - 50))
    residuals = solve_and_verify(x, y, loss=gf.losses.quantile(0.8)).predict(x) - y
    design, is_interpolated = add_intercept_column(x), np.abs(residuals) < 1e-8
    gradient = np.where(residuals > 0, 0.2, -0.8)[~is_interpolated] @ design[~is_interpolated]
    # The system is square: a basic solution interpolates one row per parameter.
    subgradients = np.linalg.solve(design[is_interpolated].T, -gradient)
    assert np.all((subgradients >= -0.8) & (subgradients <= 0.2))


@pytest.mark.parametrize("repeat_count", [1, 80])
@pytest.mark.parametrize("is_custom", [False, True], ids=["builtin", "custom"])
@pytest.mark.parametrize("name", ["poisson", "logistic"])
def test_likelihood_loss_matches_statsmodels(name, is_custom, repeat_count):
    x, y = DATASETS["diabetes"]
    y, reference_model = (y, sm.Poisson) if name == "poisson" else (1.0 * (y > 140), sm.Logit)
    loss = getattr(gf.losses, name)
    fit = solve_and_verify(
        np.tile(x, (repeat_count, 1)),
        np.tile(y, repeat_count),
        loss=(lambda p, y: loss(p, y)) if is_custom else loss,
    )
    # Repeating every row leaves the maximum-likelihood estimate unchanged.
    expected = reference_model(y, add_intercept_column(x)).fit(disp=0).params
    assert_allclose(get_coefficients(fit), expected, rtol=1e-7)
    assert fit.notes == ()


def test_censored_heteroscedastic_likelihood_matches_scipy(regression_data):
    x, y = regression_data[0][:, 0], regression_data[1]
    targets = {"value": np.minimum(y, 2), "censored": y > 2}

    def predict(p, x):
        return {"mean": p[0] + p[1] * x, "scale": jnp.exp(p[2] + p[3] * x)}

    def compute_loss(p, y):
        z = (y["value"] - p["mean"]) / p["scale"]
        return -jnp.where(y["censored"] > 0, norm.logcdf(-z), norm.logpdf(z) - jnp.log(p["scale"]))

    def compute_reference_objective(p):
        distribution = scipy.stats.norm(p[0] + p[1] * x, np.exp(p[2] + p[3] * x))
        return -np.where(y > 2, distribution.logsf(2), distribution.logpdf(y)).mean()

    fit = solve_and_verify(x, targets, model=predict, loss=compute_loss, init=np.zeros(4))
    expected = scipy.optimize.minimize(compute_reference_objective, [0, 0, 2, 0]).fun
    assert fit.loss == pytest.approx(expected, rel=1e-8)
    assert "local" in str(fit)


@pytest.mark.parametrize(
    ("x", "y", "loss", "reason"),
    [
        ([1, 2, 3, 4], [0, 0, 1, 1], gf.losses.logistic, "separable"),
        ([1, 2, 2, 4], [0, 0, 1, 1], gf.losses.logistic, "separable"),
        ([1, 2, 2, 4], [0, 0, 1, 1], optax.sigmoid_binary_cross_entropy, "infinity"),
        ([0, 0, 1, 1], [3, 5, 0, 0], gf.losses.poisson, "slope runs off.*zero counts"),
        ([1, 2, 3, 4], [1, 3, 2, 5], lambda p, y: p - y, "no lower bound"),
        ([1, 2, 3, 4], [1, 3, 2, 5], lambda p, y: (jnp.round(p) - y) ** 2, "zero everywhere"),
    ],
    ids=[
        "separation",
        "quasi_separation",
        "custom_quasi_separation",
        "zero_counts",
        "unbounded",
        "piecewise_constant",
    ],
)
def test_status_is_stopped_when_no_optimum_is_attained(x, y, loss, reason):
    problem = gf.Problem(x, y, loss=loss)
    with pytest.warns(gf.ConvergenceWarning, match=reason):
        fit = gf.solve(problem)
    assert fit.status == "stopped"
    assert gf.record(problem, [problem.init, fit.params]).status != "converged"


def test_status_is_stopped_when_one_softmax_class_is_separable():
    x, labels = datasets.load_iris(return_X_y=True)
    with pytest.warns(gf.ConvergenceWarning, match="infinity"):
        fit = gf.solve(gf.Problem(x, np.eye(3)[labels], loss=optax.softmax_cross_entropy))
    assert fit.status == "stopped"


def test_init_at_saddle_point_reaches_minimum():
    x, y = gf.datasets.line()
    fit = solve_and_verify(x, y, model=lambda p, x: p[0] * p[1] * x, init=[0, 0])
    assert fit.params[0] * fit.params[1] == pytest.approx(x @ y / (x @ x))


def test_model_with_custom_vjp_is_solved():
    @jax.custom_vjp
    def exp(z):
        return jnp.exp(z)

    exp.defvjp(lambda z: (jnp.exp(z),) * 2, lambda value, cotangent: (value * cotangent,))
    t = np.linspace(0, 1, 9)
    y = np.exp(-2 * t) + 1e-3 * np.cos(9 * t)
    fit = solve_and_verify(t, y, model=lambda k, t: exp(k * t), init=0)
    assert fit.params == pytest.approx(-2, abs=0.01)


@pytest.mark.parametrize("has_row_factors", [False, True], ids=["uniform", "row_factors"])
@pytest.mark.parametrize(
    ("formula", "is_convex"),
    [(lambda r: jnp.hypot(1, r), True), (lambda r: jnp.log1p(r**2), False)],
    ids=["convex", "nonconvex"],
)
def test_local_optimum_note_on_many_rows_follows_convexity(
    formula, is_convex, has_row_factors, rng
):
    x = rng.randn(6000)
    y = 2 * x + rng.randn(6000)
    # A loss that closes over one factor per row cannot be evaluated on a subset of the rows.
    factors = rng.rand(6000) if has_row_factors else 1
    notes = solve_and_verify(x, y, loss=lambda p, y: factors * formula(p - y)).notes
    assert ["local" in note for note in notes] == ([] if is_convex else [True])


@pytest.mark.parametrize("row_index", [0, 3001, 5999])
def test_local_optimum_note_when_loss_is_nonconvex_in_one_of_many_rows(row_index, rng):
    x = rng.randn(6000)
    y = 2 * x + rng.randn(6000)
    y[row_index] = 50

    def compute_loss(p, y):
        # The outlier's term dominates the sum, so the objective itself is not convex.
        return jnp.where(y > 40, 1e5 * jnp.log1p((p - y) ** 2), jnp.hypot(1, p - y))

    assert any("local" in note for note in solve_and_verify(x, y, loss=compute_loss).notes)
