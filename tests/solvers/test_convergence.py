"""When a fit's status is "converged" and when it is "stopped"."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from sklearn.linear_model import Lasso, QuantileRegressor

import gradfit as gf
from tests.helpers import measure_peak_memory
from tests.oracles import add_intercept_column, solve_lstsq


def compute_status(problem, coefficients):
    params = {"intercept": coefficients[0], "slope": coefficients[1:]}
    return gf.record(problem, [problem.init, params]).status


def compute_absolute_error(predictions, targets):
    return jnp.abs(predictions - targets)


@pytest.mark.parametrize(
    "loss", [gf.losses.mse, lambda p, y: optax.huber_loss(p, y, delta=1e3)], ids=["mse", "huber"]
)
@pytest.mark.parametrize(
    ("relative_excess", "expected"), [(0.5e-6, "converged"), (2e-6, "stopped")]
)
def test_tolerance_is_one_millionth_of_the_loss(loss, relative_excess, expected, regression_data):
    x, y = regression_data
    coefficients = solve_lstsq(x, y)
    optimal_loss = np.mean((add_intercept_column(x) @ coefficients - y) ** 2)
    coefficients[0] += np.sqrt(relative_excess * optimal_loss)
    assert compute_status(gf.Problem(x, y, loss=loss), coefficients) == expected


@pytest.mark.parametrize("offset", [2000, 1e9])
def test_status_is_stopped_when_ill_conditioned(offset, regression_data):
    x, y = regression_data
    problem = gf.Problem(x[:, 0] + offset, y, loss=lambda p, y: optax.huber_loss(p, y))
    assert gf.fit(problem, gf.sgd(0.5 / offset**2), steps=3000).status == "stopped"
    assert gf.fit(problem, optax.lbfgs(), steps=50, standardize=True).status == "converged"


def test_status_is_stopped_when_ill_conditioned_in_float32():
    x = np.arange(2000, 2021, dtype=np.float32)
    assert gf.fit(gf.Problem(x, 3 * x + 1), gf.sgd(1e-7), steps=100).status == "stopped"


def test_logistic_status_is_converged_only_at_maximum_likelihood(regression_data):
    x, y = regression_data[0], regression_data[1] > np.median(regression_data[1])
    problem = gf.Problem(x, y, loss=optax.sigmoid_binary_cross_entropy)
    optimum = sm.Logit(y, add_intercept_column(x)).fit(disp=0).params
    assert compute_status(problem, optimum) == "converged"
    assert compute_status(problem, 1.01 * optimum) == "stopped"
    separable_problem = problem.replace(y=x[:, 0] > 0)
    assert gf.fit(separable_problem, optax.adam(1.0)).status == "stopped"


@pytest.mark.parametrize(
    ("arguments", "reference"),
    [
        ({"loss": compute_absolute_error}, QuantileRegressor(alpha=0)),
        ({"penalty": lambda p: jnp.abs(p["slope"]).sum()}, Lasso(0.5, tol=1e-14)),
    ],
    ids=["absolute_error", "lasso"],
)
def test_nonsmooth_status_is_converged_only_at_optimum(arguments, reference, regression_data):
    problem = gf.Problem(*regression_data, **arguments)
    reference.fit(*regression_data)
    optimum = np.append(reference.intercept_, reference.coef_)
    assert compute_status(problem, optimum) == "converged"
    assert compute_status(problem, optimum * [1.01, 1, 1, 1]) == "stopped"


def test_absolute_error_status_at_vertex_depends_on_optimality(regression_data):
    x, y = regression_data
    vertex = np.linalg.solve(add_intercept_column(x[:4]), y[:4])
    problem = gf.Problem(x, y, loss=compute_absolute_error)
    assert compute_status(problem, vertex) == "stopped"
    assert (
        compute_status(problem.replace(y=add_intercept_column(x) @ vertex), vertex) == "converged"
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": lambda p, x: p[0] * p[1] * x, "init": np.zeros(2)},
        {"model": lambda p, x: p**3 * x, "init": 0},
        {"loss": lambda p, y: jnp.round(p - y) ** 2},
    ],
    ids=["saddle", "inflection", "piecewise_constant"],
)
@pytest.mark.filterwarnings("ignore:The gradient is zero everywhere")
def test_status_is_stopped_at_stationary_point_that_is_no_minimum(overrides, line_problem):
    fit = gf.fit(line_problem.replace(**overrides), gf.sgd(1e-4), steps=5)
    assert (fit.history.grad_norm[-1], fit.status) == (0, "stopped")


def test_status_for_many_parameters_does_not_allocate_the_hessian(rng):
    parameter_count = 4000
    x = rng.randn(40, parameter_count - 1)
    problem = gf.Problem(
        x,
        x[:, 0] + rng.randn(40),
        loss=lambda p, y: jax.nn.softplus(p - y) + jax.nn.softplus(y - p),
        penalty=gf.penalties.ridge(10),
    )
    fit = gf.fit(problem, optax.lbfgs(), steps=60)

    def compute_statuses():
        return [gf.record(problem, [problem.init, fit.at(n).params]).status for n in (2, 60)]

    statuses, peak_bytes = measure_peak_memory(compute_statuses)
    assert statuses == ["stopped", "converged"]
    hessian_bytes = 8 * parameter_count**2
    assert peak_bytes < hessian_bytes / 2


def test_status_for_many_unpenalized_parameters_is_converged_only_at_optimum(rng):
    x = rng.randn(900, 350)
    problem = gf.Problem(
        x,
        x[:, 0] + rng.randn(900),
        loss=lambda p, y: jax.nn.softplus(p - y) + jax.nn.softplus(y - p),
    )
    fit = gf.fit(problem, optax.lbfgs(), steps=60)
    assert (fit.at(5).status, fit.status) == ("stopped", "converged")


def predict_decay(p, x):
    return p[0] * jnp.exp(-p[1] * x)


def predict_gaussian(p, x):
    return p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2))


@pytest.mark.parametrize(
    ("model", "domain", "true_params", "init"),
    [
        (predict_decay, (0, 10), [80, 0.4], [80, 432]),
        (predict_decay, (0, 10), [80, 0.4], [80, 200]),
        (predict_gaussian, (400, 700), [5, 550, 30], [1, 1, 1]),
    ],
    ids=["decay_432", "decay_200", "gaussian"],
)
def test_status_is_stopped_where_the_jacobian_vanishes(model, domain, true_params, init):
    x = np.linspace(*domain, 50)
    problem = gf.Problem(x, model(true_params, x), model=model, init=np.array(init))
    assert gf.record(problem, problem.init).status == "stopped"
    assert gf.record(problem, np.array(true_params)).status == "converged"
