"""`check_optimizer` on hand-written optimisers with one slip each."""

import numpy as np
import optax
import pytest

import gradfit as gf


def make_adam(slip=None, rate=0.01, b1=0.9, b2=0.999, eps=1e-8):
    def step(w, g, state):
        m, v, t = b1 * state[0] + (1 - b1) * g, b2 * state[1] + (1 - b2) * g**2, state[2] + 1
        count = t - (slip == "from_zero")
        m_hat = m if slip in ("uncorrected", "first_uncorrected") else m / (1 - b1**count)
        v_hat = v if slip == "uncorrected" else v / (1 - b2**count)
        root = np.sqrt(v_hat + eps) if slip == "inside" else np.sqrt(v_hat) + eps
        carried = {"stateless": state, "count": (m, v, 0), "corrected_state": (m_hat, v_hat, t)}
        return w - rate * m_hat / (v_hat + eps if slip == "no_root" else root), carried.get(
            slip, (m, v, t)
        )

    return gf.make_optimizer(step, lambda w: (0 * w, 0 * w, 0))


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, []),
        ({"slip": "uncorrected"}, ["bias_correction"]),
        ({"slip": "first_uncorrected"}, ["bias_correction"]),
        ({"slip": "from_zero"}, ["bias_correction"]),
        ({"slip": "inside"}, ["epsilon"]),
        ({"eps": 1e-6}, ["epsilon"]),
        ({"slip": "stateless"}, ["state"]),
        ({"slip": "count"}, ["state"]),
        ({"slip": "corrected_state"}, ["state"]),
        ({"b1": 0.999, "b2": 0.9}, ["hyperparameter"]),
        ({"b2": 0.99}, ["hyperparameter"]),
        ({"slip": "inside", "b1": 0.8}, ["epsilon", "hyperparameter"]),
        ({"rate": -0.01}, ["sign"]),
        ({"rate": 0.03}, ["factor"]),
        ({"slip": "no_root"}, ["wrong"]),
    ],
    ids=str,
)
def test_slip_in_adam_is_named(options, kinds):
    check = gf.check_optimizer(make_adam(**options), optax.adam(0.01))
    assert [mistake.kind for mistake in check.mistakes] == kinds, check


@pytest.mark.parametrize(
    ("optimizer", "reference", "text"),
    [
        (optax.sgd(0.1, 0.8), optax.sgd(0.1, 0.9), "were 0.8, where the reference's is 0.9"),
        (optax.sgd(0.9, 0.1), optax.sgd(0.1, 0.9), "rate and the momentum are swapped"),
        (optax.sgd(0.1, 0.9), optax.sgd(0.1, 0.9, nesterov=True), "Nesterov"),
        (optax.rmsprop(0.1, eps_in_sqrt=False), optax.rmsprop(0.1), "Epsilon is misplaced"),
        (optax.rmsprop(0.1, 0.1), optax.rmsprop(0.1), "b2 and 1 − b2 are swapped"),
        (optax.adagrad(0.1, 0.0), optax.adagrad(0.1), "starts at 0"),
        (optax.adam(0.1), optax.adamw(0.1, weight_decay=0.05), "weight decay is missing"),
        (optax.sgd(0.1), optax.sgd(0.1, 0.9), "does not carry the momentum"),
        (optax.lion(0.1, b1=0.5), optax.lion(0.1), "first to differ"),
    ],
)
def test_message_names_the_difference(optimizer, reference, text):
    with pytest.raises(AssertionError, match=text.replace(" ", r"\s")):
        gf.testing.assert_optimizer(optimizer, reference)


def test_optimizer_with_python_state_and_dict_parameters_passes():
    velocity = {}

    def step(params, grads, state):
        for name in params:
            velocity[name] = 0.9 * velocity.get(name, 0) + grads[name]
            params[name] -= 0.1 * velocity[name]
        return params, state

    gf.testing.assert_optimizer(gf.make_optimizer(step), optax.sgd(0.1, 0.9))


def test_reference_that_needs_the_objective_is_rejected():
    with pytest.raises(TypeError, match="needs more than gradients"):
        gf.check_optimizer(optax.sgd(0.1), optax.lbfgs())
