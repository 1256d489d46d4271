"""Whether the start of a text is a table, and how it splits into a header and rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from dprep.formats.corpus.delimited import split_rows
from dprep.formats.corpus.records import InputFormat
from dprep.formats.corpus.source import Dialect

Keys = tuple[str, ...]

_ROWS = 30
_MAX_TITLE_LINES = 10
_COLUMN_NAME = re.compile(r"\w[\w .:/#()-]{0,39}")
_SENTENCE_END = re.compile(r"\w \w+[.!?]\W*\Z")
_DELIMITERS = {"csv": ",;|\t", "tsv": "\t", "tsv-raw": "\t"}
_EXCELS_HINT = re.compile(r'"?sep=([,;|\t])"?\n', re.IGNORECASE)


class _Candidate(NamedTuple):
    """One way to read the lines from some line on."""

    dialect: Dialect
    header: list[str]
    rows: list[list[str]]

    @property
    def names(self) -> list[str]:
        """pandas leaves its index unnamed, and a spreadsheet pads rows with empty cells."""
        last = max(number for number, name in enumerate(self.header) if name)
        return self.header[not self.header[0] : last + 1]

    @property
    def is_named(self) -> bool:
        return len(self.names) > 1 and all(map(_COLUMN_NAME.fullmatch, self.names))

    @property
    def is_sentence(self) -> bool:
        """Such as `We take images, text, and audio.`"""
        return self.dialect.spaced and bool(_SENTENCE_END.search(self.header[-1]))

    @property
    def agreeing(self) -> float:
        """The share of the rows that are as wide as the header."""
        return sum(len(row) == len(self.header) for row in self.rows) / max(1, len(self.rows))

    def splits_better(self, other: "_Candidate") -> bool:
        """A title with a comma in it seems to head any rows whose text has one too."""
        return self.dialect.delimiter != other.dialect.delimiter and self.agreeing > other.agreeing

    def has(self, keys: Keys) -> bool:
        return any(_is_key(name, keys) for name in self.header)


def find_dialect(
    head: str, keys: Keys, forced: InputFormat | None, claimed: InputFormat | None, *, whole: bool
) -> Dialect | None:
    """None for prose. `whole` says whether `head` is all of the file."""
    lines = [f"{line}\n" for line in head.split("\n")]
    lines = lines if whole or len(lines) == 1 else lines[:-1]
    stated = forced or (claimed if claimed in ("csv", "tsv") else None)
    delimiters, alone = _DELIMITERS.get(forced or "", "\t,;|"), "," if stated == "csv" else "\t"
    if (hint := _EXCELS_HINT.match(head)) and hint[1] in delimiters:
        stated, delimiters, alone = stated or "csv", hint[1], hint[1]
    starts = [number for number, line in enumerate(lines) if line.strip()][: 1 + _MAX_TITLE_LINES]
    tables = (
        list(_tables(lines[start:], start if below else 0, delimiters, forced, whole))
        for below, start in enumerate(starts)
    )
    if not stated:
        return _by_content_alone(next(tables, []), keys, whole)

    one_column = Dialect(alone, quoted=stated != "tsv-raw")
    cells = [lines[start].strip().strip('"') for start in starts] or [""]
    if _is_key(cells[0], keys):
        return one_column
    if dialect := _below_titles(list(tables), keys):
        return dialect
    if _COLUMN_NAME.fullmatch(cells[0]) and " " not in cells[0]:
        return one_column
    keyed = (start for start, cell in zip(starts, cells, strict=False) if _is_key(cell, keys))
    if title_lines := next(keyed, 0):
        return replace(one_column, title_lines=title_lines)
    return one_column if forced else None


def _by_content_alone(tables: list[_Candidate], keys: Keys, whole: bool) -> Dialect | None:
    """Nothing but the content says that this is a table, so it must plainly be one."""
    tables = [table for table in tables if not table.is_sentence]
    for table in tables:
        tabular = table.agreeing > 0.5 if table.rows else not whole and table.is_named
        if table.has(keys) and tabular:
            return table.dialect
    # Without the key it is a table all the same, and its reader will list the columns.
    plain = (t.dialect for t in tables if t.is_named and t.agreeing == 1 and not t.dialect.spaced)
    return next(plain, None)


def _below_titles(by_line: list[list[_Candidate]], keys: Keys) -> Dialect | None:
    """The first line that holds the key, or heads a table without it, is the header."""
    keyless: _Candidate | None = None
    for below, tables in enumerate(by_line):
        for table in tables:
            # A row of data may hold the key as a word.
            is_data = below and any(map(str.isdigit, table.header))
            if table.has(keys) and not is_data and (not keyless or table.splits_better(keyless)):
                return table.dialect
        for table in tables:
            filled = len(table.names) > 1 and all(table.names)
            if table.agreeing > 0.5 and (table.is_named or (filled and not below)):
                keyless = keyless or table
    if keyless:
        return keyless.dialect
    first = by_line[0] if by_line else []
    return next((table.dialect for table in first if table.is_named or table.agreeing == 1), None)


def _tables(
    lines: list[str], title_lines: int, delimiters: str, forced: InputFormat | None, whole: bool
) -> Iterator[_Candidate]:
    """One for each delimiter that splits the first line."""
    for delimiter in filter(lines[0].__contains__, delimiters):
        cells = lines[0].rstrip().split(delimiter)[1:]
        spaced = any(cells) and all(cell.startswith(" ") for cell in cells if cell)
        raw = forced == "tsv-raw" if forced else delimiter == "\t" and _never_quotes(lines, whole)
        dialect = Dialect(delimiter, not raw, title_lines, spaced)
        if (rows := _rows(lines, dialect)) and len(rows[0]) > 1:
            yield _Candidate(dialect, rows[0], rows[1:])


def _never_quotes(lines: list[str], whole: bool) -> bool:
    """Whether tab-separated lines are regular as they stand, and broken if read as quoted."""
    try:
        list(split_rows(lines, Dialect("\t")))
    except csv.Error as error:
        only_cut = not whole and "end of data" in str(error)
        return not only_cut and len({line.count("\t") for line in lines if line.strip()}) == 1
    return False


def _rows(lines: list[str], dialect: Dialect) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        for row in islice(filter(any, split_rows(lines, dialect)), _ROWS):
            rows.append(row)
    return rows


def _is_key(name: str, keys: Keys) -> bool:
    return name.strip().casefold() in map(str.casefold, keys)
