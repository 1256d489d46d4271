"""numba's decorators, which import it at the first call: that takes a third of a second."""

import os
import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SHORTCUT_TESTED = "0.68."
"""The shortcut uses numba's private names, so other releases go the long way."""

_lock = threading.RLock()


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A hot loop, which releases Python's lock."""
    return _Deferred(function, nogil=True, cache=True)


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A hot loop that allocates nothing.

    Without numba's runtime, arrays reach helpers uncounted, which triples a parser's speed.
    """
    return _Deferred(function, nogil=True, cache=True, error_model="numpy", _nrt=False)


def inlined(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A helper of hot loops."""
    return _Deferred(function, inline="always")


def helper(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A helper of kernels that LLVM inlines, which compiles far sooner than numba's inlining."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _Deferred(function, forceinline=True, error_model="numpy", _nrt=False, **unwrapped)


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """An LLVM instruction that numba has no spelling for."""
    import numba.extending

    return numba.extending.intrinsic(define)


class _Deferred:
    def __init__(self, function: Callable[..., Any], **options: bool | str) -> None:
        update_wrapper(self, function)
        self._function = function
        self._options = options
        self._dispatcher: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._dispatcher or self._load())(*arguments, **named)

    def _load(self) -> Callable[..., Any]:
        with _lock:
            if self._dispatcher is None:
                self._load_callees()
                self._dispatcher = _dispatcher(self._function, self._options)
            return self._dispatcher

    def _load_callees(self) -> None:
        """numba finds them among the globals or in their modules, and knows only its own kind."""
        own, used = self._function.__globals__, self._function.__code__.co_names
        modules = [vars(own[name]) for name in used if isinstance(own.get(name), ModuleType)]
        for namespace in (own, *modules):
            for name in used:
                if isinstance(callee := namespace.get(name), _Deferred):
                    namespace[name] = callee._load()


def _dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """numba caches beside the source or in the home folder, and fails if it can do neither."""
    import numba

    try:
        made = numba.njit(**options)(function)
    except RuntimeError:
        folder = _private_folder()
        numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = folder or ""  # type: ignore[attr-defined]
        options["cache"] = bool(folder)
        made = numba.njit(**options)(function)
    if options.get("cache") and numba.__version__.startswith(_SHORTCUT_TESTED):
        _load_without_compiler(made, needs_runtime=options.get("_nrt", True))
    dispatcher: Callable[..., Any] = made
    return dispatcher


def _load_without_compiler(dispatcher: Any, *, needs_runtime: bool) -> None:
    """numba imports its compiler and all its plug-ins even for code that it finds in its cache.

    That takes half a second. On a miss, compiling imports them as usual.
    """
    from numba.core.runtime.nrt import rtsys

    cache = getattr(dispatcher, "_cache", None)
    if cache is None:  # under NUMBA_DISABLE_JIT it is a plain function
        return

    def load(signature: Any, context: Any) -> Any:
        if needs_runtime:
            rtsys.initialize(context)
        with cache._guard_against_spurious_io_errors():
            return cache._load_overload(signature, context)

    cache.load_overload = load
    dispatcher._compilation_chain_init_hook = lambda: None


def _private_folder() -> str | None:
    """The cache holds code, so nobody else may be able to write there."""
    with suppress(OSError):
        folder = os.path.join(tempfile.gettempdir(), f"dprep-numba-{os.getuid()}")
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77:
            return folder
    return None
