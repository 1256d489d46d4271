"""The headers of Parquet's pages, which pyarrow does not show. They are in compact Thrift."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

_TRUE, _FALSE, _INT32, _INT64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_UNPACKED, _STORED = 2, 3
_KINDS_OF_PAGE = 5, 7, 8
"""The fields for data, a dictionary, and data of version 2. Each starts with its count."""
_DEEPEST = 4


class Page(NamedTuple):
    stored: int
    unpacked: int
    values: int


def pages_of(file: IO[bytes], column: Any) -> Iterator[Page]:
    """Those of one column of a row group. A header that makes no sense is a `ValueError`."""
    start = column.data_page_offset
    if column.has_dictionary_page and 0 < column.dictionary_page_offset < start:
        start = column.dictionary_page_offset
    end = start + column.total_compressed_size
    if not 0 < start <= end <= file.seek(0, 2):
        raise ValueError("the column lies outside the file")
    while start < end:
        file.seek(start)
        numbers = dict(_numbers(file, end))
        values = max(numbers.get((kind, 1), 0) for kind in _KINDS_OF_PAGE)
        yield (page := Page(numbers.get((_STORED,), 0), numbers.get((_UNPACKED,), 0), values))
        if not page.stored:
            raise ValueError("a page has no size")
        start = file.tell() + page.stored


def _numbers(
    file: IO[bytes], end: int, within: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], int]]:
    """A struct's integers, without their signs, each with the fields that lead to it."""
    field = 0
    while head := _byte(file):
        step, kind = divmod(head, 16)
        if not step or (field := field + step) > 64:
            raise ValueError("no header has such a field")
        if kind in (_INT32, _INT64):
            yield (*within, field), _varint(file) >> 1
        elif kind == _BINARY:
            size = _varint(file)
            file.seek(min(end, file.tell() + size))
        elif kind == _STRUCT and len(within) < _DEEPEST:
            yield from _numbers(file, end, (*within, field))
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("no header has such a type")


def _varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := _byte(file)) & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")


def _byte(file: IO[bytes]) -> int:
    [byte] = file.read(1)
    return byte
