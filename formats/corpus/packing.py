"""How much Parquet and Arrow data will unpack to, read from its headers beforehand.

pyarrow unpacks a page or a batch whole, however large, and tells neither size.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from dprep.formats.base.units import MIB, format_size
from dprep.formats.corpus.pages import pages_of
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.errors import InputError

ALWAYS_ALLOWED = ReadOptions().max_record_size
MAX_RATIO = 200
"""Text packs about fivefold, and even padded ids far less than this."""

CONTINUATION = b"\xff\xff\xff\xff"
"""What leads each of Arrow's messages, except in the legacy format from before 0.15."""

_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_VERSIONS = 3, 4  # Arrow's V4 and V5, which are all that pyarrow reads
_MAX_HEADER = 16 * MIB


def check_expansion(what: str, stored: int, unpacked: int, options: ReadOptions | None) -> None:
    """`options` is None for a command that has no limit on a record to raise."""
    if unpacked > max(allowed := _allowed(options), MAX_RATIO * stored):
        cure = "raise --max-record-size to that size" if options else "save it in smaller pages"
        raise InputError(
            f"a {what} of {format_size(stored)} would unpack to {format_size(unpacked)}. "
            f"The limit is {format_size(allowed)}, or {MAX_RATIO} times its size",
            f"If the file is sound, {cure}.",
        )


def _allowed(options: ReadOptions | None) -> int:
    return max(ALWAYS_ALLOWED, options.max_record_size if options else 0)


def check_pages(file: IO[bytes], columns: Iterable[Any], options: ReadOptions | None = None) -> int:
    """Look into a row group's columns that pack very well, as honest repetition does too.

    It returns what a row of those may take, going by their densest pages.
    """
    row_bytes = 0
    for column in columns:
        stored, unpacked = column.total_compressed_size, column.total_uncompressed_size
        if unpacked <= max(_allowed(options), MAX_RATIO * stored):
            continue
        widest = 0
        try:
            for page in pages_of(file, column):
                check_expansion("page", page.stored, page.unpacked, options)
                widest = max(widest, page.unpacked // max(1, page.values))
        except ValueError:
            check_expansion("row group", stored, unpacked, options)
        row_bytes += widest
    return row_bytes


def dictionary_bytes(file: IO[bytes], columns: Iterable[Any]) -> int:
    """The size of a row group's dictionary pages, which no row of repeated values exceeds."""
    total = 0
    for column in columns:
        if column.total_uncompressed_size < 4 * MIB:  # not worth a read
            total += column.total_uncompressed_size
        elif column.has_dictionary_page and column.dictionary_page_offset > 0:
            file.seek(column.dictionary_page_offset)
            # In Thrift: the page's type, then its size, doubled and at seven bits a byte.
            if (header := file.read(8)).startswith(b"\x15\x04\x15"):
                for place, byte in enumerate(header[3:]):
                    total += (byte & 0x7F) << 7 * place >> 1
                    if byte < 0x80:
                        break
    return total


def arrow_batch_sizes(file: IO[bytes], start: int) -> Iterator[tuple[int, int]]:
    """Each batch's stored and unpacked bytes, with the dictionaries before it.

    It leaves the file's position as it was, and stops at damage, which is for pyarrow to name.
    """
    stored = unpacked = 0
    with suppress(struct.error, ValueError, OverflowError):
        while True:
            if _peek(file, start, 4) == CONTINUATION:
                start += 4
            [length] = struct.unpack("<i", _peek(file, start, 4))
            if not 0 < length < _MAX_HEADER:
                return
            message = _Flat(_peek(file, start + 4, length), 0).follow()
            kind, body, body_size = (
                message.number(1, "B"),
                start + 4 + length,
                message.number(3, "Q"),
            )
            if kind in (_DICTIONARY, _BATCH):
                batch = message.child(2) if kind == _BATCH else message.child(2).child(1)
                stored += body_size
                # A compressed buffer starts with its true size, or with -1 if it is not after all.
                for offset, size in batch.child(2).pairs() if batch.place(3) else ():
                    if size:
                        unpacked += max(0, *struct.unpack("<q", _peek(file, body + offset, 8)))
            if kind == _BATCH:
                yield stored, unpacked
                stored = unpacked = 0
            start = body + body_size


def starts_legacy_stream(head: bytes) -> bool:
    """It has no signature: only a padded length, and then a message that is a schema."""
    with suppress(struct.error):
        length, root = struct.unpack_from("<II", head)
        if root < length < _MAX_HEADER and length % 8 == 4:
            message = _Flat(head[4:], 0).follow()
            return message.number(0, "H") in _VERSIONS and message.number(1, "B") == _SCHEMA
    return False


def _peek(file: IO[bytes], start: int, size: int) -> bytes:
    position = file.tell()
    if not 0 <= start < 1 << 42:
        raise ValueError("no file has such a place")
    file.seek(start)
    data = file.read(size)
    file.seek(position)
    return data


class _Flat:
    """A place in a FlatBuffer, whose fields are numbered as in Arrow's Message.fbs."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def follow(self) -> "_Flat":
        return _Flat(self._data, self._at + self._read("I", self._at))

    def place(self, field: int) -> int:
        """0 for a field that is absent."""
        layout, slot = self._at - self._read("i", self._at), 4 + 2 * field
        offset = self._read("H", layout + slot) if slot < self._read("H", layout) else 0
        return offset and self._at + offset

    def number(self, field: int, code: str) -> int:
        return self._read(code, at) if (at := self.place(field)) else 0

    def child(self, field: int) -> "_Flat":
        return _Flat(self._data, self.place(field)).follow()

    def pairs(self) -> Iterator[tuple[int, ...]]:
        start = self._at + 4
        return struct.iter_unpack("<qq", self._data[start : start + 16 * self._read("I", self._at)])
