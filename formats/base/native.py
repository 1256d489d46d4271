"""Calling a kernel's saved machine code without numba, which takes half a second to start.

numba compiles a kernel once for each kind of arguments. LLVM then loads the code, and ctypes calls
it by numba's calling convention: arrays and tuples are passed field by field.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import msgspec
import numpy as np

from dprep.formats.base import saved

_SCALARS: dict[type, Any] = {bool: ctypes.c_bool, int: ctypes.c_int64, float: ctypes.c_double}
_ARRAY_FIELDS = 5
_RESULT_BYTES = 64


class NativeFunction:
    def __init__(self, name: str, folder: Path, dispatcher: Callable[[], Any]) -> None:
        """`name` must change with the source. `dispatcher` is called only to compile."""
        self._name, self._folder, self._dispatcher = name, folder, dispatcher
        self._variants: dict[object, _Variant] = {}

    def __call__(self, *arguments: Any) -> Any:
        fields: list[Any] = []
        kinds = _flatten(arguments, fields)
        if not (variant := self._variants.get(kinds)):
            checked = os.environ.get("NUMBA_BOUNDSCHECK", "")
            name = f"{self._name}-{saved.digest(repr(kinds), *_processor(), checked)}.o"
            code = saved.load_or_make(name, lambda: self._compile(kinds), self._folder)
            variant = self._variants.setdefault(kinds, _Variant(code, kinds))
        return variant(fields)

    def _compile(self, kinds: Any) -> bytes:
        from numba import types
        from numba.np.numpy_support import as_dtype

        saved.announce()
        dispatcher, signature = self._dispatcher(), tuple(_numba_type(kinds))
        dispatcher.compile(signature)
        module = llvm.parse_assembly(dispatcher.inspect_llvm(signature))
        for name in (function.name for function in module.functions if function.is_declaration):
            if not (name.startswith("llvm.") or hasattr(ctypes.CDLL(None), name)):
                raise TypeError(f"{self._name} calls {name}, which only `@compiled` code may do")
        described = dispatcher.overloads[signature].fndesc
        result = described.restype
        values: Any = (
            result if isinstance(result, types.BaseTuple) else [result][: result != types.none]
        )
        layout = "".join(as_dtype(value).char for value in values)
        code = _machine().emit_object(module)
        return msgspec.msgpack.encode([described.mangled_name, layout, code])


class _Variant:
    def __init__(self, compiled: memoryview, kinds: object) -> None:
        symbol, layout, code = msgspec.msgpack.decode(compiled)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        result, exception = ctypes.c_void_p, ctypes.c_void_p
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, result, exception, *_c_types(kinds))
        self._function = prototype(self._engine.get_function_address(symbol))
        self._unpack, self._symbol = struct.Struct(layout).unpack_from, symbol

    def __call__(self, fields: list[Any]) -> Any:
        result = (ctypes.c_char * _RESULT_BYTES)()
        if self._function(result, result, *fields) not in (0, -2):  # it returned a value, or None
            raise IndexError(f"{self._symbol} failed a check")
        values = self._unpack(result)
        return values if len(values) > 1 else values[0] if values else None


def _flatten(value: Any, fields: list[Any]) -> Any:
    """Add a value's fields, and return its kind."""
    if isinstance(value, np.ndarray):
        fields += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        return np.ndarray, value.dtype.str, value.ndim, "C" if value.flags.c_contiguous else "A"
    if isinstance(value, tuple):
        return type(value), *[_flatten(item, fields) for item in value]
    fields.append(value.item() if isinstance(value, np.generic) else value)
    return (type(value),)


def _c_types(kind: Any) -> list[Any]:
    outer, *inner = kind
    if outer is np.ndarray:
        return [ctypes.c_int64] * (_ARRAY_FIELDS + 2 * inner[1])
    if issubclass(outer, tuple):
        return [field for item in inner for field in _c_types(item)]
    return [_SCALARS.get(outer) or np.ctypeslib.as_ctypes_type(outer)]


def _numba_type(kind: Any) -> Any:
    from numba import from_dtype, types

    outer, *inner = kind
    if outer is np.ndarray:
        return types.Array(from_dtype(np.dtype(inner[0])), *inner[1:])
    if issubclass(outer, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, inner)), outer)
    return from_dtype(np.dtype(outer))


@cache
def _processor() -> tuple[str, str, str]:
    """This one, unless numba's variables name another."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME")
    own_features = "" if name else llvm.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", own_features)
    return llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = _processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)
