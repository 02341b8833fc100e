"""Search for the smallest change to a run that makes it converge, and try it before advising it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from gradfit._descent import compression
from gradfit._descent.momentum_rule import MomentumRule
from gradfit._descent.objectives import get_transformed_objective
from gradfit._descent.run import run_descent
from gradfit._descent.side_effects import inspect_optimizer
from gradfit._descent.standardization import get_transform
from gradfit._diagnostics import optimizer_factories as factories
from gradfit._diagnostics.optimizer_factories import LBFGS_FACTORY, OptimizerFactory
from gradfit._diagnostics.run_diagnostics import RunDiagnostics
from gradfit._dtypes import get_widest_float
from gradfit._exceptions import NonFiniteObjectiveError
from gradfit._formatting import round_down
from gradfit._solvers.restarts import MAX_RESTART_PARAMETERS
from gradfit._solvers.tolerance import EXCESS_TOLERANCE, get_relative_roundoff

WORK_LIMIT = 3e10
"""About the multiplications that all trials may take, unless the run itself took many."""
STEP_OVERHEAD = 2e3
"""The fixed cost of a step, in multiplications."""
PYTHON_STEP_OVERHEAD = 5e5
"""That of a hand-written step, which may be uncompiled."""
MAX_TRIAL_STEPS = 1_000_000


class Change(StrEnum):
    """The values appear in the report."""

    INIT = "start elsewhere"
    NO_WEIGHT_DECAY = "drop the weight decay"
    OPTIMIZER = "change the optimiser"
    RAISE_RATE = "raise the rate"
    LOWER_RATE = "lower the rate"
    CHANGE_RATE = "change the rate"
    DECAY = "let the rate decay"
    STANDARDIZE = "standardize"
    STEPS = "take more steps"
    FULL_BATCH = "use all the rows in each step"
    NO_TOL = "leave out tol"


@dataclass(frozen=True)
class Advice:
    arguments: dict[str, Any]
    code_arguments: tuple[str, ...]
    changes: tuple[Change, ...]
    loss: float
    refers_to_optimizer: bool
    """Whether the code uses the variable `optimizer`, for the one that the run used."""

    @property
    def code(self) -> str:
        return f"gf.fit(problem, {', '.join(self.code_arguments)})"


class _Trial(NamedTuple):
    factory: OptimizerFactory
    rate: float
    decay: float | None
    standardize: bool
    steps: int
    batch_size: int | None


def find_advice(run: RunDiagnostics) -> Advice | None:
    """Try the rate first, then a schedule, standardizing, more steps, and last the optimiser."""
    if not run.has_verified_minimum:
        return None
    search = _Search(run)
    return next(filter(None, map(search.run_trial, search.generate_trials())), None)


class _Search:
    def __init__(self, run: RunDiagnostics) -> None:
        assert run.nearby_minimum is not None
        self._run, self._minimum = run, run.nearby_minimum.loss
        self._has_user_code = inspect_optimizer(run.optimizer).has_user_code
        self._excesses: dict[_Trial, float] = {}
        factory, options = (
            factories.identify_factory(run.optimizer if run.has_rate else None, run.rule),
            run.options,
        )
        batch_size = options.batch_size if run.uses_minibatches else None
        self._original = _Trial(
            factory, factory.rate or 0, None, options.standardize, options.steps or 1000, batch_size
        )
        is_tractable = run.is_convex or len(run.final_params) <= MAX_RESTART_PARAMETERS
        limit = WORK_LIMIT if is_tractable else WORK_LIMIT / 10
        self._budget = max(limit, 40 * self._estimate_cost(self._original))

    def generate_trials(self) -> Iterator[_Trial]:
        original = self._original
        if self._run.weight_decay is not None:
            original = original._replace(factory=factories.make_optax_factory("adam", None), rate=0)
        yield from self._generate_variations(original)
        if original.batch_size is not None:
            yield from self._generate_variations(original._replace(batch_size=None))
        base = original._replace(batch_size=None, steps=max(original.steps, 1000), rate=0)
        first_order = [
            factories.make_momentum_factory(MomentumRule(0.0, 0.9, False)),
            factories.make_optax_factory("adam", None),
        ]
        for factory in (
            [*first_order, LBFGS_FACTORY] if self._run.is_kinked else [LBFGS_FACTORY, *first_order]
        ):
            if factory is not original.factory:
                yield from self._generate_variations(base._replace(factory=factory))

    def run_trial(self, trial: _Trial) -> Advice | None:
        """Return the trial as advice, if it converges and stays converged."""
        run, cost = self._run, self._estimate_cost(trial)
        # Each kind of optimiser may spend only part of the budget, so that the next is tried too.
        if trial in self._excesses or cost > self._budget / 6:
            return None
        self._budget -= cost
        optimizer = trial.factory.build(trial.rate, trial.steps, trial.decay)
        changed = {
            "steps": trial.steps,
            "batch_size": trial.batch_size,
            "standardize": trial.standardize,
        }
        # At a constant rate Adam leaves the optimum in bursts, and may end between two by chance.
        may_burst = not (trial.factory.rule or trial.decay or trial.batch_size)
        stride = -(-trial.steps // 200) if may_burst else trial.steps
        options = replace(run.options, **changed, tol=None, validation=None, record_every=stride)
        try:
            fit = run_descent(run.traced, optimizer.value, options, "trial")
        except NonFiniteObjectiveError:
            return None
        self._excesses[trial] = excess = (
            fit.loss - self._minimum if fit.failed_at is None else np.inf
        )
        losses = fit.history.loss
        allowed = EXCESS_TOLERANCE * (losses[0] - self._minimum)
        allowed += 10 * get_relative_roundoff(losses.dtype) * abs(self._minimum)
        late_rise = (losses - np.minimum.accumulate(losses))[len(losses) // 2 :].max()
        if not (excess <= allowed and late_rise <= 10 * allowed and fit.status == "converged"):
            return None
        changed["seed"] = trial.batch_size and options.seed
        keywords = {name: value for name, value in changed.items() if value}
        return Advice(
            {"optimizer": optimizer.value, **keywords},
            (optimizer.code, *(f"{name}={value}" for name, value in keywords.items())),
            self._list_changes(trial),
            fit.loss,
            not trial.factory.is_identified,
        )

    def _generate_variations(self, base: _Trial) -> Iterator[_Trial]:
        """Yield every change to `base` short of another optimiser."""
        first_index, is_noisy = (
            len(self._excesses),
            self._run.is_kinked or base.batch_size is not None,
        )
        decays = [None, 1e-3, 1e-7] if is_noisy else [None] if base.factory.rule else [None, 1e-3]
        for standardize in sorted({base.standardize, True}):
            for decay in [None] if base.factory is LBFGS_FACTORY else decays:
                trial = base._replace(standardize=standardize, decay=decay)
                yield from (trial._replace(rate=rate) for rate in self._list_rates(trial))
        for multiple in (10, 100, 1000):
            latest, steps = list(self._excesses)[first_index:], base.steps * multiple
            if not latest or steps > MAX_TRIAL_STEPS // (5 if base.batch_size else 1):
                return
            best_by_kind = {}
            for trial in sorted(latest, key=self._excesses.__getitem__):
                best_by_kind.setdefault((trial.standardize, trial.decay), trial)
            first_index = len(self._excesses)
            for trial in [t for t in best_by_kind.values() if t.decay or not is_noisy][
                :3
            ] or latest[:1]:
                yield trial._replace(steps=steps)
                if trial.factory is not LBFGS_FACTORY and (is_noisy or not trial.factory.rule):
                    yield trial._replace(steps=steps, rate=round_down(trial.rate / 5, 2))

    def _list_rates(self, trial: _Trial) -> list[float]:
        run, rule = self._run, trial.factory.rule
        if trial.factory is LBFGS_FACTORY:
            return [1.0]
        if not trial.factory.is_identified:
            return [1, 0.3, 3, 0.1, 10, 0.01, 100, 1e-3, 1e3, 1e-4, 1e4, 1e-6, 1e6]
        transform = get_transform(run.traced, trial.standardize).transform
        start = transform(run.traced.initial_params)
        distance = float(np.linalg.norm(transform(run.optimal_params) - start))
        if rule is None:  # an adaptive optimiser moves each parameter by about its rate
            rates = distance * np.array([0.03, 0.1, 0.01, 0.3, 3e-3, 1, 1e-3, 1e-4])
        elif run.is_kinked:
            objective = get_transformed_objective(run.traced, trial.standardize, get_widest_float())
            gradient_norm = np.linalg.norm(objective.value_and_grad(start)[1])
            one_step_rate = (1 - rule.momentum) * distance / gradient_norm
            rates = one_step_rate * np.array([0.3, 1, 0.1, 3, 0.03, 10, 0.01])
        else:
            spectrum = run.get_spectrum(trial.standardize)
            best_fraction = min(
                0.95, spectrum.largest / (spectrum.largest + spectrum.smallest_positive)
            )
            fractions = np.array([0.5, best_fraction, 0.15, 0.04, 0.01, 1e-3])
            rates = rule.compute_max_stable_rate(spectrum.largest) * fractions
        rounded = [round_down(1.001 * rate, 2) for rate in rates if 0 < rate < np.inf]
        keeps_rate = trial.rate > 0 and trial.standardize == self._original.standardize
        return list(dict.fromkeys([trial.rate] * keeps_rate + rounded))

    def _estimate_cost(self, trial: _Trial) -> float:
        traced = self._run.traced
        size, target_count = traced.layout.size, traced.target_count
        if trial.batch_size is not None:
            return (
                trial.steps * 4 * (STEP_OVERHEAD + trial.batch_size * size)
                + 10 * target_count * size
            )
        is_compressed = self._run.quadratic and compression.should_compress(traced, trial.steps)
        step_cost = STEP_OVERHEAD + (size**2 if is_compressed else 2 * target_count * (size + 20))
        if self._run.quadratic and not is_compressed:  # a squared error has no costly functions
            step_cost = STEP_OVERHEAD + 2 * target_count * size
        step_cost += PYTHON_STEP_OVERHEAD * (
            self._has_user_code and not trial.factory.is_identified
        )
        return trial.steps * step_cost * (5 if trial.factory is LBFGS_FACTORY else 1)

    def _list_changes(self, trial: _Trial) -> tuple[Change, ...]:
        original = self._original
        run = self._run
        is_known = run.has_rate and (run.optimizer is not None or run.fit.optimizer is None)
        is_same_kind = trial.factory is original.factory and is_known
        is_new_rate = (
            is_same_kind and trial.rate != original.rate and trial.factory is not LBFGS_FACTORY
        )
        is_comparable = trial.standardize == original.standardize and original.rate > 0
        conditions = {
            Change.NO_WEIGHT_DECAY: run.weight_decay is not None,
            Change.OPTIMIZER: not is_same_kind,
            Change.RAISE_RATE: is_new_rate and is_comparable and trial.rate > original.rate,
            Change.LOWER_RATE: is_new_rate and is_comparable and trial.rate < original.rate,
            Change.CHANGE_RATE: is_new_rate and not is_comparable,
            Change.DECAY: trial.decay is not None,
            Change.STANDARDIZE: trial.standardize != original.standardize,
            Change.STEPS: trial.steps > original.steps,
            Change.FULL_BATCH: trial.batch_size != original.batch_size,
            Change.NO_TOL: self._run.options.tol is not None,
        }
        return tuple(change for change, holds in conditions.items() if holds)
