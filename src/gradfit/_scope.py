"""The scope of one public call, and the results that are cached until it returns."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import cast
from weakref import WeakKeyDictionary

import jax

type _Cache = WeakKeyDictionary[object, dict[Hashable, object]]

_cache: ContextVar[_Cache | None] = ContextVar("gradfit_call_cache", default=None)


def open_call_scope[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function. A nested public call shares the outermost call's cache.

    It also suspends the caller's `jax.set_mesh`, whose explicit axes conflict with automatic ones,
    and any ban on rank promotion, which gradfit's own arithmetic uses.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        cache = _cache.get()
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        token = _cache.set(WeakKeyDictionary() if cache is None else cache)
        try:
            mesh = jax.set_mesh(None) if has_mesh else nullcontext()
            with mesh, jax.numpy_rank_promotion("allow"):
                return function(*args, **kwargs)
        finally:
            _cache.reset(token)

    return call


def cache_during_call[K, *Ts, T](function: Callable[[K, *Ts], T]) -> Callable[[K, *Ts], T]:
    """Cache a result that is as large as the data, and so must not be retained by a `Fit`.

    It is dropped when the public call returns, or earlier with the function's first argument.
    """

    @wraps(function)
    def call(owner: K, *args: *Ts) -> T:
        if (cache := _cache.get()) is None:
            return function(owner, *args)
        results = cache.setdefault(owner, {})
        if (function, args) not in results:
            results[function, args] = function(owner, *args)
        return cast("T", results[function, args])

    return call
