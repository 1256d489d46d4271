"""From Arrow's batches of rows, whichever file they came from, to chunks of records."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from dprep.formats.corpus.keys import (
    MissingKeyError,
    as_text,
    cell_text,
    find_column,
    follow,
    map_as_object,
    missing_key,
    not_utf8,
    record_columns,
)
from dprep.formats.corpus.packed import PackedTexts
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records
from dprep.formats.corpus.scanners import pack_strings
from dprep.formats.corpus.where import Where, where_of
from dprep.formats.corpus.where_tables import Chunker, Places, filtered_chunks, nested_column
from dprep.formats.errors import InputError

_LEAST_ROW_BYTES = 64  # a null takes none until it is parsed
_MATERIALISED_BYTES = 64 * CHUNK_BYTES
_PLAIN = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def select_columns(schema: pa.Schema, options: ReadOptions) -> tuple[list[str], Chunker]:
    """The columns to read, and what makes chunks of a batch."""
    if options.record_keys or options.fields is not None:
        names = {key: schema.names[n] for key, n in record_columns(schema.names, options).items()}
        columns, chunks = list(names.values()), partial(_row_chunks, names, options)
    else:
        fields, rest = _locate(schema, options.text_key)
        columns, chunks = [".".join(fields)], partial(_text_chunks, fields, rest, options)
    if options.where:
        places = where_places(schema, where := where_of(options.where))
        columns += (".".join(fields) for fields, _ in places.values())
        chunks = partial(filtered_chunks, where, places, chunks)
    return list(dict.fromkeys(columns)), chunks


def where_places(schema: pa.Schema, where: Where) -> Places:
    """A column that only other files have is null here."""
    places = {}
    for key in where.keys:
        with suppress(MissingKeyError):
            places[key] = _locate(schema, key)
    return places


def _locate(schema: pa.Schema, key: str) -> tuple[list[str], str]:
    """The nested fields that lead to a key, and any rest of it to follow in each row."""
    fields: list[str] = []
    level, rest = list(schema), key
    while True:
        names = [field.name for field in level]
        step, _, after = rest.partition(".")
        if (index := find_column(rest, names)) is not None:
            return [*fields, names[index]], ""
        if (index := find_column(step, names)) is None:
            present = (".".join([*fields, name]) for name in names)
            raise missing_key(key, present, "column")
        fields, rest = [*fields, names[index]], after
        if not pa.types.is_struct(level[index].type):
            return fields, rest
        level = list(level[index].type)


def _row_chunks(
    names: dict[str, str], options: ReadOptions, batch: pa.RecordBatch
) -> Iterator[Chunk]:
    columns = [nested_column(batch, [name]) for name in names.values()]
    rows = pa.StructArray.from_arrays(columns, list(names))
    return _chunks(rows, partial(_parse_rows, as_json=options.fields is None), options)


def _text_chunks(
    fields: list[str], rest: str, options: ReadOptions, batch: pa.RecordBatch
) -> Iterator[Chunk]:
    for part in _materialise(nested_column(batch, fields)):
        yield from _chunks(part, partial(_parse, rest=rest, options=options), options)


def _materialise(column: pa.Array) -> Iterator[pa.Array]:
    """Rows may share one stored text, so a small batch can stand for any number of bytes."""
    if pa.types.is_dictionary(column.type):
        values = column.dictionary
        values = values.cast(_PLAIN[values.type]) if values.type in _PLAIN else values
        longest = _longest(values)
        parts = (values.take(indices) for indices in _slices(column.indices, longest))
    elif column.type in _PLAIN and len(column):
        # A view is four numbers, of which the first is its length.
        views = np.frombuffer(column.buffers()[1], np.int32, 4 * (column.offset + len(column)))
        parts = (part.cast(_PLAIN[part.type]) for part in _slices(column, int(views[::4].max())))
    else:
        return iter([column])
    return parts


def _longest(values: pa.Array) -> int:
    """The bytes of the longest value, or more."""
    import pyarrow.compute as pc  # slow to import, and most files have no use for it

    if values.type in (pa.string(), pa.binary(), *_PLAIN.values()):
        return pc.max(pc.binary_length(values)).as_py() or 0
    return int(values.nbytes)


def _slices(column: pa.Array, longest: int) -> Iterator[pa.Array]:
    rows = max(1, _MATERIALISED_BYTES // max(1, longest))
    return (column[start : start + rows] for start in range(0, len(column), rows))


def _chunks(
    column: pa.Array, parse: Callable[[pa.Array], Records], options: ReadOptions
) -> Iterator[Chunk]:
    pending = [column]
    while pending:
        column = pending.pop()
        size = column.nbytes
        held = max(size, _LEAST_ROW_BYTES * len(column))
        if len(column) > 1 and (held > 2 * CHUNK_BYTES or size > options.max_record_size):
            half = len(column) // 2
            pending += column[half:], column[:half]
        elif size > options.max_record_size:
            yield Chunk.rejected(options.too_large())._replace(size=size)
        else:
            yield Chunk(held, partial(parse, column), len(column))


def _parse_rows(rows: pa.Array, as_json: bool) -> Records:
    records = Records(span=len(rows))
    for number, row in enumerate(rows, 1):
        try:
            value = _as_objects(row.as_py(), keep_nulls=not as_json)
            if as_json:
                value = json.dumps(value, ensure_ascii=False, default=cell_text)
            records.add(number, value)
        except UnicodeDecodeError as error:
            problem = f"{not_utf8(error).message}: the row holds binary data, perhaps an image"
            records.reject(number, InputError(problem, "Only text can be read."))
        except (ValueError, OverflowError) as error:
            records.reject(number, _unreadable(error))
    return records


def _unreadable(error: Exception) -> InputError:
    """Such as a date after the year 9999."""
    return InputError(f"the row holds a value that Python cannot represent ({error})")


def _as_objects(value: object, keep_nulls: bool) -> object:
    """A table gives each object the keys of all the others, as nulls."""
    if isinstance(value := map_as_object(value), dict):
        kept = (key for key in value if keep_nulls or value[key] is not None)
        return {key: _as_objects(value[key], keep_nulls) for key in kept}
    return [_as_objects(item, keep_nulls) for item in value] if isinstance(value, list) else value


def _packed(column: pa.Array) -> PackedTexts:
    column.validate(full=True)
    _, offsets, data = column.buffers()
    width = np.int32 if column.type == pa.string() else np.int64
    own = np.frombuffer(offsets, width, column.offset + len(column) + 1)[column.offset :]
    return pack_strings(np.frombuffer(data or b"", np.uint8), own.astype(np.int64))


def _parse(column: pa.Array, rest: str, options: ReadOptions) -> Records:
    records = Records(span=len(column))
    if (
        column.type in (pa.string(), pa.large_string())
        and len(column) > column.null_count == 0
        and not rest
    ):
        with suppress(UnicodeDecodeError, pa.ArrowInvalid):
            texts = _packed(column) if options.packed else column.to_pylist()
            return Records(len(column), texts, list(range(1, len(column) + 1)))
    walked = options.text_key.removesuffix(rest)
    for row, cell in enumerate(column, 1):
        try:
            value = cell.as_py()
            records.add(row, as_text(follow(value, rest, walked) if rest else value, options))
        except UnicodeDecodeError as error:
            records.reject(row, not_utf8(error))
        except (ValueError, OverflowError) as error:
            records.reject(row, _unreadable(error))
        except InputError as error:
            records.reject(row, error)
    return records
