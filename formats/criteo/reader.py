"""One way to read a piece of any table."""

from collections.abc import Iterator
from functools import partial

from dprep.formats.corpus.source import Piece, PieceStream
from dprep.formats.criteo.columns import Table
from dprep.formats.criteo.rows import ClickChunk, ClickRows
from dprep.formats.criteo.text import BLOCK_BYTES, read_text
from dprep.formats.errors import InputError


def read_piece(table: Table, piece: Piece) -> Iterator[tuple[ClickChunk, int]]:
    """Chunks, and the stored bytes that each stands for. Damage ends them with a reject."""
    stream, reported = PieceStream(piece, BLOCK_BYTES), 0
    read = read_text
    if table.source.format == "parquet":
        from dprep.formats.criteo.parquet import read_parquet as read
    try:
        for chunk in read(table, stream):
            yield chunk, stream.consumed - reported
            reported = stream.consumed
    except InputError as error:
        yield (
            ClickChunk(0, partial(ClickRows.rejected, error, ends_file=True)),
            piece.size - reported,
        )
