"""Estimate the parameters' covariance by refitting with random weights on the rows.

Unlike drawn copies of rows, exponential weights never lose a rare column.

Reference: Rubin (1981), "The Bayesian bootstrap".
"""

import numpy as np

from gradfit._inference.linearization import LinearizedFit
from gradfit._progress import show_progress
from gradfit._solvers.dispatch import SOLVERS, run_solvers
from gradfit._solvers.linear_problem import is_linear_problem
from gradfit._traced_problem import TracedProblem

MAX_TIED_FRACTION = 0.4
"""If more of the refits are equal, an estimate moves in steps larger than its standard error."""


@np.errstate(all="ignore")
def draw_estimates(
    fit: LinearizedFit, is_kinked: bool, resample_count: int, seed: int
) -> np.ndarray:
    """Return a row of parameters for each refit. Each starts from the fit's."""
    traced, params, counts = fit.traced, fit.params, fit.counts[:, 0]
    traced.require_reduction("the bootstrap needs", params)

    def refit(resampled: TracedProblem) -> np.ndarray:
        if is_kinked and not is_linear_problem(resampled):  # Newton's method stops at a kink
            return run_solvers(resampled, params).params
        solver = next(solver for solver in SOLVERS if solver.supports_problem(resampled))
        return solver.minimize(resampled, params).params

    rng, estimates, weights = np.random.default_rng(seed), [], fit.row_scales
    with show_progress(resample_count, None, "bootstrap") as advance_progress:
        for _ in range(resample_count):
            drawn = weights * rng.gamma(counts) / counts  # a sum of one weight for each copy
            data = traced.data._replace(sample_weights=drawn * weights.sum() / drawn.sum())
            estimates.append(refit(traced.replace_data(data)))
            advance_progress(1)
    return np.array(estimates, float)


def find_tied(fit: LinearizedFit, estimates: np.ndarray) -> np.ndarray:
    """Return the parameters that many refits give one value, as when targets tie at a kink."""
    spread = np.median([np.std(leaf) for leaf in _list_noise_samples(fit)])
    typical_errors = spread * np.hypot.reduce(fit.basis, axis=1) / np.sqrt(len(fit.counts))
    tolerances = np.maximum(
        1e-4 * estimates.std(axis=0),
        np.maximum(1e-9 * typical_errors, 1e-13 * np.abs(fit.params)),
    )
    ranked = np.sort(estimates, axis=0)
    gap = min(len(ranked) - 1, int(MAX_TIED_FRACTION * len(ranked)) + 3)
    is_equal = (ranked[gap:] - ranked[:-gap] <= tolerances) & ~fit.traced.bounds.find_touched(
        ranked[gap:]
    )
    return is_equal.any(axis=0) & (typical_errors > 0)


def _list_noise_samples(fit: LinearizedFit) -> list[np.ndarray]:
    y = fit.traced.data.y
    return list(map(np.asarray, y.values() if isinstance(y, dict) else [y]))
