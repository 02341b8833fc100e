"""Check a Jacobian, a Hessian or a backward pass, each as the gradient of a scalar function.

For a seeded vector u, the gradient of u·f is uᵀJ, and that of u·∇f is Hu.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np

from gradfit._checks.comparison import GradientCheck, compare_gradients, reword_check
from gradfit._checks.functions import Arguments, CheckedFunction, call_with_arrays, is_random_key
from gradfit._checks.gradient import ManualDerivative, split_pair, validate_call
from gradfit._checks.mistakes import Mistake
from gradfit._checks.points import generate_points
from gradfit._checks.second_order import make_slope_function
from gradfit._formatting import format_count, format_number
from gradfit._parameters import ParameterSpec
from gradfit._pytree import FlatLayout, Params, convert_params, convert_series_to_arrays
from gradfit._reports import Table
from gradfit._validation.arguments import get_signature, validate_function


def check_jacobian(
    fn: Callable[..., object],
    jacobian: ManualDerivative,
    params: Params,
    *args: object,
    **kwargs: object,
) -> GradientCheck:
    """Compare `jacobian(params, *args)` with the true Jacobian of `fn`, as `check_gradient` does.

    Args:
        fn: A function that returns an array, such as the residuals for SciPy's `least_squares`.
        jacobian: It returns a row for each output and a column for each parameter. For a pytree
            of parameters, it may return one with such an array for each leaf. True if `fn` returns
            `(values, jacobian)`.
        params: An array or any pytree, inside the domain of `fn`.
        *args: Passed on to both functions.
        **kwargs: Passed on to both functions.

    Returns:
        The `mistakes`.

    >>> check_jacobian(np.sin, lambda w: np.diag(np.cos(w)), np.ones(3)).ok
    True
    """
    arguments = Arguments(args, kwargs)
    validate_call(fn, "fn", arguments)
    fn, jacobian = split_pair(fn) if jacobian is True else (fn, jacobian)
    validate_call(jacobian, "jacobian", arguments)
    spec = _read_params(params)
    values = np.asarray(call_with_arrays(fn, spec.init, arguments), float)
    read = lambda result: _read_matrix(result, values.shape, spec.layout)  # noqa: E731
    first = call_with_arrays(jacobian, spec.init, arguments)
    if (matrix := read(first)) is None:
        return _report_shape("Jacobian", first, values.shape, spec)
    # Each row counts equally, whatever its units.
    sizes = np.nan_to_num(
        np.abs(values).ravel() + np.abs(matrix) @ np.abs(spec.layout.flatten(spec.fitted_init)),
        posinf=0,
    )
    weights = _draw_weights(values.size) / np.maximum(sizes, np.median(sizes) or sizes.max() or 1)

    def project(params: Params, *args: object, **kwargs: object) -> object:
        return (_convert_output(fn(params, *args, **kwargs)).reshape(-1) * weights).sum()

    def run_check(is_transposed: bool) -> GradientCheck:
        def project_rows(params: Params, *args: object, **kwargs: object) -> Params:
            rows = cast("np.ndarray", read(jacobian(params, *args, **kwargs)))
            return spec.layout.unflatten(
                weights.astype(rows.dtype) @ (rows.T if is_transposed else rows)
            )

        return compare_gradients(function, project_rows)

    function = CheckedFunction(project, params, arguments)
    check = reword_check(run_check(False), "Jacobian")
    if not check.ok and matrix.shape == matrix.T.shape and run_check(True).ok:
        return replace(check, mistakes=(_build_transposed_mistake(),), entries={})

    def compute_values(vector: np.ndarray) -> np.ndarray:
        return np.ravel(np.asarray(call_with_arrays(fn, spec.unflatten(vector), arguments), float))

    def compute_matrix(vector: np.ndarray) -> np.ndarray:
        return cast(
            "np.ndarray", read(call_with_arrays(jacobian, spec.unflatten(vector), arguments))
        )

    return _show_worst_rows(check, function, compute_values, compute_matrix)


def check_hessian(
    fn: Callable[..., object],
    hessian: Callable[..., object],
    params: Params,
    *args: object,
    **kwargs: object,
) -> GradientCheck:
    """Compare `hessian(params, *args)` with the true Hessian of `fn`, as `check_gradient` does.

    Args:
        fn: A scalar function, in JAX or NumPy.
        hessian: It returns a square matrix over the flattened parameters, or what `jax.hessian`
            would.
        params: An array or any pytree, inside the domain of `fn`.
        *args: Passed on to both functions.
        **kwargs: Passed on to both functions.

    Returns:
        The `mistakes`.

    >>> check_hessian(lambda w: np.sum(w**3), lambda w: np.diag(3 * w), np.ones(2)).mistakes[0].kind
    'factor'
    """
    arguments = Arguments(args, kwargs)
    validate_call(fn, "fn", arguments)
    validate_call(hessian, "hessian", arguments)
    base = CheckedFunction(fn, params, arguments)
    layout, first = base.layout, call_with_arrays(hessian, base.parameters.init, base.arguments)
    if _read_hessian(first, layout) is None:
        return _report_shape("Hessian", first, (layout.size,), base.parameters)
    with np.errstate(all="ignore"):
        direction = generate_points(base, np.dtype(float))[0].radius * _draw_weights(layout.size)

    def multiply(params: Params, *args: object, **kwargs: object) -> Params:
        matrix = cast("np.ndarray", _read_hessian(hessian(params, *args, **kwargs), layout))
        return layout.unflatten(matrix @ direction.astype(matrix.dtype))

    check = compare_gradients(make_slope_function(base, direction), multiply)
    return reword_check(check, "Hessian", "row of H, times a seeded vector")


def check_vjp(
    fn: Callable[..., object], backward: Callable[..., object], *inputs: object, **kwargs: object
) -> GradientCheck:
    """Compare a layer's backward pass with the true one, as `check_gradient` does.

    Args:
        fn: The forward pass, `fn(*inputs)`. It returns an array, or a pytree of them.
        backward: `backward(cotangent, *inputs)` returns a gradient for each input. The cotangent
            is the loss's gradient by the output. An input whose gradient is None is not checked,
            and neither is one of integers.
        *inputs: Arrays or pytrees. Mistakes name them as `fn` does.
        **kwargs: Passed on to both functions.

    Returns:
        The `mistakes`.

    >>> def backward(cotangent, x, w):
    ...     return cotangent @ w.T, x.T @ cotangent
    >>> check_vjp(lambda x, w: x @ w, backward, np.ones((4, 3)), np.ones((3, 2))).ok
    True
    """
    validate_function(fn, "fn", "fn(*inputs)", len(inputs), kwargs)
    validate_function(backward, "backward", "backward(cotangent, *inputs)", 1 + len(inputs), kwargs)
    inputs, names = convert_series_to_arrays(inputs), _name_inputs(fn, len(inputs))
    output = call_with_arrays(lambda _, *a, **k: fn(*a, **k), None, Arguments(inputs, kwargs))
    layout = FlatLayout.from_pytree(output)
    weights = _draw_weights(layout.size)

    def call_backward(values: Any, **kwargs: object) -> list[object]:
        is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
        cotangent = layout.unflatten(jax.numpy.array(weights) if is_jax else weights.copy())
        result: Any = backward(cotangent, *values, **kwargs)
        is_bare = not isinstance(result, tuple | list) or (len(inputs) == 1 and len(result) != 1)
        return [result] if is_bare else list(cast("Any", result))

    first = call_with_arrays(call_backward, inputs, Arguments((), kwargs))
    floats = [k for k, value in enumerate(inputs) if _has_floats(value)]
    positions = list(range(len(inputs))) if len(first) == len(inputs) else floats
    if len(first) != len(positions):
        message = (
            f"backward returned {format_count(len(first), 'gradient')} for "
            f"{format_count(len(inputs), 'input')}. Return one for each, or None for a constant."
        )
        return GradientCheck.from_mistake(Mistake("shape", message), "backward pass")
    checked = [
        k for k, grad in zip(positions, first, strict=True) if grad is not None and k in floats
    ]
    if not checked:
        raise ValueError("no input has both floats and a gradient, so there is nothing to check.")

    def merge(params: dict[str, Params], constants: tuple[object, ...]) -> list[object]:
        return [params.get(name, value) for name, value in zip(names, constants, strict=True)]

    def project(params: dict[str, Params], *constants: object, **kwargs: object) -> object:
        leaves = map(_convert_output, jax.tree.leaves(fn(*merge(params, constants), **kwargs)))
        parts = jax.tree.leaves(layout.unflatten(weights))
        return sum((leaf * part).sum() for leaf, part in zip(leaves, parts, strict=True))

    def pull_back(params: dict[str, Params], *constants: object, **kwargs: object) -> object:
        grads = dict(zip(positions, call_backward(merge(params, constants), **kwargs), strict=True))
        return {names[k]: grads[k] for k in checked}

    constants = tuple(None if k in checked else value for k, value in enumerate(inputs))
    function = CheckedFunction(
        project,
        cast("Params", {names[k]: inputs[k] for k in checked}),
        Arguments(constants, kwargs),
    )
    check = compare_gradients(function, pull_back)
    skipped = [
        f"The gradient for {names[k]} is None, so it is unchecked."
        for k in floats
        if k not in checked
    ]
    return replace(check, subject="backward pass", notes=(*check.notes, *skipped))


def _read_params(params: Params) -> ParameterSpec:
    return ParameterSpec(convert_params(convert_series_to_arrays(params), float, "params"))


def _draw_weights(count: int) -> np.ndarray:
    """None is near zero, so no element is overlooked, and they vary, so no errors cancel."""
    rng = np.random.RandomState(count)
    return rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)


def _convert_output(value: Any) -> Any:
    if isinstance(value, list | tuple):
        is_jax = any(isinstance(item, jax.Array) for item in jax.tree.leaves(value))
        return (jax.numpy if is_jax else np).asarray(value)
    return value if isinstance(value, jax.Array | np.ndarray) else np.asarray(value)


def _has_floats(value: object) -> bool:
    return any(
        np.asarray(leaf).dtype.kind == "f"
        for leaf in jax.tree.leaves(value)
        if not is_random_key(leaf)
    )


def _name_inputs(fn: Callable[..., object], count: int) -> list[str]:
    parameters = get_signature(fn).parameters.values() if inspect.isfunction(fn) else ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input_{index}" for index in range(len(names), count))][:count]


def _convert_matrix(value: Any) -> np.ndarray | None:
    """Keep float32, which sets the tolerance."""
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        return array if array.dtype == np.float32 else array.astype(float)
    except TypeError, ValueError:
        return None


def _read_matrix(result: Any, shape: tuple[int, ...], layout: FlatLayout) -> np.ndarray | None:
    """Return a row for each output, from one matrix or from a block for each leaf."""
    row_count, matrix = (
        math.prod(shape),
        None if isinstance(result, dict) else _convert_matrix(result),
    )
    is_tree = len(layout.shapes) > 1 and isinstance(result, tuple)
    if (
        matrix is not None
        and not is_tree
        and matrix.shape in ((row_count, layout.size), (*shape, layout.size))
    ):
        return matrix.reshape(row_count, -1)
    try:
        blocks = list(map(_convert_matrix, layout.structure.flatten_up_to(result)))
    except ValueError:
        return None
    if all(
        b is not None and b.shape == shape + s for b, s in zip(blocks, layout.shapes, strict=True)
    ):
        return np.hstack(
            [np.reshape(block, (row_count, -1)) for block in blocks if block is not None]
        )
    return None


def _read_hessian(result: Any, layout: FlatLayout) -> np.ndarray | None:
    matrix = None if isinstance(result, dict) else _convert_matrix(result)
    if matrix is not None and matrix.shape == (layout.size, layout.size):
        return matrix
    try:
        parts = layout.structure.flatten_up_to(result)
    except ValueError:
        return None
    rows = [
        _read_matrix(part, shape, layout) for part, shape in zip(parts, layout.shapes, strict=True)
    ]
    return (
        None if any(row is None for row in rows) else np.vstack([r for r in rows if r is not None])
    )


def _build_transposed_mistake() -> Mistake:
    message = "The Jacobian is transposed. It has a row for each output. Add .T."
    return Mistake("transposed", message, "params")


def _report_shape(
    subject: str, result: Any, shape: tuple[int, ...], spec: ParameterSpec
) -> GradientCheck:
    expected, matrix = (math.prod(shape), spec.layout.size), _convert_matrix(result)
    actual = jax.tree.map(np.shape, result) if matrix is None else matrix.shape
    if actual == expected[::-1]:
        return GradientCheck.from_mistake(_build_transposed_mistake(), subject)
    remedy = " For a diagonal, return np.diag of it." * (actual == expected[:1] == expected[1:])
    message = f"The {subject} has shape {actual}, but it must have {expected}.{remedy}"
    return GradientCheck.from_mistake(Mistake("shape", message, "params"), subject)


@np.errstate(all="ignore")
def _show_worst_rows(
    check: GradientCheck,
    function: CheckedFunction,
    compute_values: Callable[[np.ndarray], np.ndarray],
    compute_matrix: Callable[[np.ndarray], np.ndarray],
) -> GradientCheck:
    """Replace each table, of sums over the rows, with the worst entries of the worst columns."""
    tables = dict[str | None, Table]()
    for leaf, (point, columns) in check._worst_elements.items():
        rows, matrix = [], compute_matrix(point.vector)
        for column in columns:
            step = (
                function.epsilon ** (1 / 3)
                * point.radius[column]
                * (np.arange(len(point.vector)) == column)
            )
            true = (compute_values(point.vector + step) - compute_values(point.vector - step)) / (
                2 * step[column]
            )
            row = int(np.nan_to_num(np.abs(matrix[:, column] - true)).argmax())
            rows.append(
                [
                    function.get_name(column),
                    row,
                    format_number(matrix[row, column]),
                    format_number(true[row]),
                ]
            )
        tables[leaf] = Table(["column", "row", "your Jacobian", "finite differences"], rows)
    return replace(check, entries={leaf: tables[leaf] for leaf in check.entries})
