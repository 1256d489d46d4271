"""`--where` on Arrow's batches, and on the statistics of Parquet's row groups."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dprep.formats.corpus.keys import value_at
from dprep.formats.corpus.records import Chunk, Records
from dprep.formats.corpus.where import Bounds, Where

Chunker = Callable[[pa.RecordBatch], Iterator[Chunk]]
Places = Mapping[str, tuple[list[str], str]]
"""For each key that the table has: the nested fields that lead to it, and any rest of it."""


def nested_column(batch: pa.RecordBatch, fields: list[str]) -> pa.Array:
    column = batch.column(fields[0])
    for name in fields[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    if "[ns" in str(column.type):  # only pandas can give Python a nanosecond
        return column.cast(_in_microseconds(column.type), safe=False)
    return column


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_in_microseconds(field.type)) for field in kind)
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _in_microseconds(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_in_microseconds(kind.value_type))
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.time64("us") if pa.types.is_time(kind) else pa.duration("us")


def filtered_chunks(
    where: Where, places: Places, chunks: Chunker, batch: pa.RecordBatch
) -> Iterator[Chunk]:
    columns, first = {key: nested_column(batch, fields) for key, (fields, _) in places.items()}, 0
    for chunk in chunks(batch):
        own = {key: column.slice(first, chunk.rows) for key, column in columns.items()}
        yield chunk._replace(parse=partial(_filtered, where, places, own, chunk))
        first += chunk.rows


def _filtered(where: Where, places: Places, columns: dict[str, pa.Array], chunk: Chunk) -> Records:
    values: dict[str, list[Any]] = dict.fromkeys(where.keys, [None] * chunk.rows)
    for key, column in columns.items():
        own, rest = _values(column), places[key][1]
        values[key] = [value_at(value, rest) for value in own] if rest else own
    left_out = Records(chunk.rows, filtered=(lines := where.left_out(values)) or [])
    for line, row in enumerate(zip(*values.values(), strict=True), 1) if lines is None else ():
        where.admits(left_out, line, dict(zip(values, row, strict=True)))
    return left_out if len(left_out) == chunk.rows else chunk.parse().without(left_out)


def _values(column: pa.Array) -> list[Any]:
    if column.type in (pa.float16(), pa.float32()):
        return [value and _as_written(value, column.type) for value in column.to_pylist()]
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # which must not end the file
        return list(map(_value, column))


def _value(cell: pa.Scalar) -> object:
    try:
        return cell.as_py()
    except UnicodeDecodeError as error:
        return error.object
    except (ValueError, OverflowError) as error:  # no test takes it, so its row is rejected
        return error


def _as_written(value: float, kind: pa.DataType) -> float:
    """A narrow float's 0.7 is less than 0.7, unless it is read by its shortest digits."""
    return float(str(np.dtype(f"f{kind.byte_width}").type(value)))


def group_bounds(group: Any, places: Places) -> Bounds:
    """Only of plain numbers and strings, whose order in the statistics is that of `--where`."""
    keys = {".".join(fields): key for key, (fields, rest) in places.items() if not rest}
    bounds = {}
    for column in map(group.column, range(group.num_columns)):
        known = column.statistics if column.path_in_schema in keys else None
        if known and known.has_min_max and known.logical_type.type in ("NONE", "INT", "STRING"):
            with suppress(UnicodeDecodeError):  # a writer may cut a string within a character
                edges = known.min, known.max
                if column.physical_type == "FLOAT":
                    edges = _as_written(edges[0], pa.float32()), _as_written(edges[1], pa.float32())
                if edges[0] <= edges[1]:  # which NaN is not
                    bounds[keys[column.path_in_schema]] = edges
    return bounds
