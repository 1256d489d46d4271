"""Reading NeMo's and Lhotse's manifests: JSON lines or one JSON array, compressed or not."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.text import LongLine, whole_lines
from dprep.formats.base.units import KIB, MIB
from dprep.formats.corpus.json_array import find_items
from dprep.formats.corpus.json_records import decode_json
from dprep.formats.corpus.keys import as_string, kind_of
from dprep.formats.corpus.records import Reject
from dprep.formats.corpus.source import Piece, PieceStream, read_head
from dprep.formats.errors import DprepError, InputError
from dprep.formats.storage.inputs import InputFile

Entry = dict[str, Any]
_RawEntry = tuple[int, int, bytes | InputError | None]
"""Its number, its first line, and its JSON, None if that is too long, or what ended the file."""

MAX_LINE = 16 * MIB
"""Also the longest item of an array."""
PIECE_SIZE = 16 * MIB
_BLOCK = 64 * KIB


class ManifestPiece(Struct, frozen=True):
    """Whole lines of a plain file. By default, all of any file."""

    start: int = 0
    end: int | None = None
    lines_before: int = 0


class BadEntry(NamedTuple):
    place: str
    reject: Reject

    @classmethod
    def of(cls, place: str, number: int, error: DprepError, data: bytes | None) -> "BadEntry":
        """Without data, it is damage that hides the rest of the file."""
        record = (data or b"").decode("utf-8", "backslashreplace")
        return cls(place, Reject(number, error.message, error.cure, record, data is None))

    def error(self) -> InputError:
        return InputError(f"{self.place}: {self.reject.reason}", self.reject.cure)


class SpeechManifest:
    def __init__(self, file: InputFile) -> None:
        self.path = file.path
        head = read_head(file, _BLOCK)
        try:
            head.require_text("A manifest is JSON lines or a JSON array, plain or compressed.")
        except InputError as error:
            raise InputError(f"{file.path}: {error.message}", error.cure) from error
        self._source = head.source
        self.is_array = head.text.lstrip().startswith("[")

    def place(self, number: int) -> str:
        return f"{self.path}, {'item' if self.is_array else 'line'} {number}"

    def checksum_and_pieces(self) -> tuple[str, list[ManifestPiece]]:
        """From one reading of the file."""
        plain = self._source.has_seekable_lines and not self.is_array
        checksum, starts = storage.Checksum(), [(0, 0)]
        position = lines = 0
        for block in storage.read_blocks(self.path, _BLOCK):
            checksum.update(block)
            if plain and position - starts[-1][0] >= PIECE_SIZE and b"\n" in block:
                starts.append((position + block.index(b"\n") + 1, lines + 1))
            position, lines = position + len(block), lines + block.count(b"\n")
        ends = [*(start for start, _ in starts[1:]), None]
        pieces = [
            ManifestPiece(at, end, before) for (at, before), end in zip(starts, ends, strict=True)
        ]
        return str(checksum), pieces

    def entries(self) -> Iterator[tuple[int, Entry]]:
        """Each JSON object, after its line's or item's number."""
        for each in self.read():
            if isinstance(each, BadEntry):
                raise each.error()
            yield each[:2]

    def read(
        self, piece: ManifestPiece | None = None
    ) -> Iterator[tuple[int, Entry, bytes] | BadEntry]:
        """The same with the JSON as it is written, carrying on past what is bad."""
        piece, source = piece or ManifestPiece(), self._source
        stream = PieceStream(Piece(source, 0, piece.start, piece.end or source.file.size), _BLOCK)
        split = self._items if self.is_array else self._lines
        for number, line, data in split(stream.text(), piece.lines_before):
            if isinstance(data, InputError):
                yield self._bad(line, data, None)
            elif data is None:
                too_long = InputError(f"it is over {MAX_LINE // MIB} MiB long")
                yield BadEntry.of(self.place(number), number, too_long, b"")
            else:
                try:
                    yield number, _decode_entry(data), data
                except InputError as error:
                    yield self._bad(line, error, data, f"in item {number}, " * self.is_array)

    def _lines(self, text: Iterator[bytes], line: int) -> Iterator[_RawEntry]:
        try:
            for block in whole_lines(text, MAX_LINE):
                if isinstance(block, LongLine):
                    line += 1
                    yield line, line, None
                elif block.isspace():
                    line += block.count(b"\n")
                else:
                    for data in block.split(b"\n")[:-1]:
                        line += 1
                        if data and not data.isspace():
                            yield line, line, data
        except InputError as error:
            yield line + 1, line + 1, error

    def _items(self, text: Iterator[bytes], number: int) -> Iterator[_RawEntry]:
        next_line = 1
        try:
            for block in find_items(text, MAX_LINE):
                for start, end, line in block.items.tolist():
                    number += 1
                    yield number, line, block.data[start:end] if end - start <= MAX_LINE else None
                next_line = block.next_line
        except InputError as error:
            yield number + 1, next_line, error

    def _bad(self, line: int, error: InputError, data: bytes | None, item: str = "") -> BadEntry:
        cure = error.cure or "Mend or remove it. Each line, or item of an array, is one object."
        error = InputError(item + error.message, cure)
        return BadEntry.of(f"{self.path}, line {line}", line, error, data)


def _decode_entry(data: bytes) -> Entry:
    try:
        entry = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        entry = decode_json(as_string(data, "").removeprefix("\ufeff"))
    if not isinstance(entry, dict):
        raise InputError(f"expected a JSON object, found {kind_of(entry)}")
    return entry


def data_cuts(cut: Entry) -> Iterator[Entry]:
    """A Lhotse cut, or the cuts that a mixed one is made of."""
    if "tracks" not in cut:
        yield cut
        return
    for track in chain(cut["tracks"], filter(None, [cut.get("snr_reference")])):
        yield from data_cuts(track["cut"])


def audio_sources(cut: Entry) -> Iterator[Entry]:
    """The sources of every recording in a Lhotse cut, those in custom fields included."""
    for each in data_cuts(cut):
        for value in (each.get("recording"), *(each.get("custom") or {}).values()):
            if isinstance(value, dict) and "sources" in value and "sampling_rate" in value:
                yield from value["sources"]


def beside(manifest: str, path: str) -> str:
    """Where a path in a manifest leads."""
    if path.startswith("/"):
        return path
    joined = f"{manifest.rpartition('/')[0]}/{path}"  # a loader does this for every cut
    return os.path.normpath(joined) if "./" in path else joined
