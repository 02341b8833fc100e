"""Read pandas, polars and other data frames, through narwhals."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import narwhals as nw
import numpy as np

from gradfit._formatting import format_list

type Frame = nw.DataFrame[Any] | nw.Series[Any]

LABEL_REMEDY = (
    "For losses.logistic, pass y == label. For losses.softmax, pass "
    "np.unique(y, return_inverse=True)[1]."
)


def wrap_frame(value: Any) -> Frame | None:
    """Wrap a data frame or series, and return None for anything else."""
    if isinstance(value, np.ndarray | jax.Array | list | tuple | None):
        return None
    try:
        wrapped = nw.from_native(value, pass_through=True, allow_series=True)
        if wrapped is value and hasattr(value, "__arrow_c_stream__") and hasattr(value, "schema"):
            wrapped = nw.from_arrow(value, backend="pyarrow")  # such as a RecordBatch
    except nw.exceptions.DuplicateError:
        labels = list(map(repr, value.columns))
        repeated = [label for label in dict.fromkeys(labels) if labels.count(label) > 1]
        raise ValueError(
            f"several columns are named {format_list(repeated)}. Rename them."
        ) from None
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("a lazy frame has no rows to fit yet. Call .collect() on it first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def get_column_names(value: object) -> tuple[str, ...] | None:
    """The names of a frame's columns, or of a named series."""
    frame = wrap_frame(value)
    if isinstance(frame, nw.Series):
        return None if frame.name in (None, "") else (str(frame.name),)
    return None if frame is None else tuple(map(str, frame.columns))


def convert_to_numpy(frame: Frame, name: str) -> tuple[np.ndarray, list[type]]:
    """Return a frame's numbers, with NaN for a missing one, and the type of each column."""
    if isinstance(frame, nw.Series):
        values, types = convert_to_numpy(frame.alias(str(frame.name or name)).to_frame(), name)
        return values[:, 0], types
    if frame.implementation.is_pandas() and nw.Unknown in frame.schema.dtypes():
        frame = cast(
            "nw.DataFrame[Any]", nw.from_native(frame.to_native().apply(_normalize_column))
        )
    types = _get_column_dtypes(frame, name)
    if wide := [
        column for column, dtype in frame.schema.items() if dtype in (nw.Int128, nw.UInt128)
    ]:
        frame = frame.with_columns(nw.col(wide).cast(nw.Float64))  # NumPy has no such integers
    values = frame.to_numpy() if types else np.empty((len(frame), 0))
    if values.dtype == object:  # nullable or mixed columns
        columns = (frame.get_column(column).cast(nw.Float64) for column in frame.columns)
        values = np.column_stack([column.to_numpy() for column in columns])
    return values, types


def _normalize_column(column: Any) -> Any:
    """A sparse pandas column, as from get_dummies, and a big-endian one hold plain numbers."""
    if hasattr(column, "sparse"):
        return column.sparse.to_dense()
    is_numpy = isinstance(column.dtype, np.dtype)
    return column.astype(column.dtype.newbyteorder("=")) if is_numpy else column


def find_unparsed_text(column: nw.Series[Any]) -> tuple[int, str] | None:
    """Return the first row and value that keep a column of mostly numbers from being numeric."""
    if column.dtype not in (nw.String, nw.Object):
        return None
    is_number = {value: _is_number(value) for value in set(map(str, column.drop_nulls()))}
    if not len(is_number) / 2 < sum(is_number.values()) < len(is_number):
        return None
    return next((k, str(v)) for k, v in enumerate(column) if not is_number.get(str(v), True))


def describe_unparsed_text(column: nw.Series[Any], row: int, value: str) -> str:
    is_polars = column.implementation.is_polars()
    option = "null_values" if is_polars else "na_values"
    return (
        f"numbers, but the text {value!r} at row {row}. If that marks a missing value, read the "
        f"file with {option}={value!r}, and call {'drop_nulls' if is_polars else 'dropna'}()."
    )


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _get_column_dtypes(frame: nw.DataFrame[Any], name: str) -> list[type]:
    """Refuse all the columns that are not numbers at once, each with its remedy."""
    types, lines, invalid_columns = [], [], dict[str, list[str]]()
    for column, dtype in frame.schema.items():
        if dtype == nw.Boolean:
            types.append(np.bool_)
        elif dtype.is_numeric():
            types.append(
                {nw.Float16: np.float16, nw.Float32: np.float32}.get(type(dtype), np.float64)
            )
        elif unparsed := find_unparsed_text(frame.get_column(column)):
            lines.append(
                f"{column!r}: {describe_unparsed_text(frame.get_column(column), *unparsed)}"
            )
        else:
            invalid_columns.setdefault(_classify_column(frame.get_column(column)), []).append(
                column
            )
    if lines or invalid_columns:
        is_polars = frame.implementation.is_polars()
        lines += [
            f"{format_list(list(map(repr, columns)))}: {content}. "
            + (
                LABEL_REMEDY
                if name == "y" and content == "categories"
                else _suggest_conversion(content, columns, is_polars)
            )
            for content, columns in invalid_columns.items()
        ]
        raise TypeError("\n  ".join([f"{name} has columns that are not numbers.", *lines]))
    return types


def _classify_column(column: nw.Series[Any]) -> str:
    if column.dtype in (nw.Date, nw.Datetime):
        return "dates"
    if column.dtype == nw.Duration:
        return "durations"
    if column.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return "mixed or other values"
    return "categories" if column.n_unique() <= max(20, len(column) // 20) else "varied text"


def _suggest_conversion(content: str, columns: list[str], is_polars: bool) -> str:
    first, days = f"frame[{columns[0]!r}]", "total_days()" if is_polars else "days"
    if content == "dates":
        return f"Use the days since the first: ({first} - {first}.min()).dt.{days}"
    if content == "durations":
        return f"Use {first}.dt.total_seconds()"
    if content != "categories":
        parse = ".cast(float) or .str.to_date()" if is_polars else "pd.to_numeric or pd.to_datetime"
        return f"Drop names and IDs. Parse numbers or dates with {parse}."
    # Missing values go first: get_dummies would count them as the first category.
    dummies = f"pd.get_dummies(frame.dropna(), columns={columns}, drop_first=True)"
    if is_polars:
        dummies = f"frame.drop_nulls().to_dummies({columns}, drop_first=True)"
    return f"Encode them, as Problem.from_formula does. Use {dummies}"


def select_columns(value: object, names: Sequence[str] | None, name: str) -> object:
    """Put a frame's columns in the order of `names`. Arrays pass through."""
    frame = wrap_frame(value)
    if isinstance(frame, nw.Series) and name == "x" and get_column_names(value):
        if len(names or ()) > 1:
            raise ValueError("x is a series. For one row, pass a frame, as from x.iloc[[0]].")
        frame = frame.to_frame()
    if names is None or not isinstance(frame, nw.DataFrame):
        return value
    labels = {str(label): index for index, label in enumerate(frame.columns)}
    if missing := [repr(column) for column in names if column not in labels]:
        raise ValueError(
            f"{name} lacks the column{'s' * (len(missing) > 1)} {format_list(missing)}, which the "
            f"problem was built with. It has {format_list([repr(label) for label in labels])}. "
            "Add or rename the column, or pass an array to match by position."
        )
    return frame[:, [labels[column] for column in names]].to_native()


def get_index(frame: Frame | None) -> Any:
    """The row labels of a pandas input, or None."""
    return None if frame is None else nw.maybe_get_index(frame)


def validate_indexes(indexes: Mapping[str, Any]) -> None:
    """Refuse pandas inputs whose indexes differ, since their rows could be paired in two ways."""
    labeled = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in labeled[1:]:
        first, expected = labeled[0]
        if not index.equals(expected):
            raise ValueError(
                f"{first} and {name} have different indexes, so their rows may not belong "
                f"together. Use {name}.loc[{first}.index] to pair them by label, or "
                f"{name}.to_numpy() to pair them by position."
            )
