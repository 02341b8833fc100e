"""Hand-written optimisers follow their own algorithm, however they keep their state."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.helpers import normalize_whitespace

RATE, BETA = 0.02, 0.9
PROBLEM = gf.Problem(*gf.datasets.plane())


class Momentum:
    def __init__(self):
        self.velocity = None

    def init(self, params):
        return ()

    def update(self, grads, state, params=None):
        previous = self.velocity or jax.tree.map(jnp.zeros_like, grads)
        self.velocity = jax.tree.map(lambda v, g: BETA * v + g, previous, grads)
        return jax.tree.map(lambda v: -RATE * v, self.velocity), state


def make_zeros(params):
    return jax.tree.map(lambda leaf: 0 * leaf, params)


def take_pure_step(params, grads, velocity):
    velocity = jax.tree.map(lambda v, g: BETA * v + g, velocity, grads)
    return jax.tree.map(lambda p, v: p - RATE * v, params, velocity), velocity


def take_in_place_step(params, grads, velocity):
    for name, value in params.items():
        velocity[name] = BETA * velocity[name] + grads[name]
        value -= RATE * velocity[name]
    return params, velocity


def take_numpy_step(params, grads, velocity):
    velocity = {name: np.add(BETA * np.asarray(velocity[name]), grads[name]) for name in params}
    return {name: params[name] - RATE * velocity[name] for name in params}, velocity


def take_lazy_step(params, grads, velocity):
    return take_pure_step(params, grads, make_zeros(params) if velocity is None else velocity)


def make_dict_optimizer():
    memory = {}

    def step(params, grads, state):
        params, velocity = take_lazy_step(params, grads, memory.get("velocity"))
        memory.update(velocity=velocity)
        return params, state

    return gf.make_optimizer(step)


def make_nonlocal_optimizer():
    velocity = None

    def step(params, grads, state):
        nonlocal velocity
        params, velocity = take_lazy_step(params, grads, velocity)
        return params, state

    return gf.make_optimizer(step)


def take_logged_step(params, grads, state, log):
    params, velocity = take_lazy_step(params, grads, log[-1])
    log.append(velocity)
    return params, state


MOMENTUM_FACTORIES = {
    "partial": lambda: gf.make_optimizer(functools.partial(take_logged_step, log=[None])),
    "attribute": Momentum,
    "chained_attribute": lambda: optax.chain(optax.identity(), Momentum()),
    "pure": lambda: gf.make_optimizer(take_pure_step, make_zeros),
    "in_place": lambda: gf.make_optimizer(take_in_place_step, make_zeros),
    "numpy": lambda: gf.make_optimizer(take_numpy_step, make_zeros),
    "lazy_state": lambda: gf.make_optimizer(take_lazy_step),
    "closure_dict": make_dict_optimizer,
    "nonlocal": make_nonlocal_optimizer,
}


@pytest.mark.parametrize("make", MOMENTUM_FACTORIES.values(), ids=MOMENTUM_FACTORIES)
def test_path_is_that_of_momentum(make):
    actual, expected = (gf.fit(PROBLEM, o, steps=20) for o in (make(), optax.sgd(RATE, BETA)))
    assert_allclose(actual.history.vectors, expected.history.vectors, rtol=1e-10)
    assert_allclose(actual.history.loss, expected.history.loss, rtol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {"batch_size": 32, "steps": 30}),
        ({"bounds": {"slope": (None, 1)}}, {"standardize": True, "tol": 1e-3}),
    ],
)
def test_uncompiled_loop_honors_the_options(arguments, options):
    problem = PROBLEM.replace(**arguments)
    actual, expected = (gf.fit(problem, o, **options) for o in (Momentum(), optax.sgd(RATE, BETA)))
    assert_allclose(actual.history.vectors, expected.history.vectors, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::gradfit.DivergenceWarning")
@pytest.mark.parametrize("source", ["generator", "module", "counter"])
def test_python_draws_differ_at_every_step(source, rng):
    counter = itertools.count(1)
    steps = {
        "generator": lambda p, g, s: (p + rng.rand(), s),
        "module": lambda p, g, s: (p + np.random.rand(), s),
        "counter": lambda p, g, s: (p + next(counter), s),
    }
    run = gf.fit(gf.Problem.from_function(jnp.sin, 0.0), gf.make_optimizer(steps[source]), steps=5)
    assert len(np.unique(np.diff(run.history.params).round(9))) == 5


def test_pure_step_is_compiled():
    def scale(gradient):
        assert isinstance(gradient, jax.core.Tracer)
        return RATE * gradient

    optimizer = gf.make_optimizer(lambda p, g, s: (p - scale(g), s))
    assert gf.fit(gf.Problem.from_function(jnp.square, 1.0), optimizer).status == "converged"


@pytest.mark.parametrize("name", ["attribute", "numpy"])
def test_explain_and_plots_leave_the_optimizer_alone(name):
    optimizer = MOMENTUM_FACTORIES[name]()
    comparison = gf.compare(PROBLEM, {"mine": optimizer}, steps=10)
    velocity = getattr(optimizer, "velocity", None)
    explanation = gf.explain(comparison.fits["mine"])
    assert gf.fit(PROBLEM, **explanation.advice).status == "converged"
    assert len(gf.plot.overview(comparison).axes) >= 4
    assert getattr(optimizer, "velocity", None) is velocity


def test_diverging_stateful_optimizer_warns():
    x, y = gf.datasets.line()
    with pytest.warns(gf.DivergenceWarning, match="keeps its state in Python"):
        gf.fit(gf.Problem(x, y), Momentum())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda params, grads: params, "make_optimizer"),
        (gf.sgd_step, "make_optimizer"),
        (optax.adam, r"Call it: adam\("),
        (gf.make_optimizer(lambda p, g, s: p), "return params, state"),
        (gf.make_optimizer(lambda p, g, s: (p["slope"], s)), "params of the shapes"),
    ],
)
def test_invalid_optimizer_is_rejected(optimizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.fit(PROBLEM, optimizer)


def test_newton_follows_iteratively_reweighted_least_squares(rng):
    x = np.column_stack([np.ones(50), rng.randn(50)])
    y, w = rng.rand(50) < 0.4, np.zeros(2)
    for _ in range(3):
        p = 1 / (1 + np.exp(-x @ w))
        w = w - np.linalg.solve((x.T * p * (1 - p)) @ x / 50 + 0.1 * np.eye(2), x.T @ (p - y) / 50)
    run = gf.fit(gf.Problem(x[:, 1], y, loss=gf.losses.logistic), gf.newton(0.1), steps=3)
    assert_allclose(run.history.vectors[-1], w)


@pytest.mark.parametrize("bounds", [None, {"slope": (0, None)}])
@pytest.mark.parametrize(
    "penalty",
    [gf.penalties.elastic_net(1, 0.1), lambda p: jnp.abs(p["slope"]).sum()],
    ids=["builtin", "own"],
)
def test_proximal_gradient_finds_exact_zeros(penalty, bounds, rng):
    x = rng.randn(80, 5) * [1, 2, 1, 3, 1] + 1
    problem = gf.Problem(x, x @ [2, -1, 0, 0, 0] + rng.randn(80), penalty=penalty, bounds=bounds)
    run, best = gf.fit(problem, gf.proximal_gradient(0.2), standardize=True), gf.solve(problem)
    assert run.status == "converged"
    assert (best.params["slope"] == 0).any()
    assert_allclose(run.params["slope"], best.params["slope"], rtol=1e-7)


def test_proximal_gradient_refuses_other_kinks():
    problem = PROBLEM.replace(penalty=lambda p: jnp.abs(jnp.diff(p["slope"])).sum())
    with pytest.raises(ValueError, match="other kinks"):
        gf.fit(problem, gf.proximal_gradient(0.1))


def generate_coordinate_steps(x, y, w, count):
    yield w
    for index in itertools.islice(itertools.cycle(range(len(w))), count):
        w[index] += x[:, index] @ (y - x @ w) / (x[:, index] @ x[:, index])
        yield w


def test_record_copies_from_a_generator_and_refuses_a_list_of_one_array():
    x, y = gf.datasets.stackloss()
    problem = gf.Problem(x, y, model=lambda w, x: x @ w, init=np.zeros(3))
    run = gf.record(problem, generate_coordinate_steps(x, y, np.zeros(3), 12))
    assert (np.diff(run.history.loss) < 0).all()
    explanation = gf.explain(run)
    assert "rate" not in normalize_whitespace(explanation).replace("rates", "")
    with pytest.raises(ValueError, match="every row of params is the same array"):
        gf.record(problem, list(generate_coordinate_steps(x, y, np.zeros(3), 12)))
    w = np.ones(2)
    with pytest.raises(ValueError, match="the same array"):
        gf.record(PROBLEM, [{"intercept": value, "slope": w} for value in range(3)])


@pytest.mark.parametrize(("rate", "decay"), [(0.1, 0.5), (0.01, 1.0), (0.05, 0.3)])
def test_explain_names_weight_decay(rate, decay):
    explanation = gf.explain(gf.fit(PROBLEM, optax.adamw(rate, weight_decay=decay)))
    assert explanation.findings[0].kind == "weight_decay"
    assert "drop the weight decay" in normalize_whitespace(explanation)
