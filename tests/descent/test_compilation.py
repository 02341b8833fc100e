"""Each computation compiles once, and a cached executable never replaces a changed function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests.oracles import get_coefficients, run_numpy_descent, solve_lstsq


def compute_first_iterate(learning_rate):
    return run_numpy_descent(*gf.datasets.line(), learning_rate, 1)[0][-1]


def test_compilation_events_fixture_records_a_compilation(compilation_events):
    jax.jit(lambda value: value + 1)(1)
    assert compilation_events


@pytest.mark.parametrize("is_custom", [False, True], ids=["builtin", "custom"])
def test_new_data_rate_and_step_count_do_not_recompile(is_custom, compilation_events):
    def run_fits(seed, rate, steps):
        arguments = {"penalty": gf.penalties.ridge(rate), "weights": np.arange(1, 101) + seed}
        if is_custom:
            arguments["model"] = lambda p, x: p[0] * x + p[1]
            arguments["loss"] = lambda p, y: optax.huber_loss(p, y, delta=1e5 * rate)
            arguments["init"] = (0, seed)
        problem = gf.Problem(*gf.datasets.line(seed), **arguments)
        optimizers = {"sgd": gf.sgd(rate), "adam": optax.adam(rate), "lbfgs": optax.lbfgs()}
        comparison = gf.compare(problem, optimizers, steps=steps)
        repr(comparison)  # Evaluates each status.
        minibatch_fit = gf.fit(problem, gf.sgd(rate), steps=steps, batch_size=8, standardize=True)
        minibatch_fit.predict([1])
        return problem, [minibatch_fit, *comparison.fits.values()]

    run_fits(0, 1e-4, 50)
    compilation_events.clear()
    problem, fits = run_fits(1, 2e-5, 77)
    assert compilation_events == []
    objective = jax.jit(problem.objective)
    for fit in fits:
        assert fit.history.step[-1] == 77
        assert fit.loss == pytest.approx(float(objective(fit.params)))


@pytest.mark.parametrize("loss", [gf.losses.mse, optax.huber_loss], ids=["builtin", "custom"])
@pytest.mark.usefixtures("compression_mode")
def test_sweep_compiles_once_for_all_rates(loss, line_problem, compilation_events):
    problem, learning_rates = line_problem.replace(loss=loss), np.logspace(-3, 0, 9)
    gf.sweep(problem, optax.adam, [0.2], steps=10)
    compilation_events.clear()
    fits = gf.sweep(problem, optax.adam, learning_rates, steps=10).fits
    assert compilation_events == []
    # Adam's first update has the learning rate as its magnitude, so each run used its own rate.
    first_slopes = [fit.history.params["slope"][1] for fit in fits.values()]
    assert_allclose(first_slopes, learning_rates, rtol=1e-6)


def test_sweep_trace_count_is_independent_of_rate_count(line_problem):
    def count_traces(learning_rates):
        trace_count = 0

        def compute_loss(predictions, targets):
            nonlocal trace_count
            trace_count += 1
            return optax.huber_loss(predictions, targets)

        gf.sweep(line_problem.replace(loss=compute_loss), optax.adam, learning_rates, steps=10)
        return trace_count

    single_rate_count = count_traces([0.2])
    assert 0 < count_traces(np.logspace(-3, 0, 9)) <= single_rate_count


def test_changed_closure_is_used_and_earlier_fit_keeps_its_status(line_problem):
    settings = {"delta": 1e3}

    def compute_loss(p, y):
        return optax.huber_loss(p, y, delta=settings["delta"])

    problem = line_problem.replace(loss=compute_loss)
    earlier_fit = gf.fit(problem, optax.lbfgs(), steps=50)
    settings["delta"] = 2.0
    later_fit = gf.fit(problem, optax.lbfgs(), steps=50)
    expected = gf.solve(line_problem.replace(loss=gf.losses.huber(2.0)))
    assert_allclose(get_coefficients(earlier_fit), solve_lstsq(*gf.datasets.line()), rtol=1e-6)
    assert_allclose(get_coefficients(later_fit), get_coefficients(expected), rtol=1e-6)
    assert earlier_fit.status == later_fit.status == "converged"


def test_array_mutated_in_place_is_used(line_problem):
    x, y = gf.datasets.line()
    offsets = np.zeros(100)
    problem = line_problem.replace(
        model=lambda p, x: gf.models.linear(p, x) + offsets, init=line_problem.init
    )
    for offset in (0, 5):
        offsets[:] = offset
        assert_allclose(get_coefficients(gf.solve(problem)), solve_lstsq(x, y - offset))
        initial_loss = gf.fit(problem, gf.sgd(1e-4), steps=1).history.loss[0]
        assert initial_loss == pytest.approx(np.mean((y - offset) ** 2))


def test_changed_custom_vjp_is_used(line_problem):
    def take_first_step(factor):
        square = jax.custom_vjp(lambda r: r * r)
        square.defvjp(lambda r: (r * r, r), lambda r, cotangent: (factor * r * cotangent,))
        problem = line_problem.replace(loss=lambda p, y: square(p - y))
        return get_coefficients(gf.fit(problem, gf.sgd(1e-4), steps=1))

    assert_allclose(take_first_step(2), compute_first_iterate(1e-4))
    assert_allclose(take_first_step(1), compute_first_iterate(1e-4) / 2)


def test_jitted_losses_with_different_constants_are_distinguished(line_problem):
    for scale in (1.0, 2.0):
        factors = np.full(100, scale)
        loss = jax.jit(lambda p, y, factors=factors: jnp.abs(factors * (p - y)))
        fit = gf.fit(line_problem.replace(loss=loss), gf.sgd(1e-4), steps=0)
        assert fit.loss == pytest.approx(scale * np.abs(line_problem.y).mean())


def test_changed_schedule_is_used(line_problem):
    settings = {}
    optimizer = optax.sgd(lambda step: settings["learning_rate"])
    for learning_rate in (1e-4, 2e-4):
        settings["learning_rate"] = learning_rate
        fit = gf.fit(line_problem, optimizer, steps=1)
        assert_allclose(get_coefficients(fit), compute_first_iterate(learning_rate))


def test_changed_closure_inside_scan_is_used(line_problem):
    settings = {"scale": 1.0}

    def scale_residual(carry, residual):
        return carry, jnp.abs(settings["scale"] * residual)

    problem = line_problem.replace(loss=lambda p, y: jax.lax.scan(scale_residual, None, p - y)[1])
    for scale in (1.0, 3.0):
        settings["scale"] = scale
        loss = gf.fit(problem, gf.sgd(1e-4), steps=0).loss
        assert loss == pytest.approx(scale * np.abs(line_problem.y).mean())


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, ZeroDivisionError])
def test_next_call_succeeds_after_exception_during_tracing(error_type, line_problem):
    should_raise = False

    def compute_loss(predictions, targets):
        if should_raise:
            raise error_type
        return jnp.abs(predictions - targets) ** 3

    problem = line_problem.replace(loss=compute_loss)
    expected_loss = gf.fit(problem, optax.adam(0.1)).loss
    should_raise = True
    with pytest.raises(error_type):
        gf.fit(problem, optax.adam(0.1))
    with pytest.raises(error_type):
        gf.solve(problem)
    should_raise = False
    assert gf.solve(problem).loss < gf.fit(problem, optax.adam(0.1)).loss == expected_loss
