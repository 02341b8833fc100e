"""Validate single arguments."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import SupportsFloat, SupportsInt, cast

import jax.numpy as jnp
import numpy as np

from gradfit._formatting import format_count, format_list


def validate_integer(value: object, name: str, *, minimum: int) -> int:
    """Accept 1000 and 1e3, but not 2.5, True or "1000"."""
    expected = f"a whole number, {minimum} or more"
    number = _convert_scalar(value, name, expected)
    if not (number.is_integer() and number >= minimum):
        raise ValueError(f"{name} must be {expected}, but it is {value!r}.")
    return int(cast("SupportsInt", value))


def validate_positive(value: object, name: str, *, allow_zero: bool = False) -> float:
    """Accept a finite number above zero, or at zero with `allow_zero`."""
    expected = "a finite number, 0 or more" if allow_zero else "a finite number above 0"
    number = _convert_scalar(value, name, expected)
    if not (math.isfinite(number) and (number > 0 or (allow_zero and number == 0))):
        raise ValueError(f"{name} must be {expected}, but it is {value!r}.")
    return number


def validate_boolean(value: object, name: str) -> bool:
    """Accept True or False. Any non-empty string, even "no", would otherwise be true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Leave annotations unevaluated: one may name a type that only a type checker imports."""
    return inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)


def validate_function(
    value: object, name: str, signature: str, argument_count: int, keywords: Iterable[str] = ()
) -> None:
    """Require that `value` can be called with `argument_count` positional arguments."""
    requirement = f"{name} must be a function {signature}, but"
    if not callable(value):
        raise TypeError(f"{requirement} it is {value!r}.")
    if not inspect.isfunction(value):
        return
    actual, function_name = get_signature(value), value.__name__
    is_builtin = value.__module__ in ("gradfit.losses", "gradfit.penalties")
    if is_builtin and "predictions" not in actual.parameters:
        raise TypeError(f"{requirement} {function_name} makes one. Call it: {function_name}(0.5).")
    try:
        actual.bind(*range(argument_count), **dict.fromkeys(keywords))
    except TypeError:
        passed = [format_count(argument_count, "argument"), *(f"{name}=" for name in keywords)]
        raise TypeError(
            f"{requirement} {function_name}({', '.join(actual.parameters)}) cannot be called with "
            f"{format_list(passed)}."
        ) from None


def validate_type(value: object, expected: type, name: str, example: str) -> None:
    if not isinstance(value, expected):
        raise TypeError(
            f"{name} must be a {expected.__name__}, such as {example}, "
            f"but it is of type {type(value).__name__}."
        )


def _convert_scalar(value: object, name: str, expected: str) -> float:
    dtype = getattr(value, "dtype", None) or np.asarray(value).dtype
    is_real = jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)
    if np.ndim(cast("np.ndarray", value)) != 0 or not is_real:
        raise TypeError(f"{name} must be {expected}, but it is {value!r}.")
    return float(cast("SupportsFloat", value))
