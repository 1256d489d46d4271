"""An input file: how it is stored, the part of it that a task reads, and that part as text."""

import codecs
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.compression import Compression, decompress, detect_compression
from dprep.formats.base.text import decode_text, detect_encoding, may_be_unmarked_utf16, to_utf8
from dprep.formats.base.units import KIB
from dprep.formats.corpus.records import CHUNK_BYTES, InputFormat
from dprep.formats.errors import InputError
from dprep.formats.storage.inputs import InputFile
from dprep.formats.storage.signatures import binary_kind
from dprep.formats.storage.urls import is_url

Numbering = Literal["line", "row", "item"]
Newline = Literal["\n", "\r\n", "\r"]
_LINE_END = re.compile(r"\r*\n|\r")


class Dialect(Struct, frozen=True):
    delimiter: str = ","
    quoted: bool = True
    title_lines: int = 0
    """Lines above the header."""
    spaced: bool = False
    """Whether spaces follow the header's delimiters. Then they are no part of any row's cells."""


class CorpusFile(Struct, frozen=True):
    file: InputFile
    format: InputFormat
    compression: Compression | None = None
    encoding: str = "utf-8"
    newline: Newline = "\n"
    dialect: Dialect = Dialect()
    numbering: Numbering = "line"
    open_ended: bool = False
    """Whether it is an Arrow stream whose end nothing marks."""
    problem: tuple[str, str] | None = None
    """Why the file cannot be read at all, and the cure."""

    @property
    def has_seekable_lines(self) -> bool:
        """Whether a reader can start after any LF of the stored file."""
        return not self.compression and self.encoding == "utf-8" and self.newline != "\r"

    def __str__(self) -> str:
        encoding = None if self.encoding == "utf-8" else self.encoding
        spaced = "spaces after separators" if self.dialect.spaced else None
        return ", ".join(filter(None, (self.format, spaced, encoding, self.compression)))


class Piece(Struct, frozen=True):
    """Bytes `start` to `end` of a file: whole lines, whole row groups, or all of it."""

    source: CorpusFile
    input: int
    """The file's number among the job's inputs."""
    start: int
    end: int
    row_groups: tuple[int, int] | None = None
    rows_before: int = 0
    max_records: int | None = None

    @property
    def size(self) -> int:
        return self.end - self.start


class PieceStream:
    """A piece's bytes. `consumed` follows how much of the stored file has been read."""

    def __init__(self, piece: Piece, block_size: int = CHUNK_BYTES) -> None:
        self.piece = piece
        self.consumed = 0
        self._block_size = block_size

    def binary(self) -> Iterator[bytes]:
        if compression := self.piece.source.compression:
            stored = self._stored(min(self._block_size, 256 * KIB))
            return decompress(stored, compression, self._block_size)
        return self._stored(self._block_size)

    def text(self) -> Iterator[bytes]:
        """UTF-8, in blocks of at most the block size."""
        source, blocks = self.piece.source, self.binary()
        if self.piece.start + self.consumed == 0:
            blocks = to_utf8(blocks, source.encoding, cr_ends_lines=source.newline == "\r")
        for block in blocks:
            for start in range(0, len(block), self._block_size):
                yield block[start : start + self._block_size]

    def unread_lines(self, limit: int, size: int = 0) -> Iterator[tuple[int, Callable[[], bytes]]]:
        """Blocks of whole lines that any thread can read, and their sizes, each at most `limit`.

        They hold at least `size` bytes, by default twice the block size. They stop short of the
        end, or of a long line, and `text()` gives the rest.
        """
        source, path = self.piece.source, self.piece.source.file.path
        while source.has_seekable_lines and not is_url(path):
            start = self.piece.start + self.consumed
            last = min(start + limit, self.piece.end)
            if (least := start + (size or 2 * self._block_size)) >= last:
                return
            if not least <= (end := next_line_start(path, least, last)) < last:
                return
            self.consumed += end - start
            yield end - start, partial(_read_lines, path, start, end)

    def _stored(self, size: int) -> Iterator[bytes]:
        path, start = self.piece.source.file.path, self.piece.start + self.consumed
        for block in storage.read_blocks(path, size, start, self.piece.end):
            self.consumed += len(block)
            yield block


def _read_lines(path: str, start: int, end: int) -> bytes:
    block = storage.read(path, start, end - start)
    if not block.endswith(b"\n"):
        raise InputError(f"{path} changed while it was being read", "Run the command again.")
    return block if start else block.removeprefix(codecs.BOM_UTF8)


class FileHead(NamedTuple):
    source: CorpusFile
    """As plain text, until the caller recognises a format."""
    data: bytes
    """Decompressed."""
    text: str
    """With LF line ends and no byte order mark."""
    share: float
    """How much of the stored file it took, from 0 to 1."""
    damage: InputError | None
    """What cut it short. The file's reader meets that too, and can name the line."""

    def require_text(self, cure: str, *, forced: bool = False) -> None:
        """With `forced`, the user vouches for the format, and only the encoding is in doubt."""
        kind = None if forced else binary_kind(self.data, self.text)
        if kind in (None, "binary data") and may_be_unmarked_utf16(self.data):
            kind = "binary data, or UTF-16 without a byte order mark"
            cure = "If it is text, convert it, for example: iconv -f utf-16le -t utf-8"
        if kind:
            raise InputError(f"the file is {kind}", cure)


def read_head(file: InputFile, size: int, block_size: int | None = None) -> FileHead:
    """At least `size` bytes, if there are that many. Small blocks make `share` more exact."""
    data, damage = storage.read(file.path, 0, size), None
    source, consumed = CorpusFile(file, "text", detect_compression(data)), len(data)
    if source.compression:
        data, stream = b"", PieceStream(Piece(source, 0, 0, file.size), block_size or size)
        try:
            for block in stream.binary():
                if len(data := data + block) >= size:
                    break
        except InputError as error:
            damage = InputError(error.message, error.cure)  # its traceback holds the decompressor
        consumed = stream.consumed
    text = decode_text(data, "replace")
    source = replace(source, encoding=detect_encoding(data), newline=_newline(text))
    share = consumed / file.size if len(data) >= size else 1.0
    return FileHead(source, data, text.replace(source.newline, "\n"), share, damage)


def _newline(text: str) -> Newline:
    """The first line end decides, but a lone CR may be a stray one inside a line."""
    if "\r" not in text or not (first := _LINE_END.search(text)) or first[0] not in ("\r\n", "\r"):
        return "\n"
    if first[0] == "\r\n":
        return "\r\n"
    # A table's quoted cells may break their lines in another way than its rows do.
    unquoted = "".join(text.split('"')[::2])
    mostly_cr = any(part[:-1].count("\r") > part.count("\n") for part in (text, unquoted))
    return "\r" if mostly_cr else "\n"


def next_line_start(path: str, offset: int, end: int | None = None) -> int:
    """The first place at or after `offset` (above 0) where a line starts or the file ends."""
    position = offset - 1
    for block in storage.read_blocks(path, 64 * KIB, position, end):
        if (found := block.find(b"\n")) >= 0:
            return position + found + 1
        position += len(block)
    return position


def count_lines(path: str, start: int, end: int) -> int:
    return sum(block.count(b"\n") for block in storage.read_blocks(path, 1024 * KIB, start, end))
