"""Conversions between a dict of named leaves and several pytree layouts."""

from collections import namedtuple
from functools import cache

LAYOUTS = ("dict", "tuple", "list", "nested", "namedtuple", "bare")


@cache
def make_namedtuple_type(names):
    return namedtuple("Params", names)


def pack_leaves(layout, leaves):
    """Convert the dict `leaves` to a pytree of `layout`. "bare" takes a single leaf."""
    first, *rest = values = list(leaves.values())
    match layout:
        case "dict":
            return dict(leaves)
        case "tuple":
            return tuple(values)
        case "list":
            return values
        case "nested":
            return {"layer": {"weights": first}, "others": [(leaf,) for leaf in rest]}
        case "namedtuple":
            return make_namedtuple_type(tuple(leaves))(*values)
    return first


def unpack_leaves(layout, names, tree):
    """Invert `pack_leaves`."""
    match layout:
        case "dict":
            tree = [tree[name] for name in names]
        case "nested":
            tree = [tree["layer"]["weights"], *(leaf for (leaf,) in tree["others"])]
        case "bare":
            tree = [tree]
    return dict(zip(names, tree, strict=True))
