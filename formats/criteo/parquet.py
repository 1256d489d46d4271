"""Click logs as Parquet, converted a column at a time."""

import json
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dprep.formats.corpus.columnar import opened
from dprep.formats.corpus.source import Piece, PieceStream, Source
from dprep.formats.criteo import scanner
from dprep.formats.criteo.columns import FIRST_ID, IGNORED, LABEL, slots_of
from dprep.formats.criteo.rows import INT32, Chunk, Hashes, Int32s, Rows
from dprep.formats.criteo.scanner import Marks
from dprep.formats.criteo.sniff import Table
from dprep.formats.errors import InputError
from dprep.formats.units import KIB

_BATCH_ROWS = 16384


def describe(source: Source) -> Table:
    with opened(PieceStream(Piece(source, 0, 0, source.file.size))) as file:
        table = pq.ParquetFile(file)
        schema, rows = table.schema_arrow, table.metadata.num_rows
    slots = slots_of(schema.names)
    for field, slot in zip(schema, slots, strict=True):
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if slot >= FIRST_ID and not _is_text(kind):
            raise InputError(
                f"column {field.name} holds {kind} values, not hexadecimal strings",
                "Export the ids as strings: an id such as 12345678 only looks like a number.",
            )
        if 0 <= slot < FIRST_ID and not (_is_text(kind) or _is_number(kind)):
            raise InputError(f"column {field.name} holds {kind} values", "Export it as integers.")
    return Table(source, slots, rows)


def read_parquet(table: Table, stream: PieceStream) -> Iterator[Chunk]:
    piece = stream.piece
    with opened(stream) as file:
        parquet = pq.ParquetFile(
            file, buffer_size=256 * KIB, pre_buffer=False, page_checksum_verification=True
        )
        groups = range(*piece.row_groups or [parquet.num_row_groups])
        total, done = sum(parquet.metadata.row_group(group).num_rows for group in groups), 0
        for group in groups:
            for batch in parquet.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                done += batch.num_rows
                stream.consumed = piece.size * done // total
                yield Chunk(batch.nbytes, partial(_parse, table, batch))


def _is_text(kind: pa.DataType) -> bool:
    strings = pa.string(), pa.large_string(), pa.string_view()
    return kind in (*strings, pa.binary(), pa.large_binary(), pa.null())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _parse(table: Table, batch: pa.RecordBatch) -> Rows:
    rows = Rows.allocate(batch.num_rows)
    unknown = np.zeros(len(rows), np.bool_)
    for column, slot in zip(batch.columns, table.slots, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if slot >= FIRST_ID:
            _copy_ids(column, rows.ids[slot - FIRST_ID], unknown)
        elif slot != IGNORED:
            _copy_numbers(column, slot, rows.numbers[:, slot], unknown)
    records = (
        (row, json.dumps([_spelt(column[row]) for column in batch.columns]))
        for row in np.flatnonzero(unknown).tolist()
    )
    rows.settle(records, json.loads, table.slots)
    return rows


def _copy_ids(column: pa.Array, ids: Hashes, unknown: Marks) -> None:
    column = column.cast(pa.large_binary())
    _, offsets, text = (column.fill_null(b"") if column.null_count else column).buffers()
    starts = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    scanner.scan_ids(np.frombuffer(text or b"", np.uint8), starts, ids, unknown)


def _copy_numbers(column: pa.Array, slot: int, numbers: Int32s, unknown: Marks) -> None:
    if not _is_number(column.type) and column.null_count < len(column):
        unknown[:] = True
        return
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if slot != LABEL:
        values = np.where(np.isnan(values), 0, values)
    low, high = (0, 1) if slot == LABEL else (INT32.min, INT32.max)
    known = (low <= values) & (values <= high) & (values == np.floor(values))
    unknown |= ~known
    numbers[:] = np.where(known, values, 0)


def _spelt(cell: pa.Scalar) -> str:
    if cell.is_valid and cell.type in (pa.string(), pa.large_string(), pa.string_view()):
        return str(cell.as_buffer().to_pybytes().decode(errors="replace").strip())
    match cell.as_py():
        case None:
            return ""
        case bool(flag):
            return str(int(flag))
        case bytes(raw):
            return raw.decode(errors="replace").strip()
        case value:
            return str(value).strip()
