"""The same problem on other rows: few enough to search on, on the host, or between its own."""

import jax
import numpy as np

from gradfit._scope import cache_during_call
from gradfit._sharding import gather_rows, is_resident, select_sample_indices
from gradfit._solvers import structure
from gradfit._traced_problem import TracedProblem
from gradfit.core.objective import Data

MAX_SAMPLE_ROWS = 1000


@cache_during_call
def sample_rows(traced: TracedProblem) -> TracedProblem:
    """Return the problem on a sample of its rows, if they are many and it splits into rows."""
    row_count = len(traced.data.x)
    if row_count <= 2 * MAX_SAMPLE_ROWS or not splits_into_rows(traced):
        if not is_resident(traced.data):
            return traced
        return traced.replace_data(gather_rows(traced.data, slice(None)))
    indices = select_sample_indices(row_count, MAX_SAMPLE_ROWS)
    (x, y, weights), scales = gather_rows(traced.data, indices), structure.get_row_scales(traced)
    total = float(scales.sum()) * row_count / len(scales)
    weights = np.ones(len(x)) if weights is None else np.asarray(weights)
    return traced.replace_data(Data._make((x, y, weights * total / weights.sum())))


def move_to_host(traced: TracedProblem) -> TracedProblem:
    """Return the problem itself, or a sample of it if its rows are on other devices."""
    return sample_rows(traced) if is_resident(traced.data) else traced


def splits_into_rows(traced: TracedProblem) -> bool:
    is_rowwise = traced.widest_traces.model.analyze_rows(1).is_rowwise
    return is_rowwise and structure.is_sum_over_rows(traced)


@cache_during_call
def interpolate_rows(traced: TracedProblem) -> TracedProblem:
    """For one feature, move each row to a seeded point on the line to the next."""
    x = np.ravel(traced.data.x)
    order, fractions = np.argsort(x), np.random.default_rng(0).random(len(x))

    def interpolate(values: np.ndarray) -> np.ndarray:
        rows = np.asarray(values)[order]
        steps = np.diff(rows, axis=0, append=rows[-1:])
        return (rows + (fractions * steps.T).T).astype(rows.dtype)

    return traced.replace_data(jax.tree.map(interpolate, traced.data))
