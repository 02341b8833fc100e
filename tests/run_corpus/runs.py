"""Runs on valid problems. Each generator yields (label, problem, optimizer, options) for one cause.

With L the largest Hessian eigenvalue, gradient descent is stable for learning rates below 2/L,
and descent with momentum m for those below 2(1 + m)/L.
"""

import numpy as np
import optax

import gradfit as gf

from .problems import sample_curve_problem, sample_nonsmooth_problem, sample_smooth_problem


def sample_problems(rng, specs, sample_problem=sample_smooth_problem):
    return [sample_problem(rng, spec) for spec in specs.split(", ")]


def make_momentum_sgd(learning_rate):
    return optax.sgd(learning_rate, momentum=0.9)


def generate_diverged_runs(rng):
    """The learning rate exceeds the stability limit, and the loss's gradient is unbounded."""
    specs = (
        "isotropic mse, univariate sse, years mse, scaled l2, quadratic mse ridge, harmonic mse, "
        "uncentered sse weighted, correlated mse"
    )
    for problem in sample_problems(rng, specs):
        optimizer = gf.sgd(2 * 10 ** rng.uniform(0.2, 2) / problem.max_eigenvalue)
        yield "sgd", problem, optimizer, {"steps": 200}
    specs = "isotropic mse weighted ridge, univariate mse, cubic mse"
    for problem in sample_problems(rng, specs):
        optimizer = gf.sgd(rng.uniform(2.1, 2.3) / problem.max_eigenvalue)
        yield "above_limit", problem, optimizer, {"steps": 200}
    for problem in sample_problems(rng, "isotropic sse, quadratic sse"):
        yield "rate_for_mean", problem, gf.sgd(0.1), {"steps": 200}
    for problem in sample_problems(rng, "isotropic l2, uncentered mse, harmonic sse weighted"):
        optimizer = make_momentum_sgd(rng.uniform(5, 20) / problem.max_eigenvalue)
        yield "momentum", problem, optimizer, {"steps": 200}
    for problem in sample_problems(rng, "univariate mse ridge"):
        optimizer = optax.sgd(3 / problem.max_eigenvalue, 0.9, nesterov=True)
        yield "nesterov", problem, optimizer, {"steps": 200}
    for problem in sample_problems(rng, "isotropic mse"):
        optimizer = gf.sgd(6 / problem.max_eigenvalue)
        yield "minibatches", problem, optimizer, {"steps": 200, "batch_size": 16}
    for problem in sample_problems(rng, "isotropic poisson, isotropic poisson weighted"):
        optimizer = gf.sgd(rng.uniform(100, 200) / problem.max_eigenvalue)
        yield "overflow", problem, optimizer, {"steps": 200}


def generate_ill_conditioned_runs(rng):
    """The learning rate is near optimal, and the condition number far exceeds the step count."""
    specs = (
        "years mse, years huber, uncentered mse, uncentered sse weighted, uncentered log_cosh, "
        "uncentered logistic, uncentered poisson, scaled mse, scaled mse ridge, scaled huber, "
        "scaled logistic, scaled poisson weighted, small_column l2, small_column log_cosh, "
        "correlated mse, correlated sse weighted, correlated huber, cubic mse, slow_decay mse, "
        "michaelis_menten mse"
    )
    for problem in sample_problems(rng, specs):
        steps = int(rng.choice([200, 1000]))
        optimizer = gf.sgd(rng.uniform(0.7, 1.3) / problem.max_eigenvalue)
        yield "sgd", problem, optimizer, {"steps": steps}
    specs = "years sse, uncentered mse ridge, scaled mse weighted, cubic l2"
    for problem in sample_problems(rng, specs):
        optimizer = make_momentum_sgd(rng.uniform(0.7, 1.3) / problem.max_eigenvalue)
        yield "momentum", problem, optimizer, {"steps": 1000}


def generate_small_step_runs(rng):
    """The problem is well-conditioned, and learning rate × L × steps is far below one."""
    specs = (
        "isotropic mse, univariate sse, isotropic l2 weighted, isotropic mse ridge, "
        "isotropic huber, univariate log_cosh, isotropic poisson, isotropic logistic ridge, "
        "quadratic mse, decay mse, sinusoid mse, saturation huber, harmonic sse"
    )
    for problem in sample_problems(rng, specs):
        optimizer = gf.sgd(10 ** rng.uniform(-6, -3) / problem.max_eigenvalue)
        yield "sgd", problem, optimizer, {"steps": 200}
    specs = "isotropic mse weighted, univariate logistic, harmonic log_cosh"
    for problem in sample_problems(rng, specs):
        optimizer = make_momentum_sgd(10 ** rng.uniform(-6, -4) / problem.max_eigenvalue)
        yield "momentum", problem, optimizer, {"steps": 200}
    for problem in sample_problems(rng, "isotropic mse, univariate huber, saturation mse"):
        yield "adam", problem, optax.adam(10 ** rng.uniform(-6, -4)), {"steps": 1000}
    problem = sample_smooth_problem(rng, "isotropic poisson")
    yield "rmsprop", problem, optax.rmsprop(1e-5), {"steps": 1000}
    problem = sample_smooth_problem(rng, "univariate mse")
    yield "adagrad", problem, optax.adagrad(1e-3), {"steps": 1000}


def generate_oscillating_runs(rng):
    """The problem is well-conditioned and smooth, and the iterates oscillate without diverging."""
    specs = "isotropic mse, univariate sse, isotropic l2 weighted, quadratic mse, harmonic mse"
    for problem in sample_problems(rng, specs):
        learning_rate = (2 - rng.uniform(5e-4, 3e-3)) / problem.max_eigenvalue
        yield "below_limit", problem, gf.sgd(learning_rate), {"steps": 200}
    specs = "isotropic huber, univariate log_cosh, isotropic log_cosh weighted"
    for problem in sample_problems(rng, specs):
        optimizer = gf.sgd(rng.uniform(2.6, 3) / problem.max_eigenvalue)
        yield "bounded_gradient", problem, optimizer, {"steps": 200}
    specs = "isotropic mse ridge, univariate mse, isotropic sse weighted, harmonic l2"
    for problem in sample_problems(rng, specs):
        optimizer = optax.sgd(
            rng.uniform(0.1, 0.5) / problem.max_eigenvalue, rng.uniform(0.99, 0.997)
        )
        yield "high_momentum", problem, optimizer, {"steps": 200}
    for problem in sample_problems(rng, "isotropic mse, univariate huber, saturation mse"):
        yield "sign", problem, optax.sign_sgd(rng.uniform(0.05, 0.1)), {"steps": 200}
    specs = "isotropic mse weighted, isotropic logistic, univariate poisson, decay mse"
    for problem in sample_problems(rng, specs):
        yield "rmsprop", problem, optax.rmsprop(rng.uniform(0.05, 0.1)), {"steps": 1000}
    for problem in sample_problems(rng, "isotropic mse, isotropic log_cosh"):
        yield "adam", problem, optax.adam(rng.uniform(0.5, 1), b1=0.5, b2=0.9), {"steps": 1000}
    problem = sample_smooth_problem(rng, "isotropic mse")
    yield "lion", problem, optax.lion(0.05, weight_decay=0), {"steps": 1000}


def generate_noise_floor_runs(rng):
    """Minibatches at a constant learning rate, at which full-batch descent would converge."""

    def sample_batch_options():
        return {"steps": 2000, "batch_size": int(rng.choice([3, 6])), "seed": rng.randint(1000)}

    specs = (
        "isotropic mse, univariate mse, isotropic sse, isotropic l2 weighted, "
        "isotropic mse ridge, isotropic huber, univariate log_cosh, isotropic poisson, "
        "isotropic logistic ridge, quadratic mse, decay mse, sinusoid mse, harmonic sse weighted"
    )
    for problem in sample_problems(rng, specs):
        optimizer = gf.sgd(rng.uniform(0.2, 0.35) / problem.max_eigenvalue)
        yield "sgd", problem, optimizer, sample_batch_options()
    specs = "isotropic mse, isotropic huber weighted, saturation mse"
    for problem in sample_problems(rng, specs):
        optimizer = make_momentum_sgd(rng.uniform(0.02, 0.04) / problem.max_eigenvalue)
        yield "momentum", problem, optimizer, sample_batch_options()
    specs = "isotropic mse, isotropic logistic ridge, quadratic log_cosh"
    for problem in sample_problems(rng, specs):
        yield "adam", problem, optax.adam(rng.uniform(0.02, 0.04)), sample_batch_options()
    problem = sample_smooth_problem(rng, "uncentered mse")
    yield "standardized", problem, gf.sgd(0.05), sample_batch_options() | {"standardize": True}


def generate_nonsmooth_runs(rng):
    """The gradient is discontinuous at the optimum, so its norm does not decrease near it."""
    specs = (
        "isotropic mae, univariate mae, isotropic mae weighted, quadratic mae, isotropic median, "
        "isotropic q20, univariate q90, isotropic q90 weighted, isotropic custom_abs, "
        "isotropic custom_pinball, isotropic lasso, isotropic lasso weighted"
    )
    for problem in sample_problems(rng, specs, sample_nonsmooth_problem):
        yield "sgd", problem, gf.sgd(rng.uniform(0.15, 0.3)), {"steps": 2000}
    specs = "isotropic mae, isotropic q20, isotropic lasso"
    for problem in sample_problems(rng, specs, sample_nonsmooth_problem):
        yield "momentum", problem, make_momentum_sgd(rng.uniform(0.03, 0.06)), {"steps": 2000}
    specs = "isotropic mae, isotropic q20 weighted, isotropic lasso"
    for problem in sample_problems(rng, specs, sample_nonsmooth_problem):
        yield "adam", problem, optax.adam(rng.uniform(0.03, 0.06)), {"steps": 2000}


def generate_local_minimum_runs(rng):
    """The run converges to a local minimum: a side lobe in frequency, or the lower of two peaks."""
    for label, loss, factor in ("low_frequency", "mse", 0.57), ("high_frequency", "sse", 1.43):
        problem = sample_curve_problem(rng, f"long_sinusoid {loss}", init_factors=[0.3, factor])
        yield label, problem, make_momentum_sgd(0.3 / problem.max_eigenvalue), {"steps": 2000}
    for loss in "mse", "log_cosh":
        problem = sample_curve_problem(
            rng, f"gaussian {loss}", [0.4, -0.9], lambda t: 1.5 * np.exp(-((t + 3) ** 2))
        )
        yield "lower_peak", problem, gf.sgd(1 / problem.max_eigenvalue), {"steps": 2000}


def generate_converged_runs(rng):
    """The run reaches the optimum, often with settings that resemble those of a failure."""
    specs = (
        "isotropic mse, univariate sse weighted, isotropic huber, isotropic poisson, "
        "isotropic logistic ridge, quadratic l2 ridge, decay mse, isotropic mse noiseless, "
        "repeated mse ridge"
    )
    for problem in sample_problems(rng, specs):
        yield "sgd", problem, gf.sgd(0.8 / problem.max_eigenvalue), {"steps": 2000}
    for problem in sample_problems(rng, "isotropic log_cosh weighted, sinusoid mse"):
        yield "momentum", problem, make_momentum_sgd(0.2 / problem.max_eigenvalue), {"steps": 1000}
    for problem in sample_problems(rng, "harmonic mse"):
        yield "overshooting", problem, gf.sgd(1.9 / problem.max_eigenvalue), {"steps": 1000}
    for problem in sample_problems(rng, "years mse, scaled logistic"):
        yield "standardized", problem, gf.sgd(0.4), {"steps": 2000, "standardize": True}
    for problem in sample_problems(rng, "correlated mse, uncentered huber"):
        yield "lbfgs", problem, optax.lbfgs(), {"steps": 200}
    for problem in sample_problems(rng, "isotropic mse, saturation log_cosh"):
        yield "adam", problem, optax.adam(optax.cosine_decay_schedule(0.1, 1000)), {"steps": 1000}
    for problem in sample_problems(rng, "isotropic mse noiseless"):
        optimizer = gf.sgd(0.3 / problem.max_eigenvalue)
        yield "minibatches", problem, optimizer, {"steps": 2000, "batch_size": 8}
    for problem in sample_problems(rng, "isotropic mse"):
        yield "tol", problem, gf.sgd(1 / problem.max_eigenvalue), {"steps": 1000, "tol": 1e-9}


def generate_rank_deficient_runs(rng):
    """The run reaches one of infinitely many optima, since the columns are linearly dependent."""
    specs = "repeated mse, summed sse weighted, dummies mse, summed logistic"
    for problem in sample_problems(rng, specs):
        yield "sgd", problem, gf.sgd(1 / problem.max_eigenvalue), {"steps": 2000}
