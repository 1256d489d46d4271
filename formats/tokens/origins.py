"""Each document's line in its source file. Evenly spaced lines take no room at all."""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.tokens.store import Counts, offsets_of

SUFFIX = ".origins"
LINE_BITS = 40
"""A place is a file's number and a line in one integer, with the line in this many low bits."""

_MAGIC_AND_VERSION = b"DPREPORG" + struct.pack("<I", 1)
# Documents, bytes per step, the first line, and the smallest step. Then each step less that.
_BLOCK = struct.Struct("<IBqq")
_BLOCK_DOCUMENTS = 1 << 14


class OriginsWriter:
    def __init__(self, file: storage.StagedFile) -> None:
        self._file = file
        self._pending = np.empty(0, np.int64)
        file.write(_MAGIC_AND_VERSION)

    def append(self, lines: Counts) -> None:
        self._pending = np.concatenate([self._pending, lines])
        while len(self._pending) >= _BLOCK_DOCUMENTS:
            self._write_block()

    def finish(self) -> None:
        if len(self._pending):
            self._write_block()

    def _write_block(self) -> None:
        lines, self._pending = np.split(self._pending, [_BLOCK_DOCUMENTS])
        steps = np.diff(lines)
        smallest = int(steps.min()) if len(steps) else 0
        spread = int((steps - smallest).max(initial=0))
        width = np.min_scalar_type(spread).itemsize if spread else 0
        self._file.write(_BLOCK.pack(len(lines), width, lines[0], smallest))
        if width:
            self._file.write((steps - smallest).astype(f"<u{width}"))


def read_lines(path: str, first_document: int = 0) -> Iterator[Counts]:
    """The lines of the documents from `first_document` on, a block at a time."""
    for first, end, lines in _blocks(path):
        if first_document < end:
            yield lines()[max(0, first_document - first) :]


def lines_of(path: str, documents: Counts) -> Counts:
    """The lines of some documents, in order of number. Only their own blocks are read."""
    found, done = np.empty_like(documents), 0
    for first, end, lines in _blocks(path) if len(documents) else ():
        if documents[done] < end:
            own = slice(done, done := int(np.searchsorted(documents, end)))
            found[own] = lines()[documents[own] - first]
            if done == len(documents):
                break
    if done < len(documents):
        raise DamagedError(f"{path} does not hold as many documents as its shard")
    return found


def _blocks(path: str) -> Iterator[tuple[int, int, Callable[[], Counts]]]:
    """Each block's first document, its end, and what reads its lines."""
    damaged = DamagedError(f"{path} is damaged", "Delete it, and run the same command again.")
    size, at, first = storage.file_size(path) or 0, len(_MAGIC_AND_VERSION), 0

    def lines() -> Counts:
        with storage.explained("read", path):
            data = file.read((count - 1) * width)
        steps = np.frombuffer(data, f"<u{width}") if width else np.zeros(count - 1)
        return offsets_of(steps.astype(np.int64) + smallest) + int(first_line)

    with storage.explained("read", path), storage.open_read(path) as file:
        if file.read(at) != _MAGIC_AND_VERSION:
            raise damaged
        while header := file.read(_BLOCK.size):
            if len(header) < _BLOCK.size:
                raise damaged
            count, width, first_line, smallest = _BLOCK.unpack(header)
            if not 0 < count <= _BLOCK_DOCUMENTS or width not in (0, 1, 2, 4, 8):
                raise damaged
            if (at := at + _BLOCK.size + (count - 1) * width) > size:
                raise damaged
            yield first, (first := first + count), lines
            file.seek(at)
