"""A corpus file as it was recognised, and the part of one that a task reads."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.compression import Compression, decompress
from dprep.formats.base.text import to_utf8
from dprep.formats.base.units import KIB
from dprep.formats.corpus.records import CHUNK_BYTES, InputFormat
from dprep.formats.storage.inputs import InputFile

Numbering = Literal["line", "row", "item"]
Newline = Literal["\n", "\r\n", "\r"]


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
        if self.piece.start == 0:
            blocks = to_utf8(blocks, source.encoding, cr_ends_lines=source.newline == "\r")
        for block in blocks:
            for start in range(0, len(block), self._block_size):
                yield block[start : start + self._block_size]

    def _stored(self, size: int) -> Iterator[bytes]:
        piece = self.piece
        for block in storage.read_blocks(piece.source.file.path, size, piece.start, piece.end):
            self.consumed += len(block)
            yield block
