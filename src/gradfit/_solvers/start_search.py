"""Generate promising starts for a nonlinear model, by a seeded search over signs and scales.

Most curves are linear in their heights and baselines. Those are solved for by least squares at
each candidate, which leaves only the positions, widths and rates to search for. A start is only a
suggestion, so unlike a solver's structure this linearity is measured and not proved.

Reference: Golub and Pereyra (1973), "The differentiation of pseudo-inverses and nonlinear least
squares problems whose variables separate".
"""

from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._dtypes import get_widest_float
from gradfit._pytree import FlatLayout
from gradfit._solvers import structure
from gradfit._solvers.objectives import get_autodiff_objective, get_limited_function, predict_flat
from gradfit._solvers.residual_tests import get_link_targets
from gradfit._traced_problem import TracedProblem
from gradfit.core.objective import Data, Objective

MAX_BATCH_SIZE = 256
MAX_BATCH_VALUES = 2**18
GENERATION_BATCH_COUNTS = (4, 1, 1, 1)
"""How many batches each generation evaluates. The first is drawn, and the others are mutated."""
PARENT_COUNT = 24
NEGATION_PROBABILITY = 0.2


class Candidates(NamedTuple):
    """Rows of parameters, with the objective and the flattened predictions of each."""

    params: np.ndarray
    losses: np.ndarray
    predictions: np.ndarray

    def keep_lowest(self, count: int) -> Candidates:
        order = np.argsort(self.losses, kind="stable")[:count]
        return Candidates(*(array[order[np.isfinite(self.losses[order])]] for array in self))

    def concatenate(self, other: Candidates) -> Candidates:
        return Candidates(*map(np.concatenate, zip(self, other, strict=True)))


class StartSearch:
    def __init__(self, traced: TracedProblem) -> None:
        self._traced, self._rng = traced, np.random.default_rng(0)
        self._init = traced.initial_params.astype(float)
        self._signs = np.where(self._init < 0, -1, 1)
        self._targets = get_link_targets(traced)
        self._batch_size = int(np.clip(MAX_BATCH_VALUES // traced.target_count, 4, MAX_BATCH_SIZE))
        function = get_limited_function(traced, 2)  # a batch takes as long as its longest loop
        objective = replace(get_autodiff_objective(traced), function=function)
        self._run_batch = objective.compile(_evaluate_batch)

    def generate_starts(self, count: int, incumbent: np.ndarray | None) -> Candidates:
        """Evolve a new population, and return its best. Some are mutations of `incumbent`."""
        is_linear, population = self._choose_linear_parameters(), None
        for batch_count in GENERATION_BATCH_COUNTS:
            size = batch_count * self._batch_size
            if population is not None and len(population.params):
                parents = population.params[
                    self._rng.integers(len(population.params[:PARENT_COUNT]), size=size)
                ]
                params = self._mutate(parents, ~is_linear)
            else:
                params = self._draw(size)
                if incumbent is not None:
                    params[: size // 4] = self._mutate(
                        np.tile(incumbent, (size // 4, 1)), ~is_linear
                    )
            offspring = self._fit_linear_parameters(params, is_linear)
            population = (
                population.concatenate(offspring) if population else offspring
            ).keep_lowest(count)
        assert population is not None
        return population

    def refit_linear_parameters(self, params: np.ndarray) -> np.ndarray:
        """Return the same positions and widths, with the best heights and baselines for them."""
        return self._fit_linear_parameters(params[None], self._choose_linear_parameters()).params[0]

    def generate_sign_changes(self, params: np.ndarray) -> Candidates:
        """Return starts with the signs of `init`. Some get a new phase, which that may need."""
        shape = self._batch_size, len(params)
        starts = np.where(self._rng.random(shape) < 0.8, np.abs(params) * self._signs, params)
        rows = np.arange(len(starts) // 8, len(starts))
        columns = self._rng.integers(len(params), size=len(rows))
        starts[rows, columns] = self._signs[columns] * self._rng.uniform(0, 2 * np.pi, len(rows))
        return self._rank(starts)

    def generate_phases(self, params: np.ndarray, index: int) -> Candidates | None:
        """Return starts in which a large value is below 2π, in case it is a phase."""
        if abs(params[index]) <= 2 * np.pi or self._linear_pairs[index, index]:
            return None
        values = self._signs[index] * np.linspace(0, 2 * np.pi, 64)[:, None]
        return self._rank(np.where(np.arange(len(params)) == index, values, params))

    def _rank(self, params: np.ndarray) -> Candidates:
        params, is_linear = self._traced.bounds.project(params), self._choose_linear_parameters()
        return self._fit_linear_parameters(params, is_linear).keep_lowest(len(params))

    def evaluate(self, params: np.ndarray) -> Candidates:
        padded = np.resize(
            params, (-(-len(params) // self._batch_size), self._batch_size, params.shape[1])
        )
        batches = [self._run_batch(batch) for batch in padded.astype(get_widest_float())]
        losses, predictions = (
            np.concatenate(parts, dtype=float)[: len(params)]
            for parts in zip(*batches, strict=True)
        )
        return Candidates(params, np.where(np.isfinite(losses), losses, np.inf), predictions)

    def _draw(self, count: int) -> np.ndarray:
        """Draw each parameter as one of the things that it may be, such as a position or a rate."""
        rng, shape = self._rng, (count, len(self._init))
        low, high, spacing = self._feature_ranges[
            :, rng.integers(self._feature_ranges.shape[1], size=shape)
        ]
        span, signs = high - low, self._signs

        def draw_log_uniform(least: np.ndarray | float, most: np.ndarray | float) -> np.ndarray:
            return np.exp(rng.uniform(np.log(least), np.log(most), shape))

        targets = jax.tree.leaves(self._traced.data.y) if self._targets is None else [self._targets]
        target_size = max(float(abs(leaf).max()) for leaf in targets) or 1.0
        gaps = draw_log_uniform(spacing / 10, span)
        start_sizes = np.where(self._init == 0, 1, np.abs(self._init))
        height_probability = 0.1 if self._targets is None else 0.03  # else most are solved for
        kinds = [
            (0.27, start_sizes * draw_log_uniform(1 / 200, 200)),  # a guess that is off
            (0.14, draw_log_uniform(spacing / 2, 3 * span)),  # a width or a time constant
            (0.17, draw_log_uniform(0.3 / span, np.pi / spacing)),  # a rate or a frequency
            (0.10, draw_log_uniform(0.1, 10)),  # an exponent or a phase
            (0.08, 10 ** rng.normal(0, 6, shape)),  # a physical constant
            (height_probability, target_size * draw_log_uniform(0.01, 2)),  # a height
            (0.04, np.where(rng.random(shape) < 0.5, low - gaps, high + gaps)),  # a pole
        ]
        probabilities, magnitudes = zip(*kinds, strict=True)
        signs = np.where(rng.random(shape) < NEGATION_PROBABILITY, -signs, signs)
        positions = rng.uniform(low, high)
        values = [*(signs * magnitude for magnitude in magnitudes), positions]
        chosen = rng.choice(len(values), shape, p=[*probabilities, 1 - sum(probabilities)])
        return self._move_into_bounds(np.choose(chosen, values))

    def _mutate(self, parents: np.ndarray, is_searched: np.ndarray) -> np.ndarray:
        """Draw one or two parameters again, or move them all a little."""
        rng, shape = self._rng, parents.shape
        is_redrawn = rng.random(shape) < 1.2 / max(is_searched.sum(), 1)
        spreads = 10 ** rng.uniform(-2.5, -0.3, shape) * rng.standard_normal(shape)
        is_redrawn &= rng.random((len(parents), 1)) < 0.6
        moved = self._traced.bounds.project(
            parents * np.exp(spreads * ~is_redrawn.any(1, keepdims=True))
        )
        return np.where(is_redrawn, self._draw(len(parents)), moved)

    def _move_into_bounds(self, params: np.ndarray) -> np.ndarray:
        (lower, upper), fractions = self._traced.bounds, self._rng.random(params.shape)
        if not self._traced.has_bounds:
            return params
        beside = np.where(np.isfinite(lower), lower + np.abs(params), upper - np.abs(params))
        moved = np.where(np.isfinite(upper - lower), lower + fractions * (upper - lower), beside)
        return np.where((params < lower) | (params > upper), moved, params)

    @cached_property
    def _feature_ranges(self) -> np.ndarray:
        """A column for each varying feature: its least and greatest values, and a fine spacing."""
        x = np.asarray(self._traced.data.x, float).reshape(len(self._traced.data.x), -1)
        columns = [values for values in map(np.unique, x.T[:20]) if len(values) > 1]
        ranges = [(c[0], c[-1], np.quantile(np.diff(c), 0.1)) for c in columns]
        return np.array(ranges or [(-10, 10, 0.1)]).T

    def _choose_linear_parameters(self) -> np.ndarray:
        """Return a random maximal set of parameters in which the model is jointly affine."""
        is_compatible, is_linear = self._linear_pairs, np.zeros(len(self._init), bool)
        priorities = is_compatible.sum(axis=1) + 2 * self._rng.random(len(is_linear))
        for index in np.argsort(-priorities):
            is_linear[index] = is_compatible[index, index] and is_compatible[index, is_linear].all()
        return is_linear

    @cached_property
    def _linear_pairs(self) -> np.ndarray:
        """For each pair of parameters, whether the model's second differences in them vanish."""
        size = len(self._init)
        is_compatible = np.zeros((size, size), bool)
        if self._targets is None:
            return is_compatible
        drawn = self.evaluate(self._draw(self._batch_size)).keep_lowest(self._batch_size // 2 + 1)
        if not len(drawn.params):
            return is_compatible
        bases, _, centers = (array[:: max(1, len(array) // 32)] for array in drawn)

        def is_affine(indices: list[int]) -> bool:
            offsets = 0.5 * bases * np.isin(np.arange(size), indices)
            ends = self.evaluate(np.vstack([bases + offsets, bases - offsets])).predictions
            above, below = np.split(ends, 2)
            tolerances = (
                1e3 * np.finfo(get_widest_float()).eps * np.abs([above, below]).max(axis=(0, 2))
            )
            has_effect = np.abs(above - below).max(axis=1) > 100 * tolerances
            is_curved = np.abs(above + below - 2 * centers).max(axis=1) > 10 * tolerances
            return bool(has_effect.any() and not is_curved.any())

        singles = [index for index in range(size) if is_affine([index])]
        is_compatible[singles, singles] = True
        for first, second in combinations(singles, 2):
            is_compatible[first, second] = is_compatible[second, first] = is_affine([first, second])
        return is_compatible

    def _fit_linear_parameters(self, params: np.ndarray, is_linear: np.ndarray) -> Candidates:
        if self._targets is None or not is_linear.any():
            return self.evaluate(params)
        squares, roots = structure.get_squared_error(self._traced), np.ones(1)
        if squares is not None and squares.weights.size > 1:
            roots = np.sqrt(squares.element_weights).ravel()
        zeroed, unit = params * ~is_linear, np.abs(self._targets).max() or 1.0
        offsets = self.evaluate(zeroed).predictions
        steps = unit * np.eye(len(is_linear))[is_linear]
        columns = np.stack(
            [self.evaluate(zeroed + step).predictions - offsets for step in steps], 1
        )
        columns *= roots / unit
        gram, moments = (
            columns @ columns.mT,
            columns @ (roots * (self._targets - offsets))[..., None],
        )
        norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))[..., None]
        norms = np.where((norms > 1e-150) & np.isfinite(norms), norms, np.inf)
        correlations = np.nan_to_num(gram / norms / norms.mT) + 1e-9 * np.eye(len(steps))
        zeroed[:, is_linear] = (
            np.linalg.solve(correlations, np.nan_to_num(moments / norms)) / norms
        )[..., 0]
        return self.evaluate(self._traced.bounds.project(zeroed))


def _evaluate_batch(
    layout: FlatLayout, function: Objective, data: Data, params: jax.Array
) -> tuple[jax.Array, jax.Array]:
    losses = jax.vmap(lambda vector: jnp.asarray(function(layout.unflatten(vector), data)))(params)
    return losses, jax.vmap(partial(predict_flat, layout, function, data))(params)
