"""The function and the manual gradient, each as a function of one flat float64 vector."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import JaxprEqn
from jax.tree_util import Partial

from gradfit import _pytree
from gradfit._descent.side_effects import inspect_optimizer
from gradfit._dtypes import get_epsilon, get_widest_float
from gradfit._formatting import format_list
from gradfit._parameters import ParameterSpec
from gradfit._pytree import FlatLayout, Params, is_fitted_leaf
from gradfit._tracing.flat_objective import AutodiffObjective
from gradfit._tracing.jaxprs import iterate_equations
from gradfit._tracing.traced_function import TracedFunction, trace_user_function
from gradfit._validation.outputs import describe_value
from gradfit.problem import Problem

type LeafGradients = list[np.ndarray | None]
"""What a manual gradient returned for each leaf, of any shape. None where it returned nothing."""


class Arguments(NamedTuple):
    """What is passed on to the user's functions after the parameters."""

    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = {}


class CheckedFunction:
    """`fn(params)`, with its gradient by autodiff unless it is written in NumPy."""

    order = 1
    """The power of the step by which a finite difference divides the function's rounding error."""

    def __init__(
        self, fn: Callable[..., object], params: Params, arguments: Arguments, name: str = "fn"
    ) -> None:
        dtype, params = get_widest_float(), _pytree.convert_series_to_arrays(params)
        self._fn, self._name, owner = fn, name, getattr(fn, "__self__", None)
        self.problem = owner if isinstance(owner, Problem) else None
        self.parameters = ParameterSpec(_pytree.convert_params(params, dtype, "params"))
        self.layout = self.parameters.layout
        self.start = self.layout.flatten(self.parameters.fitted_init).astype(float)
        self.arguments = jax.tree.map(
            lambda a: a.astype(dtype) if _is_float_array(a) else a, arguments, is_leaf=_is_leaf
        )
        self.base = self
        """The user's own function, if this one is a derivative of it."""
        self.traced: TracedFunction | None = None
        self.equations: list[JaxprEqn] = []
        self.value_and_grad = self._differentiate_eagerly
        self.has_autodiff = self._try_autodiff()
        if not self.has_autodiff:
            self._validate_numpy_call()
        types = [
            a.aval for equation in self.equations for a in (*equation.invars, *equation.outvars)
        ]
        inputs = jax.tree.leaves((params, arguments), is_leaf=_is_leaf)
        self.dtypes = {dtype, *(a.dtype for a in (*inputs, *types) if _is_float_array(a))}
        """Those that were passed in, or that occur inside the function."""
        outputs = (var.aval for equation in self.equations for var in equation.outvars)
        dtypes = {dtype, *(output.dtype for output in outputs if _is_float_array(output))}
        self.epsilon = max(map(get_epsilon, dtypes))
        """The relative rounding error of the function's own arithmetic, as far as a trace shows."""

    @property
    def reference_name(self) -> str:
        return "autodiff" if self.has_autodiff else "finite differences"

    def value(self, vector: np.ndarray) -> float:
        if self.has_autodiff:
            return self.value_and_grad(vector)[0]
        try:
            return float(self.call_with(vector, copy_array))
        except ArithmeticError, ValueError:  # Python's math raises these for infinity and NaN
            return np.nan

    def base_value(self, vector: np.ndarray) -> float:
        return self.base.value(vector)

    def value_for_step(self, vector: np.ndarray, step: float) -> float:
        """Return the value that a finite difference with this step should use."""
        return self.value(vector)

    def call_with(self, vector: np.ndarray, convert: Callable[[Any], object]) -> Any:
        """Call it on converted parameters, and on copies of the other arguments."""
        fitted = jax.tree.map(convert, self.layout.unflatten(vector))
        with np.errstate(all="ignore"):
            return self._call(fitted, copy_arguments(self.arguments, copy_array))

    def call_on_leaves(self, *leaves: jax.Array) -> jax.Array:
        # A JAX array stays one, since it may be indexed by a tracer.
        arguments = _pytree.copy_numpy_leaves(self.arguments, _is_leaf)
        value = self._call(self.layout.structure.unflatten(leaves), arguments)
        return jnp.asarray(value, leaves[0].dtype)

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        return jax.tree.leaves(self.layout.unflatten(vector.astype(get_widest_float())))

    def get_name(self, index: int) -> str:
        """Return an element's name, with its column's if the function is a problem's objective."""
        parameters = self.problem._parameters.unconstrained if self.problem else self.parameters
        return parameters.get_name(index)

    def _try_autodiff(self) -> bool:
        """A Python `if` cannot be traced, but jax.grad can follow it. NumPy allows neither."""
        dtype = get_widest_float()
        try:
            self.traced = trace_user_function(self._evaluate, self.start.astype(dtype))
        except Exception:
            try:
                self._differentiate_eagerly(self.start)
            except Exception:
                return False
        else:
            self.equations += iterate_equations(self.traced.program.jaxpr)
            function = Partial(_call_without_data, self.traced)
            objective = AutodiffObjective(function, None, FlatLayout.from_pytree(self.start), dtype)
            self.value_and_grad = objective.value_and_grad
        if not inspect_optimizer(self._fn).edits_in_place:
            return True
        # NumPy code may trace, and then `a += b` rebinds a name where it would edit an array.
        with suppress(Exception):
            point = self.start + 0.1 * (np.abs(self.start) + 1e-3) * np.cos(
                np.arange(len(self.start))
            )
            expected, value = (
                float(self.call_with(point, copy_array)),
                self.value_and_grad(point)[0],
            )
            if abs(value - expected) > 1e-3 * abs(expected):
                self.traced, self.equations = None, []
                return False
        return True

    def _validate_numpy_call(self) -> None:
        """Let a real error surface, from a call on plain arrays."""
        first, second = (self.call_with(self.start, copy_array) for _ in range(2))
        if abs(first - second) > 1e-9 * abs(first):
            raise ValueError(
                f"{self._name} returned {float(first):g} and then {float(second):g} for the same "
                "arguments. Fix its randomness, such as a dropout mask or a minibatch, with a seed "
                "inside it."
            )

    def _call(self, fitted: Params, arguments: Arguments) -> Any:
        value = self._fn(self.parameters.restore_fixed(fitted), *arguments.args, **arguments.kwargs)
        if not is_fitted_leaf(value) or math.prod(np.shape(cast("jax.Array", value))) != 1:
            is_pair = isinstance(value, tuple) and len(value) == 2
            remedy = (
                "If that is (value, gradient), pass True as the gradient."
                if is_pair
                else "Add the terms up with jnp.sum or jnp.mean."
            )
            raise ValueError(
                f"{self._name} must return one number, but it returned {describe_value(value)}. "
                f"{remedy}"
            )
        return cast("jax.Array", value).reshape(()) if np.ndim(cast("jax.Array", value)) else value

    def _evaluate(self, vector: jax.Array) -> jax.Array:
        # The derivative of one split is one concatenation, where each slice would need a pad.
        parts = jnp.split(vector, np.cumsum(self.layout.sizes)[:-1])
        return self.call_on_leaves(*map(jnp.reshape, parts, self.layout.shapes, strict=True))

    def _differentiate_eagerly(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = jax.value_and_grad(self._evaluate)(params.astype(get_widest_float()))
        return float(value), np.asarray(gradient, float)


def call_with_arrays(function: Callable[..., Any], params: object, arguments: Arguments) -> Any:
    """Call a user's function on copies, as NumPy arrays if it can take those."""

    def call(copy: Callable[[np.ndarray], object]) -> Any:
        first, (args, kwargs) = copy_arguments((params, arguments), copy)
        with np.errstate(all="ignore"):
            return function(first, *args, **kwargs)

    try:
        return call(copy_array)
    except AttributeError, TypeError:  # it may use .at[], which NumPy arrays lack
        return call(jnp.asarray)


def copy_array(array: np.ndarray) -> np.ndarray:
    return np.array(array)[()]


def copy_arguments[T](tree: T, copy: Callable[[np.ndarray], object]) -> T:
    """Copy the arrays, which a user's function may edit in place."""

    def copy_leaf(leaf: np.ndarray) -> object:
        is_array = isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, Tracer)
        return copy(leaf) if is_array and not is_random_key(leaf) else leaf

    return jax.tree.map(copy_leaf, tree, is_leaf=_is_leaf)


def is_random_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_leaf(node: object) -> bool:
    """A long list of numbers is data, and would be slow to walk."""
    return isinstance(node, list) and len(node) > 100 and isinstance(node[0], int | float)


class ManualGradient:
    """The user's gradient. Each call gets copies, which it may edit in place."""

    def __init__(self, gradient: Callable[..., object], function: CheckedFunction) -> None:
        self._gradient, self._function = gradient, function
        self._copy_array: Callable[[np.ndarray], object] = copy_array
        self.unexpected_parts: list[str] = []
        """Descriptions of what it returned that belongs to no parameter."""
        self.dtypes: set[np.dtype] = set()
        try:
            self.at_start = self(function.start)
        except AttributeError, TypeError:  # it may use .at[], which NumPy arrays lack
            self._copy_array = jnp.asarray
            self.at_start = self(function.start)

    def __call__(self, vector: np.ndarray) -> LeafGradients:
        parameters = self._function.parameters
        inputs = parameters.unflatten(vector), self._function.arguments
        params, (args, kwargs) = copy_arguments(inputs, self._copy_array)
        with np.errstate(all="ignore"):
            result = _pytree.convert_series_to_arrays(self._gradient(params, *args, **kwargs))
        self.unexpected_parts = []
        return self._match_leaves(parameters.fitted_init, result)

    def _match_leaves(self, template: object, result: object) -> LeafGradients:
        """Walk the parameters' pytree. A list may stand for a tuple, but not for a dict."""
        leaf_count = len(jax.tree.leaves(template))
        if result is None or leaf_count == 0:
            return [None] * leaf_count
        if is_fitted_leaf(template):
            return [self._convert_leaf(result)]
        expected, actual = _get_children(template), _get_children(result)
        is_sequence = isinstance(result, list | tuple | np.ndarray | jax.Array)
        if (
            isinstance(template, list | tuple)
            and is_sequence
            and (isinstance(result, list | tuple) or result.shape[:1] == (len(template),))
        ):
            actual = _match_by_position(expected, list(result))
        elif actual.keys().isdisjoint(expected):
            returned = (
                f"the entries {format_list(list(actual))}" if actual else describe_value(result)
            )
            self.unexpected_parts.append(f"{returned} in place of {format_list(list(expected))}")
            return [None] * leaf_count
        self.unexpected_parts += [f"an extra entry {key}" for key in actual if key not in expected]
        return [
            leaf
            for key, child in expected.items()
            for leaf in self._match_leaves(child, actual.get(key))
        ]

    def _convert_leaf(self, result: object) -> np.ndarray | None:
        leaves = jax.tree.leaves(result)
        if isinstance(result, Mapping) or not all(map(is_fitted_leaf, leaves)):
            self.unexpected_parts.append(f"{describe_value(result)} in place of an array")
            return None
        self.dtypes.update(leaf.dtype for leaf in leaves if _is_float_array(leaf))
        try:
            return np.array(result, float)
        except ValueError:
            self.unexpected_parts.append("several arrays in place of one")
            return None


def _call_without_data(function: TracedFunction, vector: jax.Array, _data: None) -> jax.Array:
    return function(vector)


def _get_children(node: object) -> dict[str, object]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {
        repr(jax.tree_util.keystr(path, simple=True)): child for path, child in children if path
    }


def _match_by_position(expected: dict[str, object], items: list[object]) -> dict[str, object]:
    """Where there are too few items, their shapes show which are left out."""
    matched = {}
    for index, (key, child) in enumerate(expected.items()):
        missing_count = len(expected) - index - len(items)
        if items and (missing_count <= 0 or _get_shapes(items[0]) == _get_shapes(child)):
            matched[key] = items.pop(0)
    return matched | {f"at position {len(expected) + k}": item for k, item in enumerate(items)}


def _get_shapes(tree: object) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _is_float_array(value: object) -> TypeGuard[jax.Array]:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array | ShapedArray)
    return is_array and bool(jnp.issubdtype(value.dtype, jnp.floating))
