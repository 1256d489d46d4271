"""Parquet and Arrow. Only the columns that are needed are read."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.corpus.keys import (
    as_text,
    find_column,
    follow,
    missing_key,
    not_utf8,
    record_columns,
)
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records
from dprep.formats.corpus.source import Piece, PieceStream
from dprep.formats.errors import InputError

# Repeated values are stored once, so a row may be far larger than its share of the file.
_MAX_BATCH_ROWS = 128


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
            pieces.append(
                replace(
                    whole, start=start, end=end, row_groups=(first, last), rows_before=rows[first]
                )
            )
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
        columns, chunks = _selection(table.schema_arrow, options)
        numbers = range(*piece.row_groups or [table.num_row_groups])
        groups = {number: table.metadata.row_group(number) for number in numbers}
        rows, rows_read = sum(group.num_rows for group in groups.values()), 0
        for number, group in groups.items():
            row_bytes = max(1, group.total_byte_size // max(1, group.num_rows))
            batch_rows = min(_MAX_BATCH_ROWS, max(1, CHUNK_BYTES // row_bytes))
            for batch in table.iter_batches(
                batch_rows, [number], columns=columns, use_threads=False
            ):
                rows_read += batch.num_rows
                stream.consumed = piece.size * rows_read // rows
                yield from chunks(batch)


def read_arrow(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    with opened(stream) as file:
        reader = _arrow_reader(file)
        is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
        columns, chunks = _selection(reader.schema, options)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            if not stream.piece.source.compression:
                stream.consumed = file.tell()
            _validate(batch, columns)
            yield from chunks(batch)
        if is_stream and file.read(1):
            raise pa.ArrowInvalid("more data follows the stream's end")
        file.seek(-8, 2)
        if is_stream and not file.read().endswith(b"\0\0\0\0"):
            raise pa.ArrowInvalid("the stream has no end marker")


def _validate(batch: pa.RecordBatch, wanted: list[str]) -> None:
    """Arrow trusts a file's offsets, and a wrong one would abort the process."""
    batch.validate()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if any(f"{path}.".startswith(f"{name}.") for path in wanted):
            try:
                column.validate(full=True)
            except pa.ArrowInvalid as error:
                if "UTF8" not in str(error):  # which rejects only its own row
                    raise


def _arrow_reader(file: IO[bytes]) -> Any:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


@contextmanager
def opened(stream: PieceStream) -> Iterator[IO[bytes]]:
    source = stream.piece.source
    try:
        if source.compression:  # both formats need to seek
            with closing(storage.Spill()) as spill:
                for block in stream.binary():
                    spill.write(block)
                spill.file.seek(0)
                yield spill.file
        else:
            with storage.open_read(source.file.path) as file:
                yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the data's
            with storage.explained("read", source.file.path):
                raise
        raise InputError(
            f"the {source.format} data is truncated or corrupt ({str(error).strip()})",
            "Download or copy the file again.",
        ) from error


def _selection(
    schema: pa.Schema, options: ReadOptions
) -> tuple[list[str], Callable[[pa.RecordBatch], Iterator[Chunk]]]:
    """The columns to read, and what makes chunks of a batch."""
    if options.record_keys:
        names = {key: schema.names[n] for key, n in record_columns(schema.names, options).items()}
        return list(names.values()), partial(_row_chunks, names, options)
    fields, rest = _locate(schema, options)
    return [".".join(fields)], partial(_text_chunks, fields, rest, options)


def _locate(schema: pa.Schema, options: ReadOptions) -> tuple[list[str], str]:
    """The nested fields that lead to the text, and any rest of the key to follow in each row."""
    fields: list[str] = []
    level, rest = list(schema), options.text_key
    while True:
        names = [field.name for field in level]
        step, _, after = rest.partition(".")
        if (index := find_column(rest, names)) is not None:
            return [*fields, names[index]], ""
        if (index := find_column(step, names)) is None:
            present = (".".join([*fields, name]) for name in names)
            raise missing_key(options.text_key, present, "column")
        fields, rest = [*fields, names[index]], after
        if not pa.types.is_struct(level[index].type):
            return fields, rest
        level = list(level[index].type)


def _row_chunks(
    names: dict[str, str], options: ReadOptions, batch: pa.RecordBatch
) -> Iterator[Chunk]:
    rows = pa.StructArray.from_arrays([batch.column(name) for name in names.values()], list(names))
    return _chunks(rows, _parse_rows, options)


def _text_chunks(
    fields: list[str], rest: str, options: ReadOptions, batch: pa.RecordBatch
) -> Iterator[Chunk]:
    column = batch.column(fields[0])
    for name in fields[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_string_view(column.type):  # a slice of views cannot tell its own size
        column = column.cast(pa.large_string())
    return _chunks(column, partial(_parse, rest=rest, options=options), options)


def _chunks(
    column: pa.Array, parse: Callable[[pa.Array], Records], options: ReadOptions
) -> Iterator[Chunk]:
    pending = [column]
    while pending:
        column = pending.pop()
        size = column.nbytes
        if len(column) > 1 and size > min(2 * CHUNK_BYTES, options.max_record_size):
            half = len(column) // 2
            pending += column[half:], column[:half]
        elif size > options.max_record_size:
            yield Chunk.rejected(options.too_large())
        else:
            yield Chunk(size, partial(parse, column))


def _parse_rows(rows: pa.Array) -> Records:
    records = Records(span=len(rows))
    for number, row in enumerate(rows, 1):
        try:
            value = _without_nulls(row.as_py())
            records.add(number, json.dumps(value, ensure_ascii=False, default=_cell_text))
        except UnicodeDecodeError as error:
            records.reject(number, not_utf8(error))
    return records


def _without_nulls(value: object) -> object:
    """A table gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _cell_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _parse(column: pa.Array, rest: str, options: ReadOptions) -> Records:
    records = Records(span=len(column))
    if column.type in (pa.string(), pa.large_string()) and not column.null_count and not rest:
        try:
            records.texts = column.to_pylist()
            records.lines = list(range(1, len(column) + 1))
            return records
        except UnicodeDecodeError:
            pass
    walked = options.text_key.removesuffix(rest)
    for row, cell in enumerate(column, 1):
        try:
            value = cell.as_py()
            records.add(row, as_text(follow(value, rest, walked) if rest else value, options))
        except UnicodeDecodeError as error:
            records.reject(row, not_utf8(error))
        except InputError as error:
            records.reject(row, error)
    return records
