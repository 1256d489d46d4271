"""Reading a piece of a click log, whether text or Parquet."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from dprep.formats.corpus.source import Piece, PieceStream
from dprep.formats.criteo.columns import ClickFile
from dprep.formats.criteo.rows import ClickChunk, ClickRows
from dprep.formats.criteo.text import BLOCK_BYTES, parse_lowest, read_text
from dprep.formats.errors import InputError


def read_piece(table: ClickFile, piece: Piece) -> Iterator[tuple[ClickChunk, int]]:
    """Each chunk with its size on disk. If the file is damaged, the last chunk is a reject."""
    stream, reported = PieceStream(piece, BLOCK_BYTES), 0
    read: Callable[[ClickFile, PieceStream], Iterator[ClickChunk]] = read_text
    if table.source.format == "parquet":
        from dprep.formats.criteo.parquet import read_parquet as read
    try:
        for chunk in read(table, stream):
            yield chunk, stream.consumed - reported
            reported = stream.consumed
    except InputError as error:
        reject = ClickChunk(0, partial(ClickRows.rejected, error, ends_file=True))
        yield reject, piece.size - reported


def survey_piece(table: ClickFile, piece: Piece) -> tuple[int, int]:
    """A text's lines below its header, and the lower of -1 and the lowest integer of a good row."""
    lines, minimum = 0 if piece.start else -table.lines_above, -1
    with suppress(InputError):  # `read_piece` reports it
        for chunk in read_text(table, PieceStream(piece, BLOCK_BYTES), parse_lowest):
            rows = chunk.parse()
            lines, minimum = lines + rows.span, int(rows.numbers.min(initial=minimum))
    return max(0, lines), minimum
