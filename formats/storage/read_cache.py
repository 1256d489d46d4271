"""Asking an object store once, for work that only reads what is finished."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

Question = TypeVar("Question", bound=Callable[..., Any])

_caches: ContextVar[dict[object, Any] | None] = ContextVar("caches", default=None)


@contextmanager
def cached_reads() -> Iterator[None]:
    """Within it, this thread may be given an earlier answer, and its small reads fetch ahead."""
    before = _caches.set({})
    try:
        yield
    finally:
        _caches.reset(before)


def is_recalling() -> bool:
    return _caches.get() is not None


def recalled(answers: int) -> Callable[[Question], Question]:
    """While `cached_reads`, keep a function's last answers."""

    def decorate(ask: Question) -> Question:
        @wraps(ask)
        def answer(*question: Any) -> Any:
            if (caches := _caches.get()) is None:
                return ask(*question)
            if ask not in caches:
                caches[ask] = lru_cache(answers)(ask)
            return caches[ask](*question)

        return cast(Question, answer)

    return decorate
