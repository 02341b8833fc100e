"""`solve` from poor starts, and the optima that it must keep."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from tests import curve_corpus


def has_restarted(fit):
    return any("restart" in note for note in fit.notes)


def predict_cooling(p, t):
    return (p["a"] - p["c"]) * jnp.exp(-t / p["tau"]) + p["c"]


def predict_peak(p, x):
    return p["height"] * jnp.exp(-0.5 * ((x - p["center"]) / p["width"]) ** 2) + p.get("base", 0)


def solve_corpus(curve):
    """Return each of a curve's runs with its status and its parameters."""
    model = lambda p, x: curve.function(jnp, x, **p)  # noqa: E731
    runs = [run for run in curve_corpus.generate_runs(0) if run.curve is curve]
    fits = [gf.solve(gf.Problem(run.x, run.y, model=model, init=run.init)) for run in runs]
    return [
        (run, fit.status, {name: float(value) for name, value in fit.params.items()})
        for run, fit in zip(runs, fits, strict=True)
    ]


@pytest.mark.parametrize("curve", curve_corpus.CURVES, ids=lambda curve: curve.name)
@pytest.mark.sampled(18)
def test_corpus_reaches_the_best_known_optimum(curve):
    for run, status, params in solve_corpus(curve):
        assert curve_corpus.reaches_optimum(run, params), run.name
        assert status == "converged", run.name


@pytest.mark.parametrize(
    "loss", [gf.losses.mse, gf.losses.huber(1.0), gf.losses.mae], ids=["mse", "huber", "mae"]
)
@pytest.mark.sampled(3)
def test_cooling_curve_is_found_from_ones(loss):
    t, truth = np.linspace(50, 3000, 30), {"a": 95.0, "tau": 350.0, "c": 25.0}
    init = dict.fromkeys(truth, 1.0)
    fit = gf.solve(
        gf.Problem(t, predict_cooling(truth, t), model=predict_cooling, init=init, loss=loss)
    )
    assert fit.status == "converged"
    assert {name: float(value) for name, value in fit.params.items()} == pytest.approx(truth)
    assert fit.history.vectors[0].tolist() == [1, 1, 1]


def test_planck_law_is_found_from_one_kelvin():
    def predict(temperature, frequency):
        return 1.4745e-50 * frequency**3 / (jnp.exp(4.7992e-11 * frequency / temperature) - 1)

    frequency = np.linspace(1e14, 1.6e15, 40)
    fit = gf.solve(gf.Problem(frequency, predict(9000, frequency), model=predict, init=1.0))
    assert (fit.status, float(fit.params)) == ("converged", pytest.approx(9000))
    assert has_restarted(fit)


def test_peak_outside_the_data_is_found_with_a_positive_width(rng):
    x, truth = np.linspace(400, 700, 5000), {"center": 550.0, "height": 5.0, "width": 12.0}
    y = predict_peak(truth, x) + 0.05 * rng.randn(len(x))
    fit = gf.solve(gf.Problem(x, y, model=predict_peak, init=dict.fromkeys(truth, 1.0)))
    assert_allclose(fit.history.vectors[-1], list(truth.values()), rtol=0.01)
    assert has_restarted(fit)
    assert "local_minimum" not in [finding.kind for finding in gf.explain(fit).findings]


@pytest.mark.parametrize("has_base", [False, True], ids=["no_base", "base"])
@pytest.mark.parametrize(("height", "start_height"), [(4, 3), (1, 1), (1.5, 200)])
@pytest.mark.sampled(2)
def test_start_chooses_the_smaller_of_two_peaks(height, start_height, has_base, rng):
    x = np.linspace(400, 700, 200)
    y = predict_peak({"center": 620, "height": 5, "width": 10}, x) + 0.03 * rng.randn(200)
    y += predict_peak({"center": 470, "height": height, "width": 8}, x)
    init = {"center": 465.0, "height": start_height, "width": 5.0} | (
        {"base": 0.0} if has_base else {}
    )
    fit = gf.solve(gf.Problem(x, y, model=predict_peak, init=init))
    assert (fit.status, float(fit.params["center"])) == ("converged", pytest.approx(470, abs=1))


def test_start_chooses_the_weaker_of_two_frequencies(rng):
    t = np.linspace(0, 20, 300)
    y = 3 * np.sin(2 * t) + np.sin(7 * t) + 0.1 * rng.randn(300)
    model = lambda p, t: p[0] * jnp.sin(p[1] * t)  # noqa: E731
    problem = gf.Problem(t, y, model=model, init=np.array([1, 7.05]))
    assert gf.solve(problem).params[1] == pytest.approx(7, abs=0.02)
    side_lobe = gf.solve(problem.replace(y=y - np.sin(7 * t), init=np.array([1, 2.4])))
    assert side_lobe.params[1] == pytest.approx(2, abs=0.02)


def test_good_start_is_not_restarted(rng):
    t, truth = np.linspace(50, 3000, 60), {"a": 95.0, "tau": 350.0, "c": 25.0}
    for noise in (1, 20):
        y = predict_cooling(truth, t) + noise * rng.randn(60)
        problem = gf.Problem(t, y, model=predict_cooling, init={"a": 80, "tau": 300, "c": 20})
        assert not has_restarted(gf.solve(problem))


def test_restarts_are_repeatable_and_stay_within_bounds(rng):
    x = np.linspace(400, 700, 200)
    y = sum(
        predict_peak({"center": c, "height": h, "width": 8}, x) for c, h in ((470, 2), (620, 5))
    )
    bounds = {"center": (0, 550), "width": (0.5, 30), "height": (0, None)}
    problem = gf.Problem(x, y, model=predict_peak, init=dict.fromkeys(bounds, 1.0), bounds=bounds)
    first, second = gf.solve(problem), gf.solve(problem)
    assert first.params["center"] == pytest.approx(470)
    assert first.history.params["center"].max() <= 550
    np.testing.assert_array_equal(first.history.vectors, second.history.vectors)


def test_poisson_loss_on_a_log_rate_is_restarted(rng):
    x = np.linspace(400, 700, 150)
    counts = rng.poisson(predict_peak({"center": 600, "height": 80, "width": 9, "base": 4}, x))
    model = lambda p, x: jnp.log(predict_peak(p, x))  # noqa: E731
    init = dict.fromkeys(["center", "height", "width", "base"], 1.0)
    fit = gf.solve(gf.Problem(x, counts, model=model, loss=gf.losses.poisson, init=init))
    assert (fit.status, float(fit.params["center"])) == ("converged", pytest.approx(600, abs=1))


def test_start_outside_the_domain_is_restarted():
    fit = gf.solve(gf.Problem([1, 2], [1, 2], model=lambda p, x: jnp.log(p) * x, init=-1))
    assert float(fit.params) == pytest.approx(np.e)
    assert "not finite" in fit.notes[0]


def test_objective_that_is_nowhere_finite_names_the_operation_and_the_row():
    problem = gf.Problem([1, -2, 3], [1, 2, 3], model=lambda p, x: jnp.log(x * p**2), init=1)
    with pytest.raises(ValueError, match=r"nan at the start\. log has argument -2 at row 1\."):
        gf.solve(problem)


@pytest.mark.parametrize("loss", [gf.losses.mae, gf.losses.cauchy(0.1)], ids=["mae", "cauchy"])
def test_start_chooses_a_peak_under_a_robust_loss(loss, rng):
    x, init = np.linspace(0, 10, 60), {"center": 2.1, "height": 2, "width": 0.4}
    y = predict_peak({"center": 7, "height": 10, "width": 0.5}, x) + predict_peak(init, x)
    fit = gf.solve(
        gf.Problem(x, y + 0.05 * rng.randn(60), model=predict_peak, init=init, loss=loss)
    )
    assert fit.params["center"] == pytest.approx(2.1, abs=0.05)


@pytest.mark.parametrize("start", [1.0, 3.1, 7.7])
@pytest.mark.sampled(3)
def test_restart_does_not_end_on_an_aliased_period(start, rng):
    days = np.arange(0, 1460, 10)
    y = 8 * np.sin(2 * np.pi * days / 365.25 + 1.2) + 0.3 * rng.randn(len(days))
    model = lambda p, t: p[0] * jnp.sin(2 * np.pi * t / p[1] + p[2])  # noqa: E731
    fit = gf.solve(gf.Problem(days, y, model=model, init=np.array([1, start, 1])))
    assert_allclose(fit.params, [8, 365.25, 1.2], rtol=0.05)


def test_start_chooses_the_smallest_of_four_peaks(rng):
    x, init = np.linspace(0, 85, 200), {"center": 70.0, "height": 3.0, "width": 2.0, "base": 1.0}
    y = predict_peak(init, x) + 0.1 * rng.randn(200)
    for center, height in ((15, 10), (35, 8), (52, 9)):
        y += predict_peak({"center": center, "height": height, "width": 2}, x)
    fit = gf.solve(gf.Problem(x, y, model=predict_peak, init=init))
    assert fit.params["center"] == pytest.approx(70, abs=0.1)


def solve_noisy_decay(seed):
    t = np.linspace(1, 10, 8)
    y = 2 * np.exp(-0.3 * t) + 1 + 0.6 * np.random.default_rng(seed).normal(size=8)
    model = lambda p, t: p["a"] * jnp.exp(-p["k"] * t) + p["c"]  # noqa: E731
    return gf.solve(gf.Problem(t, y, model=model, init={"a": 2, "k": 0.3, "c": 1}))


def test_spike_that_is_lower_by_chance_does_not_replace_an_optimum():
    fit = solve_noisy_decay(seed=8)
    assert (fit.status, float(fit.params["k"])) == ("converged", pytest.approx(0.778, abs=1e-3))


def test_restart_far_along_a_valley_is_still_stopped():
    with pytest.warns(gf.ConvergenceWarning, match="off to infinity"):
        assert solve_noisy_decay(seed=3).status == "stopped"
