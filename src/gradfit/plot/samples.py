"""The rows that a plot shows, and a model's predictions for them."""

from typing import cast

import jax
import numpy as np

from gradfit._loss_declarations import apply_inverse_link
from gradfit._pytree import UserPytree
from gradfit._sharding import gather_rows, select_sample_indices
from gradfit._solvers.structure import get_prediction_shape
from gradfit._traced_problem import TracedProblem
from gradfit.core.objective import Data
from gradfit.losses import softmax
from gradfit.plot.style import ArtistOptions

MAX_DRAWN_ROWS = 4000
CURVE_POINTS = 300
MIN_LOG_RANGE = 20
"""Below this ratio of the largest x to the smallest, even spacing is smooth on a log axis too."""


class DataSample:
    """One output of some data, on a sample of the rows if they are many."""

    def __init__(
        self, traced: TracedProblem, data: Data, output: int | str | None, is_sampled: bool = True
    ) -> None:
        traced.problem._require_rows("this plot needs")
        self.traced, self._data, self._output, row_count = traced, data, output, len(data.x)
        self._indices = np.arange(row_count)
        if is_sampled and row_count > 2 * MAX_DRAWN_ROWS:
            self._indices = select_sample_indices(row_count, MAX_DRAWN_ROWS)
        self.x = np.asarray(gather_rows(data.x, self._indices), float).reshape(
            len(self._indices), -1
        )
        self.y = self._select_targets(data.y)[self._indices]
        sigma = traced.problem._element_sigma if data is traced.data else None
        self.sigma = None if sigma is None else self.select_output(sigma)[self._indices]
        self.is_complete = len(self.y) == row_count
        self.label = "data" if self.is_complete else f"{len(self.y):,} of {row_count:,} rows"
        self.marker_options: ArtistOptions = {"s": 14, "alpha": 0.7, "linewidths": 0}
        if len(self.y) > 500:
            self.marker_options |= {"s": 5, "alpha": 0.4}

    @property
    def target_name(self) -> str:
        names, output = self.traced.problem.target_names, self._output
        if self.traced.problem.loss is softmax:
            classes = self.traced.parameters.target_names
            name = classes[output] if classes and isinstance(output, int) else output
            return f"probability of class {name}"
        if isinstance(output, str):
            return output
        if not isinstance(y := self._data.y, dict) and y[0].size == 1:
            return names[0] if names else "y"
        return names[output or 0] if names else "y" if output is None else f"y[:, {output}]"

    def get_feature_name(self, column: int) -> str:
        names = self.traced.problem.feature_names
        return names[column] if names else "x" if self.x.shape[1] == 1 else f"x[:, {column}]"

    def select_output(self, values: UserPytree) -> np.ndarray:
        """Return the chosen output's column, or its entry in a dict."""
        output, names = self._output, self.traced.parameters.target_names or ()
        if isinstance(values, dict) and isinstance(output, str) and output in values:
            values, output = values[output], None
        elif isinstance(output, str):
            output = names.index(output) if output in names else None if not names else -1
        leaves = jax.tree.leaves(values)
        first = np.atleast_1d(np.asarray(leaves[0], float))
        columns = first.reshape(len(first), -1)
        is_valid = columns.shape[1] == 1 if output is None else output in range(columns.shape[1])
        if len(leaves) > 1 or not is_valid:
            choices = names if len(names) == columns.shape[1] else range(columns.shape[1])
            choices = list(values) if isinstance(values, dict) else choices
            raise ValueError(f"this plot shows one output. Pass output=, one of {list(choices)}.")
        return columns[:, cast("int | None", output) or 0]

    def _select_targets(self, y: UserPytree) -> np.ndarray:
        """Several predictions for one target all go with it. A class's goes with its indicator."""
        shape = get_prediction_shape(self.traced)
        if isinstance(y, dict) or (shape and shape[1:] == y.shape[1:]):
            return self.select_output(y)
        if self.traced.problem.loss is softmax and shape:
            return self.select_output(np.asarray(y)[..., None] == np.arange(shape[-1]))
        return np.asarray(y, float).ravel() if y[0].size == 1 else self.select_output(y)

    def predict(self, params: np.ndarray, x: np.ndarray | None = None) -> np.ndarray:
        """Return predictions on the scale of y: for the sample, or for new rows."""
        rows = self._data.x if x is None else x.reshape(-1, *self._data.x.shape[1:])
        outputs = apply_inverse_link(
            self.traced.problem.loss, cast("UserPytree", self.traced.predict(params, rows))
        )
        predictions = self.select_output(outputs)
        return predictions[self._indices] if x is None else predictions

    def make_curve_grid(self, params: np.ndarray) -> np.ndarray | None:
        """Return None for a model that mixes the rows: it can be drawn only at its own data."""
        if not self.traced.is_rowwise_model(params):
            return None
        values = np.unique(self.x)
        grid = np.linspace(values[0], values[-1], CURVE_POINTS)
        # The user may switch to a log axis, on which even spacing leaves whole decades empty.
        for sign in (1, -1):
            magnitudes = np.sort(sign * values[sign * values > 0])
            if len(magnitudes) and magnitudes[-1] > MIN_LOG_RANGE * magnitudes[0]:
                grid = np.union1d(
                    grid, sign * np.geomspace(magnitudes[0], magnitudes[-1], CURVE_POINTS)
                )
        return grid

    def compute_curve(
        self, params: np.ndarray, grid: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if grid is not None:
            return grid, self.predict(params, grid)
        order = np.argsort(self.x[:, 0])
        return self.x[order, 0], self.predict(params)[order]
