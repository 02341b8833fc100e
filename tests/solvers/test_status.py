"""A status that is true: whatever the loss's constant and units, and at degenerate optima."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import gammaln
from sklearn import datasets
from sklearn.preprocessing import scale

import gradfit as gf


def list_kinds(fit):
    return [finding.kind for finding in gf.explain(fit).findings]


def solve_without_optimum(problem, match):
    """Return the fit and its warning, after asserting that `solve` and `explain` agree."""
    with pytest.warns(gf.ConvergenceWarning, match=match) as caught:
        fit = gf.solve(problem)
    warning, finding = caught[0].message, gf.explain(fit).findings[0]
    assert (fit.status, finding.kind) == ("stopped", warning.reason)
    assert finding.message in warning.message
    assert gf.record(problem, [problem.init, fit.params]).status == "stopped"
    return fit, warning


def test_poisson_guess_with_the_wrong_slope_is_stopped(rng):
    x = rng.randn(2000)
    problem = gf.Problem(x, rng.poisson(20_000 * np.exp(0.001 * x)), loss=gf.losses.poisson)
    best = gf.solve(problem).params
    assert gf.record(problem, [problem.init, {**best, "slope": -0.001}]).status == "stopped"
    assert gf.record(problem, [problem.init, best]).status == "converged"


BASE_LOSSES = {
    "squared": lambda p, y: (p - y) ** 2,
    "huber": optax.huber_loss,
    "gamma": lambda p, y: y / p + jnp.log(p),
}


@pytest.mark.parametrize(
    ("factor", "constant"), [(1, 0), (1, 1e8), (1, -1e5), (1e-20, 0), (1e20, 0)]
)
@pytest.mark.parametrize("name", BASE_LOSSES)
@pytest.mark.sampled(4)
def test_status_is_independent_of_constant_and_units(name, factor, constant, rng):
    t = np.linspace(0, 4, 60)
    problem = gf.Problem(
        t,
        20 * np.exp(-0.5 * t) * (1 + 0.05 * rng.randn(60)),
        model=lambda p, t: p[0] * jnp.exp(-p[1] * t),
        loss=BASE_LOSSES[name],
        init=np.array([15, 0.4]),
    )
    expected = gf.solve(problem).params
    problem = problem.replace(loss=lambda p, y: factor * BASE_LOSSES[name](p, y) + constant)
    fit = gf.solve(problem)
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.params, expected, rtol=1e-6)
    statuses = [gf.record(problem, [problem.init, expected * (1 + e)]).status for e in (1e-6, 1e-3)]
    assert statuses == ["converged", "stopped"]


@pytest.mark.parametrize("constant", [0, 1e9, -1e9])
@pytest.mark.filterwarnings("ignore::gradfit.DivergenceWarning")
def test_divergence_is_independent_of_a_constant(constant, line_problem):
    problem = line_problem.replace(loss=lambda p, y: (p - y) ** 2 + constant)
    assert gf.fit(problem, gf.sgd(3.1e-4), steps=20).status == "diverged"


def compute_powell_residuals(p):
    return jnp.stack(
        [
            p[0] + 10 * p[1],
            5**0.5 * (p[2] - p[3]),
            (p[1] - 2 * p[2]) ** 2,
            10**0.5 * (p[0] - p[3]) ** 2,
        ]
    )


@pytest.mark.parametrize("form", ["zero_targets", "unit_targets", "shifted", "bare"])
@pytest.mark.sampled(4)
def test_singular_zero_residual_minimum_is_converged(form):
    init, offset, shift = np.array([3.0, -1, 0, 1]), form == "unit_targets", form == "shifted"
    problem = gf.Problem(
        np.arange(4),
        np.zeros(4) + offset,
        model=lambda p, x: compute_powell_residuals(p - shift)[x.astype(int)] + offset,
        init=init,
    )
    if form == "bare":
        problem = gf.Problem.from_function(
            lambda p: jnp.sum(compute_powell_residuals(p) ** 2), init
        )
    fit = gf.solve(problem)
    assert (fit.status, list_kinds(fit)) == ("converged", ["converged"])
    np.testing.assert_allclose(fit.params, shift, atol=1e-5)
    assert not any("restart" in note or "unique" in note for note in fit.notes)


@pytest.mark.parametrize("strength", [1e-4, 1e-3, 0.0302, 0.132, 1, 10])
@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine], ids=["iris", "wine"])
@pytest.mark.sampled(12)
def test_softmax_with_a_ridge_is_converged_and_not_unique(load, strength):
    x, labels = load(return_X_y=True)
    penalty = gf.penalties.ridge(strength)
    fit = gf.solve(
        gf.Problem(scale(x), np.eye(3)[labels], loss=optax.softmax_cross_entropy, penalty=penalty)
    )
    (note,) = [note for note in fit.notes if "not unique" in note]
    assert fit.status == "converged"
    assert "the intercept sums to 0" in note
    assert ("not_unique", note) == gf.explain(fit).findings[0]


@pytest.mark.parametrize(
    "model",
    [lambda p, t: p[0] * p[1] * jnp.exp(-p[2] * t), lambda p, t: p[0] * jnp.exp(p[1] - p[2] * t)],
    ids=["product", "exponent"],
)
def test_redundant_parameters_are_converged_and_not_unique(model, rng):
    t = np.linspace(0, 4, 40)
    y = 20 * np.exp(-0.5 * t) + 0.2 * rng.randn(40)
    fit = gf.solve(gf.Problem(t, y, model=model, init=np.ones(3)))
    assert (fit.status, list_kinds(fit)) == ("converged", ["not_unique", "converged"])
    assert "made up of params[0] and params[1], so" in " ".join(fit.notes)


def test_coefficient_of_zero_is_a_unique_optimum():
    t = np.linspace(0, 4, 40)
    model, init = (lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2]), np.array([15, 0.4, 1])
    fit = gf.solve(gf.Problem(t, 20 * np.exp(-0.5 * t), model=model, init=init))
    assert (fit.status, list_kinds(fit)) == ("converged", ["converged"])


@pytest.mark.parametrize(
    ("compute_size", "start"),
    [(jnp.exp, 0.0), (lambda size: size, 1.0), (lambda alpha: 1 / alpha, 1.0)],
    ids=["log_size", "size", "alpha"],
)
@pytest.mark.sampled(3)
def test_negative_binomial_on_underdispersed_counts_is_stopped(compute_size, start, rng):
    def predict(p, x):
        return {"mean": jnp.exp(p["a"] + p["b"] * x), "size": compute_size(p["shape"]) + 0 * x}

    def compute_loss(p, y):
        mean, size = p["mean"], p["size"]
        logs = size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))
        return gammaln(size) + gammaln(y + 1) - gammaln(y + size) - logs

    init = {"a": 1.0, "b": 0.0, "shape": start}
    problem = gf.Problem(
        rng.randn(200), rng.binomial(10, 0.5, 200), model=predict, loss=compute_loss, init=init
    )
    _, warning = solve_without_optimum(problem, "keeps falling")
    assert warning.parameters == ("shape",)


@pytest.mark.parametrize(
    ("form", "noise"),
    [("rate", 0), ("rate", 0.01), ("width", 0), ("width", 0.01), ("bounded_width", 0.01)],
)
@pytest.mark.sampled(3)
def test_sigmoid_through_a_jump_is_stopped(form, noise, rng):
    x = np.arange(20.0)
    # The two rows beside the jump overshoot, so that no finite slope fits them better.
    y = (x > 9.5) + noise * np.where(np.abs(x - 9.5) < 3, np.sign(x - 9.5), rng.randn(20))
    steepness = (lambda p: p["k"]) if form == "rate" else (lambda p: 1 / p["k"])
    model = lambda p, x: 1 / (1 + jnp.exp(-steepness(p) * (x - p["center"])))  # noqa: E731
    problem = gf.Problem(x, y, model=model, init={"center": 8.0, "k": 1.0})
    problem = problem.replace(bounds=(0, None) if form == "bounded_width" else None)
    _, warning = solve_without_optimum(problem, "keeps falling")
    assert "k" in warning.parameters


def test_handwritten_logistic_regression_on_quasi_separated_classes_is_stopped():
    problem = gf.Problem(
        [0, 0, 0, 0, 1, 1, 1],
        [0, 1, 0, 1, 1, 1, 1],
        model=lambda p, x: jax.nn.sigmoid(p["a"] + p["b"] * x),
        loss=lambda p, y: -jnp.where(y > 0, jnp.log(p), jnp.log1p(-p)),
        init={"a": 0.0, "b": 0.0},
    )
    solve_without_optimum(problem, "b runs off to infinity")


def test_saturation_curve_through_a_straight_line_is_stopped():
    x = np.linspace(1, 10, 12)
    model = lambda p, x: p["v"] * x / (p["K"] + x)  # noqa: E731
    problem = gf.Problem(
        x, 2 * x + 0.01 * x**2, model=model, init={"v": 20, "K": 5}, bounds=(0, None)
    )
    solve_without_optimum(problem, "K and v run off to infinity")


def test_step_position_is_named_as_having_no_gradient(rng):
    x = np.linspace(0, 10, 50)
    problem = gf.Problem(
        x,
        np.where(x < 6.3, 1, 4) + 0.1 * rng.randn(50),
        model=lambda p, x: jnp.where(x < p["edge"], p["low"], p["high"]),
        init={"edge": 5.0, "low": 0.0, "high": 5.0},
    )
    fit, warning = solve_without_optimum(
        problem, "gradient for edge is zero everywhere.*a comparison"
    )
    assert (warning.reason, warning.parameters) == ("zero_gradient", ("edge",))
    assert fit.params["edge"] == pytest.approx(6.3, abs=0.21)
    finding = gf.explain(gf.fit(problem, gf.sgd(0.3))).findings[0]
    assert finding.kind == "zero_gradient"
    assert "edge" in finding.message


def make_gaussian_problem(y):
    """A line with a free noise scale."""
    return gf.Problem(
        np.linspace(0, 10, len(y)),
        y,
        model=lambda p, x: (p["a"] + p["b"] * x, p["s"]),
        loss=lambda p, y: 0.5 * ((y - p[0]) / p[1]) ** 2 + jnp.log(p[1]),
        init=dict.fromkeys("abs", 1.0),
    )


def test_likelihood_of_data_without_noise_is_stopped():
    with pytest.warns(gf.ConvergenceWarning):
        assert gf.solve(make_gaussian_problem(np.linspace(1, 21, 25))).status == "stopped"


def test_parameter_far_below_its_scale_is_not_taken_to_run_off(rng):
    x = np.linspace(0, 10, 25)
    y = 1e12 * (1 + 2 * x + rng.randn(25))
    params = gf.solve(make_gaussian_problem(y)).params
    np.testing.assert_allclose([params["b"], params["a"]], np.polyfit(x, y, 1), rtol=1e-6)


def test_norm_with_a_minimum_of_zero_is_converged_and_unique():
    fit = gf.solve(gf.Problem(np.arange(3), np.arange(3), loss=lambda p, y: jnp.linalg.norm(p - y)))
    assert (fit.status, fit.notes) == ("converged", ())


def test_point_that_falls_only_along_a_parabola_is_stopped():
    problem = gf.Problem.from_function(
        lambda p: (p[1] - p[0] ** 2) * (p[1] - 2 * p[0] ** 2), np.zeros(2)
    )
    assert gf.record(problem, problem.init).status == "stopped"


def test_zero_inflation_that_tends_to_none_is_stopped():
    counts = np.repeat([0.0, 1, 2, 3, 4], [20, 60, 70, 40, 10])

    def compute_objective(p):
        poisson = jax.scipy.stats.poisson.pmf(counts, jnp.exp(p["log_rate"]))
        weight = jax.nn.sigmoid(p["logit"])
        return -jnp.log(weight * (counts == 0) + (1 - weight) * poisson).sum()

    problem = gf.Problem.from_function(compute_objective, {"logit": 0, "log_rate": 0})
    solve_without_optimum(problem, "logit runs off")


def test_flat_side_of_a_hinge_is_an_attained_minimum():
    problem = gf.Problem.from_function(lambda p: jnp.tanh(jnp.maximum(3 - p, 0) ** 2), 4.0)
    assert gf.record(problem.replace(init=2.0), [2.0, 3.5]).status == "converged"


def test_float32_poisson_descent_is_stopped_short_of_the_optimum(rng):
    x = rng.randn(80).astype(np.float32)
    counts = rng.poisson(1e4 * np.exp(0.1 * x)).astype(np.float32)
    problem = gf.Problem(x, counts, loss=gf.losses.poisson)
    best = gf.solve(problem).params
    guess = {**best, "intercept": best["intercept"] + 0.01}
    statuses = [gf.record(problem, [problem.init, params]).status for params in (guess, best)]
    assert statuses == ["stopped", "converged"]


def test_step_that_fits_perfectly_is_converged_and_not_unique():
    x = np.linspace(0, 10, 30)
    model = lambda p, x: jnp.where(x < p["edge"], 0, p["high"])  # noqa: E731
    fit = gf.solve(gf.Problem(x, x > 4.2, model=model, init={"edge": 6, "high": 2}))
    assert (fit.status, fit.loss) == ("converged", pytest.approx(0))
    assert "not unique: the gradient for edge is zero" in " ".join(fit.notes)
