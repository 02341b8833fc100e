"""A problem with its functions as they were during one call.

A notebook may change a global that a loss reads, so each public call that takes a `Problem` traces
it once. A `Fit` keeps that trace, and whatever takes a `Fit` uses it and calls no user function.
"""

import copy
from collections.abc import Callable, Hashable
from functools import cached_property, wraps
from typing import cast

import jax
import numpy as np

from gradfit._bounds import Bounds
from gradfit._dtypes import (
    get_comparison_tolerance,
    get_input_epsilon,
    get_widest_float,
    move_to_device,
    promote_dtypes,
)
from gradfit._problem_rows import require_row_structure, weight_rows
from gradfit._scope import cache_during_call
from gradfit._sharding import Array
from gradfit._tracing import row_structure
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.traced_function import (
    are_traces_equal,
    call_compiled,
    to_abstract,
    trace_user_function,
)
from gradfit._tracing.traced_objective import (
    RowTraces,
    RowwiseModel,
    TracedObjective,
    compute_operations_digest,
    repeat_shared,
    trace_and_explain,
    trace_penalty,
)
from gradfit._validation.arguments import validate_type
from gradfit._validation.arrays import validate_unchanged
from gradfit.core.objective import Data, Loss, Model, Objective, Penalty, Pytree, reduce_loss
from gradfit.problem import Problem, trace_functions, validate_penalty

_BINDING_REMEDY = (
    "Bind the variable when you define the function, as in lambda a, b, q=q: ..., and fit again."
)


class LossCache(dict[Hashable, object]):
    """It is hashed by identity, so that results which last for one call can belong to it."""

    __hash__ = object.__hash__  # pyright: ignore[reportAssignmentType]
    __eq__ = object.__eq__


class TracedProblem:
    """The traces, the weighted rows, and a cache of what has been derived from them."""

    _pickled_traces: tuple[str, list[Array]] | None = None

    def __init__(
        self, problem: Problem, traces: dict[np.dtype, TracedObjective], data: Data
    ) -> None:
        self.problem, self.data = problem, data
        self.parameters, self.layout = problem._parameters, problem._parameters.layout
        self.initial_params = self.layout.flatten(self.parameters.fitted_init)
        self.cache: dict[Hashable, object] = {}
        self.loss_cache = LossCache()
        """For what does not depend on the penalty. A path of penalties shares it."""
        vars(self)["traces"] = traces
        self._callback_values = self._evaluate_callbacks() if traces else None

    @staticmethod
    def from_new_problem(problem: Problem) -> TracedProblem:
        """Use the traces of a problem that was built during this call."""
        return TracedProblem(problem, problem._traces, problem._data)

    @cached_property
    def traces(self) -> dict[np.dtype, TracedObjective]:
        """By dtype. This body runs only after unpickling: jaxprs are not saved."""
        assert self._pickled_traces is not None
        (digest, constants), traces = self._pickled_traces, trace_functions(self.problem)
        if compute_operations_digest(traces) != digest:
            raise ValueError(
                "the model, loss or penalty of this unpickled fit no longer has the operations "
                "that it was fitted with. Restore the function, or fit again."
            )
        return jax.tree.structure(traces).unflatten(constants)

    @property
    def widest_traces(self) -> TracedObjective:
        return self.traces[get_widest_float()]

    @cached_property
    def input_epsilons(self) -> np.ndarray:
        """The relative rounding error of each feature, from the dtype that it was passed in."""
        return np.array([get_input_epsilon(dtype) for dtype in self.problem._inputs.x.dtypes])

    @cached_property
    def target_count(self) -> int:
        """The number of values in y, over all of its entries."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.data.y))

    @property
    def has_all_rows(self) -> bool:
        """Whether `data` has the shapes that the model was traced for."""
        return len(self.data.x) == len(self.problem.x)

    @cached_property
    def bounds(self) -> Bounds:
        """The parameters' bounds in the widest float. They are infinite if there are none."""
        bounds = self.parameters.bounds
        if bounds is None:
            return Bounds.make_infinite(self.layout.size)
        return Bounds(*(side.astype(float) for side in bounds.round_inwards(get_widest_float())))

    @property
    def has_bounds(self) -> bool:
        return self.parameters.bounds is not None

    @property
    def bounds_or_none(self) -> Bounds | None:
        """For an algorithm that has a cheaper path without bounds."""
        return self.bounds if self.has_bounds else None

    def compute_magnitudes(self, params: np.ndarray) -> np.ndarray:
        """Return each parameter's size, here or at the start. A start of 0 counts as size 1."""
        start = np.abs(self.initial_params, dtype=float)
        return np.maximum(np.abs(params), np.where(start == 0, 1, start))

    def get_objective(self, dtype: np.dtype | None = None, by_row: bool = False) -> Objective:
        """Return the objective for `data`, or with `by_row` for any rows that have weights."""
        model, loss, penalty = self.traces[dtype or get_widest_float()]
        if not by_row and self.data.sample_weights is None:
            return Objective(model.all_rows, loss.all_rows, penalty)
        assert loss.one_row is not None
        if not by_row and self.has_all_rows and not any(model.is_shared):
            return Objective(model.all_rows, loss.one_row, penalty)
        return Objective(RowwiseModel.from_traces(model), loss.one_row, penalty)

    def require_reduction(self, requirement: str, vector: np.ndarray | None = None) -> Reduction:
        """Return whether the loss is a sum or a mean over rows, or raise with `requirement`."""
        return require_row_structure(self.problem, self.traces, requirement, vector)

    def has_same_functions(self, other: TracedProblem) -> bool:
        return self.traces is other.traces or are_traces_equal(self.traces, other.traces)

    def verify_weights_at(self, vector: np.ndarray) -> None:
        """Raise if functions that were accepted without a proof mix the rows at this result."""
        if self.problem.weights is not None:
            self.require_reduction("weights need", vector)

    def validate_data_unchanged(self) -> None:
        _validate_data_unchanged(self.problem)
        self._validate_callbacks_unchanged()

    def predict(self, vector: np.ndarray, x: Array) -> Pytree:
        """Return the model's predictions for any rows, in the dtype of the flat parameters."""
        self._validate_callbacks_unchanged()
        dtype = promote_dtypes(vector.dtype, self.problem.dtype)
        params = self.layout.unflatten(vector.astype(dtype))
        return call_compiled(
            self.get_model(len(x), vector, dtype), params, move_to_device(x, dtype)
        )

    def compute_loss(self, vector: np.ndarray, x: Array, y: Pytree) -> float:
        """Return the unweighted loss on any rows, without the penalty."""
        predictions, dtype = self.predict(vector.astype(get_widest_float()), x), get_widest_float()
        traces, y, weights = self.widest_traces.loss, move_to_device(y, dtype), None
        loss, reduction = traces.all_rows, traces.analyze_rows(0).reduction
        function = self.problem._functions.loss
        if self.problem.sigma is not None and self.problem.sigma.ndim > 1:  # for the fitted rows
            loss = trace_and_explain(self.problem.loss, "the loss", predictions, y)
        elif len(x) != len(self.problem.x):
            if not reduction and self._is_unchanged(function, traces):
                loss = trace_and_explain(function, "the loss", predictions, y, like=loss)
            else:
                reduction = reduction or self._measure_reduction(vector)
                weight = 1 / len(x) if reduction is Reduction.MEAN else 1
                loss, weights = traces.one_row, np.array(weight, dtype)
                predictions = repeat_shared(predictions, self.widest_traces.model.is_shared, len(x))
        return float(_reduce_loss(loss, predictions, y, weights))

    def is_rowwise_model(self, vector: np.ndarray) -> bool:
        """Return whether each row is predicted alone. Without a proof, check it at `vector`."""
        model = self.widest_traces.model
        if model.analyze_rows(1).is_rowwise:
            return True
        self.validate_data_unchanged()
        return row_structure.is_rowwise_at(model, self.layout, vector, self.problem.x)

    def get_model(self, row_count: int, vector: np.ndarray, dtype: np.dtype) -> Model:
        """Return the traced model for this many rows. An unproved one is checked at `vector`."""
        traces, model = self.traces[dtype].model, self.problem._functions.model
        if row_count == len(self.problem.x):
            return traces.all_rows
        if not traces.analyze_rows(1).is_rowwise:
            if self._is_unchanged(model, traces):
                params = to_abstract(self.parameters.fitted_init, dtype)
                x = to_abstract(self.problem.x, dtype, row_count)
                return trace_and_explain(model, "the model", params, x, like=traces.all_rows)
            if not self.is_rowwise_model(vector):
                raise self._build_changed_function_error("model")
        return RowwiseModel.from_traces(traces, repeats_shared=False)

    def require_unchanged_loss(self, purpose: str) -> Loss:
        """Return the user's own loss, to be called on other shapes than those of its traces."""
        if not self._is_unchanged(self.problem._functions.loss, self.widest_traces.loss):
            raise ValueError(
                f"{purpose} calls the loss, which has changed since this fit. {_BINDING_REMEDY}"
            )
        return self.problem._functions.loss

    def replace_penalty(self, penalty: Penalty | None) -> TracedProblem:
        """Return the same problem with another penalty. Only the penalty is traced."""
        validate_penalty(penalty)
        problem = _copy_problem(self.problem, penalty=penalty)
        traces = {
            dtype: objective._replace(
                penalty=trace_penalty(
                    problem._functions.penalty,
                    to_abstract(self.parameters.fitted_init, dtype),
                )
            )
            for dtype, objective in self.traces.items()
        }
        vars(problem).update(_traces=traces, _data=self.data)
        replaced = TracedProblem(problem, traces, self.data)
        replaced.loss_cache = self.loss_cache
        return replaced

    def replace_initial_params(self, vector: np.ndarray) -> TracedProblem:
        """Return the same problem from another start."""
        init = self.parameters.unflatten(vector)
        problem = _copy_problem(
            self.problem,
            _parameters=copy.replace(self.parameters, init=init).convert_init(self.problem.dtype),
            _inputs=self.problem._inputs._replace(init=init),
        )
        return TracedProblem(problem, self.traces, self.data)

    def replace_data(self, data: Data) -> TracedProblem:
        """Return the same problem on the same rows, with other weights or on another device."""
        return TracedProblem(self.problem, self.traces, data)

    def _evaluate_callbacks(self) -> np.ndarray | None:
        """Return the objective at two points, if a trace calls back to Python and so can change."""
        functions = self.widest_traces.functions
        if not any(function.program.has_python_callback for function in functions):
            return None
        start, objective = self.initial_params, self.get_objective()
        moved = start + np.random.default_rng(0).uniform(0.05, 0.1, len(start)) * (abs(start) + 1)
        points = list(map(self.layout.unflatten, (start, moved)))
        points, data = move_to_device((points, self.data), get_widest_float())
        return np.array([call_compiled(objective, params, data) for params in points])

    @cache_during_call
    def _validate_callbacks_unchanged(self) -> None:
        expected = self._callback_values
        if expected is None:
            return
        _validate_data_unchanged(self.problem)
        actual = cast("np.ndarray", self._evaluate_callbacks())
        if not np.allclose(actual, expected, get_comparison_tolerance(), 0, equal_nan=True):
            raise ValueError(
                "a Python callback in the model, loss or penalty returns other values than it did "
                f"for this fit, as when it reads a loop variable. {_BINDING_REMEDY}"
            )

    def _is_unchanged(self, function: Callable[..., object], traces: RowTraces) -> bool:
        """Return whether tracing `function` again gives the trace that this problem holds."""
        program = traces.all_rows.program
        types = program.jaxpr.in_avals[len(traces.all_rows.constants) :]
        args = to_abstract(program.input_tree.unflatten(types))
        try:
            return are_traces_equal(
                trace_user_function(function, *args, like=traces.all_rows), traces.all_rows
            )
        except Exception:  # such as a NameError for a global that has been deleted
            return False

    def _measure_reduction(self, vector: np.ndarray) -> Reduction:
        self.validate_data_unchanged()
        rows = self.problem._rows
        if reduction := row_structure.measure_reduction_at(
            self.widest_traces, self.layout, vector, rows
        ):
            return reduction
        raise self._build_changed_function_error("loss")

    def _build_changed_function_error(self, name: str) -> ValueError:
        return ValueError(
            f"the {name} has changed since this fit, as when it reads a loop variable. It mixes "
            f"the rows, so the fit's own trace takes only {len(self.problem.x):,} of them. "
            f"{_BINDING_REMEDY}"
        )

    def __getstate__(self) -> dict[str, object]:
        saved = compute_operations_digest(self.traces), jax.tree.leaves(self.traces)
        return {
            "problem": self.problem,
            "data": self.data,
            "saved": saved,
            "callback_values": self._callback_values,
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__init__(cast("Problem", state["problem"]), {}, cast("Data", state["data"]))
        del self.traces
        self._callback_values = cast("np.ndarray | None", state["callback_values"])
        self._pickled_traces = cast("tuple[str, list[Array]]", state["saved"])


def trace_problem(problem: Problem) -> TracedProblem:
    """Trace a problem's functions as they are now. Each of the user's is called once."""
    validate_type(problem, Problem, "problem", "Problem(x, y)")
    _validate_data_unchanged(problem)
    if problem._is_builtin or "_traces" not in vars(problem):
        return TracedProblem.from_new_problem(problem)
    traces = trace_functions(problem, problem._traces)
    is_reweighted = problem._has_row_weights and traces is not problem._traces
    return TracedProblem(
        problem, traces, weight_rows(problem, traces) if is_reweighted else problem._data
    )


def cache_on_problem[*Ts, T](
    function: Callable[[TracedProblem, *Ts], T],
) -> Callable[[TracedProblem, *Ts], T]:
    """Compute a result once for each `TracedProblem`. It lives as long as any `Fit` of it."""

    @wraps(function)
    def call(traced: TracedProblem, *args: *Ts) -> T:
        if (call, args) not in traced.cache:
            traced.cache[call, args] = function(traced, *args)
        return cast("T", traced.cache[call, args])

    return call


def is_cached(function: Callable[[TracedProblem], object], traced: TracedProblem) -> bool:
    """Return whether a function decorated by `cache_on_problem` has run for this problem."""
    return (function, ()) in traced.cache


_reduce_loss = jax.jit(reduce_loss)


@cache_during_call
def _validate_data_unchanged(problem: Problem) -> None:
    validate_unchanged(*problem._inputs[:4])


def _copy_problem(problem: Problem, **fields: object) -> Problem:
    """Change some fields without validating or tracing again. The copy drops what was cached."""
    copied = copy.copy(problem)
    vars(copied).update(fields)
    return copied
