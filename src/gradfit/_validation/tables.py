"""Convert any table to the pandas frame that a formula reads, and validate its columns."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

import narwhals as nw
import numpy as np
lazy import pandas as pd

from gradfit._validation import frames

_CATEGORY_CALL = re.compile(r"(?<![\w.])C\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


def convert_to_pandas(value: Any) -> pd.DataFrame | None:
    """Return None for what is no table. A dict may hold one row, and a list a dict for each."""
    if isinstance(value, Mapping):
        is_one_row = all(np.ndim(entry) == 0 for entry in value.values())
        value = pd.DataFrame([value] if is_one_row else value)
    elif isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        value = pd.DataFrame(value)
    if not isinstance(frame := frames.wrap_frame(value), nw.DataFrame):
        return None
    if frame.implementation.is_pandas():
        return frame.to_native().rename(columns=str)
    return pd.DataFrame({column.name: _convert_column(column) for column in frame.iter_columns()})


def normalize_dtypes(table: pd.DataFrame, formula: str) -> pd.DataFrame:
    """Give each column the plain dtype that formulaic expects of its content.

    Integers become floats, since their products overflow. Those in `C(...)` keep their labels.
    """
    table = table.copy(deep=False)
    for name, column in table.items():
        content = pd.api.types.infer_dtype(column)
        if content in ("decimal", "mixed-integer-float", "integer", "floating"):
            is_label = content == "integer" and is_categorical(str(name), formula)
            if not (isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"):
                table[name] = column.astype(int if is_label and not column.hasnans else float)
        elif content == "boolean" and not column.hasnans:
            table[name] = column.astype(bool)
        elif content == "string":
            table[name] = column.astype("str")
        elif content == "date":
            table[name] = pd.to_datetime(column)
    return table


def is_named(name: str, text: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) is not None


def is_categorical(name: str, formula: str) -> bool:
    """Return whether the formula names the column inside `C(...)`."""
    return any(is_named(name, call[2:]) for call in _CATEGORY_CALL.findall(formula))


def validate_columns(table: pd.DataFrame, names: Iterable[str], formula: str) -> None:
    """Refuse missing values, and numbers that formulaic would take for categories."""
    for name in names:
        column = cast("pd.Series", table[name])
        if (is_missing := column.isna().to_numpy()).any():
            raise ValueError(
                f"column {name!r} is missing at row {is_missing.argmax()} ({is_missing.sum():,} of "
                f"{len(column):,} rows). Fill it in, or drop those rows: "
                f"table.dropna(subset=[{name!r}]) in pandas, and drop_nulls in polars."
            )
        series = nw.from_native(column, series_only=True)
        if not is_categorical(name, formula) and (unparsed := frames.find_unparsed_text(series)):
            raise ValueError(
                f"column {name!r} holds {frames.describe_unparsed_text(series, *unparsed)} "
                f"If it holds categories, write C({name})."
            )


def _convert_column(column: nw.Series[Any]) -> object:
    if isinstance(column.dtype, nw.Enum):
        return pd.Categorical(column.to_list(), column.dtype.categories)
    if column.dtype in (nw.Int128, nw.UInt128, nw.Decimal):
        column = column.cast(nw.Float64)
    return column.to_list() if column.dtype.is_nested() else column.to_numpy()
