"""Check a boosting objective: each row's first and second derivative by its own prediction."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._checks.comparison import GradientCheck, compare_gradients, reword_check
from gradfit._checks.functions import Arguments, CheckedFunction, call_with_arrays
from gradfit._checks.loss import prepare_examples
from gradfit._checks.mistakes import Mistake
from gradfit._checks.points import generate_points
from gradfit._checks.second_order import make_slope_function
from gradfit._formatting import format_number
from gradfit._labels import is_whole
from gradfit._validation.arguments import validate_function
from gradfit._validation.outputs import describe_value


def check_loss_derivatives(
    loss: Callable[..., object],
    derivatives: Callable[..., Any],
    predictions: object = None,
    targets: object = None,
    **kwargs: object,
) -> GradientCheck:
    """Compare each row's gradient and Hessian, as a booster takes them, with the true ones.

    Args:
        loss: `loss(predictions, targets)`, in JAX or NumPy. It returns each row's loss, or their
            sum or mean.
        derivatives: `derivatives(predictions, targets)` returns `(gradient, hessian)` of each
            row's own loss. With several predictions a row, the second is the Hessian's diagonal.
        predictions: Example predictions, for a loss that needs other values or shapes.
        targets: Example targets. The default is a flat array between 0 and 1.
        **kwargs: Passed on to both functions.

    Returns:
        The `mistakes`, whose `leaf` is "gradient" or "hessian". Its `notes` say if the Hessian is
        zero or negative, which stalls a booster although it may be right.

    >>> def derivatives(z, y):
    ...     return np.exp(z) - y, np.exp(z)
    >>> check_loss_derivatives(lambda z, y: np.exp(z) - y * z, derivatives).ok
    True
    """
    validate_function(loss, "loss", "loss(predictions, targets)", 2, kwargs)
    validate_function(derivatives, "derivatives", "derivatives(predictions, targets)", 2, kwargs)
    start, y = prepare_examples(predictions, targets)
    if isinstance(start, dict):
        raise TypeError("predictions must be one array, but they are a dict. Stack its entries.")
    if (
        not isinstance(y, dict)
        and y.shape != start.shape
        and is_whole(y)
        and y.max() < start.shape[-1]
    ):
        y = y.astype(int)
    arguments = Arguments((y,), kwargs)
    first = call_with_arrays(derivatives, start, arguments)
    if mistake := _find_shape_mistake(first, start.shape):
        return GradientCheck.from_mistake(mistake, "objective")
    factor = _measure_sum_factor(loss, start, arguments)

    def check_part(index: int, column: tuple[Any, ...]) -> GradientCheck:
        """Vary one column of the predictions, whose elements then each belong to one row."""
        is_varied = np.zeros(start.shape, bool)
        is_varied[column] = True

        def expand(params: dict[str, Any]) -> Any:
            (values,) = params.values()
            xp = jnp if isinstance(values, jax.Array) else np
            return values if is_varied.all() else xp.where(is_varied, values[..., None], start)

        def add_rows(params: dict[str, Any], *args: object, **kwargs: object) -> object:
            value: Any = loss(expand(params), *args, **kwargs)
            return value * factor if factor else np.sum(value)

        def select(params: dict[str, Any], *args: object, **kwargs: object) -> dict[str, Any]:
            values = np.broadcast_to(
                derivatives(expand(params), *args, **kwargs)[index], start.shape
            )
            return {
                "predictions": values[column] * direction.astype(np.result_type(values, np.float32))
            }

        function, direction = (
            CheckedFunction(add_rows, {"predictions": start[column]}, arguments, "loss"),
            np.ones(()),
        )
        if index:
            with np.errstate(all="ignore"):
                radius = generate_points(function, np.dtype(float))[0].radius
            direction = radius.reshape(start[column].shape)
            function = make_slope_function(function, radius)
        name = ("gradient", "hessian")[index]
        check = reword_check(
            compare_gradients(function, select),
            ("gradient", "Hessian")[index],
            "Hessian, times the step" if index else None,
        )
        mistakes = tuple(replace(m, leaf=name, leaves=(name,)) for m in check.mistakes)
        return replace(
            check,
            mistakes=mistakes,
            entries=dict.fromkeys(
                [name] * len(check.entries), next(iter(check.entries.values()), None)
            ),
        )  # pyright: ignore[reportArgumentType]

    columns = [(..., k) for k in range(start.shape[-1])] if start.ndim > 1 else [(...,)]
    gradient = check_part(0, (...,))
    hessians = (check_part(1, column) for column in columns)
    hessian = next(hessians)
    hessian = (
        next((check for check in hessians if not check.ok), hessian) if hessian.ok else hessian
    )
    return replace(
        gradient,
        mistakes=_join_mistakes(gradient.mistakes + hessian.mistakes),
        entries=gradient.entries | hessian.entries,
        notes=(*gradient.notes, *_describe_flat_hessian(derivatives, start, arguments)),
        subject="objective",
    )


def _join_mistakes(mistakes: tuple[Mistake, ...]) -> tuple[Mistake, ...]:
    """A Hessian is derived from the gradient, so a mistake of the same kind in both is one."""
    if len(mistakes) != 2 or mistakes[0].leaf == mistakes[1].leaf:
        return mistakes
    first, second = mistakes
    is_same_factor = first.factor == second.factor or (
        first.factor is not None
        and second.factor is not None
        and abs(first.factor - second.factor) < 1e-3
    )
    if second.kind != "wrong" and not (first.kind == second.kind and is_same_factor):
        return mistakes
    message = (
        f"{first.message} The Hessian is wrong too, as it would be if it came from this gradient."
    )
    return (replace(first, message=message, leaves=("gradient", "hessian")),)


def _find_shape_mistake(result: Any, shape: tuple[int, ...]) -> Mistake | None:
    if not isinstance(result, tuple | list) or len(result) != 2:
        return Mistake(
            "shape", f"derivatives returned {describe_value(result)}. Return (gradient, hessian)."
        )
    for name, values in zip(("gradient", "hessian"), result, strict=True):
        if np.shape(values) != shape:
            message = (
                f"The {name} has shape {np.shape(values)}, but the predictions have {shape}. "
                "Return one value for each."
            )
            return Mistake("shape", message, name)
    return None


def _measure_sum_factor(
    loss: Callable[..., object], start: np.ndarray, arguments: Arguments
) -> int:
    """Return what turns a scalar loss into a sum over rows, or 0 if it returns each row's."""
    value = np.asarray(call_with_arrays(loss, start + 0.01 * np.abs(start), arguments))
    if value.size > 1:
        return 0
    doubled, args = jax.tree.map(
        lambda a: np.concatenate([a, a]), (start + 0.01 * np.abs(start), arguments.args)
    )
    try:
        ratio = np.asarray(call_with_arrays(loss, doubled, arguments._replace(args=args))) / value
    except TypeError, ValueError:  # it closes over a value for each row
        return 1
    is_elementwise = all(np.shape(leaf) == start.shape for leaf in jax.tree.leaves(arguments.args))
    return (
        1
        if abs(ratio - 2) < abs(ratio - 1)
        else start.size
        if is_elementwise and start.ndim == 1
        else len(start)
    )


@np.errstate(all="ignore")
def _describe_flat_hessian(
    derivatives: Callable[..., Any], start: np.ndarray, arguments: Arguments
) -> list[str]:
    """A booster starts from one constant, so look there and further out too."""
    points = [start, np.full(start.shape, np.mean(start)), start + 3, start - 3]
    for point in points:
        try:
            hessian = np.asarray(call_with_arrays(derivatives, point, arguments)[1], float)
        except ArithmeticError, ValueError:
            continue
        for is_bad, sign, effect in (
            (hessian < 0, "negative", "a leaf's Newton step −Σg / Σh may go uphill"),
            (
                hessian == 0,
                "zero",
                "a leaf's Newton step −Σg / Σh is undefined, and the booster will not split there",
            ),
        ):
            if is_bad.any():
                index = np.unravel_index(is_bad.argmax(), hessian.shape)
                return [
                    f"Warning: the Hessian is {sign} for {is_bad.sum():,} of {is_bad.size:,} "
                    f"values, such as row {index[0]} at a prediction of "
                    f"{format_number(point[index], 4)}, so {effect}. "
                    "Return a positive bound or the expected Hessian in its place."
                ]
    return []
