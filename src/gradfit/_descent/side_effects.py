"""Find out whether tracing an optimiser would change what it does.

A trace runs Python once. A velocity in `self.v`, a counter or a NumPy random draw would be frozen
at that value, and `p -= step` would rebind a name where NumPy edits the array. Trying would already
corrupt that state, so the user's bytecode is read instead. Any doubt means running it uncompiled.
"""

import dis
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

import jax
import numpy as np

LIBRARIES = {
    "chex",
    "gradfit",
    "jax",
    "jaxlib",
    "numpy",
    "optax",
    "scipy",
    *sys.stdlib_module_names,
}
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR"}
_STATEFUL_NAMES = {"next", "print", "setattr"}
_EDITING_NAMES = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "clear", "update"),
    *("setdefault", "add", "fill", "copyto", "put"),
}
_IMMUTABLE = (Number, str, bytes, np.generic, np.dtype, jax.Array, type, range, type(None))


class SideEffects(NamedTuple):
    keeps_state: bool = False
    """Whether it may remember anything outside its state argument. It cannot then be run again."""
    edits_in_place: bool = False
    needs_jax_arrays: bool = False
    """Whether it uses `.at`, which NumPy arrays lack."""
    has_user_code: bool = False
    library_functions: frozenset[str] = frozenset()
    """The outermost name of each library function that it is built from, such as "lookahead"."""


class _CodeEffects(NamedTuple):
    names: frozenset[str]
    stores: bool
    edits: bool


def inspect_optimizer(optimizer: object) -> SideEffects:
    """Follow its closures, attributes and globals, through any library wrappers."""
    seen, effects, library_functions = dict[int, object](), list[_CodeEffects](), set[str]()
    pending, has_mutable, has_generator = deque([(optimizer, False)]), False, False
    while pending:
        value, is_users = pending.popleft()
        if isinstance(value, _IMMUTABLE) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            is_users = not _is_library(value.__globals__.get("__name__", ""))
            if is_users:
                effects.append(_read_code(value.__code__))
            else:
                library_functions.add(value.__qualname__.partition(".")[0])
        elif is_users:
            has_mutable |= isinstance(value, list | dict | set | deque | np.ndarray)
            owner = getattr(value, "__self__", None)  # as of a bound `append` or `__next__`
            has_generator |= isinstance(value, Iterator) or _is_random_source(value)
            has_generator |= isinstance(owner, Iterator | list | dict | set | deque)
        is_users = is_users or not _is_library(type(value).__module__)
        if isinstance(value, partial) and isinstance(value.func, FunctionType | MethodType):
            is_users = not _is_library(value.func.__module__)  # its arguments are then the user's
        pending.extend((child, is_users) for child in _list_children(value, is_users))
    edits = any(effect.edits for effect in effects)
    may_edit = edits or any(effect.names & _EDITING_NAMES for effect in effects)
    return SideEffects(
        keeps_state=has_generator or (may_edit and has_mutable) or any(e.stores for e in effects),
        edits_in_place=edits or any(e.names & {"fill", "copyto", "put"} for e in effects),
        needs_jax_arrays=any("at" in effect.names for effect in effects),
        has_user_code=bool(effects),
        library_functions=frozenset(library_functions),
    )


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES


def _is_foreign(value: object, caller: FunctionType) -> bool:
    """Return whether it is code of another installed package, which is not followed."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if not isinstance(value, ModuleType | FunctionType) or not name or _is_library(name):
        return False
    is_installed = "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")
    return is_installed and name.partition(".")[0] != caller.__module__.partition(".")[0]


def _is_random_source(value: object) -> bool:
    """Return whether it is a random generator, one of its methods, or such a module, not JAX's."""
    owner = getattr(value, "__self__", value)
    module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
    return module in ("random", "_random", "secrets", "time") or module.startswith("numpy.random")


def _list_children(value: object, is_users: bool) -> list[object]:
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, FunctionType):
        children = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is not bound yet
                children.append(cell.cell_contents)
        if is_users:
            names = _read_code(value.__code__).names
            children += [value.__globals__[name] for name in names & value.__globals__.keys()]
            children = [child for child in children if not _is_foreign(child, value)]
            modules = [child for child in children if isinstance(child, ModuleType)]
            children += [  # such as np.random, or a function in a module of the user's
                vars(module)[name] for module in modules for name in names & vars(module).keys()
            ]
            children += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return children
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, Mapping):
        return list(value.values())
    children = list(value) if isinstance(value, list | tuple) else []
    for cls in type(value).__mro__:
        if not _is_library(cls.__module__):
            methods = {
                name: v for name, v in vars(cls).items() if name == "__call__" or name[:2] != "__"
            }
            children += [
                getattr(v, "__func__", None) or getattr(v, "fget", v) for v in methods.values()
            ]
    is_optimizer = not _is_library(type(value).__module__) or hasattr(value, "update")
    return children + (list(getattr(value, "__dict__", {}).values()) if is_optimizer else [])


@lru_cache(maxsize=256)
def _read_code(code: CodeType) -> _CodeEffects:
    nested = [_read_code(c) for c in code.co_consts if isinstance(c, CodeType)]
    names, stores, edits = set(code.co_names), False, ("out",) in code.co_consts
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        stores |= name in _STORES or (
            name == "STORE_DEREF" and instruction.argval in code.co_freevars
        )
        is_augmented = name == "BINARY_OP" and instruction.argrepr.endswith("=")
        edits |= is_augmented or name in ("STORE_SUBSCR", "STORE_SLICE")
    return _CodeEffects(
        frozenset(names.union(*(effect.names for effect in nested))),
        stores or not names.isdisjoint(_STATEFUL_NAMES) or any(e.stores for e in nested),
        edits or any(e.edits for e in nested),
    )


def get_repeatable[T](optimizer: T | None) -> T | None:
    """Return None for an optimiser that a trial or a probe would find in another state."""
    return None if optimizer is None or inspect_optimizer(optimizer).keeps_state else optimizer
