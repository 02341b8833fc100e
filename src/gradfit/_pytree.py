"""Parameter pytrees: which leaves are numbers, their names, and their flat form."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

type TreeStructure = chex.PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
type Params = optax.Params
type UserPytree = Any
"""A result with the structure of the user's own pytree, which their code must be able to index."""


def is_fitted_leaf(leaf: object) -> bool:
    """Return True for numbers, and False for text, functions, booleans and random keys."""
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        is_raw_key = leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)
        return bool(jnp.issubdtype(leaf.dtype, jnp.number)) and not is_raw_key
    return isinstance(leaf, Number) and not isinstance(leaf, bool)


def convert_series_to_arrays[T](params: T) -> T:
    """Replace each leaf that is a data frame or a series with its array."""
    return jax.tree.map(lambda a: a.to_numpy() if hasattr(a, "to_numpy") else a, params)


def drop_fixed_leaves[T](params: T, names: Sequence[str] = ()) -> T:
    """Replace with None each leaf that is not a number, or that has one of these full names."""
    if names:
        params = jax.tree.map_with_path(
            lambda path, leaf: None if format_leaf_name(path) in names else leaf, params
        )
    return jax.tree.map(lambda leaf: leaf if is_fitted_leaf(leaf) else None, params)


def match_structure(params: Params, template: Params, name: str) -> Params:
    """Require the structure and shapes of `template`. A list is accepted in place of an array."""
    structure = jax.tree.structure(template)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError:
        subtrees = []
    leaves = [jnp.asarray(part) if isinstance(part, list | tuple) else part for part in subtrees]
    expected_shapes = [np.shape(leaf) for leaf in jax.tree.leaves(template)]
    if not all(map(is_fitted_leaf, leaves)) or list(map(np.shape, leaves)) != expected_shapes:
        raise ValueError(
            f"{name} must have the shapes {jax.tree.map(np.shape, template)}, "
            f"but it has {jax.tree.map(np.shape, params)}."
        )
    return structure.unflatten(leaves)


def convert_params(params: Params, dtype: DTypeLike, name: str) -> Params:
    """Copy a pytree, with every fitted leaf validated and converted to a NumPy array of `dtype`."""

    def convert_leaf(path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        if not is_fitted_leaf(leaf):
            return leaf
        if np.iscomplexobj(leaf):
            raise TypeError(
                f"{name}{keystr(path)} is complex. Use its real and imaginary parts as two leaves."
            )
        with np.errstate(over="ignore"):
            values = np.array(leaf, dtype)
        if not np.isfinite(values).all():
            index = np.argwhere(~np.isfinite(values))[0]
            location = f" at index {index.tolist()}" if values.ndim else ""
            raise ValueError(
                f"{name}{keystr(path)} is {values[tuple(index)]}{location}. "
                "Parameters must be finite numbers."
            )
        return values

    converted = jax.tree.map_with_path(convert_leaf, params)
    if not any(leaf.size for leaf in jax.tree.leaves(converted) if is_fitted_leaf(leaf)):
        raise ValueError(
            f"{name} holds no numbers, so there is nothing to fit. "
            'Pass a pytree of numbers, such as {"a": 1.0, "b": 0.0}.'
        )
    return converted


def format_leaf_name(path: KeyPath) -> str:
    """Return a leaf's name in attribute notation: `slope`, `layers[0].bias`, `params[1]`."""
    name = ""
    for key in path:
        part = keystr((key,), simple=True)
        name += f"[{part}]" if part.isdigit() else f".{part}"
    return name[1:] if name.startswith(".") else f"params{name}"


def list_leaf_keys(path: KeyPath) -> set[str]:
    """Return what selects a leaf in `skip`, `bounds` and `fixed`: its name or a key on its path."""
    return {format_leaf_name(path), *(keystr((key,), simple=True) for key in path)}


def format_element_name(leaf_name: str, index: Sequence[int | str]) -> str:
    """Return the name of one element of a leaf: `slope[2]`, `slope[income]`."""
    return f"{leaf_name}[{', '.join(map(str, index))}]" if index else leaf_name


@dataclass(frozen=True)
class FlatLayout:
    """Converts between a pytree of arrays and one vector. Leading batch axes are preserved."""

    structure: TreeStructure
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def from_pytree(tree: object) -> FlatLayout:
        leaves, structure = jax.tree.flatten(tree)
        return FlatLayout(structure, tuple(np.shape(leaf) for leaf in leaves))

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Each leaf's slice of the vector, by name."""
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        bounds = pairwise(accumulate(self.sizes, initial=0))
        return {
            format_leaf_name(path): slice(*ends)
            for (path, _), ends in zip(paths, bounds, strict=True)
        }

    def flatten(self, tree: object) -> np.ndarray:
        """Concatenate the leaves: with NumPy, or with `jax.numpy` under a JAX transformation."""
        leaves = jax.tree.leaves(tree)
        xp = jnp if any(isinstance(leaf, Tracer) for leaf in leaves) else np
        batch_shape = np.shape(leaves[0])[: np.ndim(leaves[0]) - len(self.shapes[0])]
        parts = zip(leaves, self.sizes, strict=True)
        flat = xp.concatenate([xp.asarray(a).reshape(*batch_shape, size) for a, size in parts], -1)
        return cast("np.ndarray", flat)

    def unflatten(self, vector: np.ndarray | jax.Array) -> Params:
        return self.structure.unflatten(
            vector[..., end - size : end].reshape(vector.shape[:-1] + shape)
            for end, size, shape in zip(
                accumulate(self.sizes), self.sizes, self.shapes, strict=True
            )
        )

    def locate_element(self, index: int) -> tuple[str, tuple[int, ...]]:
        """Return the leaf's name, and the index within that leaf, for an index of the vector."""
        for (name, part), shape in zip(self.slices.items(), self.shapes, strict=True):
            if index < part.stop:
                return name, tuple(map(int, np.unravel_index(index - part.start, shape)))
        raise IndexError(index)


def copy_numpy_leaves[T](tree: T, is_leaf: Callable[[object], bool] | None = None) -> T:
    """Copy the arrays that a user's function could edit in place. A JAX array is immutable."""
    return jax.tree.map(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree, is_leaf=is_leaf
    )
