"""The operations of a user's function, each with the line that called it.

A call to a library function, such as `jax.nn.relu`, counts as one operation. The trace is new,
since a cached one would carry the lines of the first function that had the same operations.
"""

import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from gradfit._tracing import jaxprs
from gradfit._tracing.jaxprs import Atom, get_type

_PACKAGE = str(Path(__file__).parents[1])
_CHECKS = str(Path(__file__).parent)
_LIBRARIES = (_PACKAGE, *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")))
_NAMES = {
    **{"integer_pow": "pow", "dot_general": "matmul", "logistic": "sigmoid", "reduce_sum": "sum"},
    **{"select_n": "where", "max": "maximum", "min": "minimum", "logsumexp_impl": "logsumexp"},
}

type Hook = Callable[[int, list[jax.Array]], list[jax.Array]]


class Node(NamedTuple):
    equation: JaxprEqn
    name: str
    location: str | None
    """Such as "model.py:12". None if no line of the user's called it."""
    operands: tuple[int, ...]
    """Indices of values."""
    outputs: tuple[int, ...]


class Graph:
    """A function of the parameters' leaves, which are the first values."""

    def __init__(
        self,
        function: Callable[..., object],
        leaves: Sequence[np.ndarray],
        is_opaque: Callable[[str], bool],
    ) -> None:
        """`is_opaque` says which of JAX's own functions, by name, stay one operation."""
        jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*leaves)
        self.nodes, self.constants, self._is_opaque = list[Node](), dict[int, object](), is_opaque
        self.leaf_count = len(leaves)
        self.sources = [frozenset([index]) for index in range(len(leaves))]
        """For each value, the leaves that it depends on."""
        self.types = list(map(get_type, jaxpr.invars))
        (self.output,) = self._inline(jaxpr, range(len(leaves)), None, None)
        self.producers = {index: node for node in self.nodes for index in node.outputs}

    def is_differentiable(self, index: int) -> bool:
        return bool(self.sources[index]) and jnp.issubdtype(self.types[index].dtype, jnp.floating)

    def evaluate(self, leaves: Sequence[jax.Array], hook: Hook) -> dict[int, jax.Array]:
        """Return every value. `hook(node_index, operands)` returns the operands to use."""
        values: dict[int, jax.Array] = dict(enumerate(leaves)) | self.constants  # pyright: ignore[reportAssignmentType]
        for index, node in enumerate(self.nodes):
            operands = hook(index, [values[k] for k in node.operands])
            inputs = [Var(atom.aval) for atom in node.equation.invars]
            single = Jaxpr(
                [],
                inputs,
                node.equation.outvars,
                [node.equation.replace(invars=[*inputs])],
                node.equation.effects,
                debug_info=self._debug_info,
            )
            values.update(zip(node.outputs, jaxpr_as_fun(single)(*operands), strict=True))
        return values

    def _inline(
        self, jaxpr: Jaxpr, inputs: Sequence[int], location: str | None, name: str | None
    ) -> list[int]:
        self._debug_info = jaxpr.debug_info.with_unknown_names()
        indices: dict[Var, int] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            indices[var] = self._add_constant(var, constant)

        def read(atom: Atom) -> int:
            return (
                self._add_constant(atom, atom.val) if isinstance(atom, Literal) else indices[atom]
            )

        for equation in jaxpr.eqns:
            operands, body = tuple(map(read, equation.invars)), jaxprs.get_called_jaxpr(equation)
            line = location if name else find_location(equation) or location
            function_name = jaxprs.get_library_function_name(equation)
            is_plain_call = equation.primitive.name in ("jit", "remat2")
            if body is not None and function_name is None and is_plain_call:
                outputs = self._inline(body, operands, line, name)
            elif body is not None and not self._is_opaque(function_name or ""):
                outputs = self._inline(body, operands, line, name or function_name)
            else:
                sources = frozenset[int]().union(*(self.sources[k] for k in operands))
                outputs = [self._add_value(var, sources) for var in equation.outvars]
                own_name = body.debug_info.func_name if body else equation.primitive.name
                label = (name or own_name).lstrip("_")
                self.nodes.append(
                    Node(equation, _NAMES.get(label, label), line, operands, tuple(outputs))
                )
            indices.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_value(self, atom: Atom, sources: frozenset[int]) -> int:
        self.sources.append(sources)
        self.types.append(get_type(atom))
        return len(self.types) - 1

    def _add_constant(self, atom: Atom, value: object) -> int:
        self.constants[index := self._add_value(atom, frozenset())] = value
        return index


def find_location(equation: JaxprEqn) -> str | None:
    """Return the innermost line of the user's, among those that the check itself called."""
    traceback = equation.source_info.traceback
    return format_location(
        [(f.file_name, f.line_num) for f in traceback.frames] if traceback else []
    )


def format_location(frames: Sequence[tuple[str, int]]) -> str | None:
    """`frames` has the file and the line of each call, innermost first."""
    for index, (file_name, line) in enumerate(frames):
        if not file_name.startswith(_LIBRARIES) and not file_name.startswith("<frozen"):
            is_inside = any(outer.startswith(_CHECKS) for outer, _ in frames[index:])
            return f"{Path(file_name).name}:{line}" if is_inside else None
    return None
