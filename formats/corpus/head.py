"""The start of an input file, and what it shows: compression, encoding and line ends.

Corpora, click logs and speech manifests are all opened here, and then read by `PieceStream`.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.compression import detect_compression
from dprep.formats.base.text import decode_text, detect_encoding, may_be_unmarked_utf16
from dprep.formats.corpus.source import CorpusFile, Newline, Piece, PieceStream
from dprep.formats.errors import InputError
from dprep.formats.storage.inputs import InputFile
from dprep.formats.storage.signatures import binary_kind

_LINE_END = re.compile(r"\r*\n|\r")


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
            damage = error
        consumed = stream.consumed
    text = decode_text(data, "replace")
    source = replace(source, encoding=detect_encoding(data), newline=_newline(text))
    share = consumed / file.size if len(data) >= size else 1.0
    return FileHead(source, data, text.replace(source.newline, "\n"), share, damage)


def _newline(text: str) -> Newline:
    """The first line end decides, but a lone CR may be a stray one inside a line."""
    if not (first := _LINE_END.search(text)) or first[0] not in ("\r\n", "\r"):
        return "\n"
    if first[0] == "\r\n":
        return "\r\n"
    # A table's quoted cells may break their lines in another way than its rows do.
    unquoted = "".join(text.split('"')[::2])
    mostly_cr = any(part[:-1].count("\r") > part.count("\n") for part in (text, unquoted))
    return "\r" if mostly_cr else "\n"
