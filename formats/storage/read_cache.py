"""Caching an object store's responses, for work that only reads finished outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_caches: ContextVar[dict[object, Any] | None] = ContextVar("caches", default=None)


@contextmanager
def cached_reads() -> Iterator[None]:
    """Within it, this thread may get cached responses, and its small reads fetch whole pages."""
    before = _caches.set({})
    try:
        yield
    finally:
        _caches.reset(before)


def is_caching() -> bool:
    return _caches.get() is not None


def cacheable(size: int) -> Callable[[Function], Function]:
    """`lru_cache(size)`, but only within `cached_reads`."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            if (caches := _caches.get()) is None:
                return function(*arguments)
            if function not in caches:
                caches[function] = lru_cache(size)(function)
            return caches[function](*arguments)

        return cast(Function, call)

    return decorate
