"""Flatten a jaxpr into one list of equations that computes the same values, and interpret it.

Calls are inlined, repeated equations are merged, and unused ones are dropped. Custom derivatives
and `stop_gradient` are removed, so the result describes the function's values alone.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import cast
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from gradfit._tracing import jaxprs, primitives
from gradfit._tracing.jaxprs import Atom, get_type

_IDENTITIES = {"copy", "stop_gradient", "name", "sharding_constraint", "device_put"}

_inlined: WeakKeyDictionary[Jaxpr, Jaxpr] = WeakKeyDictionary()


def inline_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """Return the flat form of `jaxpr`, with the same inputs and outputs."""
    if jaxpr not in _inlined:
        inliner = _Inliner()
        outputs = inliner.inline(jaxpr, jaxpr.invars)
        _inlined[jaxpr] = jaxpr.replace(
            constvars=list(inliner.constants),
            consts=list(inliner.constants.values()),
            outvars=outputs,
            eqns=_drop_unused(inliner.equations, outputs),
        )
    return _inlined[jaxpr]


def interpret_jaxpr[V](
    jaxpr: Jaxpr,
    inputs: Sequence[V],
    apply_rule: Callable[[JaxprEqn, list[V]], Sequence[V]],
    read_constant: Callable[[Atom, object], V],
) -> list[V]:
    """Propagate abstract values through the flat form of `jaxpr`, and return its outputs' values.

    Args:
        jaxpr: Any jaxpr.
        inputs: An abstract value for each of its inputs.
        apply_rule: Maps an equation, and its operands' values, to its outputs' values.
        read_constant: Maps a literal or a closed-over constant, and its array, to its value.
    """
    jaxpr = inline_jaxpr(jaxpr)
    values: dict[Var, V] = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        values[var] = read_constant(var, constant)

    def read(atom: Atom) -> V:
        return read_constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = apply_rule(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


class _Inliner:
    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self.constants: dict[Var, object] = {}
        self._producers: dict[Var, JaxprEqn] = {}
        self._squares: dict[int, Atom] = {}
        self._emitted: dict[Hashable, list[Atom]] = {}

    def inline(self, jaxpr: Jaxpr, inputs: Sequence[Atom]) -> list[Atom]:
        renamed: dict[Var, Atom] = dict(zip(jaxpr.invars, inputs, strict=True))
        renamed.update((var, var) for var in jaxpr.constvars)
        self.constants.update(zip(jaxpr.constvars, jaxpr.consts, strict=True))

        def rename(atom: Atom) -> Atom:
            return atom if isinstance(atom, Literal) else renamed[atom]

        for equation in jaxpr.eqns:
            outputs = self._rewrite(equation, list(map(rename, equation.invars)))
            renamed.update(zip(equation.outvars, outputs, strict=True))
        return list(map(rename, jaxpr.outvars))

    def _rewrite(self, equation: JaxprEqn, operands: list[Atom]) -> list[Atom]:
        name = primitives.get_operation_name(equation)
        body = jaxprs.get_called_jaxpr(equation)
        if body is not None and name not in primitives.LIBRARY_FUNCTIONS:
            return self.inline(body, operands)
        if name == "custom_linear_solve":  # an iterative solver is not linear, so look inside
            lengths = equation.params["const_lengths"]
            constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            right_sides = operands[sum(lengths) :]
            return self.inline(equation.params["jaxprs"].solve, [*constants, *right_sides])
        if name == "scan" and (body := _vectorize_scan(equation)) is not None:
            return self.inline(body, operands)
        if name in _IDENTITIES or (
            name in ("convert_element_type", "real", "conj")
            and get_type(operands[0]).dtype == get_type(equation.outvars[0]).dtype
            and not jnp.issubdtype(get_type(operands[0]).dtype, jnp.complexfloating)
        ):
            return operands
        if name == "select_n" and all(case is operands[1] for case in operands[2:]):
            return operands[1:2]
        is_square = name == "mul" and operands[0] is operands[1]
        if is_square or primitives.get_exponent(equation) == 2:
            return [self._emit_square(equation, operands[0])]
        if name == "sqrt" and (magnitude := self._emit_magnitude(operands[0])) is not None:
            self._squares[id(magnitude)] = operands[0]
            return [magnitude]
        return self._emit(equation, operands)

    def _emit_magnitude(self, square: Atom) -> Atom | None:
        """Simplify √r² to abs(r), also under a sum of one term. Return None for another root."""
        producer = self._get_producer(square)
        if producer is None or get_type(square).dtype.kind == "c":
            return None
        name, operand = producer.primitive.name, producer.invars[0]
        if name == "square":
            return self._emit(producer.replace(primitive=lax.abs_p), [operand])[0]
        if name == "reduce_sum" and get_type(operand).size == get_type(square).size:
            magnitude = self._emit_magnitude(operand)
            return None if magnitude is None else self._emit(producer, [magnitude])[0]
        return None

    def _emit_square(self, equation: JaxprEqn, operand: Atom) -> Atom:
        """Simplify abs(r)² to r², and norm(r)² to Σr²."""
        if id(operand) in self._squares:
            return self._squares[id(operand)]
        producer = self._get_producer(operand)
        is_root = producer is not None and producer.primitive.name == "sqrt"
        if producer and is_root and self._is_sum_of_squares(producer.invars[0]):
            return producer.invars[0]
        if get_type(operand).shape != get_type(equation.outvars[0]).shape:
            return self._emit(equation, [operand, *equation.invars[1:]])[0]
        square = equation.replace(primitive=lax.square_p, params={})
        return self._emit(square, [self._drop_abs(operand)])[0]

    def _drop_abs(self, atom: Atom) -> Atom:
        """Return a value that equals `atom` up to its sign, with abs removed from its factors."""
        producer = self._get_producer(atom)
        name = producer and producer.primitive.name
        if producer and name == "abs" and get_type(producer.invars[0]).dtype.kind != "c":
            return producer.invars[0]
        if producer and name in ("mul", "div"):
            return self._emit(producer, list(map(self._drop_abs, producer.invars)))[0]
        return atom

    def _is_sum_of_squares(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return bool(np.all(np.asarray(atom.val) == 0))
        if (producer := self._get_producer(atom)) is None:
            return False
        name, operands = producer.primitive.name, producer.invars
        if name == "dot_general" and operands[0] is operands[1]:
            return len(jaxprs.get_shape(operands[0])) == 1
        if name == "div":  # as in a root mean square; a negative divisor would give only NaN
            return self._is_sum_of_squares(operands[0]) and not self._get_producer(operands[1])
        is_sum = name in ("add", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze")
        return name == "square" or (is_sum and all(map(self._is_sum_of_squares, operands)))

    def _get_producer(self, atom: Atom) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def _emit(self, equation: JaxprEqn, operands: list[Atom]) -> list[Atom]:
        key = (
            equation.primitive,
            tuple(map(compute_atom_key, operands)),
            jaxprs.compute_params_key(equation),
        )
        if key not in self._emitted or equation.effects:
            outputs = [Var(var.aval) for var in equation.outvars]
            self.equations.append(equation.replace(invars=operands, outvars=outputs))
            self._producers.update(dict.fromkeys(outputs, self.equations[-1]))
            self._emitted[key] = list(outputs)
        return self._emitted[key]


def compute_atom_key(atom: Atom) -> Hashable:
    """Return a key that is equal for atoms of one flat jaxpr only if their values are equal."""
    if isinstance(atom, Literal):
        return jaxprs.compute_array_key(np.asarray(atom.val, get_type(atom).dtype))
    return atom


def count_scan_operands(equation: JaxprEqn) -> list[int]:
    """Return the numbers of constants, of carried values and of scanned arrays."""
    return [len(group) for group in equation.params["ft_in"].unpack()]


def _vectorize_scan(equation: JaxprEqn) -> Jaxpr | None:
    """Return the equivalent `vmap` of a scan that carries nothing, as `lax.map` does."""
    constant_count, carry_count, scanned_count = count_scan_operands(equation)
    if carry_count or not scanned_count or equation.effects:
        return None
    axes = [None] * constant_count + [0] * scanned_count
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(get_type, equation.invars)]
    mapped = jax.vmap(jaxpr_as_fun(equation.params["jaxpr"]), tuple(axes))
    return cast("Jaxpr", jax.make_jaxpr(mapped)(*types))


def _drop_unused(equations: list[JaxprEqn], outputs: list[Atom]) -> list[JaxprEqn]:
    used, kept = set(map(id, outputs)), []
    for equation in reversed(equations):
        if not used.isdisjoint(map(id, equation.outvars)):
            kept.append(equation)
            used.update(map(id, equation.invars))
    return kept[::-1]
