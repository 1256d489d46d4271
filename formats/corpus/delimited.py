"""CSV and TSV with a header. Python's reader is used because it keeps count of lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from dprep.formats.base.text import LongLine, whole_lines
from dprep.formats.base.units import count_of
from dprep.formats.corpus.keys import as_string, as_text, find_column, missing_key, record_columns
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records
from dprep.formats.corpus.source import Dialect, PieceStream
from dprep.formats.corpus.where import where_of
from dprep.formats.errors import InputError

if TYPE_CHECKING:
    from _csv import Reader

_BOM = "\ufeff"
_BOMS_OF_JOINED_FILES = f'{_BOM}"', f"{_BOM}\n"
"""Where files were joined. Before anything else, a byte order mark may be part of a text."""
_NUMBER_OR_ID = re.compile(r"[^\s\d]*\d\S*")


def split_rows(lines: Iterable[str], dialect: Dialect) -> "Reader":
    csv.field_size_limit(2**31 - 1)  # our own limit is on the record
    return csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=True,
    )


class _RowLines:
    """Feeds the CSV reader, keeping the lines of the row that it is on."""

    def __init__(self, stream: PieceStream, options: ReadOptions) -> None:
        self.row: list[str] = []
        self.row_size = 0
        self._stream = stream
        self._options = options

    def start_row(self) -> None:
        self.row, self.row_size = [], 0

    def __iter__(self) -> Iterator[str]:
        crlf = self._stream.piece.source.newline == "\r\n"
        for block in whole_lines(self._stream.text(), self._options.max_record_size):
            # In either case the row's end cannot be told from a line break inside quotes.
            if isinstance(block, LongLine):
                raise self._options.too_large()
            for line in io.BytesIO(block.replace(b"\r\n", b"\n") if crlf else block):
                self.row_size += len(line)
                if self.row_size > self._options.max_record_size + 1:
                    raise self._options.too_large()
                text = line.decode("utf-8", "surrogateescape")
                if text[0] == _BOM and not self.row and text.startswith(_BOMS_OF_JOINED_FILES):
                    text = text[1:]
                self.row.append(text)
                yield text


def read_delimited(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    dialect = stream.piece.source.dialect
    lines = _RowLines(stream, options)
    feed = iter(lines)
    records, size = Records(span=len(list(islice(feed, dialect.title_lines)))), 0
    rows = split_rows(feed, dialect)
    header: list[str] = []
    repeats: list[list[str]] = []
    columns: dict[str, int] = {}
    where, tested = where_of(options.where) if options.where else None, dict[str, int | None]()
    try:
        while True:
            lines.start_row()
            line = records.span + 1
            try:
                row = next(rows)
            except StopIteration:
                break
            except csv.Error as error:
                problem = _bad_quoting(error, dialect)
                if len(lines.row) > 1 or not header:  # other rows may have been swallowed
                    raise problem from error
                records.reject(line, problem, lines.row[0])
            else:
                if not header:
                    if any(row):
                        header, columns = row, _columns(row, options)
                        tested = {key: find_column(key, row) for key in where.keys} if where else {}
                        repeats = [row, [_BOM + row[0], *row[1:]]] if len(row) > 1 else []
                elif not options.input_format and _could_be_rows(lines.row, row, header, dialect):
                    problem = _joined_rows(len(lines.row), dialect)
                    if dialect.delimiter == "\t":  # then every quote of the file is in doubt
                        raise problem
                    records.reject(line, problem, "".join(lines.row))
                elif row in repeats:
                    pass  # files that were joined, or appended to, each bring their header
                elif lines.row[0].strip() or len(row) == len(header) > 1:
                    if dialect.spaced:
                        row[0] = _with_indent(row[0], lines.row[0])
                    try:
                        value = _cell(row, len(header), columns, options)
                        if not where or where.admits(records, line, _cells(row, tested)):
                            records.add(line, value)
                    except InputError as error:
                        records.reject(line, error, "".join(lines.row))
            records.span += len(lines.row)
            if (size := size + lines.row_size) >= CHUNK_BYTES:
                yield Chunk.parsed(size, records)
                records, size = Records(), 0
    except InputError:
        yield Chunk.parsed(size, records)
        raise
    yield Chunk.parsed(size, records)


def _columns(header: list[str], options: ReadOptions) -> dict[str, int]:
    if options.record_keys or options.fields is not None:
        return record_columns(header, options)
    key = options.text_key
    if (column := find_column(key, header)) is None:
        error = missing_key(key, header, "column")
        raise InputError(error.message, f"{error.cure} For plain text, pass --input-format text.")
    return {key: column}


def _cells(row: list[str], columns: dict[str, int | None]) -> dict[str, str | None]:
    """An empty cell is a table's null."""
    return {key: row[at] or None for key, at in columns.items() if at is not None and at < len(row)}


def _with_indent(cell: str, line: str) -> str:
    """Python skips the spaces that start a row too, though they follow no separator."""
    rest = line.lstrip(" ")
    return cell if rest.startswith('"') else " " * (len(line) - len(rest)) + cell


def _could_be_rows(lines: list[str], row: list[str], header: list[str], dialect: Dialect) -> bool:
    """Whether the lines that were read as one row may be several, joined by a stray quote."""
    if len(lines) == 1 or len(header) == 1:
        return False
    delimiter, filled = dialect.delimiter, [line for line in lines if line.strip(" \r\n")]
    if any(line.count(delimiter) != len(header) - 1 for line in filled):
        return False
    if delimiter == "\t":
        return True
    # A real text may well have as many commas in each line, so its lines must look like rows:
    # with a number or an id where this row has one, or else without a space after the commas.
    padding = '"\r\n ' if dialect.spaced else '"\r\n'
    columns = zip(*(line.split(delimiter) for line in filled), strict=True)
    if ids := [c for cell, c in zip(row, columns, strict=False) if _NUMBER_OR_ID.fullmatch(cell)]:
        return any(all(_NUMBER_OR_ID.fullmatch(cell.strip(padding)) for cell in c) for c in ids)
    joined = "".join(cell for cell in row if "\n" in cell)
    return dialect.spaced or not re.search(rf"[{delimiter}]\s", joined)


def _joined_rows(count: int, dialect: Dialect) -> InputError:
    cure = 'If they are separate rows, quote each field that holds a quote, and write it as "". '
    if dialect.delimiter == "\t":
        cure += "Pass --input-format tsv if fields are quoted, or else tsv-raw."
    else:
        cure += "If they are one row, pass --input-format csv."
    return InputError(f"a quote joins {count} lines that could each be a row", cure)


def _cell(row: list[str], width: int, columns: dict[str, int], options: ReadOptions) -> object:
    if not any(row):
        return "" if options.fields is None else {}
    if len(row) != width:
        cure = "Put quotes around text that holds the separator or a line break."
        if width == 1:  # as Excel saves one column, where its separator is a semicolon
            cure += " If commas are part of the text, pass --input-format tsv."
        expected = count_of(width, "field")
        raise InputError(f"expected {expected}, as in the header, found {len(row)}", cure)
    if options.fields is not None:
        cells = ((key, row[at].encode("utf-8", "surrogateescape")) for key, at in columns.items())
        return {key: as_string(cell, key) for key, cell in cells}
    if options.record_keys:
        text = json.dumps({key: row[column] for key, column in columns.items()}, ensure_ascii=False)
    else:
        text = row[columns[options.text_key]]
    return as_text(text.encode("utf-8", "surrogateescape"), options)


def _bad_quoting(error: csv.Error, dialect: Dialect) -> InputError:
    reason = str(error).partition(" - ")[0].replace("\t", "\\t")
    cure = 'Inside a quoted field, write a quote as "".'
    if dialect.delimiter == "\t":
        cure += " If this file never quotes its fields, pass --input-format tsv-raw."
    return InputError(f"the row's quoting is broken ({reason})", cure)
