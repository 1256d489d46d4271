"""The fast path for rows as they are usually spelt. It reads eight bytes at a time.

It never rejects a row. One that it does not know is listed for `rows.py` to judge.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import njit, types

from dprep.formats.criteo.columns import FIRST_ID, IGNORED, LABEL
from dprep.formats.criteo.kernels import instruction, kernel
from dprep.formats.criteo.rows import Hashes, Int32s

Text = npt.NDArray[np.uint8]
Word = np.uint64

_LF, _CR, _QUOTE, _MINUS, _POINT, _ZERO, _NINE, _A, _F = b'\n\r"-.09af'
_ONES = Word(0x0101010101010101)
_HIGH_BITS, _LOW_NIBBLES, _LOWER_CASE = (Word(byte) * _ONES for byte in (0x80, 0x0F, 0x20))
_EVEN_BYTES, _EVEN_PAIRS, _LOW_HALF = map(Word, (0x00FF00FF00FF00FF, 0xFFFF0000FFFF, 0xFFFFFFFF))


@kernel
def count_lines(text: Text) -> int:
    count = 0
    for at in range(len(text)):
        count += text[at] == _LF
    return count


@kernel
def scan_lines(
    text: Text,
    delimiter: int,
    slots: Int32s,
    least_fields: int,
    numbers: Int32s,
    ids: Hashes,
    unknown: npt.NDArray[np.int64],
) -> tuple[int, int]:
    """Parse whole lines into one row each, and list the row, start and end of the others.

    Returns how many it listed, and how many rows lacked their last fields.
    """
    at = listed = padded = 0
    for row in range(len(numbers)):
        start = at
        fields = width = 0
        while True:
            slot = slots[Word(fields)]
            fields += 1
            quoted = text[Word(at)] == _QUOTE
            if quoted:
                at += 1
            known = True
            if slot >= FIRST_ID:
                value, width = _hexadecimal(text, at)
                ids[Word(slot - FIRST_ID), Word(row)] = value
            else:
                value, width = _decimal(text, at)
                known = -(1 << 31) <= value < 1 << 31
                if slot == LABEL:
                    known = width > 0 and 0 <= value <= 1
                if slot != IGNORED:
                    numbers[Word(row), Word(slot)] = value
            at += width
            if quoted:
                if text[at] == _QUOTE:
                    at += 1
                else:
                    known = False
            if not known or text[Word(at)] != delimiter or fields == len(slots):
                break
            at += 1
        at += text[at] == _CR
        known = known and text[at] == _LF
        if known and fields < len(slots):
            known = fields >= least_fields and slot >= FIRST_ID and width == 8
            padded += known
            for slot in slots[fields:]:
                if slot >= FIRST_ID:
                    ids[slot - FIRST_ID, row] = 0
        if not known:
            while text[at] != _LF:
                at += 1
            unknown[listed, 0], unknown[listed, 1], unknown[listed, 2] = row, start, at
            listed += 1
        at += 1
    return listed, padded


@kernel
def scan_ids(
    text: Text, offsets: npt.NDArray[np.int64], ids: Hashes, unknown: npt.NDArray[np.bool_]
) -> None:
    """Parse a column of Arrow strings, and mark the rows that are not plain ids."""
    for row in range(len(ids)):
        length = offsets[row + 1] - offsets[row]
        ids[row], width = _hexadecimal(text, offsets[row]) if length else (0, 0)
        unknown[row] |= width != length


@njit(inline="always")
def _hexadecimal(text: Text, at: int) -> tuple[int, int]:
    """The value and the width of up to 8 digits."""
    word = _word_at(text, at)
    letters = _between(word | _LOWER_CASE, _A, _F)
    others = _HIGH_BITS & ~(letters | _between(word, _ZERO, _NINE))
    digits = (word & _LOW_NIBBLES) + (letters >> Word(7)) * Word(9)
    # Whole ids are the rule. A branch lets the next field start before this one is measured.
    if not others:
        return _combine(digits, 8, 16), 8
    width = _trailing_zeros(others) >> 3
    return _combine(digits, width, 16), width


@njit(inline="always")
def _decimal(text: Text, start: int) -> tuple[int, int]:
    """The value and the width of a number such as `-3` or `260.0`."""
    at = start
    negative = text[Word(at)] == _MINUS and _ZERO <= text[at + 1] <= _NINE
    if negative:
        at += 1
    word = _word_at(text, at)
    width = _trailing_zeros(_HIGH_BITS & ~_between(word, _ZERO, _NINE)) >> 3
    value = _combine(word & _LOW_NIBBLES, width, 10)
    at += width
    if width == 8:
        while _ZERO <= text[at] <= _NINE and value < 1 << 32:
            value = 10 * value + text[at] - _ZERO
            at += 1
    if text[Word(at)] == _POINT and width and text[at + 1] == _ZERO:
        at += 2
    return -value if negative else value, at - start


@njit(inline="always")
def _between(word: Word, low: int, high: int) -> Word:
    """The high bit of each byte that is from `low` to `high`."""
    seven_bits = word & ~_HIGH_BITS
    not_below = seven_bits + Word(0x80 - low) * _ONES
    above = seven_bits + Word(0x7F - high) * _ONES
    return not_below & ~above & ~word & _HIGH_BITS


@njit(inline="always")
def _combine(digits: Word, width: int, base: int) -> Any:
    """The number whose digits are the first `width` bytes, joined in pairs three times."""
    half_shift = Word(32 - 4 * width)  # one shift by 64 would be undefined
    digits = digits << half_shift << half_shift
    digits = (digits * Word(base) + (digits >> Word(8))) & _EVEN_BYTES
    digits = (digits * Word(base**2) + (digits >> Word(16))) & _EVEN_PAIRS
    return np.int64((digits * Word(base**4) + (digits >> Word(32))) & _LOW_HALF)


@njit(inline="always")
def _word_at(text: Text, at: int) -> Word:
    """Eight bytes, the first lowest. Those past the end are 0."""
    if at + 8 <= len(text):
        word: Word = _load(text, at)
        return word
    word = Word(0)
    for place in range(len(text) - at):
        word |= Word(text[at + place]) << Word(8 * place)
    return word


@instruction
def _load(typing: Any, text: Any, at: Any) -> Any:
    """Eight bytes, aligned or not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        word = context.get_value_type(types.uint64)
        address = builder.bitcast(builder.gep(array.data, [arguments[1]]), word.as_pointer())
        return builder.load(address, align=1, typ=word)

    return types.uint64(text, types.int64), generate


@instruction
def _trailing_zeros(typing: Any, word: Any) -> Any:
    """64 for a word of 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), generate
