"""Reading NeMo's and Lhotse's manifests: JSON lines or one JSON array, compressed or not."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.compression import decompress, detect_compression
from dprep.formats.base.text import NOT_UTF8_CURE, LongLine, detect_encoding, to_utf8, whole_lines
from dprep.formats.base.units import KIB, MIB
from dprep.formats.errors import InputError, excerpt
from dprep.formats.speech.json_items import JsonItems, LongItemError

Entry = dict[str, Any]

MAX_LINE = 16 * MIB
"""Or an item of an array."""
PIECE_SIZE = 16 * MIB
_BLOCK = 64 * KIB


class ManifestPiece(Struct, frozen=True):
    """Whole lines of a plain file. By default, all of any file."""

    start: int = 0
    end: int | None = None
    lines_before: int = 0


class Survey(NamedTuple):
    checksum: str
    pieces: list[ManifestPiece]


class SpeechManifest:
    def __init__(self, path: str) -> None:
        self.path = path
        self._compression = detect_compression(storage.read(path, 0, 16))
        with self._named():
            head = next(self._bytes(ManifestPiece()), b"")
        self._encoding = detect_encoding(head)
        text = head.decode(self._encoding, "replace").removeprefix("\ufeff")
        self._cr_ends_lines = "\r" in text and "\n" not in text
        self.is_array = text.lstrip().startswith("[")

    def place(self, number: int) -> str:
        return f"{self.path}, {'item' if self.is_array else 'line'} {number}"

    def survey(self) -> Survey:
        """Read the file once, for its checksum and to cut it into pieces if it is plain."""
        plain = self._encoding == "utf-8" and not (self._compression or self.is_array)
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
        return Survey(str(checksum), pieces)

    def entries(self, piece: ManifestPiece | None = None) -> Iterator[tuple[int, Entry]]:
        """Each JSON object, after its line's or item's number."""
        piece = piece or ManifestPiece()
        for number, entry in self._items() if self.is_array else self._lines(piece):
            if not isinstance(entry, dict):
                raise InputError(
                    f"{self.place(number)}: expected a JSON object, found {excerpt(str(entry))}"
                )
            yield number, entry

    def _bytes(self, piece: ManifestPiece) -> Iterator[bytes]:
        blocks = storage.read_blocks(self.path, _BLOCK, piece.start, piece.end)
        return decompress(blocks, self._compression, _BLOCK) if self._compression else blocks

    def _text(self, piece: ManifestPiece) -> Iterator[bytes]:
        with self._named():
            yield from to_utf8(
                self._bytes(piece), self._encoding, cr_ends_lines=self._cr_ends_lines
            )

    def _lines(self, piece: ManifestPiece) -> Iterator[tuple[int, Any]]:
        number = piece.lines_before
        for block in whole_lines(self._text(piece), MAX_LINE):
            if isinstance(block, LongLine):
                raise self._too_long(number + 1)
            if block.isspace():
                number += block.count(b"\n")
                continue
            for line in block.split(b"\n")[:-1]:
                number += 1
                if line and not line.isspace():
                    yield number, self._parse(line, number)

    def _items(self) -> Iterator[tuple[int, Any]]:
        items, number = JsonItems(self._text(ManifestPiece()), MAX_LINE), 0
        try:
            for number, item in enumerate(items, 1):
                yield number, item
        except LongItemError:
            raise self._too_long(number + 1) from None
        except (ValueError, RecursionError) as error:
            raise self._invalid(error, items.lines_before + 1) from error

    def _parse(self, text: bytes, line: int) -> Any:
        try:
            return msgspec.json.decode(text)
        except (ValueError, RecursionError):
            pass
        try:  # Python's own also reads the NaN that it writes, and says where it stopped.
            return json.loads(text.decode().removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise self._invalid(error, line) from error

    def _invalid(self, error: Exception, line: int) -> InputError:
        """`line` is where the text that was being parsed starts."""
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
            return InputError(f"{self.path}, line {line}: not UTF-8", NOT_UTF8_CURE)
        if not isinstance(error, json.JSONDecodeError):
            return InputError(f"{self.path}, line {line}: invalid JSON: {error}")
        place = f"{self.path}, line {line + error.lineno - 1}: invalid JSON at"
        if self.is_array:
            found = excerpt(error.doc[error.pos : error.pos + 30])
            return InputError(f"{place} {found}: {error.msg}", "Mend the array.")
        return InputError(
            f"{place} column {error.colno}: {error.msg}",
            "Mend or remove the line. Each line holds one whole object.",
        )

    def _too_long(self, number: int) -> InputError:
        return InputError(f"{self.place(number)} is over {MAX_LINE // MIB} MiB long")

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}: {error.message}", error.cure) from error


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
