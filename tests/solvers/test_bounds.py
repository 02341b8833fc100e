"""`solve` within bounds and with fixed parameters, against SciPy and scikit-learn."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet

import gradfit as gf
from tests.oracles import add_intercept_column, get_coefficients
from tests.solvers.assertions import solve_and_verify

INFINITY = np.inf
# For the intercept and the three slopes of `regression_data`, whose optimum is (4, 1.5, -2, 0.7).
BOXES = {
    "slopes": ([-INFINITY, 0, 0, 0], [INFINITY, 1.1, INFINITY, INFINITY]),
    "intercept": ([-INFINITY] * 4, [0.3, INFINITY, INFINITY, INFINITY]),
    "inactive": ([-10] * 4, [10] * 4),
    "excludes_zero": ([5, 2, -1.7, -3], [9, 3, -0.1, -0.1]),
}
parametrize_boxes = pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)


def make_bounds(box):
    (lower, upper) = np.array(box, float)
    return {"intercept": (lower[0], upper[0]), "slope": (lower[1:], upper[1:])}


def assert_history_within(fit, box):
    assert np.all((fit.history.vectors >= box[0]) & (fit.history.vectors <= box[1]))


@parametrize_boxes
def test_least_squares_matches_lsq_linear(box, regression_data):
    x, y = regression_data
    fit = solve_and_verify(x, y, bounds=make_bounds(box))
    expected = scipy.optimize.lsq_linear(add_intercept_column(x), y, box, method="bvls")
    assert_allclose(get_coefficients(fit), expected.x, rtol=1e-9, atol=1e-12)
    is_at_bound = (get_coefficients(fit) == box[0]) | (get_coefficients(fit) == box[1])
    assert_array_equal(is_at_bound, expected.active_mask != 0)
    assert any("bound" in note for note in fit.notes) == is_at_bound.any()
    assert_history_within(fit, box)


def test_ill_conditioned_columns_match_lsq_linear():
    x, y = gf.datasets.longley()
    fit = solve_and_verify(x, y, bounds={"slope[1]": (0, None)})
    lower = np.where(np.arange(7) == 2, 0, -INFINITY)
    expected = scipy.optimize.lsq_linear(add_intercept_column(x), y, (lower, INFINITY), "bvls").x
    assert_allclose(get_coefficients(fit), expected, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("shape", [(300, 120), (40, 90), (60, 1200)])
def test_nonnegative_least_squares_matches_nnls(shape, rng):
    x, y = np.abs(rng.randn(*shape)), rng.randn(shape[0])
    fit = solve_and_verify(x, y, bounds={"slope": (0, None)}, fixed=["intercept"])
    assert fit.loss == pytest.approx(scipy.optimize.nnls(x, y)[1] ** 2 / len(y), rel=1e-8)


@pytest.mark.parametrize("column_count", [8, 1100])
def test_positive_elastic_net_matches_scikit_learn(column_count, rng):
    x = rng.randn(100, column_count)
    y = x[:, :4] @ [2, -3, 1, -1] + rng.randn(100)
    penalty = gf.penalties.elastic_net(0.3, 0.15)
    fit = solve_and_verify(x, y, penalty=penalty, bounds={"slope": (0, None)})
    expected = ElasticNet(0.3, positive=True, tol=1e-13, max_iter=10**5).fit(x, y).coef_
    assert_allclose(fit.params["slope"], expected, atol=1e-8)
    assert_array_equal(fit.params["slope"] == 0, expected == 0)


@parametrize_boxes
@pytest.mark.parametrize("form", ["builtin", "maximum", "nonlinear"])
@pytest.mark.sampled(5)
def test_absolute_error_matches_linear_program(form, box, regression_data):
    x, y = regression_data
    design, slack = add_intercept_column(x), -np.eye(len(y))
    arguments = {"loss": gf.losses.mae}
    if form == "maximum":
        arguments, slack = {"loss": lambda p, y: jnp.abs(p - y).max()}, -np.ones((len(y), 1))
    elif form == "nonlinear":  # the same predictions, in a form that is not proved linear
        model = lambda p, x: jnp.sinh(jnp.arcsinh(gf.models.linear(p, x)))  # noqa: E731
        start = np.clip(np.ones(4), *box)
        arguments |= {"model": model, "init": {"intercept": start[0], "slope": start[1:]}}
    count = slack.shape[1]
    program = scipy.optimize.linprog(
        np.append(np.zeros(4), np.ones(count) / count),
        np.block([[design, slack], [-design, slack]]),
        np.append(y, -y),
        bounds=[*zip(*box, strict=True), *[(0, None)] * count],
    )
    fit = solve_and_verify(x, y, bounds=make_bounds(box), **arguments)
    assert fit.loss == pytest.approx(program.fun, rel=1e-7)
    assert_history_within(fit, box)


@parametrize_boxes
@pytest.mark.parametrize(
    "arguments",
    [
        {"loss": gf.losses.huber(1.0), "penalty": gf.penalties.ridge(0.1)},
        {"loss": gf.losses.log_cosh, "penalty": lambda p: 0.01 * jnp.sum(p["slope"] ** 2) ** 2},
    ],
    ids=["huber_ridge", "custom_penalty"],
)
@pytest.mark.sampled(3)
def test_smooth_objective_matches_scipy(arguments, box, regression_data):
    fit = solve_and_verify(*regression_data, bounds=make_bounds(box), **arguments)
    objective = lambda w: fit.problem.objective({"intercept": w[0], "slope": w[1:]})  # noqa: E731
    limits = list(zip(*box, strict=True))
    expected = scipy.optimize.minimize(
        objective, get_coefficients(fit) + 0.1, bounds=limits, tol=1e-14
    )
    assert fit.loss <= expected.fun * (1 + 1e-12)
    assert_allclose(get_coefficients(fit), expected.x, atol=1e-4)


def test_many_nonlinear_parameters_are_solved_within_bounds(rng):
    targets = rng.uniform(-0.9, 0.9, 500)
    fit = solve_and_verify(
        np.arange(500), targets, model=lambda p, x: jnp.tanh(p), init=np.zeros(500), bounds=(0, 0.5)
    )
    assert_allclose(fit.params, np.clip(np.arctanh(targets), 0, 0.5), atol=1e-6)


def test_infinite_slope_at_a_bound_is_an_optimum():
    model = lambda p, x: jnp.sqrt(p["d"]) * x + p["c"]  # noqa: E731
    fit = solve_and_verify(
        [1, 2, 3], [3, 2, 1], model=model, init={"d": 1, "c": 0}, bounds={"d": (0, None)}
    )
    assert (fit.params["d"], fit.params["c"]) == (0, pytest.approx(2))


def test_status_is_stopped_at_a_bound_that_does_not_hold(regression_data):
    x, y = regression_data
    for model in (gf.models.linear, lambda p, x: jnp.sinh(jnp.arcsinh(gf.models.linear(p, x)))):
        problem = gf.Problem(x, y, model=model, init=gf.models.linear_init(x, y))
        held = gf.solve(problem.replace(fixed=["slope[0]"])).params
        assert (
            gf.record(problem.replace(bounds={"slope[0]": (None, 0)}), held).status == "converged"
        )
        assert gf.record(problem.replace(bounds={"slope[0]": (0, None)}), held).status == "stopped"


def test_fixed_nonlinear_parameter_leaves_an_exact_linear_fit(rng):
    t, y = np.linspace(0, 5, 20), rng.randn(20)
    model = lambda p, t: p["a"] * jnp.exp(-p["k"] * t) + p["c"]  # noqa: E731
    problem = gf.Problem(t, y, model=model, init={"a": 1, "k": 0.7, "c": 0}, fixed="k")
    fit = gf.normal_equation(problem)
    slope, intercept = np.polyfit(np.exp(-0.7 * t), y, 1)
    assert_allclose([fit.params[name] for name in "akc"], [slope, 0.7, intercept])


def test_penalty_counts_a_fixed_leaf(regression_data):
    x, y = regression_data
    init, penalty = {"intercept": 3.0, "slope": np.zeros(3)}, gf.penalties.lasso(0.5, skip=())
    fit = solve_and_verify(x, y, init=init, fixed=["intercept"], penalty=penalty)
    assert fit.loss == pytest.approx(gf.losses.mse(fit.predict(x), y) + penalty(fit.params))


def test_normal_equation_refuses_bounds(line_problem):
    with pytest.raises(ValueError, match=r"has bounds on slope\. Use solve"):
        gf.normal_equation(line_problem.replace(bounds={"slope": (0, 1)}))


def test_saddle_between_finite_bounds_is_stopped():
    problem = gf.Problem.from_function(
        lambda p: p[0] ** 2 - p[1] ** 2, np.full(2, 1e-20), bounds=(-1, 1)
    )
    assert gf.record(problem, problem.init).status == "stopped"
    assert gf.solve(problem).loss == pytest.approx(-1)


def test_rate_is_not_unique_when_its_amplitude_is_at_a_bound():
    t = np.linspace(0, 10, 25)
    model = lambda p, t: p["a"] * jnp.exp(-p["k"] * t)  # noqa: E731
    fit = solve_and_verify(t, -np.exp(-t), model=model, init={"a": 1, "k": 1}, bounds=(0, None))
    assert fit.params["a"] == 0
    assert "k has no effect" in " ".join(fit.notes)
