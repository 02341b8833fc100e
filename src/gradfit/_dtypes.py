"""Choose the floating-point type of a computation."""

import os
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)


def enable_float64() -> None:
    """Enable JAX's float64, unless the environment sets `JAX_ENABLE_X64`."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)


def get_widest_float() -> np.dtype:
    """Return float64, or float32 where JAX's float64 is disabled."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def promote_dtypes(first: np.dtype, second: np.dtype) -> np.dtype:
    """Return the wider of two types, but none wider than JAX allows."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.promote_types(first, second)))


def get_epsilon(dtype: DTypeLike | None = None) -> float:
    """Return the machine epsilon of `dtype`, by default that of the widest float."""
    return _get_epsilon(get_widest_float() if dtype is None else dtype)


@cache
def _get_epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def get_matmul_precision() -> str | None:
    """Return the precision that stops a GPU from rounding float32 products to TF32.

    A CPU never rounds them, and "highest" there selects kernels that are several times slower.
    """
    return None if backends().keys() == {"cpu"} else "highest"


def select_float_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Return float32 if all of `dtypes` are float32 or narrower, and else the widest float.

    Booleans are exact in every type, so they are ignored.
    """
    numeric = [np.dtype(dtype) for dtype in dtypes if dtype != np.bool_]
    if numeric and all(jnp.issubdtype(t, jnp.floating) and t.itemsize <= 4 for t in numeric):
        return np.dtype(np.float32)
    return get_widest_float()


def get_input_epsilon(dtype: DTypeLike) -> float:
    """Return the relative rounding error of data that were passed as `dtype`."""
    stored = get_epsilon(select_float_dtype(dtype))
    return max(stored, get_epsilon(dtype)) if jnp.issubdtype(dtype, jnp.floating) else stored


def convert_to_jax(value: jax.typing.ArrayLike) -> jax.Array:
    """As `jnp.asarray`, which refuses a big-endian array."""
    if isinstance(value, np.ndarray):
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
    return jnp.asarray(value)


def move_to_device[T](tree: T, dtype: DTypeLike) -> T:
    """Convert every leaf to a JAX array of `dtype`."""

    def convert_leaf(leaf: np.ndarray | jax.Array) -> jax.Array:
        leaf = leaf if leaf.dtype == dtype else leaf.astype(dtype)
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)

    return jax.tree.map(convert_leaf, tree)


def get_comparison_tolerance() -> float:
    """Return the relative difference to allow between two ways of computing the same numbers.

    Two thirds of the digits must agree: far more than a different formula gives by chance, and
    few enough for any order of summation.
    """
    return get_epsilon() ** (2 / 3)


def is_close(first: ArrayLike, second: ArrayLike, scale: ArrayLike | None = None) -> bool:
    """Return whether both are finite and agree relative to `scale`, by default their largest."""
    first, second = np.asarray(first), np.asarray(second)
    if scale is None:
        scale = np.max(np.maximum(abs(first), abs(second)), initial=0)
    with np.errstate(invalid="ignore"):
        errors = abs(first - second)
    return bool(
        np.all((errors <= get_comparison_tolerance() * np.asarray(scale)) & np.isfinite(errors))
    )
