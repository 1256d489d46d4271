"""Instructions that numba has no spelling for. LLVM picks whichever vector ones the CPU has.

A place in an array is an index, aligned or not. NUMBA_BOUNDSCHECK=1 checks these accesses too.
"""

from collections.abc import Callable
from typing import Any

from dprep.formats.base.jit import instruction

WINDOW = 64
"""The bytes in a vector."""


@instruction
def load_word(typing: Any, array: Any, at: Any) -> Any:
    """Eight bytes, the first lowest."""
    return _defined("uint64", [array, "int64"], lambda code, _, at: code.load(0, at, 64))


@instruction
def within(typing: Any, array: Any, at: Any, low: Any, high: Any) -> Any:
    """A bit for each of the next 64 bytes that is from `low` to `high`."""

    def emit(code: _Code, _: Any, at: Any, low: Any, high: Any) -> Any:
        builder, window = code.builder, code.load(0, at, 8, WINDOW)
        above = builder.sub(window, code.repeated(low))
        inside = builder.icmp_unsigned("<=", above, code.repeated(builder.sub(high, low)))
        return builder.bitcast(inside, code.ir.IntType(WINDOW))

    return _defined("uint64", [array, "int64", "uint8", "uint8"], emit)


@instruction
def store_word(typing: Any, array: Any, at: Any, word: Any) -> Any:
    return _defined("void", [array, "int64", "uint64"], lambda code, _, *to: code.store(0, *to, 8))


@instruction
def copy_window(typing: Any, source: Any, start: Any, target: Any, at: Any) -> Any:
    """64 bytes."""

    def emit(code: _Code, _: Any, start: Any, __: Any, at: Any) -> None:
        code.store(2, at, code.load(0, start, 8, WINDOW), WINDOW)

    return _defined("void", [source, "int64", target, "int64"], emit)


@instruction
def lowest_of_64(typing: Any, array: Any, at: Any) -> Any:
    """Of 32-bit numbers."""

    def emit(code: _Code, _: Any, at: Any) -> Any:
        numbers, number = code.load(0, at, 32, 64), code.ir.IntType(32)
        return code.call("llvm.vector.reduce.umin.v64i32", number, numbers)

    return _defined("uint32", [array, "int64"], emit)


@instruction
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start to bring this item into the CPU's cache, without waiting for it."""

    def emit(code: _Code, _: Any, at: Any) -> None:
        for_reading, keep_near, is_data = map(code.ir.IntType(32), (0, 3, 1))
        address = code.address(0, at, code.ir.IntType(8), 1)
        code.call("llvm.prefetch.p0", code.ir.VoidType(), address, for_reading, keep_near, is_data)

    return _defined("void", [array, "int64"], emit)


@instruction
def trailing_zeros(typing: Any, word: Any) -> Any:
    return _defined("int64", ["uint64"], lambda code, word: code.builder.cttz(word, code.false))


@instruction
def leading_zeros(typing: Any, word: Any) -> Any:
    return _defined("int64", ["uint64"], lambda code, word: code.builder.ctlz(word, code.false))


@instruction
def count_bits(typing: Any, word: Any) -> Any:
    return _defined("int64", ["uint64"], lambda code, word: code.builder.ctpop(word))


def _defined(result: str, arguments: list[Any], emit: Callable[..., Any]) -> Any:
    """What numba wants of an intrinsic. Types are numba's own, or their names."""
    from numba import types

    kinds = [getattr(types, kind) if isinstance(kind, str) else kind for kind in arguments]
    return getattr(types, result)(*kinds), lambda *call: emit(_Code(*call), *call[-1])


class _Code:
    """The place where an instruction is emitted. Arrays go by their number among its arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        from llvmlite import ir
        from numba.core import cgutils

        self.ir, self.builder, self.false = ir, builder, ir.IntType(1)(0)
        self._context, self._cgutils = context, cgutils
        self._arguments = list(zip(signature.args, arguments, strict=True))

    def address(self, number: int, at: Any, kind: Any, size: int) -> Any:
        array_type, value = self._arguments[number]
        array = self._context.make_array(array_type)(self._context, self.builder, value)
        if self._context.enable_boundscheck:
            last = self.builder.add(at, at.type((8 * size - 1) // array_type.dtype.bitwidth))
            for index in at, last:
                self._cgutils.do_boundscheck(self._context, self.builder, index, array.nitems)
        return self.builder.bitcast(self.builder.gep(array.data, [at]), kind.as_pointer())

    def load(self, number: int, at: Any, bits: int, count: int = 1) -> Any:
        kind = self.ir.IntType(bits)
        kind = self.ir.VectorType(kind, count) if count > 1 else kind
        address = self.address(number, at, kind, bits * count // 8)
        return self.builder.load(address, align=1, typ=kind)

    def store(self, number: int, at: Any, value: Any, size: int) -> None:
        self.builder.store(value, self.address(number, at, value.type, size), align=1)

    def repeated(self, byte: Any) -> Any:
        vector, lane = self.ir.VectorType(byte.type, WINDOW), self.ir.IntType(32)
        first = self.builder.insert_element(vector(None), byte, lane(0))
        return self.builder.shuffle_vector(first, first, self.ir.VectorType(lane, WINDOW)(None))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = self.ir.FunctionType(result, [argument.type for argument in arguments])
        function = self._cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)
