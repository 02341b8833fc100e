"""Record what a function computes, so that it is compiled once and never runs stale.

`jax.jit` caches by a function's identity. It misses a changed global, and compiles each new lambda
again. gradfit traces a user's function once per call, and looks its compilation up by what it
computes. The constants in it become arguments, so a new rate or threshold compiles nothing.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import compress
from typing import Any, cast
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from gradfit._dtypes import get_matmul_precision
from gradfit._pytree import TreeStructure
from gradfit._sharding import Array
from gradfit._tracing import forward_mode, jaxprs
from gradfit._tracing.absorbing_zeros import with_absorbing_zeros
from gradfit._tracing.jaxprs import Atom, get_shape, get_type

SMALL_ARRAY_SIZE = 2000
"""Below this many values, optimising the machine code takes longer than it can save."""

# Unoptimised code runs a loop slowly. It also rounds a recomputed value in another way, and the
# derivative of a maximum, which looks for an element equal to that maximum, then finds none.
_OPTIMIZED_PRIMITIVES = {"scan", "while", "reduce_max", "reduce_min"}

# JAX's own jitted functions that take a user's function as a static argument.
_HIGHER_ORDER_FUNCTIONS = ("_piecewise", "_call_vectorized")

_programs: WeakValueDictionary[Hashable, Program] = WeakValueDictionary()
_cache_generation = jax.make_user_context()


@dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr whose inputs are its constants, then its arguments' leaves.

    Equal computations share one instance, so identity is the key of every cache built on it.
    """

    jaxpr: Jaxpr = field(repr=False)
    input_tree: TreeStructure
    output_tree: TreeStructure
    variants: dict[int, Program] = field(default_factory=dict, repr=False)
    """The same program with its loops limited, by the limit."""

    @cached_property
    def input_slices(self) -> list[slice]:
        """For each argument, its leaves' slice of the jaxpr's inputs."""
        start, slices = len(self.jaxpr.invars) - self.input_tree.num_leaves, []
        for argument in self.input_tree.children():
            slices.append(slice(start, start := start + argument.num_leaves))
        return slices

    @cached_property
    def output_types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(get_type, self.jaxpr.outvars)]

    @cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        """The shape of every intermediate value."""
        equations = jaxprs.iterate_equations(self.jaxpr)
        return {get_shape(var) for equation in equations for var in equation.outvars}

    @cached_property
    def primitive_names(self) -> set[str]:
        return {equation.primitive.name for equation in jaxprs.iterate_equations(self.jaxpr)}

    @cached_property
    def can_skip_optimization(self) -> bool:
        """Whether every array is small, and no operation needs optimised machine code."""
        shapes = self.shapes | set(map(get_shape, self.jaxpr.invars))
        is_small = all(np.prod(shape) < SMALL_ARRAY_SIZE for shape in shapes)
        return is_small and self.primitive_names.isdisjoint(_OPTIMIZED_PRIMITIVES)

    @cached_property
    def has_custom_derivative(self) -> bool:
        """Whether the user's own rule or `stop_gradient` may make autodiff differ from calculus."""
        names = {"custom_jvp_call", "custom_vjp_call", "stop_gradient"}
        return any(e.primitive.name in names for e in _iterate_user_equations(self.jaxpr))

    @cached_property
    def lacks_reverse_mode(self) -> bool:
        """Whether only forward mode can differentiate it by its first argument."""
        if not ("while" in self.primitive_names or self.has_custom_derivative):
            return False
        function, types = jaxpr_as_fun(self.jaxpr), self.jaxpr.in_avals
        return forward_mode.lacks_reverse_mode(function, types, self.input_slices[0])

    @cached_property
    def has_python_callback(self) -> bool:
        """Whether it calls Python when it runs, so that the trace does not fix its values."""
        return not self.primitive_names.isdisjoint({"pure_callback", "io_callback"})

    @cached_property
    def has_cached_subtrace(self) -> bool:
        """Whether JAX may have reused an old trace of a user's inner function, as `scan` does."""
        return any(
            jaxprs.get_library_function_name(equation) in _HIGHER_ORDER_FUNCTIONS
            for equation in jaxprs.iterate_equations(self.jaxpr)
        ) or any(map(_takes_callback, _iterate_user_equations(self.jaxpr)))


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["constants", "pullback"],
    meta_fields=["program", "uses_forward_mode"],
)
@dataclass(frozen=True, eq=False)
class TracedFunction:
    """What a function computed when it was traced. It is a pytree, so `jit` accepts it."""

    program: Program
    constants: list[Array]
    pullback: TracedFunction | None = None
    """The traced backward pass, if the function has a custom_vjp. JAX would rerun that rule."""
    uses_forward_mode: bool = False

    @property
    def output(self) -> Any:
        """The pytree of the shapes and dtypes that the function returns."""
        return self.program.output_tree.unflatten(self.program.output_types)

    def __call__(self, *args: object) -> Any:
        # A prediction that all rows share is traced without the row axis that a single row has.
        leaves, inputs = self.program.input_tree.flatten_up_to(args), self.program.jaxpr.invars
        args = self.program.input_tree.unflatten(
            leaf[0] if np.shape(leaf) == (1, *get_shape(var)) else leaf
            for leaf, var in zip(leaves, inputs[len(self.constants) :], strict=True)
        )
        return _evaluate(self, args) if self.pullback is None else _evaluate_with_rule(self, args)


def trace(function: Callable[..., object], *args: object) -> TracedFunction:
    """Record what `function` computes now, for arguments of these shapes and dtypes."""
    jaxpr, output_tree = _make_jaxpr(function, args)
    jaxpr, constants = _lift_constants(jaxpr)
    input_tree = jax.tree.structure(args)
    key = jaxprs.compute_jaxpr_key(jaxpr), input_tree, output_tree
    if (program := _programs.get(key)) is None:
        program = Program(jaxprs.copy_nested_constants(jaxpr), input_tree, output_tree)
        _programs[key] = program
    return TracedFunction(program, constants)


def trace_user_function(
    function: Callable[..., object], *args: object, like: TracedFunction | None = None
) -> TracedFunction:
    """Trace a function with its custom derivatives, bypassing JAX's caches of inner functions.

    That makes tracing several times slower, so it is done only for a function that needs it.
    `like` is an earlier trace of the same function, which tells that in advance.
    """
    bypasses_caches = like is not None and like.program.has_cached_subtrace
    with _cache_generation(object()) if bypasses_caches else nullcontext():
        traced = trace(function, *args)
        if bypasses_caches and "custom_vjp_call" in traced.program.primitive_names:
            return _attach_pullback(traced, function, args)
    if traced.program.has_cached_subtrace and not bypasses_caches:
        return trace_user_function(function, *args, like=traced)
    return replace(traced, uses_forward_mode=True) if traced.program.lacks_reverse_mode else traced


def trace_pure_function(function: Callable[..., object], *args: object) -> TracedFunction:
    """Trace one of gradfit's own functions. Those cannot change, so the trace is cached."""
    leaves, structure = jax.tree.flatten(args)
    types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return _trace_by_types(function, structure, types, get_matmul_precision())


def bind_first_argument(
    function: Callable[..., object], first: TracedFunction, *args: object
) -> TracedFunction:
    """Return the trace of `partial(function, first)`, for one of gradfit's own functions."""
    leaves, structure = jax.tree.flatten((first, *args))
    types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    program, constants = _trace_partial(function, structure, types)
    return TracedFunction(program, [*constants, *jax.tree.leaves(first)])


def compile_function[T](
    function: Callable[..., T], *operands: object, static_argnames: str | Sequence[str] = ()
) -> Callable[..., T]:
    """Return `jit(function)`, unoptimised if every `TracedFunction` in `operands` is small."""
    nodes = jax.tree.leaves(operands, is_leaf=lambda node: isinstance(node, TracedFunction))
    programs = [node.program for node in nodes if isinstance(node, TracedFunction)]
    is_small = all(program.can_skip_optimization for program in programs) and all(
        np.size(node) < SMALL_ARRAY_SIZE for node in nodes if not isinstance(node, TracedFunction)
    )
    return cast("Callable[..., T]", _jit(function, is_small, static_argnames))


def compile_derivative[T](
    function: Callable[..., T], *operands: object, static_argnames: str | Sequence[str] = ()
) -> Callable[..., T]:
    """As `compile_function`, with NumPy results. Where they are not finite, 0 × ∞ counts as 0.

    `function` returns a tuple. A scalar in it is the value, which that rule must not change.
    """
    options = {"static_argnames": static_argnames}
    compiled = compile_function(function, *operands, **options)

    def evaluate(*args: object) -> T:
        results = list(map(np.asarray, cast("Sequence[jax.Array]", compiled(*args))))
        is_finite = [np.isfinite(result).all() for result in results]
        if all(is_finite) or not all(compress(is_finite, (not r.ndim for r in results))):
            return cast("T", results)
        repaired = compile_function(with_absorbing_zeros(function), *operands, **options)(*args)
        return cast("T", list(map(np.asarray, cast("Sequence[jax.Array]", repaired))))

    return evaluate


@jax.jit
def call_compiled(function: Callable[..., Any], *args: object) -> Any:
    """Call a function that is a pytree, such as a `TracedFunction`, under `jit`."""
    return function(*args)


def are_traces_equal(first: object, second: object) -> bool:
    """Return whether two pytrees of traces have the same operations and the same constants."""
    (constants, structure), (others, other_structure) = map(jax.tree.flatten, (first, second))
    return structure == other_structure and all(
        map(are_constants_equal, constants, others, strict=True)
    )


def are_constants_equal(first: Array, second: Array) -> bool:
    return first is second or jaxprs.compute_array_key(first) == jaxprs.compute_array_key(second)


def to_abstract[T](tree: T, dtype: np.dtype | None = None, row_count: int | None = None) -> T:
    """Replace each leaf with its shape and dtype, optionally with another dtype or row count."""

    def describe_leaf(leaf: Array) -> jax.ShapeDtypeStruct:
        shape = leaf.shape if row_count is None else (row_count, *leaf.shape[1:])
        return jax.ShapeDtypeStruct(shape, leaf.dtype if dtype is None else dtype)

    return jax.tree.map(describe_leaf, tree)


type _Types = tuple[tuple[tuple[int, ...], np.dtype], ...]


@cache
def _jit(
    function: Callable[..., object], is_small: bool, static_argnames: str | Sequence[str]
) -> Callable[..., object]:
    options = {"xla_backend_optimization_level": 0} if is_small else None
    return jax.jit(function, static_argnames=static_argnames, compiler_options=options)


@lru_cache(maxsize=512)
def _trace_by_types(
    function: Callable[..., object], structure: TreeStructure, types: _Types, _precision: str | None
) -> TracedFunction:
    return trace(function, *structure.unflatten(jax.ShapeDtypeStruct(*pair) for pair in types))


@lru_cache(maxsize=512)
def _trace_partial(
    function: Callable[..., object], structure: TreeStructure, types: _Types
) -> tuple[Program, list[Array]]:
    args = structure.unflatten(jax.ShapeDtypeStruct(*pair) for pair in types)
    jaxpr, output_tree = _make_jaxpr(function, args)
    jaxpr, constants = _lift_constants(jaxpr)
    return Program(jaxpr, jax.tree.structure(args[1:]), output_tree), constants


def _make_jaxpr(
    function: Callable[..., object], args: Sequence[object]
) -> tuple[Jaxpr, TreeStructure]:
    with jax.default_matmul_precision(get_matmul_precision()):
        # The new lambda bypasses JAX's cache of the outermost function.
        jaxpr, output = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    return jaxpr, jax.tree.structure(output)


def _lift_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """Turn closed-over arrays and non-zero float literals into leading inputs."""
    variables = list(jaxpr.constvars)
    # A NumPy array is copied, since the user may later change it in place.
    values: list[Array] = [c if isinstance(c, jax.Array) else np.array(c) for c in jaxpr.consts]

    def lift_literal(atom: Atom) -> Atom:
        if not isinstance(atom, Literal):
            return atom
        if not (jnp.issubdtype(dtype := get_type(atom).dtype, jnp.floating) and atom.val):
            return atom  # the analyses need to see a zero
        variables.append(Var(atom.aval))
        values.append(np.array(atom.val, dtype))
        return variables[-1]

    equations = [
        # The analyses need to see an exponent, and XLA compiles a known one to faster code.
        equation.replace(invars=[lift_literal(equation.invars[0]), *equation.invars[1:]])
        if equation.primitive.name == "pow"
        else equation.replace(invars=list(map(lift_literal, equation.invars)))
        for equation in jaxpr.eqns
    ]
    lifted = jaxpr.replace(constvars=[], invars=[*variables, *jaxpr.invars], eqns=equations)
    return lifted, values


def _iterate_user_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation that is neither one of JAX's own functions nor inside one."""
    for equation in jaxpr.eqns:
        if jaxprs.get_library_function_name(equation) in (None, *_HIGHER_ORDER_FUNCTIONS):
            yield equation
            for nested in jaxprs_in_params(equation.params):
                yield from _iterate_user_equations(nested)


def _takes_callback(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "jit" or name.startswith("scatter-"):  # a user's own jit keeps JAX's cache
        return False
    return name == "call_hi_primitive" or any(True for _ in jaxprs_in_params(equation.params))


def _attach_pullback(
    traced: TracedFunction, function: Callable[..., object], args: Sequence[object]
) -> TracedFunction:
    def pull_back(args: Sequence[object], cotangent: object) -> object:
        return jax.vjp(function, *args)[1](cotangent)

    leaves = jax.tree.leaves((args, traced.output))
    if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves):
        return traced
    return replace(traced, pullback=trace(pull_back, args, traced.output))


def _evaluate(traced: TracedFunction, args: tuple[object, ...]) -> object:
    inputs = traced.program.input_tree.flatten_up_to(args)
    function = jaxpr_as_fun(traced.program.jaxpr)
    if traced.uses_forward_mode:
        function = forward_mode.add_reverse_mode(function)
    outputs = function(*traced.constants, *inputs)
    return traced.program.output_tree.unflatten(outputs)


def _apply_pullback(
    residuals: tuple[TracedFunction, tuple[object, ...]], cotangent: object
) -> tuple[None, object]:
    pullback, args = residuals
    return None, pullback(args, cotangent)


_evaluate_with_rule = jax.custom_vjp(_evaluate)
_evaluate_with_rule.defvjp(
    lambda traced, args: (_evaluate(traced, args), (traced.pullback, args)), _apply_pullback
)
