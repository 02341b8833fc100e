"""Prove how a function depends on its first argument, by abstract interpretation of its jaxpr.

Every rule is conservative: an operation without a rule gives an unknown degree and no separability.
The result depends on no constant's value, so it is cached on the `Program`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jax.extend.core import Jaxpr, JaxprEqn

from gradfit._tracing import jaxprs, primitives
from gradfit._tracing.inlining import (
    compute_atom_key,
    count_scan_operands,
    inline_jaxpr,
    interpret_jaxpr,
)
from gradfit._tracing.jaxprs import get_shape, get_type
from gradfit._tracing.traced_function import Program

# These choose among polynomial pieces by the sign of a difference of their operands.
_SELECTIONS = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min"}
_STEPS = {"sign", *primitives.COMPARISONS}
_SMOOTH = {
    *primitives.SMOOTH_FUNCTIONS,
    *primitives.SMOOTH_LIBRARY_FUNCTIONS,
    *("reduce_prod", "cumprod", "cumlogsumexp", "triangular_solve", "cholesky", "fma", "fmuladd"),
}


@dataclass(frozen=True)
class FunctionProperties:
    """What is proved about a function of its first argument, with the others held constant."""

    degree: float
    """An upper bound on the polynomial degree of each piece. Infinite if none is proved."""
    is_piecewise: bool
    """False if no operation branches on the argument."""
    branches: tuple[JaxprEqn, ...] | None
    """The equations that branch, if each does so where a piecewise-affine value changes sign."""
    is_separable: bool
    """Whether the output is a sum of functions of one element of the argument each."""
    is_function_of_residual: bool
    """Whether the first two arguments enter only through their difference."""
    first_nonlinear_operation: str | None
    first_nonpolynomial_operation: str | None

    @property
    def may_have_jump(self) -> bool:
        """False if every branch is a selection, such as abs or max, which is continuous."""
        return self.branches is None or any(e.primitive.name in _STEPS for e in self.branches)

    def is_polynomial(self, max_degree: int) -> bool:
        return self.degree <= max_degree and not self.is_piecewise


_properties: WeakKeyDictionary[Program, FunctionProperties] = WeakKeyDictionary()


def analyze_jaxpr(program: Program) -> FunctionProperties:
    """Return what the operations of `program` prove about its dependence on its first argument."""
    if program not in _properties:
        jaxpr = program.jaxpr
        argument = range(len(jaxpr.invars))[program.input_slices[0]]
        rules = _DegreeRules()
        degrees = rules.interpret(
            jaxpr, [1 if index in argument else None for index in range(len(jaxpr.invars))]
        )
        sources = [
            _Source(index, _get_varying_axes(get_shape(var))) if index in argument else None
            for index, var in enumerate(jaxpr.invars)
        ]
        apply_rule = partial(_apply_separability_rule, rules.constant_tests)
        outputs = interpret_jaxpr(jaxpr, sources, apply_rule, lambda *_: None)
        _properties[program] = FunctionProperties(
            degree=_join_degrees(degrees) or 0,
            is_piecewise=rules.branches != [],
            branches=None if rules.branches is None else tuple(rules.branches),
            is_separable=_Dependence.COUPLED not in outputs,
            is_function_of_residual=_is_function_of_residual(program),
            first_nonlinear_operation=rules.first_nonlinear_operation,
            first_nonpolynomial_operation=rules.first_nonpolynomial_operation,
        )
    return _properties[program]


type _Degree = float | None
"""None for a value that does not depend on the argument. 0 is piecewise constant."""


class _DegreeRules:
    """Propagates degrees, and collects the branches. Unused equations have been dropped."""

    def __init__(self) -> None:
        self.branches: list[JaxprEqn] | None = []
        self.constant_tests: set[int] = set()
        self.first_nonlinear_operation: str | None = None
        self.first_nonpolynomial_operation: str | None = None

    def interpret(self, jaxpr: Jaxpr, inputs: Sequence[_Degree]) -> list[_Degree]:
        return interpret_jaxpr(jaxpr, inputs, self._apply, lambda *_: None)

    def _apply(self, equation: JaxprEqn, operands: list[_Degree]) -> Sequence[_Degree]:
        name, highest = primitives.get_operation_name(equation), _join_degrees(operands)
        if not highest:  # any function of a piecewise constant has the same pieces
            return [highest] * len(equation.outvars)
        if name in ("scan", "while", "cond"):
            return self._apply_control_flow(equation, operands)
        if primitives.is_linear(equation, list(map(bool, operands))):
            return [highest] * len(equation.outvars)

        is_nan_test = name == "ne" and equation.invars[0] is equation.invars[1]
        if (is_nan_test or name == "is_finite") and highest < math.inf:
            self.constant_tests.add(id(equation))
            return [None]  # a polynomial is finite wherever its coefficients are
        self.first_nonlinear_operation = self.first_nonlinear_operation or name
        exponent = primitives.get_exponent(equation)
        if name in primitives.PRODUCTS:
            return [sum(degree or 0 for degree in operands)]
        if exponent is not None and exponent > 0 and float(exponent).is_integer():
            return [highest * exponent]

        self.first_nonpolynomial_operation = self.first_nonpolynomial_operation or name
        if name in _SMOOTH:
            return [math.inf] * len(equation.outvars)
        is_branch = name in _SELECTIONS or name in _STEPS
        is_branch = is_branch and get_type(equation.invars[0]).dtype.kind != "c"
        if is_branch and highest <= 1 and self.branches is not None:
            self.branches.append(equation)
        else:
            self.branches = None
        if is_branch:
            return [0 if name in _STEPS else highest]
        return [math.inf] * len(equation.outvars)

    def _apply_control_flow(self, equation: JaxprEqn, operands: list[_Degree]) -> list[_Degree]:
        name, params = equation.primitive.name, equation.params
        outer_branches, self.branches = self.branches, []
        if name == "cond":
            results = [self.interpret(branch, operands[1:]) for branch in params["branches"]]
            outputs = list(map(_join_degrees, zip(*results, strict=True)))
            predicate = None  # one that varies is a branch that has been collected already
        elif name == "scan":
            constant_count, carry_count, _ = count_scan_operands(equation)
            outputs = self._find_fixed_point(params["jaxpr"], operands, constant_count, carry_count)
            predicate = None
        else:
            condition_inputs = operands[: params["cond_nconsts"]]
            inputs, constant_count = operands[len(condition_inputs) :], params["body_nconsts"]
            carry_count = len(inputs) - constant_count
            outputs = self._find_fixed_point(
                params["body_jaxpr"], inputs, constant_count, carry_count
            )
            (predicate,) = self.interpret(params["cond_jaxpr"], [*condition_inputs, *outputs])
        if name == "cond" and operands[0] is not None:
            outputs = [degree or 0 for degree in outputs]
        # A branch inside a body cannot be evaluated from outside it.
        self.branches = outer_branches if self.branches == [] and predicate is None else None
        if math.inf in outputs or predicate is not None:
            self.first_nonpolynomial_operation = self.first_nonpolynomial_operation or name
        return outputs if predicate is None else [math.inf] * len(outputs)

    def _find_fixed_point(
        self, body: Jaxpr, operands: list[_Degree], carry_start: int, carry_count: int
    ) -> list[_Degree]:
        """Return degrees that bound a loop's outputs after any number of iterations."""
        inputs, carry = list(operands), slice(carry_start, carry_start + carry_count)
        while True:
            outputs = self.interpret(body, inputs)
            pairs = zip(inputs[carry], outputs[:carry_count], strict=True)
            # No method uses a degree above 2, so the iteration can end early.
            joined = [math.inf if (d or 0) > 2 else d for d in map(_join_degrees, pairs)]
            if joined == inputs[carry]:
                return [*joined, *outputs[carry_count:]]
            inputs[carry] = joined


def _join_degrees(degrees: Sequence[_Degree]) -> _Degree:
    return max((degree for degree in degrees if degree is not None), default=None)


class _Source(NamedTuple):
    """Each element of a value depends on one element of the argument.

    Two values with equal sources depend on the same one at each index.
    """

    selection: Hashable
    """Identifies the sequence of rearrangements that led here from the argument."""
    axes: tuple[int | None, ...]
    """The axes of the value along which that element changes."""


class _Dependence(Enum):
    SEPARABLE = "each element is a sum of functions of one element of the argument each"
    COUPLED = "nothing is proved"


type _Separability = _Source | _Dependence | None


def _apply_separability_rule(
    constant_tests: set[int], equation: JaxprEqn, operands: list[_Separability]
) -> list[_Separability]:
    name, output_count = primitives.get_operation_name(equation), len(equation.outvars)
    variables = {index: operand for index, operand in enumerate(operands) if operand is not None}
    if not variables or id(equation) in constant_tests:
        return [None] * output_count
    if _Dependence.COUPLED in variables.values():
        return [_Dependence.COUPLED] * output_count
    is_linear = primitives.is_linear(equation, [operand is not None for operand in operands])

    sources = {index: value for index, value in variables.items() if isinstance(value, _Source)}
    if len(sources) == len(variables):
        mapped = {
            _Source(selection, tuple(primitives.map_axis(equation, index, a or 0) for a in axes))
            for index, (selection, axes) in sources.items()
        }
        if len(mapped) == 1 and None not in (source := mapped.pop()).axes:
            is_summed = any((axis or 0) < 0 for axis in source.axes)
            return [_Dependence.SEPARABLE if is_summed else source] * output_count
        if name in primitives.REARRANGEMENTS and is_linear:
            inputs = tuple(
                (get_shape(atom), sources.get(index) or compute_atom_key(atom))
                for index, atom in enumerate(equation.invars)
            )
            selection = name, jaxprs.compute_params_key(equation), inputs
            return [
                _Source((selection, index), _get_varying_axes(get_shape(var)))
                for index, var in enumerate(equation.outvars)
            ]
    return [_Dependence.SEPARABLE if is_linear else _Dependence.COUPLED] * output_count


def _get_varying_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size > 1)


def _is_function_of_residual(program: Program) -> bool:
    jaxpr = inline_jaxpr(program.jaxpr)
    pair = jaxpr.invars[program.input_slices[0].start :]
    if not len(pair) == len(program.input_slices) == 2 or len(set(map(get_shape, pair))) > 1:
        return False
    identities = set(map(id, pair))
    return identities.isdisjoint(map(id, jaxpr.outvars)) and all(
        equation.primitive.name in ("sub", *primitives.COMPARISONS)
        and set(map(id, equation.invars)) == identities
        for equation in jaxpr.eqns
        if not identities.isdisjoint(map(id, equation.invars))
    )
