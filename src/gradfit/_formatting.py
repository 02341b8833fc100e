"""Format numbers, lists and functions for messages."""

from collections.abc import Sequence
from decimal import ROUND_DOWN, Context
from typing import SupportsFloat


def format_number(value: SupportsFloat, digits: int = 6) -> str:
    """Return a Python literal with `digits` significant digits: 0.25, 3.04e-4, 1.2e9."""
    value = float(value)
    specification = f".{digits - 1}e" if 0 < abs(value) < 1e-3 else f".{digits}g"
    mantissa, _, exponent = format(value, specification).partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}" if exponent else mantissa


def round_down(value: float, digits: int) -> float:
    """Round towards zero, so that a printed upper limit does not exceed the true one."""
    return float(Context(prec=digits, rounding=ROUND_DOWN).create_decimal(f"{value:.12e}"))


def format_list(items: Sequence[str], max_items: int = 12) -> str:
    """Join items as in a sentence: "a, b and c"."""
    shown = list(items[:max_items])
    if len(items) > max_items:
        shown.append(f"{len(items) - max_items:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def get_function_name(function: object) -> str:
    """Return a short name for any callable, without a memory address."""
    name = getattr(function, "__name__", None) or repr(function)
    return name if len(name) <= 60 and " at 0x" not in name else type(function).__name__
