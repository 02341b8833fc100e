"""Generated descent runs whose outcome has one known cause, for testing `gradfit.explain`.

The corpus was written independently of `explain`. Its causes are model-labelled: each run is
constructed from Hessian eigenvalues and optima computed with NumPy and SciPy.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import optax

import gradfit as gf

from . import faults, runs

__all__ = ["Case", "generate_cases"]

# The keys are values of `Finding.kind`. Their order determines each generator's seed.
GENERATORS = {
    "diverged": runs.generate_diverged_runs,
    "ill_conditioned": runs.generate_ill_conditioned_runs,
    "step_too_small": runs.generate_small_step_runs,
    "oscillating": runs.generate_oscillating_runs,
    "noise_floor": runs.generate_noise_floor_runs,
    "kink": runs.generate_nonsmooth_runs,
    "local_minimum": runs.generate_local_minimum_runs,
    "nan_gradient": faults.generate_nan_gradient_runs,
    "zero_gradient": faults.generate_zero_gradient_runs,
    "converged": runs.generate_converged_runs,
    "not_unique": runs.generate_rank_deficient_runs,
}


@dataclass(frozen=True)
class Case:
    """The run `gf.fit(build_problem(), optimizer, **options)`, and its expected first finding.

    `optimal_loss` is the global minimum of the objective, or None where the problem is faulty.
    """

    name: str
    problem_arguments: dict[str, object]
    optimizer: optax.GradientTransformation
    options: dict[str, object]
    cause: str
    optimal_loss: float | None

    def build_problem(self) -> gf.Problem:
        """Construct the problem on demand, so that test collection traces no function."""
        return gf.Problem(**self.problem_arguments)


@cache
def generate_cases(seed=0) -> tuple[Case, ...]:
    """Return the corpus, built once per process. `seed` changes the numbers, and not the names."""
    cases = []
    for index, (cause, generate_runs) in enumerate(GENERATORS.items()):
        rng = np.random.RandomState([seed, index])
        for label, problem, optimizer, options in generate_runs(rng):
            name = f"{cause}-{problem.name}-{label}"
            cases.append(
                Case(name, problem.arguments, optimizer, options, cause, problem.optimal_loss)
            )
    return tuple(cases)
