"""Parquet and Arrow. Only the columns that are needed are read."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dprep.formats import storage
from dprep.formats.base.units import format_size
from dprep.formats.corpus.arrow_headers import arrow_batch_sizes
from dprep.formats.corpus.batches import select_columns, where_places
from dprep.formats.corpus.expansion import MAX_RATIO, check_expansion, check_pages, dictionary_bytes
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records
from dprep.formats.corpus.source import Piece, PieceStream
from dprep.formats.corpus.where import where_of
from dprep.formats.corpus.where_tables import group_bounds
from dprep.formats.errors import InputError

# Repeated values are stored once, so a row may be far larger than its share of the file.
_MAX_BATCH_ROWS = 128
_MAX_BATCH_BYTES = 256 * CHUNK_BYTES
_MAX_GROUP_ROWS, _SKIPPED_AT_ONCE = 1 << 31, 1 << 14
ALWAYS_UNPACKED = 500_000_000
"""A compressed file may unpack to this many bytes, whatever its ratio."""


def cut_row_groups(whole: Piece, first_size: int, size: int) -> list[Piece]:
    """Pieces of whole row groups. Their byte ranges only share out the file's size."""
    with opened(PieceStream(whole)) as file:
        table = pq.ParquetFile(file).metadata
    groups = [table.row_group(number) for number in range(table.num_row_groups)]
    weights = list(accumulate(max(1, group.total_byte_size) for group in groups))
    rows = [0, *accumulate(group.num_rows for group in groups)]
    pieces: list[Piece] = []
    first = start = 0
    for last, weight in enumerate(weights, 1):
        end = weight * whole.size // weights[-1]
        if end - start >= (size if pieces else first_size) or last == len(groups):
            pieces.append(Piece(whole.source, whole.input, start, end, (first, last), rows[first]))
            first, start = last, end
    return pieces or [whole]


def column_names(stream: PieceStream) -> list[str]:
    with opened(stream) as file:
        if stream.piece.source.format == "parquet":
            return list(pq.ParquetFile(file).schema_arrow.names)
        return list(_arrow_reader(file).schema.names)


def read_parquet(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    piece = stream.piece
    with opened(stream) as file:
        table = pq.ParquetFile(
            file, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        columns, chunks = select_columns(table.schema_arrow, options)
        numbers = range(*piece.row_groups or [table.num_row_groups])
        groups = {number: table.metadata.row_group(number) for number in numbers}
        rows, rows_read = sum(group.num_rows for group in groups.values()), 0
        where = where_of(options.where) if options.where else None
        places = where_places(table.schema_arrow, where) if where else {}
        for number, group in groups.items():
            if where and not where.may_admit(group_bounds(group, places)):
                rows_read += group.num_rows
                stream.consumed = piece.size * rows_read // max(rows, rows_read, 1)
                yield from _passed_over(group.num_rows)
                continue
            batch_rows = _batch_rows(file, group, columns, options)
            for batch in table.iter_batches(
                batch_rows, [number], columns=columns, use_threads=False
            ):
                rows_read += batch.num_rows
                stream.consumed = piece.size * rows_read // max(rows, rows_read, 1)
                yield from chunks(batch)


def _passed_over(rows: int) -> Iterator[Chunk]:
    if not 0 <= rows <= _MAX_GROUP_ROWS:
        raise pa.ArrowInvalid(f"a row group claims {rows:,} rows")
    for first in range(0, rows, _SKIPPED_AT_ONCE):
        count = min(_SKIPPED_AT_ONCE, rows - first)
        yield Chunk.parsed(8 * count, Records(count, filtered=list(range(1, count + 1))))


def _batch_rows(file: IO[bytes], group: Any, wanted: list[str], options: ReadOptions) -> int:
    """How many of a row group's rows to read at a time, unless it is refused."""
    columns = map(group.column, range(group.num_columns))
    read = [c for c in columns if any(_is_within(c.path_in_schema, path) for path in wanted)]
    usual = group.total_byte_size // max(1, group.num_rows)
    most = check_pages(file, read, options) + dictionary_bytes(file, read)
    fitting = min(CHUNK_BYTES // max(1, usual), _MAX_BATCH_BYTES // max(1, most))
    return int(min(_MAX_BATCH_ROWS, max(1, fitting)))


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def read_arrow(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    with opened(stream) as file:
        reader = _arrow_reader(file)
        is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
        columns, chunks = select_columns(reader.schema, options)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        sizes = arrow_batch_sizes(file, 0 if is_stream else 8)
        for batch in _within_limit(iter(batches), sizes, options):
            if not stream.piece.source.compression:
                stream.consumed = file.tell()
            _validate(batch, columns)
            yield from chunks(batch)
        if is_stream and file.read(1):
            raise pa.ArrowInvalid("more data follows the stream's end")


def _within_limit(
    batches: Iterator[pa.RecordBatch], sizes: Iterator[tuple[int, int]], options: ReadOptions
) -> Iterator[pa.RecordBatch]:
    while True:
        check_expansion("batch", *next(sizes, (0, 0)), options)
        if (batch := next(batches, None)) is None:
            return
        yield batch


def _validate(batch: pa.RecordBatch, wanted: list[str]) -> None:
    """Arrow trusts a file's offsets, and a wrong one would abort the process."""
    batch.validate()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if any(_is_within(path, name) for path in wanted):
            try:
                column.validate(full=True)
            except pa.ArrowInvalid as error:
                if "UTF8" not in str(error):  # which rejects only its own row
                    raise


def _arrow_reader(file: IO[bytes]) -> Any:
    if file.read(6) == b"ARROW1":
        return pa.ipc.open_file(file)
    # Told the size, pyarrow does not make room for whatever length a damaged header gives.
    return pa.ipc.open_stream(pa.PythonFile(file, "r").get_stream(0, file.seek(0, 2)))


def _unpacked(stream: PieceStream) -> Iterator[bytes]:
    """Judged by what has been read so far, so that a refusal is quick however large the file."""
    source, size = stream.piece.source, 0
    for block in stream.binary():
        if (size := size + len(block)) > max(ALWAYS_UNPACKED, MAX_RATIO * stream.consumed):
            raise InputError(
                f"{format_size(stream.consumed)} of {source.compression} data unpacks past the "
                f"limit of {format_size(ALWAYS_UNPACKED)}, or {MAX_RATIO} times its size",
                "If the file is sound, unpack it first.",
            )
        yield block


@contextmanager
def opened(stream: PieceStream) -> Iterator[IO[bytes]]:
    source = stream.piece.source
    try:
        if source.compression:  # both formats need to seek
            with closing(storage.Spill()) as spill:
                for block in _unpacked(stream):
                    spill.write(block)
                spill.file.seek(0)
                yield spill.file
        else:
            with storage.open_read(source.file.path) as file:
                yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Only a damaged length asks for a terabyte at once.
        if isinstance(error, MemoryError) and not re.search(r"size \d{13}", str(error)):
            raise
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the data's
            with storage.explained("read", source.file.path):
                raise
        raise InputError(
            f"the {source.format} data is truncated or corrupt ({str(error).strip()})",
            "Download or copy the file again.",
        ) from error
