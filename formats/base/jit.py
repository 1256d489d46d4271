"""numba's decorators, which import it only at the first call: that takes a third of a second.

numba renews a cached function only when its own file changes, though the helpers and constants that
it uses are compiled into it too. So each is cached under a name that holds a digest of all those.
"""

import hashlib
import inspect
import linecache
import os
import re
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, update_wrapper
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_lock = threading.RLock()


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A hot loop, which releases the GIL."""
    return _Deferred(function, nogil=True, cache=True)


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A hot loop that allocates nothing.

    Without numba's runtime, arrays have no reference counts, which triples a parser's speed.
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
    """Stands in for a numba function until its first call."""

    def __init__(self, function: Any, **options: bool | str) -> None:
        update_wrapper(self, function)
        self._function = function
        self._options = options
        self._dispatcher: Callable[..., Any] | None = None
        _source(function.__code__.co_filename)  # read now, as an upgrade may replace it mid-job

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._dispatcher or self._load())(*arguments, **named)

    def _load(self) -> Callable[..., Any]:
        with _lock:
            if self._dispatcher is None:
                # numba cannot call a stand-in, so each callee is replaced where it looks for them.
                for namespace, name in _globals_used(self._function):
                    if isinstance(callee := namespace[name], _Deferred):
                        namespace[name] = callee._load()
                self._dispatcher = _dispatcher(self._function, self._options)
            return self._dispatcher


def _dispatcher(function: FunctionType, options: dict[str, Any]) -> Any:
    import numba

    if not options.get("cache") or numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return numba.njit(**options)(function)
    # This file counts too, since it holds the compiler's options.
    parts = [_source(__file__), *_compiled_in(function, function.__module__.split(".")[0], set())]
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"  # numba names its files after this
    try:
        dispatcher = numba.njit(**options)(function)
    except RuntimeError:  # it can write neither beside the source nor in the home folder
        if not (folder := _private_folder()):
            del options["cache"]
            return numba.njit(**options)(function)
        numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = folder  # type: ignore[attr-defined]
        dispatcher = numba.njit(**options)(function)
    _remove_outdated(dispatcher.stats.cache_path, function, digest)
    return dispatcher


def _compiled_in(value: Any, package: str, seen: set[FunctionType]) -> Iterator[str]:
    """A constant as text, or the source of a function of `package` and of all that it uses."""
    if isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {value.tobytes().hex()}"
    elif isinstance(value, tuple):
        for item in value:
            yield from _compiled_in(item, package, seen)
    elif isinstance(value, int | float | str | bytes | type | np.generic | np.dtype):
        yield repr(value)
    elif isinstance(function := inspect.unwrap(value), FunctionType) and function not in seen:
        seen.add(function)
        if function.__module__.split(".")[0] == package:
            yield function.__name__ + _source(function.__code__.co_filename)
            used = [namespace[name] for namespace, name in _globals_used(function)]
            yield from _compiled_in((function.__defaults__, *used), package, seen)


def _globals_used(function: FunctionType) -> list[tuple[dict[str, Any], str]]:
    """Where to find each global that a function names, in its own module or as `module.name`."""
    own, names = function.__globals__, _names_in(function.__code__)
    modules = [vars(own[name]) for name in names if isinstance(own.get(name), ModuleType)]
    return [(found, name) for found in (own, *modules) for name in names if name in found]


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


@cache
def _source(path: str) -> str:
    return "".join(linecache.getlines(path))


def _remove_outdated(folder: str, function: FunctionType, digest: str) -> None:
    """Files under another digest, or none. A process that still wants one compiles it again."""
    stem = re.escape(f"{Path(function.__code__.co_filename).stem}.{function.__name__}")
    outdated = re.compile(rf"{stem}(_(?!{digest})[0-9a-f]{{16}})?-.*\.nb[ic]")
    with suppress(OSError):
        for name in filter(outdated.fullmatch, os.listdir(folder)):
            Path(folder, name).unlink(missing_ok=True)


def _private_folder() -> str | None:
    """The cache holds code, so nobody else may be able to write there."""
    with suppress(OSError):
        folder = os.path.join(tempfile.gettempdir(), f"dprep-numba-{os.getuid()}")
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77:
            return folder
    return None
