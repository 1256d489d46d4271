"""The fast path for rows in the usual notation.

It lists the delimiters of a few lines, converts their fields eight at a time, and then moves each
column to its place. It never rejects a row: it marks an unusual one as unknown, and `rows.py`
parses that in Python.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.base import simd
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import NOT_PLAIN, WINDOW, Text, Word
from dprep.formats.criteo.columns import FIRST_ID, IGNORED, LABEL, SLOTS
from dprep.formats.criteo.rows import ClickRows, Hashes, Int32s
from dprep.formats.criteo.vectors import LANES, SET_BITS, add_eight, read_eight

Int64s = npt.NDArray[np.int64]
Words = npt.NDArray[np.uint64]
RowMask = npt.NDArray[np.bool_]

_LF, _CR, _QUOTE, _MINUS, _POINT, _ZERO, _ONE, _NINE = b'\n\r"-.019'
_TILE = 32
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
    most = _TILE + WINDOW
    bounds = np.empty((_TILE + most) * (len(slots) + 1) + 2 * WINDOW, np.int32)  # with their copies
    values = np.empty((most, 2, len(slots)), np.uint32)
    starts, odd = np.empty(most + 1, np.int64), np.empty(most, np.uint64)
    layout = ord(delimiter), *_layout(slots), least_fields
    _scan(text, *layout, rows.numbers, rows.ids, *lines, bounds, starts, odd, values)
    return rows, lines


@cache
def _layout(slots: tuple[int, ...]) -> tuple[Int64s, Int64s]:
    """The slots, and groups of eight columns: the first, whether it reads ids, and which count."""
    groups = []
    for of_ids, kind in enumerate([range(FIRST_ID), range(FIRST_ID, SLOTS)]):
        first = -LANES
        for column, slot in enumerate(slots):
            if slot in kind and column >= first + LANES:
                first = min(column, len(slots) - LANES)  # the last may redo some columns
                wanted = sum((slots[first + lane] in kind) << lane for lane in range(LANES))
                groups.append((first, of_ids, wanted))
    return np.array(slots), np.array(groups)


@kernel
def find_below_minus_one(text: Text, delimiter: int, places: Int64s) -> tuple[int, int]:
    """Count the lines, and the minus signs that do not start a plain -1. List those that fit."""
    lines = signs = 0
    for at in range(0, len(text), WINDOW):
        lines += simd.count_bits(simd.places_of(_LF, text, at))
        found = simd.places_of(_MINUS, text, at)
        if found:
            found &= ~(simd.places_of(_ONE, text, at + 1) & simd.places_of(delimiter, text, at + 2))
        while found:
            places[min(signs, len(places) - 1)] = at + simd.trailing_zeros(found)
            found &= found - Word(1)
            signs += 1
    return lines, signs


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
    slots: Int64s,
    groups: Int64s,
    least_fields: int,
    numbers: Int32s,
    ids: Hashes,
    ends: Int64s,
    unknown: RowMask,
    padded: RowMask,
    bounds: Int32s,
    starts: Int64s,
    odd: Words,
    values: Hashes,
) -> None:
    """Field n of a tile's line lies between `bounds[starts[line] + n]` and the next bound."""
    columns, first = len(slots), 0
    while first < len(numbers):
        count = _list_bounds(text, ends[first] + 1, delimiter, _TILE * columns, bounds, starts)
        with_room = 0
        for line in range(count):
            row, at = first + line, starts[line]
            fields = starts[line + 1] - at
            newline = ends[row + 1] = bounds[Word(at + fields)]
            unknown[row] = newline - ends[row] <= fields + 1  # perhaps only delimiters
            with_cr = newline > 0 and text[Word(newline - 1)] == _CR
            if fields != columns or with_cr:
                # A copy leaves out the CR, and has empty fields for those that are absent.
                copy = starts[line] = len(bounds) - (line + 1) * (columns + 1)
                for field in range(columns + 1):
                    absent = newline - with_cr + field - fields
                    bounds[Word(copy + field)] = bounds[at + field] if field < fields else absent
            if fields != columns:
                padded[row] = least_fields <= fields < columns and (
                    slots[fields - 1] >= FIRST_ID
                    and _ends_in_whole_id(text, bounds, starts[line] + fields)
                )
                unknown[row] |= not padded[row]
            with_room += newline + columns + LANES < len(text)
        for group in groups:
            for line in range(with_room, count):  # the last, whose words would pass the end
                odd[line] = group[2]
            _convert(text, group, bounds, starts[:with_room], odd, values)
            _convert_odd(text, slots, group, bounds, starts[:count], odd, values, unknown[first:])
        for column, slot in enumerate(slots):
            if slot >= FIRST_ID:
                own = ids[slot - FIRST_ID][first:]
                for line in range(count):
                    own[line] = values[line, 1, Word(column)]
            elif slot != IGNORED:
                for line in range(count):
                    numbers[Word(first + line), Word(slot)] = values[line, 0, Word(column)]
            for line in range(count if slot == LABEL else 0):
                at = starts[line] + column
                empty = bounds[Word(at + 1)] - bounds[Word(at)] == 1
                unknown[Word(first + line)] |= empty | (values[line, 0, Word(column)] > 1)
        first += count


@helper
def _list_bounds(
    text: Text, at: int, delimiter: int, enough: int, bounds: Int32s, newlines: Int64s
) -> int:
    """The delimiters and newlines of a tile's lines, and which are newlines. Returns the lines."""
    bounds[0], newlines[0], listed, lines = at - 1, 0, 1, 0
    while lines < _TILE and at < len(text) and (listed <= enough or not lines):
        listed = min(listed, enough)  # a line with this many fields is bad, whatever their number
        ends = simd.places_of(_LF, text, at)
        places = ends | simd.places_of(delimiter, text, at)
        while True:  # its first round needs no branch, and seldom has a second
            before = places & ~ends & (ends - Word(1))
            newlines[Word(lines + 1)] = listed + simd.count_bits(before)
            lines += ends != 0
            if not (ends := ends & (ends - Word(1))):
                break
        for shift in range(0, WINDOW, 8):
            byte = places >> Word(shift) & Word(0xFF)
            add_eight(SET_BITS, LANES * np.int64(byte), at + shift, bounds, listed)
            listed += simd.count_bits(byte)
        at += WINDOW
    return lines


@kernel
def _ends_in_whole_id(text: Text, bounds: Int32s, last: int) -> bool:
    return bool(bounds[last] - bounds[last - 1] == 9 and text[bounds[last] - 1] != _QUOTE)


@kernel
def _convert(
    text: Text, group: Int64s, bounds: Int32s, starts: Int64s, odd: Words, values: Hashes
) -> None:
    """Read a group of columns, and give each line a bit for each field that is not plain."""
    first, of_ids, wanted, columns = group[0], group[1], Word(group[2]), values.shape[2]
    for line in range(len(starts) if of_ids else 0):
        place = (2 * line + 1) * columns + first
        odd[line] = wanted & read_eight(16, text, bounds, starts[line] + first, values, place)
    for line in range(0 if of_ids else len(starts)):
        place = 2 * line * columns + first
        odd[line] = wanted & read_eight(10, text, bounds, starts[line] + first, values, place)


@helper
def _convert_odd(
    text: Text,
    slots: Int64s,
    group: Int64s,
    bounds: Int32s,
    starts: Int64s,
    odd: Words,
    values: Hashes,
    unknown: RowMask,
) -> None:
    for line in range(len(starts)):
        while odd[line]:
            column = group[0] + simd.trailing_zeros(odd[line])
            at = starts[line] + column
            start, end = _unquoted(text, bounds[at] + 1, bounds[at + 1])
            if group[1]:
                value = simd.hexadecimal(simd.word_at(text, start), end - start)
                known = value != NOT_PLAIN
            else:
                value, known = _other_number(text, start, end, slots[column])
            values[line, group[1], column] = value
            unknown[line] |= not known
            odd[line] &= odd[line] - Word(1)


@helper
def _other_number(text: Text, start: int, end: int, slot: int) -> tuple[int, bool]:
    """Such as `-3`, `260.0` or `1234567890`, and whether it is known."""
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


@helper
def _unquoted(text: Text, start: int, end: int) -> tuple[int, int]:
    quoted = end - start >= 2 and text[start] == _QUOTE and text[end - 1] == _QUOTE
    return start + quoted, end - quoted
