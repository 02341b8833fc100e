"""`Problem.from_function`: everything that needs no rows works, and the rest says why not."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_hess

import gradfit as gf


def compute_rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


@pytest.fixture
def problem():
    return gf.Problem.from_function(compute_rosenbrock, np.array([-1.2, 1]))


def test_solve_and_descent_reach_the_minimum(problem):
    comparison = gf.compare(problem, {"lbfgs": optax.lbfgs(), "sgd": gf.sgd(1e-3)}, steps=100)
    assert [row["status"] for row in comparison.to_records()] == ["converged", "stopped"]
    history = comparison.baseline.history
    assert_allclose(history.vectors[[0, -1]], [[-1.2, 1], [1, 1]])
    assert_allclose(history.loss, rosen(history.vectors.T), atol=1e-20)
    assert gf.fit(problem, **gf.explain(comparison.fits["sgd"]).advice).status == "converged"
    assert_allclose(gf.curvature(problem).eigenvalues, np.linalg.eigvalsh(rosen_hess([1, 1])))
    assert pickle.loads(pickle.dumps(comparison.baseline)).at(1).status == "stopped"


def test_bounds_and_fixed_parameters_apply(problem):
    assert_allclose(gf.solve(problem.replace(bounds=(None, [0.5, 9]))).params, [0.5, 0.25])
    fixed = gf.solve(problem.replace(init=[2.0, 0.0], fixed=["params[0]"]))
    assert_allclose(fixed.params, [2, 4])


@pytest.mark.parametrize(
    ("objective", "status"),
    [
        (lambda p: (p - 3) ** 2, "converged"),
        (lambda p: p**4, "converged"),
        (lambda p: jnp.abs(p - 3), "converged"),
        (lambda p: p, "stopped"),
        (jnp.exp, "stopped"),
        (lambda p: 1 / (1 + p**2), "stopped"),
    ],
    ids=["square", "quartic", "absolute", "line", "exp", "hump"],
)
@pytest.mark.filterwarnings("ignore::gradfit.ConvergenceWarning")
def test_status_is_converged_only_if_a_minimum_exists(objective, status):
    assert gf.solve(gf.Problem.from_function(objective, 1.0)).status == status


def test_plots_leave_out_the_data(problem):
    fit = gf.solve(problem)
    assert len(gf.plot.overview(fit).axes) == 3
    assert gf.plot.animate(fit, frames=4).steps[-1] == fit.history.step[-1]


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.predict([1]),
        lambda fit: fit.loss_on([1], [1]),
        gf.summary,
        lambda fit: gf.plot.fit(fit),
        lambda fit: gf.plot.residuals(fit),
        lambda fit: gf.normal_equation(fit.problem),
        lambda fit: gf.fit(fit.problem, gf.sgd(0.1), batch_size=1),
        lambda fit: gf.fit(fit.problem, gf.sgd(0.1), validation=([1], [1])),
    ],
)
def test_call_that_needs_rows_is_refused(call, problem):
    with pytest.raises(ValueError, match="rows of data, but a problem from"):
        call(gf.record(problem, problem.init))


def test_invalid_objective_is_explained(problem):
    with pytest.raises(ValueError, match=r"the objective returned shape \(2,\), not a scalar"):
        gf.Problem.from_function(lambda p: p**2, np.ones(2))
    with pytest.raises(TypeError, match="the objective calls NumPy"):
        gf.Problem.from_function(lambda p: np.sum(np.exp(p)), np.ones(2))
    with pytest.raises(TypeError, match="has no weights"):
        problem.replace(weights=[1])
