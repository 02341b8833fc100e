"""`check_gradient` names the operation and the line of a mistake, and reaches every branch."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradfit as gf

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(20, 3)), _rng.normal(size=20)
PARAMS = {"w1": _rng.normal(size=(3, 4)), "b1": _rng.normal(size=4), "w2": _rng.normal(size=4)}


def compute_loss(params, x, *, strength, xp=jnp):
    hidden = xp.tanh(x @ params["w1"] + params["b1"])
    data_term = xp.mean((hidden @ params["w2"] - Y) ** 2)
    penalty = strength * (xp.sum(params["w1"] ** 2) + xp.sum(params["w2"] ** 2))
    return data_term + penalty


def make_gradient(has_tanh=True, penalty_factor=1.0, factor=1.0):
    def compute_gradient(params, x, *, strength, xp=None):
        hidden = np.tanh(x @ params["w1"] + params["b1"])
        outer = 2 * (hidden @ params["w2"] - Y) / len(Y)
        inner = np.outer(outer, params["w2"]) * (1 - hidden**2 if has_tanh else 1)
        decay = 2 * strength * penalty_factor
        gradient = {
            "w1": x.T @ inner + decay * params["w1"],
            "b1": inner.sum(axis=0),
            "w2": hidden.T @ outer + decay * params["w2"],
        }
        return {name: factor * value for name, value in gradient.items()}

    return compute_gradient


def find_line(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_location.py:{first + next(k for k, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize(
    ("slip", "kind", "text", "factor", "leaves"),
    [
        ({"has_tanh": False}, "chain_rule", "tanh", None, ("b1", "w1")),
        ({"penalty_factor": 0}, "term", "penalty =", 0, ("w1", "w2")),
        ({"penalty_factor": 0.5}, "term", "penalty =", 0.5, ("w1", "w2")),
    ],
)
def test_mistake_is_reported_once_with_its_line(slip, kind, text, factor, leaves):
    (mistake,) = gf.check_gradient(
        compute_loss, make_gradient(**slip), PARAMS, X, strength=0.1
    ).mistakes
    assert (mistake.kind, mistake.location, mistake.leaves) == (
        kind,
        find_line(compute_loss, text),
        leaves,
    )
    assert mistake.factor == pytest.approx(factor)
    assert mistake.location in mistake.message


def test_identical_function_elsewhere_gets_its_own_line():
    def first(w):
        return jnp.sum(jnp.sin(w) * w)

    def second(w):
        return jnp.sum(jnp.sin(w) * w)

    for fn in (first, second):
        (mistake,) = gf.check_gradient(fn, lambda w: np.sin(w) + w, np.ones(3)).mistakes
        assert (mistake.operation, mistake.location) == ("sin", find_line(fn, "sin"))


@pytest.mark.parametrize("factor", [60, 1 / 60, 3])
def test_factor_that_no_operation_shows_gets_no_cause(factor):
    check = gf.check_gradient(compute_loss, make_gradient(factor=factor), PARAMS, X, strength=0.0)
    assert "Look for a constant" in check.mistakes[0].message


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("slip", "kinds"), [({}, []), ({"factor": -1}, ["sign"]), ({"has_tanh": False}, ["wrong"])]
)
def test_numpy_pair_is_checked_by_finite_differences(slip, kinds, dtype):
    def compute_both(params, x, strength):
        params = {name: np.asarray(value, dtype) for name, value in params.items()}
        value = compute_loss(params, x.astype(dtype), strength=strength, xp=np)
        return float(value), make_gradient(**slip)(params, x, strength=strength)

    check = gf.check_gradient(compute_both, True, PARAMS, X, strength=0.1)
    assert [mistake.kind for mistake in check.mistakes] == kinds
    assert "autodiff" not in str(check)


def test_one_wrong_entry_of_a_large_numpy_network_is_found(rng):
    x, params = (
        rng.randn(20, 150),
        {"w1": rng.randn(150, 200) / 12, "b1": np.zeros(200), "w2": rng.randn(200) / 14},
    )

    def compute_wrong_gradient(*args, **kwargs):
        gradient = make_gradient()(*args, **kwargs)
        gradient["w1"][17, 83] += 0.01
        return gradient

    assert gf.check_gradient(compute_loss, make_gradient(), params, x, strength=0.1, xp=np).ok
    assert "w1[17, 83]" in str(
        gf.check_gradient(compute_loss, compute_wrong_gradient, params, x, strength=0.1, xp=np)
    )


@pytest.mark.parametrize("xp", [jnp, np], ids=["jax", "numpy"])
@pytest.mark.parametrize("inner_factor", [1, 2])
def test_branch_far_from_the_start_is_reached(xp, inner_factor):
    def compute_huber(w):
        r = xp.abs(w[0] + X @ w[1:] - (Y + 1e4))
        return xp.mean(xp.where(r < 1, r**2 / 2, r - 0.5))

    def compute_gradient(w):
        r = w[0] + X @ w[1:] - (Y + 1e4)
        slopes = np.where(np.abs(r) < 1, inner_factor * r, np.sign(r))
        return np.append(slopes.mean(), slopes @ X / len(Y))

    assert gf.check_gradient(compute_huber, compute_gradient, np.zeros(4)).ok == (inner_factor == 1)


def test_unreachable_branch_is_named():
    def fn(w):
        return jnp.sum(jnp.where(jnp.tanh(w) > 2, 0, w**2))

    check = gf.check_gradient(fn, lambda w: 2 * w, np.ones(2))
    assert check.ok
    assert find_line(fn, "tanh") in check.notes[0]


@pytest.mark.parametrize("xp", [jnp, np], ids=["jax", "numpy"])
@pytest.mark.parametrize(
    "guard",
    [lambda xp, p: p + 1e-10, lambda xp, p: xp.clip(p, 1e-7, 1 - 1e-7)],
    ids=["sum", "clip"],
)
def test_guard_against_log_of_zero_is_no_false_alarm(xp, guard):
    labels = Y > 0

    def fn(w):
        p = 1 / (1 + xp.exp(-X @ w))
        return -xp.mean(labels * xp.log(guard(xp, p)) + (1 - labels) * xp.log(guard(xp, 1 - p)))

    gf.testing.assert_gradient(fn, lambda w: (jax.nn.sigmoid(X @ w) - labels) @ X / 20, np.zeros(3))


def test_numpy_function_whose_in_place_edit_would_trace_differently():
    def fn(w):
        shifted = alias = w * 1
        shifted += w
        return (alias**2).sum()

    assert gf.check_gradient(fn, lambda w: 8 * w, np.ones(2)).ok


@pytest.mark.parametrize(
    ("fn", "gradient", "message"),
    [
        (lambda w: np.sum(np.exp(w)) + np.random.rand(), np.exp, "for the same arguments"),
        (lambda w: np.exp(w).sum(), None, "no autodiff"),
        (lambda w: (np.exp(w).sum(), np.exp(w)), np.exp, "pass True"),
        (lambda w: np.exp(w).sum(), True, r"\(value, derivative\)"),
    ],
)
def test_invalid_numpy_function_is_rejected(fn, gradient, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.check_gradient(fn, gradient, np.ones(2))


@pytest.mark.parametrize("delta", [3, 10, 50])
@pytest.mark.parametrize("sign", [1, -1])
def test_both_tails_of_a_branch_are_reached(delta, sign):
    def huber(w):
        return jnp.where(abs(w) < delta, w * w / 2, delta * (abs(w) - delta / 2))

    assert not gf.check_gradient(huber, lambda w: w if abs(w) < delta else sign * delta, 0.0).ok


@pytest.mark.parametrize("xp", [jnp, np], ids=["jax", "numpy"])
def test_large_guard_is_no_false_alarm_in_either_derivative(xp):
    def loss(z, y):
        p = 1 / (1 + xp.exp(-z))
        return -(y * xp.log(p + 1e-7) + (1 - y) * xp.log(1 - p + 1e-7))

    def differentiate(z, y):
        p = 1 / (1 + np.exp(-z))
        return p - y, p * (1 - p)

    gf.testing.assert_loss_derivatives(loss, differentiate, 2 * Y, 1.0 * (X[:, 0] > 0))


def test_model_that_stores_its_parameters_keeps_the_given_ones():
    stored = {"w": np.ones(3)}

    def compute_both(params):
        stored.update(params)
        return np.exp(stored["w"]).sum(), {"w": np.exp(stored["w"])}

    assert gf.check_gradient(compute_both, True, stored).ok
    assert stored["w"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="does not depend on params"):
        gf.check_gradient(lambda _: compute_both({}), True, stored)
