"""Click logs as Parquet, converted a column at a time."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from dprep.formats.base.jit import inlined, kernel
from dprep.formats.base.units import KIB, MIB
from dprep.formats.corpus.columnar import opened
from dprep.formats.corpus.expansion import check_pages
from dprep.formats.corpus.source import CorpusFile, Piece, PieceStream
from dprep.formats.criteo import scanner
from dprep.formats.criteo.columns import FIRST_ID, IGNORED, LABEL, ClickFile, slots_of
from dprep.formats.criteo.rows import ClickChunk, ClickRows, Hashes, Int32s
from dprep.formats.criteo.scanner import RowMask
from dprep.formats.errors import InputError

Bitmap = npt.NDArray[np.uint8]

_BATCH_ROWS = 32768
_MAX_BATCH_BYTES = 64 * MIB
_SMALL_DICTIONARY = 160 * KIB
_MAX_BYTES_PER_INDEX = 3


def describe(source: CorpusFile) -> ClickFile:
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
    return ClickFile(source, slots, rows)


def read_parquet(table: ClickFile, stream: PieceStream) -> Iterator[ClickChunk]:
    piece = stream.piece
    with opened(stream) as file:
        metadata = pq.ParquetFile(file).metadata
        groups = range(*piece.row_groups or [metadata.num_row_groups])
        total, done = sum(metadata.row_group(group).num_rows for group in groups), 0
        for group in groups:
            described = metadata.row_group(group)
            row_bytes = check_pages(file, map(described.column, range(described.num_columns)))
            batch_rows = min(_BATCH_ROWS, 1 + _MAX_BATCH_BYTES // max(1, row_bytes))
            parquet = pq.ParquetFile(
                file,
                metadata=metadata,
                read_dictionary=_dictionary_columns(described),
                buffer_size=256 * KIB,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in parquet.iter_batches(batch_rows, [group], use_threads=False):
                _check_indices(batch)
                done += batch.num_rows
                stream.consumed = piece.size * done // max(total, done, 1)
                yield ClickChunk(batch.nbytes, partial(_parse, table, batch))


def _dictionary_columns(group: pq.RowGroupMetaData) -> list[int]:
    """String columns with so few distinct values that parsing only their dictionary is faster."""
    return [
        number
        for number, column in enumerate(map(group.column, range(group.num_columns)))
        if column.physical_type == "BYTE_ARRAY"
        and column.has_dictionary_page
        and column.data_page_offset - column.dictionary_page_offset < _SMALL_DICTIONARY
        and column.total_uncompressed_size < _MAX_BYTES_PER_INDEX * column.num_values
    ]


def _check_indices(batch: pa.RecordBatch) -> None:
    """Arrow checks a dictionary's indices only when it builds the array, not when it reads one."""
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            pa.DictionaryArray.from_arrays(column.indices, column.dictionary, safe=True)


def _is_text(kind: pa.DataType) -> bool:
    strings = pa.string(), pa.large_string(), pa.string_view()
    return kind in (*strings, pa.binary(), pa.large_binary(), pa.null())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _parse(table: ClickFile, batch: pa.RecordBatch) -> ClickRows:
    rows = ClickRows.allocate(batch.num_rows)
    unknown = np.zeros(len(rows), np.bool_)
    for column, slot in zip(batch.columns, table.slots, strict=True):
        if slot >= FIRST_ID:
            _copy_ids(column, rows.ids[slot - FIRST_ID], unknown)
        elif slot != IGNORED:
            _copy_numbers(column, slot, rows.numbers, unknown)
    records = (
        (row, json.dumps([_as_text(column[row]) for column in batch.columns]))
        for row in np.flatnonzero(unknown).tolist()
    )
    rows.parse_in_python(records, json.loads, table.slots)
    return rows


def _copy_ids(column: pa.Array, ids: Hashes, unknown: RowMask) -> None:
    if pa.types.is_dictionary(column.type):
        count = len(column.dictionary) + 1  # the last stands for null
        distinct, unparsed = np.zeros(count, np.uint32), np.zeros(count, np.bool_)
        _copy_ids(column.dictionary, distinct[:-1], unparsed[:-1])
        _look_up(*_values(column.indices, np.int32), distinct, unparsed, ids, unknown)
        return
    if column.type not in (pa.string(), pa.binary()):
        column = column.cast(pa.binary())
    _, offsets, text = column.buffers()
    # Parquet stores nothing for a null, so it arrives as an empty string.
    starts = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    scanner.scan_ids(np.frombuffer(text or b"", np.uint8), starts, ids, unknown)


def _copy_numbers(column: pa.Array, slot: int, numbers: Int32s, unknown: RowMask) -> None:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if _is_number(column.type) or column.null_count == len(column):
        _take_integers(*_values(column, np.float64), slot, numbers, unknown)
    else:
        unknown[:] = True


def _values(column: pa.Array, dtype: type[np.number]) -> tuple[npt.NDArray[Any], Bitmap, int]:
    """A column's values, its validity bitmap, and its offset in that bitmap."""
    column = column.cast(pa.from_numpy_dtype(dtype), safe=False)
    bits, values = column.buffers()
    return (
        np.frombuffer(values, dtype)[column.offset : column.offset + len(column)],
        np.frombuffer(bits or b"", np.uint8),
        column.offset,
    )


@inlined
def _is_present(bits: Bitmap, at: int) -> bool:
    return len(bits) == 0 or bool(bits[at >> 3] >> (at & 7) & 1)


@kernel
def _look_up(
    indices: Int32s,
    bits: Bitmap,
    first_bit: int,
    distinct: Hashes,
    unparsed: RowMask,
    ids: Hashes,
    unknown: RowMask,
) -> None:
    null = len(distinct) - 1
    for row in range(len(ids)):
        index = indices[row] if _is_present(bits, first_bit + row) else null
        ids[row] = distinct[index]
        unknown[row] |= unparsed[index]


@kernel
def _take_integers(
    values: npt.NDArray[np.float64],
    bits: Bitmap,
    first_bit: int,
    slot: int,
    numbers: Int32s,
    unknown: RowMask,
) -> None:
    low, high = (0, 1) if slot == LABEL else (-(1 << 31), (1 << 31) - 1)
    for row in range(len(values)):
        value = values[row]
        missing = (not _is_present(bits, first_bit + row)) | np.isnan(value)
        known = (low <= value) & (value <= high) & (value == np.floor(value)) & (not missing)
        numbers[row, slot] = value if known else 0
        unknown[row] |= (slot == LABEL) if missing else not known


def _as_text(cell: pa.Scalar) -> str:
    if cell.is_valid and pa.types.is_dictionary(cell.type):
        cell = cell.value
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
