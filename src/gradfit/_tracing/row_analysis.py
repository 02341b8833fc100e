"""Prove that a function treats each row alone, and that a loss is a sum or a mean over rows.

The analysis follows the row axis through the trace on all rows. In that trace `len(y)` is a
constant like any other, so it is compared with a trace on one row: a constant that is n times
larger has power 1 in the row count n. A sum over rows adds 1 to the power. A loss whose result has
power 1 is a sum, and one with power 0 is a mean.
"""

import math
from collections.abc import Hashable, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from gradfit._dtypes import get_epsilon
from gradfit._sharding import Array
from gradfit._tracing import jaxprs, primitives
from gradfit._tracing.inlining import inline_jaxpr, interpret_jaxpr
from gradfit._tracing.jaxprs import Atom, get_shape
from gradfit._tracing.traced_function import Program, TracedFunction, are_constants_equal

_READS_ROW_COUNT = "the row count"
_READS_ROW_ARRAY = "an array of its own with a value for each row"
_MIXES_POWERS = "a term that grows with the row count, beside or inside one that does not"
_OPAQUE = ("scan", "while", "cond", "scatter", "scatter-add", "call_hi_primitive")
_SHAPED_PARAMS = ("iota", *_OPAQUE)


class Reduction(StrEnum):
    SUM = "sum"
    MEAN = "mean"


class RowProperties(NamedTuple):
    is_rowwise: bool = False
    """Whether each row of each output is what the function returns for that row alone."""
    reduction: Reduction | None = None
    """How the mean of the outputs combines what the function returns for each row alone."""
    unproved_operation: str | None = None
    """The first operation that may mix the rows."""

    @property
    def is_undecided(self) -> bool:
        """Whether the analysis ended on an operation that it has no rule for."""
        return self.unproved_operation in (
            _READS_ROW_COUNT,
            _READS_ROW_ARRAY,
            _MIXES_POWERS,
            *_OPAQUE,
        )


class _Value(NamedTuple):
    row_axis: int | None = None
    is_row_sum: bool = False
    power: int | None = 0
    """The value is proportional to this power of the row count. None for zero, which has any."""


class _UnprovedError(Exception):
    """Ends the analysis. Its argument names the operation."""


def analyze_rows(
    all_rows: TracedFunction, one_row: TracedFunction, first_row_argument: int
) -> RowProperties:
    """Compare two traces of one function, whose arguments from `first_row_argument` on are rows."""
    program = all_rows.program
    row_count = get_shape(program.jaxpr.invars[-1])[0]
    try:
        powers = _compute_powers(all_rows.constants, one_row.constants, row_count)
    except _UnprovedError as error:
        powers = error.args[0]
    return _analyze_programs(program, one_row.program, powers, first_row_argument)


@lru_cache(maxsize=512)
def _analyze_programs(
    all_rows: Program,
    one_row: Program,
    constant_powers: tuple[int | None, ...] | str,
    first_row_argument: int,
) -> RowProperties:
    jaxpr = all_rows.jaxpr
    row_count = get_shape(jaxpr.invars[-1])[0]
    rules = _RowRules(row_count)
    try:
        if isinstance(constant_powers, str):
            raise _UnprovedError(constant_powers)
        rules.compare_traces(inline_jaxpr(jaxpr), inline_jaxpr(one_row.jaxpr))
        inputs = [_Value(power=power) for power in constant_powers]
        inputs += [_Value()] * (all_rows.input_slices[first_row_argument].start - len(inputs))
        inputs += [
            _Value(row_axis=0 if get_shape(var)[:1] == (row_count,) else None)
            for var in jaxpr.invars[len(inputs) :]
        ]
        outputs = rules.interpret(jaxpr, inputs)
        rules.compare_sizes(jaxpr.outvars, one_row.jaxpr.outvars, outputs)
    except _UnprovedError as error:
        return RowProperties(unproved_operation=error.args[0])
    first, reduction = outputs[0], None
    if len(outputs) == 1 and (first.is_row_sum or first.row_axis == 0):
        reduction = {0: Reduction.MEAN, 1: Reduction.SUM}.get(first.power or 0)
    is_rowwise = any(value.row_axis == 0 for value in outputs) and not any(
        value.row_axis or value.is_row_sum or value.power for value in outputs
    )
    return RowProperties(
        is_rowwise, reduction, None if is_rowwise or reduction else _READS_ROW_COUNT
    )


def _compute_powers(
    constants: Sequence[Array], one_row_constants: Sequence[Array], row_count: int
) -> tuple[int | None, ...]:
    if len(constants) != len(one_row_constants):
        raise _UnprovedError(_READS_ROW_COUNT)

    def compute_power(constant: Array, one_row_constant: Array) -> int | None:
        if are_constants_equal(constant, one_row_constant):
            return None if isinstance(constant, np.ndarray) and not constant.any() else 0
        if constant.size == one_row_constant.size == 1:
            tolerance = 8 * get_epsilon(np.result_type(constant.dtype, np.float32))
            for power in (1, -1):
                expected = one_row_constant.item() * float(row_count) ** power
                if math.isclose(constant.item(), expected, rel_tol=tolerance):
                    return power
        raise _UnprovedError(_READS_ROW_COUNT)

    return tuple(map(compute_power, constants, one_row_constants, strict=True))


class _RowRules:
    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._powers: dict[int, int | None] = {}
        self._one_row_equations: dict[int, JaxprEqn] = {}

    def compare_traces(self, all_rows: Jaxpr, one_row: Jaxpr) -> None:
        """Require the same arithmetic in both, and find the power of each constant inside them."""

        def list_constants(jaxpr: Jaxpr) -> list[tuple[Atom, Array]]:
            atoms = (atom for equation in jaxpr.eqns for atom in equation.invars)
            literals = [(a, np.asarray(a.val)) for a in atoms if isinstance(a, Literal)]
            return [*zip(jaxpr.constvars, jaxpr.consts, strict=True), *literals]

        if _describe_arithmetic(all_rows) != _describe_arithmetic(one_row):
            raise _UnprovedError(_READS_ROW_COUNT)
        pairs = zip(_list_arithmetic(all_rows), _list_arithmetic(one_row), strict=True)
        self._one_row_equations = {id(equation): other for equation, other in pairs}
        constants, one_row_constants = list_constants(all_rows), list_constants(one_row)
        powers = _compute_powers(
            [array for _, array in constants],
            [array for _, array in one_row_constants],
            self._row_count,
        )
        self._powers = {id(atom): power for (atom, _), power in zip(constants, powers, strict=True)}

    def interpret(self, jaxpr: Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        return interpret_jaxpr(
            jaxpr, inputs, self._apply, lambda atom, _: _Value(power=self._powers.get(id(atom), 0))
        )

    def _apply(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name = primitives.get_operation_name(equation)
        power = _combine_powers(equation, operands)
        if name in ("_logsumexp_impl", "log_softmax") and (
            body := jaxprs.get_called_jaxpr(equation)
        ):
            return self.interpret(body, operands)
        has_rows = any(value.row_axis is not None for value in operands)
        if any(is_sum := [value.is_row_sum for value in operands]):
            if has_rows or not primitives.is_linear(equation, is_sum):
                raise _UnprovedError(f"{name} on a sum over the rows")
            result = _Value(None, True, power)
        elif has_rows:
            axis = self._find_row_axis(equation, operands)
            result = (
                _Value(axis, False, power) if axis >= 0 else _Value(None, True, (power or 0) + 1)
            )
        else:
            result = _Value(None, False, power)
        if new_axes := self._find_new_row_axes(equation):
            if len(new_axes) > 1 or has_rows or result.is_row_sum or name == "iota":
                raise _UnprovedError(_READS_ROW_ARRAY if name == "iota" else name)
            result = result._replace(row_axis=new_axes[0])
        results = [result] * len(equation.outvars)
        if other := self._one_row_equations.get(id(equation)):
            atoms, other_atoms = ([*e.invars, *e.outvars] for e in (equation, other))
            self.compare_sizes(atoms, other_atoms, [*operands, *results])
        return results

    def compare_sizes(
        self, atoms: Sequence[Atom], one_row_atoms: Sequence[Atom], values: Sequence[_Value]
    ) -> None:
        """Require that a value grows with the row count along its row axis, and in no other way."""
        for atom, other, value in zip(atoms, one_row_atoms, values, strict=True):
            factor = 1 if value.row_axis is None else self._row_count
            if math.prod(get_shape(atom)) != factor * math.prod(get_shape(other)):
                raise _UnprovedError(_READS_ROW_COUNT)

    def _find_row_axis(self, equation: JaxprEqn, operands: list[_Value]) -> int:
        """Return the output's row axis, or a negative number if the rows are summed."""
        axes = {
            primitives.map_axis(equation, index, value.row_axis)
            for index, value in enumerate(operands)
            if value.row_axis is not None
        }
        if len(axes) > 1 or (row_axis := axes.pop()) is None:
            raise _UnprovedError(primitives.get_operation_name(equation))
        for index, (atom, value) in enumerate(zip(equation.invars, operands, strict=True)):
            for axis, size in enumerate(get_shape(atom)):
                is_other_axis = size > 1 and axis != value.row_axis
                is_paired = row_axis >= 0 or equation.primitive.name == "dot_general"
                if (
                    is_other_axis
                    and is_paired
                    and primitives.map_axis(equation, index, axis) == row_axis
                ):
                    raise _UnprovedError(_READS_ROW_ARRAY)
        return row_axis

    def _find_new_row_axes(self, equation: JaxprEqn) -> list[int]:
        """Return the axes of length n that an equation creates, as `ones(len(y))` does."""
        name, shape = equation.primitive.name, get_shape(equation.outvars[0])
        if name not in ("broadcast_in_dim", "iota"):
            return []
        existing = dict(
            zip(equation.params["broadcast_dimensions"], get_shape(equation.invars[0]), strict=True)
            if name == "broadcast_in_dim"
            else ()
        )
        return [
            axis for axis, size in enumerate(shape) if size == self._row_count != existing.get(axis)
        ]


def _list_arithmetic(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Leave out the rearrangements, since JAX omits those that do nothing to a single row."""
    return [e for e in jaxpr.eqns if e.primitive.name not in primitives.REARRANGEMENTS]


def _describe_arithmetic(jaxpr: Jaxpr) -> list[Hashable]:
    """Describe each operation and the origin of its operands, without any shape."""
    origins: dict[int, Hashable] = {id(var): ("input", i) for i, var in enumerate(jaxpr.invars)}
    descriptions: list[Hashable] = []

    def get_origins(atoms: Sequence[Atom]) -> tuple[Hashable, ...]:
        return tuple(origins.get(id(atom), "constant") for atom in atoms)

    for equation in jaxpr.eqns:
        name, params = primitives.get_operation_name(equation), equation.params
        origin = operands = get_origins(equation.invars)
        if name not in primitives.REARRANGEMENTS:
            has_shapes = name in primitives.LIBRARY_FUNCTIONS or name in _SHAPED_PARAMS
            key = None if has_shapes else jaxprs.compute_params_key(equation)
            descriptions.append((name, key, operands))
            origin = len(descriptions)
        elif any(params.get("start_indices", ())) or name in ("rev", "pad"):
            origin = operands, params.get("start_indices") or jaxprs.compute_params_key(equation)
        elif len(operands) == len(equation.outvars) == 1:
            origins[id(equation.outvars[0])] = operands[0]
            continue
        origins.update((id(var), (origin, index)) for index, var in enumerate(equation.outvars))
    return [*descriptions, get_origins(jaxpr.outvars)]


def _combine_powers(equation: JaxprEqn, operands: list[_Value]) -> int | None:
    name, powers = primitives.get_operation_name(equation), [value.power for value in operands]
    if name in primitives.PRODUCTS or name == "div":
        first, second = powers[0] or 0, powers[1] or 0
        return first - second if name == "div" else first + second
    distinct = set(powers) - {None}
    if not distinct - {0}:
        is_zero = not distinct and name in ("broadcast_in_dim", "convert_element_type")
        return None if is_zero else 0
    if len(distinct) == 1 and primitives.is_linear(equation, [True] * len(powers)):
        return distinct.pop()
    raise _UnprovedError(_MIXES_POWERS)
