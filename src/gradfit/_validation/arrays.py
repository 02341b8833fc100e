"""Convert users' data to finite float arrays, or raise an error that says why that fails."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from decimal import Decimal
from numbers import Real
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from gradfit import _sharding
from gradfit._dtypes import select_float_dtype
from gradfit._exceptions import issue_warning
from gradfit._sharding import Array
from gradfit._threads import MIN_VALUES_PER_TASK, limit_blas_threads
from gradfit._validation import frames
from gradfit._validation.arguments import validate_positive
from gradfit._validation.checksums import compute_checksum

COPY_LIMIT_BYTES = 32 * 2**20

type Targets = Array | dict[str, Array]


class ValidatedInput[T](NamedTuple):
    """Finite floats, rows first, with the dtypes and names that their columns were passed with."""

    values: T
    dtypes: Sequence[DTypeLike]
    names: tuple[str, ...] | None
    row_labels: object
    """The pandas index, if the input had one."""
    checksums: Mapping[str, tuple[np.ndarray, int]]
    """Each array that is used in place, with its checksum, by the name of its argument."""


def validate_array(value: object, name: str) -> ValidatedInput[Array]:
    """Validate one input. Take a read-only copy of it, or a checksum if it is large."""
    if isinstance(value, ValidatedInput):
        return value
    frame, names = frames.wrap_frame(value), frames.get_column_names(value)
    if frame is None:
        array = _convert_to_numeric(value, name)
        # A list has no dtype, even if it holds float32 scalars.
        dtypes = [np.float64 if isinstance(value, list | tuple) else array.dtype]
    else:
        array, dtypes = frames.convert_to_numpy(frame, name)
    if array.ndim == 0:
        raise ValueError(f"{name} is a single number. Pass one value for each row, as a list.")
    if len(array) == 0:
        raise ValueError(f"{name} has no rows. Check the filter or slice that produced it.")
    if array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}, with no columns. Select at least one.")

    dtype, checksums = select_float_dtype(*dtypes), {}
    if isinstance(array, jax.Array):
        array = _sharding.convert_to_auto_axes(array) if _sharding.is_resident(array) else array
        floats = array.astype(dtype)
    else:
        with np.errstate(over="ignore"):
            floats = array.astype(dtype, copy=array.nbytes <= COPY_LIMIT_BYTES).view()
        floats.flags.writeable = False
    if isinstance(floats, np.ndarray) and np.may_share_memory(floats, array):
        with ThreadPoolExecutor(1) as pool:  # both passes release the GIL
            checksum = pool.submit(compute_checksum, floats)
            _validate_finite(floats, array, name, names)
        checksums[name] = floats, checksum.result()
    elif not isinstance(floats, Tracer):
        _validate_finite(floats, array, name, names)
    return ValidatedInput(floats, dtypes, names, frames.get_index(frame), checksums)


def validate_targets(y: object) -> ValidatedInput[Targets]:
    """Validate y, which may be an array or a dict of arrays."""
    if isinstance(y, str):
        raise TypeError(
            f"y must hold the targets, but it is the text {y!r}. To take them from a table, pass "
            f"y=table[{y!r}], and the other columns as x."
        )
    if not isinstance(y, Mapping):
        return cast("ValidatedInput[Targets]", validate_array(y, "y"))
    if not y:
        raise ValueError("y is an empty dict. Give it at least one array of targets.")
    entries = {key: validate_array(entry, f"y[{key!r}]") for key, entry in y.items()}
    indexes = {f"y[{key!r}]": entry.row_labels for key, entry in entries.items()}
    frames.validate_indexes(indexes)
    return ValidatedInput(
        {key: entry.values for key, entry in entries.items()},
        [dtype for entry in entries.values() for dtype in entry.dtypes],
        None,
        next((index for index in indexes.values() if index is not None), None),
        {name: pair for entry in entries.values() for name, pair in entry.checksums.items()},
    )


def validate_weights(weights: object) -> ValidatedInput[Array]:
    """Require one weight for each row, none negative and not all zero."""
    validated = validate_array(weights, "weights")
    values = _sharding.view_as_numpy(validated.values)
    if values.ndim != 1:
        raise ValueError(f"weights has shape {values.shape}. Pass one weight per row, shape (n,).")
    if values.min() < 0:
        row = int((values < 0).argmax())
        raise ValueError(
            f"weights is {values[row]:g} at row {row}. A weight multiplies its row's loss, so it "
            "cannot be negative. Use 0 to drop a row."
        )
    if values.max() == 0:
        raise ValueError(
            "every weight is zero, which drops every row. Give some a positive weight."
        )
    return validated._replace(values=values)


def validate_sigma(
    sigma: object, y: ValidatedInput[Targets], has_weights: bool
) -> ValidatedInput[Array]:
    """Require positive values: one in all, one for each row, or one for each element of y.

    The result has shape (n,) unless sigma varies within a row.
    """
    if isinstance(y.values, dict):
        raise TypeError(
            "sigma needs y to be one array. With a dict, put sigma in it, for your loss."
        )
    if has_weights:
        raise ValueError(
            "sigma and weights both weight the rows. Pass only sigma: divide it by the square root "
            "of the weights, and drop the rows of weight 0."
        )
    shape = y.values.shape
    if not isinstance(sigma, ValidatedInput) and np.ndim(cast("np.ndarray", sigma)) == 0:
        sigma = np.full(shape[0], validate_positive(sigma, "sigma"))
    if len(names := frames.get_column_names(sigma) or ()) > 1 and {*names} == {*(y.names or ())}:
        sigma = frames.select_columns(sigma, y.names, "sigma")
    validated = validate_array(sigma, "sigma")
    frames.validate_indexes({"y": y.row_labels, "sigma": validated.row_labels})
    values = np.asarray(validated.values)
    if values.shape not in (shape, shape[:1], (shape[0], 1), (1, *shape[1:])):
        remedy = "Pass one number, one for each row, or an array of y's shape."
        if values.shape == 2 * shape:
            remedy = "It holds standard deviations, so a covariance matrix is not supported."
        elif values.shape == shape[1:]:
            remedy = "For one value for each output, pass [sigma], of one row."
        raise ValueError(f"sigma has shape {values.shape}, but y has shape {shape}. {remedy}")
    if values.min() <= 0:
        index = np.argwhere(values <= 0)[0]
        raise ValueError(
            f"sigma is {values[tuple(index)]:g} at {_format_index(index, validated.names)}, but a "
            "standard deviation must be above 0. Give that row its real uncertainty, or drop it."
        )
    table = values.reshape(len(values), -1)
    if (table == table[:, :1]).all():
        return validated._replace(values=np.broadcast_to(table[:, 0], shape[:1]))
    return validated._replace(values=np.broadcast_to(values, shape))


def validate_row_alignment(
    x: ValidatedInput[Array], y: ValidatedInput[Targets], weights: ValidatedInput[Array] | None
) -> None:
    """Require the same number of rows, and the same pandas index, in every input."""
    if isinstance(y.values, dict):
        others = {f"y[{key!r}]": entry for key, entry in y.values.items()}
    else:
        others = {"y": y.values}
    for name, other in (others | ({"weights": weights.values} if weights else {})).items():
        if len(other) != len(x.values):
            is_transposed = len(other) in x.values.shape[1:]
            remedy = "Pass one for each row of x."
            raise ValueError(
                f"x has {len(x.values)} rows, but {name} has {len(other)}. "
                f"{'Rows come first: pass x.T.' if is_transposed else remedy}"
            )
    frames.validate_indexes(
        {"x": x.row_labels, "y": y.row_labels, "weights": weights and weights.row_labels}
    )


def validate_unchanged(*inputs: ValidatedInput[Array] | ValidatedInput[Targets] | None) -> None:
    """Raise if an array that is used in place no longer has its checksum."""
    for validated in filter(None, inputs):
        for name, (array, checksum) in validated.checksums.items():
            if compute_checksum(array) != checksum:
                raise ValueError(
                    f"{name} was changed in place after its Problem was built, so it no longer "
                    f"holds that problem's data. Inputs above {COPY_LIMIT_BYTES // 2**20} MB are "
                    "not copied. Undo the change, or build a new Problem and fit again. To edit "
                    f"the data and keep a fit, pass {name}.copy() to Problem."
                )


def warn_if_target_is_feature(x: ValidatedInput[Array], y: ValidatedInput[Targets]) -> None:
    if x.names and y.names and len(x.names) > 1 == len(y.names) and y.names[0] in x.names:
        column = x.values[:, x.names.index(y.names[0])]
        if np.array_equal(column, np.ravel(jax.tree.leaves(y.values)[0])):
            issue_warning(
                UserWarning(
                    f"the target {y.names[0]!r} is also a column of x, so the model can just copy "
                    "it. Drop that column from x."
                )
            )


def match_row_shape(array: Array, reference: Array, name: str) -> Array:
    """Give new rows the shape of those of `reference`. A single column may be flat or not."""
    if array.shape[1:] == reference.shape[1:]:
        return array
    if {array.shape[1:], reference.shape[1:]} == {(), (1,)}:
        return array.reshape(-1, *reference.shape[1:])
    raise ValueError(
        f"{name} has shape {array.shape}, but the problem was built with {reference.shape}. "
        "Pass rows first, with the same columns. A single row is [[a, b, ...]]."
    )


def _convert_to_numeric(value: object, name: str) -> Array:
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        location = _format_index(np.argwhere(np.ma.getmaskarray(value))[0], None)
        raise ValueError(
            f"{name} is masked at {location}, and the value hidden there would be fitted. "
            f"Drop the masked rows from every input, or fill them with {name}.filled(value)."
        )
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} must be an array or a data frame, but it is a dict. Pass pd.DataFrame({name})."
        )
    try:
        is_kept = isinstance(value, jax.Array) and not _sharding.is_pinned_to_cpu(value)
        array = cast("Array", value) if is_kept else np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"the rows of {name} differ in length. Give every row the same columns."
        ) from error

    if array.dtype.names:
        raise TypeError(f"{name} is a structured array. Pass pd.DataFrame({name}).")
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(
            f"{name} holds complex numbers. Pass {name}.real, or the real and imaginary parts "
            "as separate columns."
        )
    if array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be an array, a list, a data frame or a series, "
            f"but it is a {type(value).__name__}."
        )
    # NumPy converts a whole list to strings if one item is a string, so inspect the originals.
    items = np.asarray(value, dtype=object) if array.dtype.kind in "US" else np.asarray(array)
    for index, item in np.ndenumerate(items):
        if isinstance(item, np.timedelta64) or not isinstance(item, Real | Decimal | np.bool_):
            raise TypeError(
                f"{name} holds {item!r} at {_format_index(index, None)}, which is not a number. "
                "Convert text and dates to numbers, and drop the rows with missing values."
                + f" {frames.LABEL_REMEDY}"
                * (name == "y" and isinstance(item, str))
            )
    return items.astype(np.float64)


def _validate_finite(
    floats: Array, original: Array, name: str, names: Sequence[str] | None
) -> None:
    values = _sharding.view_as_numpy(floats)
    if isinstance(values, jax.Array):
        row = int(_find_nonfinite_row_on_device(values))
    else:
        row = _find_nonfinite_row(values)
    if row == len(values):
        return
    (converted,), (passed,) = _sharding.gather_rows((values, original), slice(row, row + 1))
    column = tuple(np.argwhere(~np.isfinite(np.atleast_1d(converted)))[0][: values.ndim - 1])
    value, location = float(np.asarray(passed)[column]), _format_index((row, *column), names)
    if np.isfinite(value):
        raise ValueError(
            f"{name} is {value:g} at {location}, too large for {values.dtype}. Rescale it."
        )
    remedy = "Drop such rows from every input, or fill them in."
    if names is not None and np.isnan(value):
        remedy += " Before taking x and y from a table, call its dropna() or drop_nulls()."
    kind = "NaN or missing" if np.isnan(value) else "infinite"
    raise ValueError(f"{name} is {kind} at {location}. {remedy}")


def _find_nonfinite_row(values: np.ndarray) -> int:
    """Return the first row with a NaN or an infinity, or the row count. Memory is bounded."""
    # One sum propagates any such value. BLAS sums fastest, but its threads would keep spinning.
    is_large = values.size > MIN_VALUES_PER_TASK
    with np.errstate(all="ignore"), limit_blas_threads() if is_large else nullcontext():
        total = np.vdot(flat := values.ravel("K"), flat) if values.flags.forc else values.sum()
    if not np.isfinite(total):
        block_rows = max(1, 2**20 // values[0].size)
        for start in range(0, len(values), block_rows):
            if len(indices := np.argwhere(~np.isfinite(values[start : start + block_rows]))):
                return start + int(indices[0, 0])
    return len(values)


@jax.jit
def _find_nonfinite_row_on_device(values: jax.Array) -> jax.Array:
    is_finite = jnp.isfinite(values).reshape(len(values), -1).all(axis=1)
    return jnp.where(is_finite, len(values), jnp.arange(len(values))).min()


def _format_index(
    index: Sequence[int | np.integer] | np.ndarray, names: Sequence[str] | None
) -> str:
    row, *rest = map(int, index)
    if names is not None:
        return f"row {row}, column {names[rest[0] if rest else 0]!r}"
    return f"row {row}, column {', '.join(map(str, rest))}" if rest else f"row {row}"


def expand_positive(value: object, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Accept one number, one for each row, or one for each prediction."""
    if np.ndim(cast("np.ndarray", value)) == 0:
        return np.full(shape, validate_positive(value, name))
    values = np.asarray(validate_array(value, name).values, float)
    if values.shape not in (shape, shape[:1]) or values.min() <= 0:
        raise ValueError(
            f"{name} must be above 0, with one value or one for each of x's {shape[0]:,} rows, "
            f"but it has shape {values.shape} and a minimum of {values.min():g}."
        )
    return np.broadcast_to(values.T, shape[::-1]).T
