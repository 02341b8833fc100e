"""Print every benchmark's table, or those named on the command line."""

import argparse
import os
import platform
import warnings
from importlib.metadata import version

import jax

from benchmarks import (
    curves,
    custom_loss,
    descent,
    first_calls,
    gpu,
    gradients,
    inference,
    least_squares,
    memory,
    solvers,
)

PARTS = {
    "exact": least_squares.benchmark_normal_equation,
    "inputs": least_squares.benchmark_input_types,
    "descent": descent.benchmark_descent,
    "minibatches": descent.benchmark_minibatches,
    "sweeps": descent.benchmark_sweeps,
    "solve": solvers.benchmark_solve,
    "custom_loss": custom_loss.benchmark_custom_losses,
    "process": first_calls.benchmark_new_process,
    "calls": first_calls.benchmark_public_calls,
    "memory": memory.benchmark_memory,
    "accuracy": least_squares.benchmark_nist_linear,
    "nonlinear": solvers.benchmark_nist_nonlinear,
    "curves": curves.benchmark_curves,
    "coverage": inference.benchmark_coverage,
    "cross_validation": inference.benchmark_cross_validation,
    "gradients": gradients.benchmark_gradient_checkers,
    "slips": gradients.benchmark_derivative_corpus,
    "check_growth": gradients.benchmark_check_growth,
    "gpu": gpu.benchmark_bandwidth,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().only
    libraries = ("jax", "optax", "numpy", "scipy", "scikit-learn", "statsmodels")
    print(f"{os.cpu_count()} cores, {jax.default_backend()}, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in libraries))
    # Problems with more columns than rows are singular.
    warnings.filterwarnings("ignore", "(?s).*(rank|ill-conditioned)")
    for part in parts:
        PARTS[part]()
