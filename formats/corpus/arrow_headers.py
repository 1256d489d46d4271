"""The headers of Arrow's messages, which pyarrow does not show. They are FlatBuffers."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from dprep.formats.base.units import MIB

CONTINUATION = b"\xff\xff\xff\xff"
"""What leads each of Arrow's messages, except in the legacy format from before 0.15."""

_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_VERSIONS = 3, 4  # Arrow's V4 and V5, which are all that pyarrow reads
_MAX_HEADER = 16 * MIB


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
            message = _FlatBuffer(_peek(file, start + 4, length), 0).follow()
            kind, body_size = message.number(1, "B"), message.number(3, "Q")
            body = start + 4 + length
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
            message = _FlatBuffer(head[4:], 0).follow()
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


class _FlatBuffer:
    """A place in a FlatBuffer, whose fields are numbered as in Arrow's Message.fbs."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def follow(self) -> "_FlatBuffer":
        return _FlatBuffer(self._data, self._at + self._read("I", self._at))

    def place(self, field: int) -> int:
        """0 for a field that is absent."""
        layout, slot = self._at - self._read("i", self._at), 4 + 2 * field
        offset = self._read("H", layout + slot) if slot < self._read("H", layout) else 0
        return offset and self._at + offset

    def number(self, field: int, code: str) -> int:
        return self._read(code, at) if (at := self.place(field)) else 0

    def child(self, field: int) -> "_FlatBuffer":
        return _FlatBuffer(self._data, self.place(field)).follow()

    def pairs(self) -> Iterator[tuple[int, ...]]:
        start = self._at + 4
        return struct.iter_unpack("<qq", self._data[start : start + 16 * self._read("I", self._at)])
