"""The measurements of one run that findings and advice use. Each is computed on first use."""

from functools import cached_property

import numpy as np

from gradfit._descent.momentum_rule import MomentumRule, identify_momentum_rule
from gradfit._descent.options import FitOptions
from gradfit._descent.run import rerun_descent
from gradfit._descent.side_effects import get_repeatable, inspect_optimizer
from gradfit._descent.spectrum import Spectrum, compute_model_spectrum, compute_spectrum
from gradfit._descent.standardization import get_transform
from gradfit._descent.status import uses_minibatches
from gradfit._diagnostics.restarts import Restart, find_lower_minimum
from gradfit._exceptions import NonFiniteObjectiveError
from gradfit._solvers import structure
from gradfit._solvers.dispatch import find_minimum_from
from gradfit._solvers.least_squares import get_quadratic
from gradfit._solvers.objectives import compute_parameter_scale, get_objective
from gradfit._solvers.residual_tests import compute_constant_loss
from gradfit._solvers.restarts import MAX_RESTART_PARAMETERS
from gradfit._solvers.result import Method, SolverResult
from gradfit._solvers.subgradients import is_on_kink
from gradfit._solvers.tolerance import (
    EXCESS_TOLERANCE,
    compute_allowed_excess,
    compute_loss_scale,
    get_relative_roundoff,
)
from gradfit._tracing.flat_objective import FlatObjective
from gradfit.results import Fit, Trajectory


class RunDiagnostics:
    def __init__(self, fit: Fit, target: SolverResult | None = None) -> None:
        """`target` is a minimum to measure against, in place of the one nearby."""
        self.fit, self.traced, self._target = fit, fit._traced, target
        self.initial_params, self.final_params = fit.history.vectors[[0, -1]].astype(float)
        self.initial_loss, self.step_count = float(fit.history.loss[0]), int(fit.history.step[-1])
        self.options = FitOptions.from_mapping(fit.options or {"steps": self.step_count or 1000})
        self.uses_minibatches, self.quadratic = uses_minibatches(fit), get_quadratic(self.traced)
        self.is_convex = self.quadratic is not None or structure.is_convex(self.traced)
        self.optimizer = get_repeatable(fit.optimizer)
        """None for a recorded loop, and for one that cannot be run again."""
        self._spectra: dict[bool, Spectrum] = {}

    @property
    def objective(self) -> FlatObjective:
        return get_objective(self.traced)

    @cached_property
    def nearby_minimum(self) -> SolverResult | None:
        """The minimum that the run was approaching. None if the objective is not finite there."""
        if self._target is not None:
            return self._target
        if isinstance(self.fit._solver_result, SolverResult):
            return self.fit._solver_result
        is_descending = self.fit.status != "diverged" and self.fit.loss <= self.initial_loss
        try:
            return find_minimum_from(
                self.traced, self.final_params if is_descending else self.initial_params
            )
        except NonFiniteObjectiveError:
            return None

    @property
    def has_verified_minimum(self) -> bool:
        return self.nearby_minimum is not None and self.nearby_minimum.is_converged

    @cached_property
    def lower_restart(self) -> Restart | None:
        """A start that leads to a significantly lower minimum, if one can be found."""
        if self.nearby_minimum is None or self.is_convex:
            return None
        if len(self.final_params) > MAX_RESTART_PARAMETERS and self.fit.status != "converged":
            return None
        reached = min(self.nearby_minimum.loss, self.fit.loss)
        margin = 10 * self.compute_allowed_excess(reached)
        margin += EXCESS_TOLERANCE * min(abs(self.initial_loss - reached), self._data_scale)
        return find_lower_minimum(self.traced, self.nearby_minimum, reached - margin)

    @property
    def lowest_minimum(self) -> SolverResult | None:
        return self.lower_restart.result if self.lower_restart else self.nearby_minimum

    @cached_property
    def optimal_params(self) -> np.ndarray:
        minimum = self.nearby_minimum
        return self.final_params if minimum is None else minimum.params.astype(float)

    @cached_property
    def parameter_scale(self) -> np.ndarray:
        return compute_parameter_scale(self.traced, self.optimal_params)

    def get_name(self, index: int | np.integer) -> str:
        return self.traced.parameters.get_name(index)

    def compute_allowed_excess(self, loss: float) -> float:
        """Return the excess over this loss that counts as converged."""
        dtype, scale = (
            self.traced.problem.dtype,
            compute_loss_scale(self.traced, self.optimal_params, loss),
        )
        value_error = get_relative_roundoff(dtype) * abs(loss)
        return compute_allowed_excess(self.initial_loss, loss, scale, dtype, value_error)

    @cached_property
    def _data_scale(self) -> float:
        """The loss of a constant above the minimum's. A very poor start's loss is far higher."""
        minimum = self.fit.loss if self.nearby_minimum is None else self.nearby_minimum.loss
        return float(np.nan_to_num(abs(compute_constant_loss(self.traced) - minimum), nan=np.inf))

    def compute_excess(self, params: np.ndarray) -> float:
        if self.quadratic is not None:
            return float(self.quadratic.compute_excess(params[None])[0])
        minimum = self.fit.loss if self.nearby_minimum is None else self.nearby_minimum.loss
        return self.objective.value(params) - minimum

    @cached_property
    def is_kinked(self) -> bool:
        """Whether the minimum lies on a kink, or on a flat piece between kinks."""
        if self.quadratic is not None or self.nearby_minimum is None:
            return False
        if Method.INTERIOR_POINT in self.nearby_minimum.methods:
            return True
        return is_on_kink(self.objective, self.optimal_params, self.parameter_scale)

    @property
    def spectrum(self) -> Spectrum:
        """The spectrum in the run's own coordinates."""
        return self.get_spectrum(self.options.standardize)

    def get_spectrum(self, standardize: bool) -> Spectrum:
        """Return the Hessian's at the minimum or, where the loss has no curvature, the model's."""
        if standardize not in self._spectra:
            spectrum = compute_spectrum(self.traced, standardize, self.optimal_params)
            if not (self.quadratic or (spectrum.largest > 0 and not self.is_kinked)):
                spectrum = compute_model_spectrum(self.traced, standardize, self.optimal_params)
            self._spectra[standardize] = spectrum
        return self._spectra[standardize]

    @cached_property
    def rule(self) -> MomentumRule | None:
        """The optimiser, if it is plain or momentum descent. A recorded loop shows by its steps."""
        if self.fit.optimizer is not None:
            return identify_momentum_rule(self.optimizer)
        if not 0 < self.step_count == len(self.fit.history) - 1:
            return None
        vectors = self.fit.history.vectors[:4].astype(float)
        updates = np.diff(vectors, axis=0)
        grads = np.array([self.objective.value_and_grad(vector)[1] for vector in vectors[:-1]])
        rate = float(np.linalg.norm(updates) / np.linalg.norm(grads))
        is_plain = np.linalg.norm(updates + rate * grads) < 1e-4 * np.linalg.norm(updates)
        return MomentumRule(float(f"{rate:.4g}"), 0.0, False) if is_plain else None

    @property
    def has_rate(self) -> bool:
        """False for Newton's method, and for recorded steps that do not follow the gradient."""
        if self.fit.optimizer is None:
            return self.rule is not None or not self.step_count
        return "newton" not in inspect_optimizer(self.fit.optimizer).library_functions

    @cached_property
    def weight_decay(self) -> float | None:
        """The fraction by which a step shrinks the parameters, if that holds the run back."""
        if (
            self.optimizer is None
            or self.rule
            or self.fit.status != "stopped"
            or len(self.fit.history) < 3
        ):
            return None
        layout, ones = self.traced.layout, np.ones(self.traced.layout.size)
        try:
            params, grads = layout.unflatten(ones.copy()), layout.unflatten(0 * ones)
            decays = -layout.flatten(
                self.optimizer.update(grads, self.optimizer.init(params), params)[0]
            )
        except Exception:  # it needs the objective
            return None
        if not (np.isfinite(decays).all() and decays.min() >= 0 and decays.any()):
            return None
        # It does if it outweighs the net movement, and the optimum lies further from zero.
        transform, history = (
            get_transform(self.traced, self.options.standardize).transform,
            self.fit.history,
        )
        middle = len(history) * 3 // 4 - 1
        earlier, final, optimum = map(
            transform,
            (history.vectors[middle].astype(float), self.final_params, self.optimal_params),
        )
        speed = np.linalg.norm(final - earlier) / (history.step[-1] - history.step[middle])
        pull, gap = decays * final, optimum - final
        is_held = np.linalg.norm(pull) > 3 * speed and pull @ gap > 0
        return float(decays.max()) if is_held and not self.is_oscillating else None

    @cached_property
    def dense_history(self) -> Trajectory:
        """The history, computed again with more rows if thinning may have hidden an oscillation."""
        history, optimizer = self.fit.history, self.optimizer
        if optimizer is None or len(history) > (20 if self.uses_minibatches else self.step_count):
            return history
        stride = (
            self.step_count * len(self.final_params) // 10**7 * 2 + 1
        )  # odd, to see both phases
        if self.uses_minibatches:
            stride = max(1, self.step_count // 100)
        return rerun_descent(
            self.fit, optimizer, steps=self.step_count, record_every=stride, tol=None
        ).history

    @cached_property
    def is_oscillating(self) -> bool:
        """Whether the run circles the minimum, so that its recent average is lower than it is."""
        vectors = self.dense_history.vectors.astype(float)
        for divisor in (2, 4, 10):
            if len(tail := vectors[-max(4, len(vectors) // divisor // 2 * 2) :]) < 3:
                return False
            latest = np.median(list(map(self.compute_excess, tail[-max(2, len(tail) // 8) :][-9:])))
            path_lengths = np.abs(np.diff(tail, axis=0)).sum(axis=0)
            is_confined = path_lengths.any() and np.all(np.ptp(tail, axis=0) <= path_lengths / 10)
            if is_confined or self.compute_excess(tail.mean(axis=0)) < 0.6 * latest:
                return True
        return False

    @cached_property
    def has_frequent_rises(self) -> bool:
        """Whether the loss often rises late in the run."""
        changes = np.diff(self.dense_history.loss[-max(5, len(self.dense_history) // 4) :])
        return bool(len(changes) and np.mean(changes > 0) > 0.15)
