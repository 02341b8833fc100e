"""Validate `bounds=` and `fixed=`, and apply them to the parameters that they name."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches

import jax
import numpy as np

from gradfit._bounds import Bounds
from gradfit._formatting import format_list, format_number
from gradfit._parameters import ParameterSpec
from gradfit._pytree import format_leaf_name, list_leaf_keys

type BoundPair = tuple[object, object]
type BoundsArgument = Mapping[str, BoundPair] | BoundPair

_BOUNDS_FORMS = 'a dict such as {"K": (0, None)}, or one pair (lower, upper)'


def apply_constraints(
    parameters: ParameterSpec,
    bounds: BoundsArgument | None,
    fixed: Iterable[str],
    is_default_init: bool,
) -> ParameterSpec:
    """Return the parameters without their fixed leaves, and with their bounds.

    A fixed element of a leaf stays in the flat vector, between equal bounds. A default `init` is
    moved into the bounds.
    """
    layout = parameters.layout
    start, box = layout.flatten(parameters.fitted_init), read_bounds(parameters, bounds)
    if is_default_init:
        start = box.project(start)
    elif not box.contains(start):
        index = int(np.argmax(start != box.project(start)))
        raise ValueError(
            f"init has {_describe_violation(parameters, box, start, index)}. Start within the "
            "bounds, or widen them."
        )
    for name in fixed:
        is_named = np.zeros(layout.size, bool)
        for indices in _find_indices(parameters, name, "fixed"):
            is_named[indices] = True
        box = box.fix(is_named, start)
    if (is_fixed := box.lower == box.upper).all():
        raise ValueError(
            "every parameter is fixed, so there is nothing to fit. Free at least one, or evaluate "
            "these values with problem.objective(params)."
        )
    fixed_leaves = [name for name, part in layout.slices.items() if is_fixed[part].all()]
    is_kept = np.repeat([name not in fixed_leaves for name in layout.slices], layout.sizes)
    box = box.select(is_kept)
    return replace(
        parameters,
        init=parameters.unflatten(start),
        fixed_leaves=tuple(fixed_leaves),
        bounds=box if box.is_bounded.any() else None,
    )


def select_feasible(parameters: ParameterSpec, vectors: np.ndarray, subject: str) -> np.ndarray:
    """Convert rows of `parameters.unconstrained` to flat parameters. Raise if one is infeasible."""
    if not parameters.is_constrained:
        return vectors
    everything = parameters.unconstrained
    layout, start = everything.layout, everything.layout.flatten(everything.fitted_init)
    is_kept = np.repeat(
        [name not in parameters.fixed_leaves for name in layout.slices], layout.sizes
    )
    box = Bounds(start.astype(float), start.astype(float))
    box.lower[is_kept], box.upper[is_kept] = parameters.bounds or (-np.inf, np.inf)
    snapped = box.round_inwards(vectors.dtype).snap(vectors)
    for row, index in np.argwhere(np.abs(snapped - vectors) > 1e-6 * np.abs(snapped))[:1]:
        violation = _describe_violation(everything, box, vectors[row], int(index))
        raise ValueError(
            f"row {row} of {subject} has {violation}. Use a problem without that constraint: "
            "problem.replace(bounds=None, fixed=None)."
        )
    return snapped[:, is_kept]


def _describe_violation(
    parameters: ParameterSpec, bounds: Bounds, vector: np.ndarray, index: int
) -> str:
    """Return a phrase such as "K = -1, below its lower bound 0"."""
    value, is_below = vector[index], vector[index] < bounds.lower[index]
    bound = bounds.lower[index] if is_below else bounds.upper[index]
    digits = 6 if format_number(value) != format_number(bound) else 17
    relation = "below its lower bound" if is_below else "above its upper bound"
    if bounds.lower[index] == bounds.upper[index]:
        relation = "although it is fixed at"
    return (
        f"{parameters.get_name(index)} = {format_number(value, digits)}, "
        f"{relation} {format_number(bound, digits)}"
    )


def list_fixed_names(fixed: object) -> tuple[str, ...]:
    if isinstance(fixed, Mapping):
        raise TypeError(
            f"fixed takes names, but it is a dict. Put the values in init, and pass "
            f"fixed={list(fixed)}."
        )
    if fixed is None or isinstance(fixed, str):
        return () if fixed is None else (fixed,)
    if not isinstance(fixed, Iterable):
        raise TypeError(f'fixed must be a list of names, such as ["K"], but it is {fixed!r}.')
    names = list(fixed)
    if any(isinstance(name, bool | np.bool_) for name in names):
        raise TypeError('fixed takes names, such as "K" or "params[1]", and not a mask.')
    return tuple(map(str, names))


def read_bounds(parameters: ParameterSpec, bounds: object) -> Bounds:
    """Intersect the pairs that apply to each parameter."""
    layout = parameters.layout
    box = Bounds.make_infinite(layout.size)
    if isinstance(bounds, Mapping):
        entries = [
            (indices, pair, f"bounds[{name!r}]")
            for name, pair in bounds.items()
            for indices in _find_indices(parameters, name, "bounds")
        ]
    elif bounds is None:
        entries = []
    elif isinstance(bounds, list) and any(isinstance(entry, tuple) for entry in bounds):
        raise TypeError(
            f"bounds must be {_BOUNDS_FORMS}, but it is a list of pairs. Name each pair in a dict "
            "or, if init is an array or a list, pass tuple(zip(*bounds))."
        )
    else:
        indices = np.arange(layout.size)
        is_bare = len(layout.shapes) == 1
        # A dict's leaves are sorted by key, so positions in it would be misread.
        is_positional = is_bare or all(name.startswith("params[") for name in layout.slices)
        if not is_positional and any(
            np.asarray(side).ndim for side in _unpack_pair(bounds, "bounds")
        ):
            raise TypeError(
                "bounds holds sequences, but the parameters have names and no order. Pass a dict, "
                f"such as {{{next(iter(layout.slices))!r}: (0, None)}}."
            )
        entries = [(indices.reshape(layout.shapes[0]) if is_bare else indices, bounds, "bounds")]
    for indices, pair, label in entries:
        lower, upper = _unpack_pair(pair, label)
        lower = _read_side(lower, -np.inf, indices, parameters, f"the lower bound in {label}")
        upper = _read_side(upper, np.inf, indices, parameters, f"the upper bound in {label}")
        box.lower[indices] = np.maximum(box.lower[indices], lower)
        box.upper[indices] = np.minimum(box.upper[indices], upper)
    for index in np.flatnonzero(box.lower > box.upper)[:1]:
        raise ValueError(
            f"the bounds of {parameters.get_name(index)} are crossed: the lower one, "
            f"{format_number(box.lower[index])}, is above the upper one, "
            f"{format_number(box.upper[index])}. Pass (lower, upper)."
        )
    return box


def _unpack_pair(pair: object, label: str) -> BoundPair:
    if isinstance(pair, np.ndarray | jax.Array) and pair.ndim:
        pair = list(pair)
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        expected = _BOUNDS_FORMS if label == "bounds" else "a pair (lower, upper)"
        raise TypeError(f"{label} must be {expected}, with None for no bound, but it is {pair!r}.")
    return pair[0], pair[1]


def _read_side(
    side: object, default: float, indices: np.ndarray, parameters: ParameterSpec, label: str
) -> np.ndarray:
    items, names = np.asarray(side, object), parameters.feature_names or ()
    labels = list(map(str, index)) if hasattr(index := getattr(side, "index", ()), "name") else []
    if labels and sorted(labels) == sorted(names):  # a pandas series, indexed by feature
        items = items[list(map(labels.index, names))]
    try:
        values = np.where(np.equal(items, np.array(None)), default, items).astype(float)
    except TypeError, ValueError:
        raise TypeError(
            f"{label} must be None, a number or an array, but it is {side!r}."
        ) from None
    if np.isnan(values).any() or (values == -default).any():
        raise ValueError(f"{label} is {side!r}, which no number satisfies. Use None for no bound.")
    if values.ndim == 0:
        return values
    if values.ndim != indices.ndim or not all(
        size in (1, full) for size, full in zip(values.shape, indices.shape, strict=True)
    ):
        raise ValueError(
            f"{label} has shape {values.shape}, but its parameters have shape {indices.shape}. "
            "Pass one number, or an array of that shape."
        )
    return values


def _find_indices(parameters: ParameterSpec, name: object, argument: str) -> list[np.ndarray]:
    """Return the flat indices of each leaf that has this name, or else of the one element."""
    layout, text = parameters.layout, str(name)
    indices = np.arange(layout.size)
    leaves = jax.tree.leaves_with_path(layout.unflatten(indices))
    if matches := [np.asarray(leaf) for path, leaf in leaves if text in list_leaf_keys(path)]:
        return matches
    element_names = list(map(parameters.get_name, indices))
    for candidate in (text, f"params[{text}]"):
        if candidate in element_names:
            return [np.array(element_names.index(candidate))]
    leaf_names = [format_leaf_name(path) for path, _ in leaves]
    suggestions = [element for element in element_names if element.endswith(f"[{text}]")]
    suggestions += get_close_matches(text, leaf_names + element_names, 1)
    suggestions += [leaf_name for leaf_name in leaf_names if leaf_name.lower() == text.lower()]
    raise ValueError(
        f"{argument} names {name!r}, which is not a parameter. Those of init are "
        f"{format_list(element_names if len(element_names) <= 12 else leaf_names)}."
        f"{f' Did you mean {suggestions[0]!r}?' if suggestions else ''}"
    )
