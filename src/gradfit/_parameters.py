"""The parameters of a problem: their initial values, constraints, flat layout and names."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._bounds import Bounds
from gradfit._formatting import format_list, format_number
from gradfit._pytree import (
    FlatLayout,
    Params,
    convert_params,
    drop_fixed_leaves,
    format_element_name,
    format_leaf_name,
    is_fitted_leaf,
    match_structure,
)


@dataclass(frozen=True, eq=False)
class ParameterSpec:
    """Converts between the user's pytree and the flat vector of the numbers that are fitted."""

    init: Params
    feature_axis_count: int | None = None
    """For `models.linear`, the number of axes of `slope` that index features. Otherwise None."""
    feature_names: tuple[str, ...] | None = None
    target_names: tuple[str, ...] | None = None
    fixed_leaves: tuple[str, ...] = ()
    """The names of the numeric leaves that stay at `init`. They are not in the flat vector."""
    bounds: Bounds | None = None
    """On the flat vector, in float64. None if it has none."""

    @cached_property
    def fitted_init(self) -> Params:
        """`init` without its fixed leaves."""
        return drop_fixed_leaves(self.init, self.fixed_leaves)

    @cached_property
    def layout(self) -> FlatLayout:
        return FlatLayout.from_pytree(self.fitted_init)

    def select_fitted(self, params: Params, name: str = "params") -> Params:
        """Require the structure of `init`, and drop the fixed leaves."""
        numbers = match_structure(drop_fixed_leaves(params), drop_fixed_leaves(self.init), name)
        return drop_fixed_leaves(numbers, self.fixed_leaves)

    def restore_fixed(self, fitted: Params, fill_value: float | None = None) -> Params:
        """Invert `select_fitted`. A fixed number takes the array type and dtype of the others.

        With `fill_value`, it is replaced by that.
        """
        leaves, structure = jax.tree.flatten(self.init)
        replacements = jax.tree.leaves(fitted)
        like, remaining = replacements[0], iter(replacements)
        xp = jnp if isinstance(like, jax.Array) else np
        batch_shape = like.shape[: like.ndim - len(self.layout.shapes[0])]

        def restore_leaf(leaf: np.ndarray, is_fitted: bool) -> object:
            if is_fitted or not is_fitted_leaf(leaf):
                return next(remaining) if is_fitted else leaf
            values = leaf if fill_value is None else fill_value
            return xp.asarray(np.full(batch_shape + leaf.shape, values, like.dtype))

        return structure.unflatten(map(restore_leaf, leaves, self._is_fitted, strict=True))

    @cached_property
    def _is_fitted(self) -> list[bool]:
        """For each leaf of `init`."""
        subtrees = jax.tree.structure(self.init).flatten_up_to(self.fitted_init)
        return [subtree is not None for subtree in subtrees]

    @cached_property
    def unconstrained(self) -> ParameterSpec:
        """The same parameters, with every number in the flat vector and without bounds."""
        return replace(self, fixed_leaves=(), bounds=None) if self.is_constrained else self

    @property
    def is_constrained(self) -> bool:
        return bool(self.fixed_leaves) or self.bounds is not None

    def convert_init(self, dtype: np.dtype) -> ParameterSpec:
        """Return the parameters with `init` rounded to `dtype`, and still within the bounds."""
        converted = replace(self, init=convert_params(self.init, dtype, "init"))
        if self.bounds is None:
            return converted
        start = converted.layout.flatten(converted.fitted_init)
        start = self.bounds.round_inwards(dtype).project(start)
        return replace(self, init=converted.unflatten(start))

    def unflatten(self, vector: np.ndarray) -> Params:
        """Return the user's pytree, fixed leaves included, as views of `vector`."""
        return self.restore_fixed(self.layout.unflatten(vector))

    def unflatten_to_device(self, vector: np.ndarray) -> Params:
        """Return the user's pytree, with a copy of `vector` in JAX arrays."""
        return self.restore_fixed(jax.device_put(self.layout.unflatten(vector.copy())))

    def get_name(self, index: int | np.integer) -> str:
        """Return the name of one element of the flat vector, with the user's column names."""
        leaf_name, element = self.layout.locate_element(int(index))
        if self.feature_axis_count is None:
            return format_element_name(leaf_name, element)
        split = self.feature_axis_count if leaf_name == "slope" else 0
        feature, target = element[:split], element[split:]
        if leaf_name == "slope" and self.feature_names:
            feature = (self.feature_names[feature[0] if feature else 0],)
        if target and self.target_names:
            target = (self.target_names[target[0]],)
        return format_element_name(leaf_name, (*feature, *target))

    def find_bounds_reached(self, vector: np.ndarray) -> dict[int, str]:
        """Return "lower" or "upper" by index, for each parameter at a bound. None is fixed."""
        if self.bounds is None:
            return {}
        bounds = self.bounds.round_inwards(vector.dtype)
        indices = np.flatnonzero(bounds.find_touched(vector) & (bounds.lower < bounds.upper))
        return {int(k): "lower" if vector[k] <= bounds.lower[k] else "upper" for k in indices}

    def describe_fixed(self) -> list[str]:
        """Return "hill = 1" for each fixed number, and the name of each larger fixed leaf."""
        phrases = [
            f"{name} = {format_number(leaf.item())}" if leaf.size == 1 else name
            for path, leaf in jax.tree.leaves_with_path(self.init)
            if (name := format_leaf_name(path)) in self.fixed_leaves
        ]
        lower, upper = self.bounds or Bounds.make_infinite(0)
        indices = np.flatnonzero(lower == upper)
        return phrases + [f"{self.get_name(k)} = {format_number(lower[k])}" for k in indices]

    def list_names(self, is_selected: np.ndarray) -> list[str]:
        return list(map(self.get_name, np.flatnonzero(is_selected)))

    def format_direction(self, direction: np.ndarray, max_names: int = 4) -> str:
        """Name the parameters that make up 90% of a direction's squared norm."""
        order = np.argsort(-np.abs(direction))
        count = 1 + np.searchsorted(np.cumsum(direction[order] ** 2), 0.9 * direction @ direction)
        return format_list([self.get_name(index) for index in order[:count]], max_names)

    def __getstate__(self) -> dict[str, object]:
        # Some libraries' tree structures cannot be pickled, although their pytrees can.
        return {name: getattr(self, name) for name in self.__dataclass_fields__}
