"""Least squares returns the minimum-norm slopes and the true rank, for any shape and rank."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pytest

import gradfit as gf
from tests.properties.sampling import SCALES, UNIT_SCALE, Scale, create_rng

# Relative to the largest singular value, the null space of a generated matrix is below 1e-12, with
# the offset's rounding included, and its range is above 1e-5.
SINGULAR_VALUE_CUTOFF = 1e-9


class MatrixCase(NamedTuple):
    row_count: int
    column_count: int
    factor_rank: int  # The rank of x before the offset is added.
    scale: Scale = UNIT_SCALE  # Applied to x.

    def __str__(self) -> str:
        return f"{self.row_count}x{self.column_count}-rank_{self.factor_rank}-{self.scale.name}"

    def generate_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x, whose column scales span a factor of 10, and y with noise outside its range."""
        rng = create_rng("matrix", str(self))
        left = rng.normal(size=(self.row_count, self.factor_rank))
        right = rng.normal(size=(self.factor_rank, self.column_count))
        right *= 10 ** rng.uniform(-0.5, 0.5, self.column_count)
        y = 3 + left @ rng.normal(size=self.factor_rank) + rng.normal(size=self.row_count)
        return left @ (self.scale.unit * right) + self.scale.offset, y


SMALL_CASES = [
    MatrixCase(row_count, column_count, factor_rank, scale)
    for row_count, column_count in [(20, 6), (6, 6), (6, 20)]
    for factor_rank in range(7)
    for scale in SCALES
]
LARGE_CASES = [
    MatrixCase(5, 20_000, 2),
    MatrixCase(5, 20_000, 5),
    MatrixCase(10, 3000, 10),
    MatrixCase(30, 10_000, 7),
    MatrixCase(30, 10_000, 30),
    *(MatrixCase(100, 300, rank, scale) for rank in (1, 50, 99) for scale in SCALES),
    *(MatrixCase(5000, 40, rank, scale) for rank in (1, 20, 39, 40) for scale in SCALES),
    MatrixCase(2000, 800, 20),
    MatrixCase(20_000, 1000, 20),
]


@pytest.mark.parametrize(
    ("solver", "case"),
    [
        *(
            pytest.param(gf.normal_equation, case, id=f"normal_equation-{case}")
            for case in SMALL_CASES
        ),
        *(pytest.param(gf.solve, case, id=f"solve-{case}") for case in LARGE_CASES),
    ],
)
def test_least_squares_matches_minimum_norm_solution(
    solver: Callable[[gf.Problem], gf.Fit], case: MatrixCase
) -> None:
    x, y = case.generate_data()
    centered = x - x.mean(axis=0)
    slopes, _, centered_rank, _ = np.linalg.lstsq(centered, y - y.mean(), SINGULAR_VALUE_CUTOFF)
    assert centered_rank == min(case.factor_rank, case.row_count - 1)
    predictions = y.mean() + centered @ slopes

    is_singular = centered_rank < case.column_count
    with pytest.warns(gf.SingularWarning) if is_singular else nullcontext():
        result = solver(gf.Problem(x, y))

    assert result.rank == centered_rank + 1
    assert result.status == "converged"
    result_slopes = np.asarray(result.params["slope"])
    assert np.linalg.norm(result_slopes - slopes) <= 1e-7 * np.linalg.norm(slopes)
    result_predictions = float(result.params["intercept"]) + x @ result_slopes
    np.testing.assert_allclose(result_predictions, predictions, rtol=0, atol=1e-7 * y.std())
    assert result.loss == pytest.approx(np.mean((predictions - y) ** 2), rel=1e-8, abs=1e-12)
