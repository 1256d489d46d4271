"""The vector instructions that Criteo's loops use. LLVM turns them into whichever the CPU has.

Each imports numba for itself, since its body runs only when a kernel is compiled.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from dprep.formats.base.jit import instruction

LANES = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_ZEROS = int.from_bytes(b"0" * 8)

SET_BITS = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.int32
).ravel()
"""For each byte, eight numbers that start with the places of its set bits."""


def _vector(bits: int, lanes: int = LANES) -> Any:
    return ir.VectorType(ir.IntType(bits), lanes)


def _element(call: tuple[Any, ...], argument: int, kind: Any, at: Any = None) -> Any:
    """The address of an array's element `at`, or else of the one that the next argument gives."""
    context, builder, signature, arguments = call
    array = context.make_array(signature.args[argument])(context, builder, arguments[argument])
    address = builder.gep(array.data, [arguments[argument + 1] if at is None else at])
    return builder.bitcast(address, kind.as_pointer())


@instruction
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start to bring an element into the cache."""
    from numba import types

    def generate(*call: Any) -> Any:
        builder, address = call[1], _element(call, 0, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])  # read, keep, data

    return types.void(array, types.uint64), generate


@instruction
def add_eight(typing: Any, source: Any, start: Any, added: Any, target: Any, at: Any) -> Any:
    """`target[at:][:8] = source[start:][:8] + added`, for int32."""
    from numba import types

    def generate(*call: Any) -> Any:
        (_, builder, _, arguments), ints = call, _vector(32)
        first = builder.insert_element(ints(None), arguments[2], _INT32(0))
        loaded = builder.load(_element(call, 0, ints), align=4, typ=ints)
        total = builder.add(loaded, builder.shuffle_vector(first, first, ints(None)))
        builder.store(total, _element(call, 3, ints), align=4)

    return types.void(source, types.int64, types.int32, target, types.int64), generate


@instruction
def read_eight(
    typing: Any, base: Any, text: Any, bounds: Any, first: Any, values: Any, at: Any
) -> Any:
    """Store the numbers between nine neighbouring `bounds` in `values`, an empty field as 0.

    It returns a bit for each field that is not up to 8 digits of the constant `base`, 10 or 16.
    The text must go on for 8 bytes after each field's start.
    """
    from numba import types

    if not isinstance(base, types.IntegerLiteral):
        return None

    def generate(*call: Any) -> Any:
        (_, builder, _, arguments), ints = call, _vector(32)

        def load(argument: int, index: Any, offset: int, kind: Any) -> Any:
            address = _element(call, argument, kind, builder.add(index, _INT64(offset)))
            return builder.load(address, align=1, typ=kind)

        words = _vector(64)(None)
        for lane in range(LANES):
            before = builder.sext(load(2, arguments[3], lane, _INT32), _INT64)
            words = builder.insert_element(words, load(1, before, 1, _INT64), _INT32(lane))
        spans = builder.sub(load(2, arguments[3], 1, ints), load(2, arguments[3], 0, ints))
        numbers, odd = _numbers(builder, words, builder.sub(spans, ints(1)), base.literal_value)
        builder.store(numbers, _element(call, 4, ints), align=4)
        return builder.zext(builder.bitcast(odd, ir.IntType(LANES)), _INT64)

    return types.uint64(base, text, bounds, types.int64, values, types.int64), generate


def _numbers(builder: Any, words: Any, widths: Any, base: int) -> tuple[Any, Any]:
    """Shift out the bytes past each width, then join the digits in pairs, three times."""

    def below(values: Any, limit: int) -> Any:
        return builder.icmp_unsigned("<", values, values.type(limit))

    # A shift by 64 bits or more is undefined, so it is made in two halves.
    unused = builder.and_(builder.sub(widths.type(8), widths), widths.type(15))
    half = builder.zext(builder.mul(unused, widths.type(4)), words.type)
    kept = builder.shl(builder.shl(builder.xor(words, words.type(_ZEROS)), half), half)
    digits = builder.bitcast(kept, _vector(8, 8 * LANES))
    valid = below(digits, 10)
    if base == 16:
        letters = builder.sub(builder.or_(digits, digits.type(0x20)), digits.type(ord("A") ^ 0x30))
        digits = builder.select(valid, digits, builder.add(letters, digits.type(10)))
        valid = builder.or_(valid, below(letters, 6))
    all_valid = builder.bitcast(builder.sext(valid, digits.type), words.type)
    plain = builder.and_(builder.icmp_signed("==", all_valid, words.type(-1)), below(widths, 9))
    for bits, weight in ((8, base), (8, base**2), (16, base**4)):
        pairs = builder.bitcast(digits, _vector(2 * bits, digits.type.count // 2))
        scaled = builder.mul(builder.and_(pairs, pairs.type((1 << bits) - 1)), pairs.type(weight))
        digits = builder.add(scaled, builder.lshr(pairs, pairs.type(bits)))
        if weight == base:  # two digits fit a byte, which halves the work that is left
            digits = builder.trunc(digits, _vector(8, digits.type.count))
    return digits, builder.not_(plain)
