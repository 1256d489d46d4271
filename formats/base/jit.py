"""numba's decorators, which import it only when they must: that takes half a second.

numba renews a cached function only when its own file changes, though the helpers and constants that
it uses are compiled into it too. So each is cached under a name that holds a digest of all those.
"""

import inspect
import linecache
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, update_wrapper
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from dprep.formats.base import saved

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_lock = threading.RLock()
_BARE: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A hot loop, which releases the GIL."""
    return _Deferred(function, _cached)


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A hot loop that allocates nothing, and takes and returns only arrays, numbers and tuples.

    Without numba's runtime, arrays have no reference counts, which triples a parser's speed. And
    once it is compiled, it runs without numba.
    """
    return _Kernel(function, partial(_jitted, **_BARE))


def inlined(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A helper of hot loops."""
    return _Deferred(function, partial(_jitted, inline="always"))


def helper(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A helper of kernels that LLVM inlines, which compiles far sooner than numba's inlining."""
    return _Deferred(function, partial(_jitted, forceinline=True, **_BARE))


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """An LLVM instruction that numba has no spelling for."""
    return _Deferred(define, _intrinsic)


class _Deferred:
    """Stands in for a numba function until it is needed."""

    def __init__(self, function: Any, decorate: Callable[[FunctionType], Any]) -> None:
        update_wrapper(self, function)
        self._function, self._decorate = function, decorate
        self._decorated: Any = None
        _source(function.__code__.co_filename)  # read now, as an upgrade may replace it mid-job

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._decorated or self.for_numba())(*arguments, **named)

    def for_numba(self) -> Any:
        with _lock:
            self._decorated = self._decorated or self._decorate(self._function)
            return self._decorated


class _Kernel(_Deferred):
    _native: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._native or self._load())(*arguments, **named)

    def _load(self) -> Any:
        from dprep.formats.base.native import NativeFunction

        if os.environ.get("NUMBA_DISABLE_JIT"):
            return self._function
        path, digest = Path(self._function.__code__.co_filename), _digest(self._function)
        name, folder = (
            f"{path.stem}.{self._function.__name__}_{digest}",
            path.parent / "__pycache__",
        )

        def to_compile() -> Any:
            _remove_outdated(str(folder), self._function, digest)
            return self.for_numba()

        self._native = NativeFunction(name, folder, to_compile)
        return self._native


def _intrinsic(define: FunctionType) -> Any:
    import numba.extending

    return numba.extending.intrinsic(define)


def _jitted(function: FunctionType, name: str = "", **options: Any) -> Any:
    """numba cannot call a stand-in, so it compiles a copy whose globals are the real things."""
    import numba

    def resolved(namespace: dict[str, Any]) -> dict[str, Any]:
        used = ((name, namespace.get(name)) for name in _names_in(function.__code__))
        return namespace | {name: it.for_numba() for name, it in used if isinstance(it, _Deferred)}

    scope = resolved(function.__globals__)
    for key in _names_in(function.__code__):
        if isinstance(module := scope.get(key), ModuleType) and module.__name__ != "numpy":
            scope[key] = ModuleType(module.__name__)
            vars(scope[key]).update(resolved(vars(module)))
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__qualname__ = name or function.__name__
    return numba.njit(**options)(copy)


def _cached(function: FunctionType) -> Any:
    import numba

    digest = _digest(function)
    name = f"{function.__name__}_{digest}"  # numba names its files after this
    try:
        dispatcher = _jitted(function, name, nogil=True, cache=True)
    except RuntimeError:  # it can write neither beside the source nor in the home folder
        if not (folder := saved.private_folder()):
            return _jitted(function, nogil=True)
        numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = folder  # type: ignore[attr-defined]
        dispatcher = _jitted(function, name, nogil=True, cache=True)
    if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        _remove_outdated(dispatcher.stats.cache_path, function, digest)
    return dispatcher


def _digest(function: FunctionType) -> str:
    """This file and its neighbour count too, since they hold the compiler's options."""
    own = _source(__file__), _source(str(Path(__file__).with_name("native.py")))
    package = function.__module__.split(".")[0]
    return saved.digest(*own, *_compiled_in(function, package, set()))[:16]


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
    outdated = re.compile(rf"{stem}(_(?!{digest})[0-9a-f]{{16}})?-.*\.(nb[ic]|o)")
    with suppress(OSError):
        for name in filter(outdated.fullmatch, os.listdir(folder)):
            Path(folder, name).unlink(missing_ok=True)
