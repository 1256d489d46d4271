"""The fast path from lines or Arrow's strings to packed texts.

It rejects nothing. If it is unsure of a record, it returns None, and the plain parser takes the
block.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.base.instructions import WINDOW, copy_window, load_word, trailing_zeros, within
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import NOT_PLAIN, Text, Word, hexadecimal
from dprep.formats.corpus.packed import END, PADDING, PackedTexts
from dprep.formats.corpus.records import Records

Ints = npt.NDArray[np.int64]

_UNSURE = -1
_MAX_DEPTH = 60
_HIGH_SURROGATE, _LOW_SURROGATE = 0xD800 >> 10, 0xDC00 >> 10
_TAB, _LF, _CR, _SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON = b'\t\n\r "\\,:'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E, _U = b"+-.09eEu"
_TRUE, _NULL, _FALSE, _MARK = (
    int.from_bytes(word, "little") for word in (b"true", b"null", b"false", "\ufeff".encode())
)
_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_SPACES = np.array(
    [list(chr(c).encode().ljust(3, b"\0")) for c in range(0x3001) if chr(c).isspace()], np.uint8
)


def scan_json_lines(key: str, block: bytes) -> Records | None:
    """`block` ends in a newline, and `key` is of the outermost object."""
    return _scan(block, _scan_json_lines, np.frombuffer(key.encode(), np.uint8))


def scan_text_lines(block: bytes) -> Records | None:
    return _scan(block, _scan_text_lines)


def scan_whole_text(content: bytes | bytearray) -> Records | None:
    return Records(1, PackedTexts.of_bytes([content]), [1]) if _is_utf8(_padded(content)) else None


def pack_strings(data: Text, offsets: Ints) -> PackedTexts:
    """Arrow's buffers, which must have been validated."""
    edges = offsets - offsets[0] + np.arange(len(offsets))
    _separate(data, offsets, text := np.empty(edges[-1] + PADDING, np.uint8))
    return PackedTexts(text, edges)


def _padded(block: bytes | bytearray) -> Text:
    return np.concatenate([np.frombuffer(block, np.uint8), np.zeros(PADDING, np.uint8)])


def _scan(block: bytes, scan: Any, *settings: object) -> Records | None:
    data = _padded(block)
    text, (edges, lines) = np.empty_like(data), np.empty((2, len(block) // 2 + 1), np.int64)
    count, span = scan(data, text, edges, lines, *settings)
    if count == _UNSURE:
        return None
    return Records(span, PackedTexts(text, edges[: count + 1].copy()), lines[:count].tolist())


@kernel
def _separate(data: Text, offsets: Ints, text: Text) -> None:
    size = 0
    for number in range(len(offsets) - 1):
        size = _append(text, size, data[offsets[number] : offsets[number + 1]])


@helper
def _append(text: Text, size: int, more: Text) -> int:
    for at in range(len(more)):
        text[Word(size + at)] = more[at]
    text[size + len(more)] = END
    return size + len(more) + 1


@kernel
def _is_utf8(data: Text) -> bool:
    """Each byte is judged by the three before it, in windows that overlap by so many."""
    wrong, judged = Word(0), ~Word(0)
    for at in range(0, len(data) - PADDING + 1, WINDOW - 3):
        if within(data, at, 0x80, 0xFF):
            two, three = within(data, at, 0xC2, 0xF4), within(data, at, 0xE0, 0xF4)
            wanted = two << Word(1) | three << Word(2) | within(data, at, 0xF0, 0xF4) << Word(3)
            wrong |= (wanted ^ within(data, at, 0x80, 0xBF)) & judged
            wrong |= within(data, at, 0xC0, 0xFF) & ~two
            # Overlong forms, surrogates, and code points past the last.
            wrong |= within(data, at, 0xE0, 0xE0) & within(data, at + 1, 0x80, 0x9F)
            wrong |= within(data, at, 0xED, 0xED) & within(data, at + 1, 0xA0, 0xBF)
            wrong |= within(data, at, 0xF0, 0xF0) & within(data, at + 1, 0x80, 0x8F)
            wrong |= within(data, at, 0xF4, 0xF4) & within(data, at + 1, 0x90, 0xBF)
        judged = ~Word(7)
    return not wrong


@kernel
def _scan_text_lines(data: Text, text: Text, edges: Ints, lines: Ints) -> tuple[int, int]:
    if not _is_utf8(data):
        return _UNSURE, 0
    start = count = line = edges[0] = 0
    while start < len(data) - PADDING:
        stop = start
        while data[stop] != _LF:
            stop += trailing_zeros(within(data, stop, _LF, _LF))
        end = stop
        while end > start and data[end - 1] == _CR:
            end -= 1
        start += 3 * (load_word(data, start) & Word(0xFFFFFF) == _MARK)
        line += 1
        if not _is_blank(data, start, end):
            edges[count + 1], lines[count] = _append(text, edges[count], data[start:end]), line
            count += 1
        start = stop + 1
    return count, line


@helper
def _is_blank(data: Text, at: int, end: int) -> bool:
    while at < end:
        if _SPACE < data[at] < 0x80:
            return False
        width = 1 if data[at] < 0x80 else 2 if data[at] < 0xE0 else 3
        for space in _SPACES:
            same = data[at] == space[0] and (width < 2 or data[at + 1] == space[1])
            if same and (width < 3 or data[at + 2] == space[2]):
                break
        else:
            return False
        at += width
    return True


@kernel
def _scan_json_lines(
    data: Text, text: Text, edges: Ints, lines: Ints, key: Text
) -> tuple[int, int]:
    if not _is_utf8(data):
        return _UNSURE, 0
    at = count = line = edges[0] = 0
    while at < len(data) - PADDING:
        line += 1
        at = _after_spaces(data, at)
        if data[at] != _LF:
            at, size = _record(data, at, text, edges[count], key)
            if at == _UNSURE or data[at] != _LF:
                return _UNSURE, 0
            edges[count + 1], lines[count] = size, line
            count += 1
        at += 1
    return count, line


@helper
def _record(data: Text, at: int, text: Text, size: int, key: Text) -> tuple[int, int]:
    """Check a record's syntax and add its text. Returns where it ends, and the new size."""
    first = end = size
    depth = objects = 0  # a bit for each open bracket: 1 for an object
    is_key = is_text = False
    while True:
        opens = data[at] in (_OPEN_OBJECT, _OPEN_LIST)
        if data[at] == _QUOTE:
            at, end = _string(data, at + 1, text, size)
        elif is_key or is_text or depth == _MAX_DEPTH:
            return _UNSURE, 0
        elif opens:
            at, depth, objects = at + 1, depth + 1, objects << 1 | (data[at] == _OPEN_OBJECT)
        else:
            at = _scalar(data, at)
        if at == _UNSURE:
            return _UNSURE, 0
        at = _after_spaces(data, at)

        if is_key:
            is_key, is_text = False, depth == 1 and _equal(text[size:end], key)
            if data[at] != _COLON or (is_text and size > first):
                return _UNSURE, 0
            at = _after_spaces(data, at + 1)
            continue
        if is_text:
            text[end], size, is_text = END, end + 1, False
        while depth and data[at] == (_CLOSE_OBJECT if objects & 1 else _CLOSE_LIST):
            at, depth, objects, opens = _after_spaces(data, at + 1), depth - 1, objects >> 1, False
        if not depth:
            return (at if size > first else _UNSURE), size
        if not opens:
            if data[at] != _COMMA:
                return _UNSURE, 0
            at = _after_spaces(data, at + 1)
        is_key = objects & 1 == 1


@helper
def _string(data: Text, at: int, text: Text, size: int) -> tuple[int, int]:
    """Unescape it into `text`. Returns the place after its closing quote, and its end there."""
    while True:
        copy_window(data, at, text, size)
        special = within(data, at, _QUOTE, _QUOTE) | within(data, at, _BACKSLASH, _BACKSLASH)
        plain = trailing_zeros(special | within(data, at, 0, _SPACE - 1))
        at, size = at + plain, size + plain
        while data[Word(at)] == _BACKSLASH:
            byte = _ESCAPED[data[Word(at + 1)]]
            if byte:
                text[Word(size)] = byte
                at, size = at + 2, size + 1
                continue
            code, at = _code_unit(data, at), at + 6
            if code >> 10 == _HIGH_SURROGATE and _code_unit(data, at) >> 10 == _LOW_SURROGATE:
                code, at = 0x10000 + ((code & 0x3FF) << 10 | _code_unit(data, at) & 0x3FF), at + 6
            if code == NOT_PLAIN or code >> 10 in (_HIGH_SURROGATE, _LOW_SURROGATE):
                return _UNSURE, 0
            size = _put_char(text, size, code)
        if data[Word(at)] == _QUOTE:
            return at + 1, size
        if data[Word(at)] < _SPACE:
            return _UNSURE, 0


@helper
def _code_unit(data: Text, at: int) -> int:
    is_escape = data[at] == _BACKSLASH and data[at + 1] == _U
    return hexadecimal(load_word(data, at + 2), 4) if is_escape else NOT_PLAIN


@helper
def _put_char(text: Text, size: int, code: int) -> int:
    more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    text[size] = (0xF80 >> more if more else 0) | code >> 6 * more
    for later in range(1, 4):
        text[size + later] = 0x80 | code >> (6 * (more - later) & 63) & 0x3F
    return size + 1 + more


@helper
def _scalar(data: Text, start: int) -> int:
    """The end of a number, true, false or null."""
    word = np.int64(load_word(data, start))
    if word & 0xFFFFFFFF in (_TRUE, _NULL) or word & 0xFFFFFFFFFF == _FALSE:
        return start + 4 + int(word & 0xFFFFFFFFFF == _FALSE)
    at = start + int(data[start] == _MINUS)
    at = at + 1 if data[at] == _ZERO else _after_digits(data, at)
    if at != _UNSURE and data[at] == _POINT:
        at = _after_digits(data, at + 1)
    if at != _UNSURE and data[at] in (_LOWER_E, _UPPER_E):
        at = _after_digits(data, at + 1 + int(data[at + 1] in (_PLUS, _MINUS)))
    return at


@helper
def _after_digits(data: Text, at: int) -> int:
    count: int = trailing_zeros(~within(data, at, _ZERO, _NINE))
    return at + count if 0 < count < WINDOW else _UNSURE


@helper
def _after_spaces(data: Text, at: int) -> int:
    while data[at] in (_SPACE, _TAB, _CR):
        at += 1
    return at


@helper
def _equal(one: Text, other: Text) -> bool:
    same = len(one) == len(other)
    for at in range(len(one) if same else 0):
        same &= one[at] == other[at]
    return same
