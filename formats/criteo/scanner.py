"""The fast path for rows in the usual notation.

It finds the fields of a few lines, then converts them a column at a time, in loops that the
compiler can vectorise. It never rejects a row: it marks an unusual one as unknown, and `rows.py`
parses that in Python.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.base import simd
from dprep.formats.base.jit import kernel
from dprep.formats.base.simd import NOT_PLAIN, WINDOW, Text, Word
from dprep.formats.criteo.columns import FIRST_ID, IGNORED, LABEL
from dprep.formats.criteo.rows import ClickRows, Hashes, Int32s

Int64s = npt.NDArray[np.int64]
RowMask = npt.NDArray[np.bool_]

_LF, _CR, _QUOTE, _MINUS, _POINT, _ZERO, _NINE = b'\n\r"-.09'
_TILE = 64
"""Lines whose text and bounds stay in the first-level cache."""
_INT32_END = 1 << 31


class ScannedLines(NamedTuple):
    ends: Int64s
    """-1, then the position of each line's newline."""
    unknown: RowMask
    padded: RowMask


def scan_lines(
    block: bytes, delimiter: str, slots: tuple[int, ...], least_fields: int
) -> tuple[ClickRows, ScannedLines]:
    """One row for each line. Those that are marked unknown hold nothing of use."""
    text = np.frombuffer(block, np.uint8)
    rows = ClickRows.allocate(count := _count_lines(text))
    lines = ScannedLines(np.full(count + 1, -1), *np.zeros((2, count), np.bool_))
    bounds = np.empty((_TILE, len(slots) + WINDOW + 1), np.int32)
    column = np.empty(_TILE, np.uint64), np.empty(_TILE, np.int64), np.empty(_TILE, np.int64)
    layout = ord(delimiter), np.array(slots, np.int32), least_fields
    _scan(text, *layout, rows.numbers, rows.ids, *lines, bounds, *column)
    return rows, lines


@kernel
def scan_ids(text: Text, offsets: Int32s, ids: Hashes, unknown: RowMask) -> None:
    """Parse a column of Arrow strings, and mark the rows that are not plain ids."""
    for row in range(len(ids)):
        word = simd.word_at(text, offsets[row])
        ids[row] = value = simd.hexadecimal(word, offsets[row + 1] - offsets[row])
        unknown[row] |= value == NOT_PLAIN


@kernel
def _count_lines(text: Text) -> int:
    count = 0
    for at in range(0, len(text), WINDOW):
        count += simd.count_bits(simd.places_of(_LF, text, at))
    return count


@kernel
def _scan(
    text: Text,
    delimiter: int,
    slots: Int32s,
    least_fields: int,
    numbers: Int32s,
    ids: Hashes,
    ends: Int64s,
    unknown: RowMask,
    padded: RowMask,
    bounds: Int32s,
    heads: npt.NDArray[np.uint64],
    widths: Int64s,
    values: Int64s,
) -> None:
    for first in range(0, len(numbers), _TILE):
        count = min(_TILE, len(numbers) - first)
        for line in range(count):
            row, own = first + line, bounds[line]
            ends[row + 1], fields = _split(text, ends[row] + 1, delimiter, len(slots), own)
            if fields != len(slots):
                padded[row] = least_fields <= fields < len(slots) and (
                    slots[fields - 1] >= FIRST_ID and _ends_in_whole_id(text, own, fields)
                )
                unknown[row] = not padded[row]
            unknown[row] |= ends[row + 1] - ends[row] <= fields + 1  # perhaps only delimiters
        for column, slot in enumerate(slots):
            if slot == IGNORED:
                continue
            for line in range(count):
                start = bounds[line, Word(column)] + 1
                heads[line] = simd.word_at(text, start)
                widths[line] = bounds[line, Word(column + 1)] - start
            marks = unknown[first:]
            if slot >= FIRST_ID:
                if not _plain_ids(heads, widths, ids[slot - FIRST_ID][first : first + count]):
                    _other_ids(text, bounds[:count, column:], ids[slot - FIRST_ID][first:], marks)
                continue
            for line in range(count):
                values[line] = simd.decimal(heads[line], widths[line])
            for line in range(count):
                value = values[line]
                if value == NOT_PLAIN or (slot == LABEL and (value > 1 or not widths[line])):
                    start, end = bounds[line, column] + 1, bounds[line, column + 1]
                    value, known = _other_number(text, start, end, slot)
                    marks[line] |= not known
                numbers[Word(first + line), Word(slot)] = value


@kernel
def _split(text: Text, at: int, delimiter: int, columns: int, bounds: Int32s) -> tuple[int, int]:
    """Field n of the line lies between bounds n and n + 1. Returns its newline and its fields."""
    bounds[0], fields = at - 1, 1
    while True:
        newlines, places = simd.places_of(_LF, text, at), simd.places_of(delimiter, text, at)
        places &= ~newlines & (newlines - Word(1))  # those before the first newline
        while places:
            bounds[Word(fields)] = at + simd.trailing_zeros(places)
            places &= places - Word(1)
            fields += 1
        fields = min(fields, columns + 1)
        if newlines:
            break
        at += WINDOW
    newline = at + simd.trailing_zeros(newlines)
    end = newline - (newline > 0 and text[newline - 1] == _CR)
    for field in range(fields, columns + 1):  # any that are absent become empty
        bounds[field] = end + field - fields
    return newline, fields


@kernel
def _ends_in_whole_id(text: Text, bounds: Int32s, fields: int) -> bool:
    return bool(bounds[fields] - bounds[fields - 1] == 9 and text[bounds[fields] - 1] != _QUOTE)


@kernel
def _plain_ids(heads: npt.NDArray[np.uint64], widths: Int64s, ids: Hashes) -> bool:
    all_bits = 0
    for line in range(len(ids)):
        ids[line] = value = simd.hexadecimal(heads[line], widths[line])
        all_bits |= value
    return all_bits != NOT_PLAIN


@kernel
def _other_ids(text: Text, bounds: Int32s, ids: Hashes, unknown: RowMask) -> None:
    for line in range(len(bounds)):
        start, end = _unquoted(text, bounds[line, 0] + 1, bounds[line, 1])
        ids[line] = value = simd.hexadecimal(simd.word_at(text, start), end - start)
        unknown[line] |= value == NOT_PLAIN


@kernel
def _other_number(text: Text, start: int, end: int, slot: int) -> tuple[int, bool]:
    """Such as `-3`, `260.0` or `"1234567890"`, and whether it is known."""
    start, end = _unquoted(text, start, end)
    negative = end - start > 1 and text[start] == _MINUS
    start += negative
    if end - start > 2 and text[end - 2] == _POINT and text[end - 1] == _ZERO:
        end -= 2
    value = 0
    for at in range(start, end):
        if not _ZERO <= text[at] <= _NINE or value > _INT32_END:
            return 0, False
        value = 10 * value + text[at] - _ZERO
    value = -value if negative else value
    if slot == LABEL:
        return value, start < end and 0 <= value <= 1
    return value, -_INT32_END <= value < _INT32_END


@kernel
def _unquoted(text: Text, start: int, end: int) -> tuple[int, int]:
    quoted = end - start >= 2 and text[start] == _QUOTE and text[end - 1] == _QUOTE
    return start + quoted, end - quoted
