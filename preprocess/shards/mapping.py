"""The user's own function for `--map`, and a checksum of what it does."""

import inspect
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.corpus.keys import kind_of
from dprep.formats.errors import InputError, UsageError, excerpt, list_choices

Record = dict[str, Any]
Function = Callable[[Record], Record | None]

_MAX_SOURCE = 16 * MIB
_CONSTANTS = str, bytes, int, float, type(None), re.Pattern, tuple, frozenset, set
_loaded: dict[str, Function] = {}
_loading = threading.Lock()


class RecordFunction(Struct, frozen=True):
    name: str
    checksum: str
    path: str = ""
    source: bytes = b""
    """It travels with the task, so that every worker runs the code that the checksum is of."""

    @classmethod
    def of(cls, given: str | Function) -> "RecordFunction":
        if callable(given):
            described = "\0".join(_described(given, []))
            own = cls(getattr(given, "__name__", "map"), storage.checksum_of(described.encode()))
            _loaded[own.checksum] = given
            return own
        file, _, name = given.rpartition(":")
        if not (file and name.isidentifier()):
            raise UsageError(f"--map {excerpt(given)}: expected FILE.py:FUNCTION")
        size = storage.file_size(path := storage.absolute(file))
        if size is None or size > _MAX_SOURCE or storage.is_url(path):
            raise InputError(
                f"--map: {path} is not a local file of up to 16 MiB", "Check the path."
            )
        source = storage.read(path)
        same_anywhere = source.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        own = cls(name, storage.checksum_of(name.encode(), b":", same_anywhere), path, source)
        own._function()
        return own

    @property
    def travels(self) -> bool:
        """A callable exists only in the caller's process."""
        return bool(self.path)

    def call(self, record: Record) -> Record | None:
        function = _loaded.get(self.checksum) or self._function()
        try:
            result = function(record)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.name} raised {self._explained(error)}") from error
        if not (result is None or isinstance(result, dict)):
            raise InputError(
                f"{self.name} returned {kind_of(result)}",
                "Return the record, or None to leave it out.",
            )
        return result

    def _function(self) -> Function:
        with _loading:
            if self.checksum not in _loaded:
                names = self._run_file()
                if not callable(function := names.get(self.name)):
                    own = (name for name, it in names.items() if isinstance(it, FunctionType))
                    raise InputError(
                        f"--map: {self.path} has no function {self.name}",
                        f"It has: {list_choices(self.name, own)}",
                    )
                _loaded[self.checksum] = function
        return _loaded[self.checksum]

    def _run_file(self) -> dict[str, Any]:
        module = sys.modules[f"_map_{self.checksum}"] = ModuleType(f"_map_{self.checksum}")
        module.__file__ = self.path
        if (folder := os.path.dirname(self.path)) not in sys.path:
            sys.path.append(folder)
        try:
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise InputError(f"--map: {self.path} raised {self._explained(error)}") from error
        return vars(module)

    def _explained(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == self.path] or frames
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return f"{type(error).__name__}{place}: {error}"


def _described(value: Any, seen: list[object]) -> Iterator[str]:
    """A callable's code, its arguments, and the constants and functions beside it that it uses.

    Lists and dicts outside it are left out, since they often collect its results.
    """
    parts: list[Any]
    if isinstance(value, FunctionType):
        if value in seen:
            return
        seen.append(value)
        yield from _code(value.__code__)
        names = [name for code in _nested(value.__code__) for name in code.co_names]
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        with suppress(ValueError):  # a cell that is not filled yet
            used += [cell.cell_contents for cell in value.__closure__ or ()]
        own = [it for it in used if getattr(it, "__module__", None) == value.__module__]
        constants = [it for it in used if isinstance(it, _CONSTANTS)]
        parts = [value.__defaults__, value.__kwdefaults__, *filter(callable, own), *constants]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, set | frozenset):
        parts = sorted(map(repr, value))
    elif isinstance(value, _CONSTANTS):
        yield repr(value.pattern if isinstance(value, re.Pattern) else value)
        return
    else:
        kind = value if isinstance(value, type) else type(value)
        yield getattr(value, "__qualname__", kind.__qualname__)
        members = [*vars(kind).values(), *getattr(value, "__dict__", {}).values()]
        parts = [it for it in members if isinstance(it, (FunctionType, *_CONSTANTS))]
    for part in parts:
        yield from _described(part, seen)


def _code(code: CodeType) -> Iterator[str]:
    """Its source, or in a session without files its bytecode. Lambdas may share their line."""
    with suppress(OSError, TypeError):
        if code.co_name != "<lambda>":
            yield inspect.getsource(code)
            return
    for each in _nested(code):
        constants = (it for it in each.co_consts if not isinstance(it, CodeType))
        yield from (each.co_code.hex(), *each.co_names, *_described(list(constants), []))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()
