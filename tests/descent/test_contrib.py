"""Every optimiser in optax and `optax.contrib` follows a bare loop, or is refused."""

import inspect

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import gradfit as gf
from tests.descent.test_optimizers import OPTAX_FACTORIES

RATE, STEPS = 0.01, 12
_adversary = optax.chain(contrib.normalize(), optax.sgd(0.05))
SPECIAL = {
    "cocob": contrib.cocob,
    "lbfgs": optax.lbfgs,
    "polyak_sgd": optax.polyak_sgd,
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=0),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(RATE)),
    "reduce_on_plateau": lambda: optax.chain(
        optax.sgd(RATE), contrib.reduce_on_plateau(rtol=0.5, patience=1)
    ),
    "sam": lambda: contrib.sam(optax.sgd(RATE), _adversary),
    "sam_opaque": lambda: contrib.sam(optax.sgd(RATE), _adversary, opaque_mode=True),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(RATE), RATE),
}
NOT_OPTIMIZERS = {
    *("normalize", "schedule_free_eval_params", "hutchinson_estimator_diag_hessian"),
    *("dpsgd", "differentially_private_aggregate"),
}
CONTRIB_FACTORIES = {
    name: factory
    for name, factory in sorted(vars(contrib).items())
    if inspect.isfunction(factory)
    and not name.startswith("scale_by")
    and name not in NOT_OPTIMIZERS
}
FACTORIES = OPTAX_FACTORIES | CONTRIB_FACTORIES | SPECIAL


def run_bare_loop(name, optimizer, objective, params):
    @jax.jit
    def take_step(params, state):
        value, grads = jax.value_and_grad(objective)(params)
        extra = {}
        if name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"):
            extra = {"value": value}
        elif name == "lbfgs":
            extra = {"value": value, "grad": grads, "value_fn": objective}
        elif name == "sophia":
            extra = {"obj_fn": objective}
        elif name == "sam_opaque":
            extra = {"grad_fn": lambda params, _: jax.grad(objective)(params)}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = take_step(params, state)
    return contrib.schedule_free_eval_params(state, params) if "schedule_free" in name else params


@pytest.mark.sampled(8)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::gradfit.DivergenceWarning")
@pytest.mark.parametrize("name", FACTORIES)
def test_optimizer_follows_bare_loop(name):
    optimizer = FACTORIES[name]() if name in SPECIAL else FACTORIES[name](RATE)
    x, y = gf.datasets.plane()
    init = {"intercept": np.ones(2), "slope": np.eye(2)}
    problem = gf.Problem(x, np.column_stack([y, -y]), init=init)
    expected = run_bare_loop(name, optimizer, problem.objective, problem.init)
    actual = gf.fit(problem, optimizer, steps=STEPS).params
    for leaf in init:
        assert_allclose(actual[leaf], expected[leaf], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (contrib.dpsgd(RATE, 1.0, 0.1, key=0), "each row's gradient"),
        (optax.chain(optax.clip(1), optax.lookahead(optax.sgd(RATE), 2, 0.5)), "two copies"),
    ],
)
def test_optimizer_that_needs_another_loop_is_refused(optimizer, message, line_problem):
    with pytest.raises(TypeError, match=message):
        gf.fit(line_problem, optimizer)
