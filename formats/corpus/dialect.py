"""Whether the start of a text is a table, and how it splits into a header and rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from dprep.formats.corpus.delimited import split_rows
from dprep.formats.corpus.records import InputFormat
from dprep.formats.corpus.source import Dialect

Keys = tuple[str, ...]

_ROWS = 30
_MAX_TITLE_LINES = 10
_COLUMN_NAME = re.compile(r"\w[\w .:/#()-]{0,39}")
_DELIMITERS = {"csv": ",;|\t", "tsv": "\t", "tsv-raw": "\t"}


def find_dialect(
    head: str, keys: Keys, forced: InputFormat | None, claimed: InputFormat | None, *, whole: bool
) -> Dialect | None:
    """None for prose. `whole` says whether `head` is all of the file."""
    lines = [f"{line}\n" for line in head.split("\n")]
    lines = lines if whole or len(lines) == 1 else lines[:-1]
    told = forced or (claimed if claimed in ("csv", "tsv") else None)
    first = next((line for line in lines if line.strip()), "").strip().strip('"')
    one_column = Dialect("," if told == "csv" else "\t", quoted=told != "tsv-raw")
    if told and _is_key(first, keys):
        return one_column

    tables = [
        (dialect, rows)
        for dialect in _dialects(lines, forced, titled=bool(told), whole=whole)
        if (rows := _rows(lines[dialect.title_lines :], dialect)) and len(rows[0]) > 1
    ]
    for dialect, (header, *rows) in tables:
        agreeing = sum(len(row) == len(header) for row in rows)
        tabular = 2 * agreeing > len(rows) if rows else not whole and _are_names(header)
        if any(_is_key(name, keys) for name in header) and (told or tabular):
            return dialect
    # Without the key it is a table all the same, and its reader will list the columns.
    for dialect, (header, *rows) in tables:
        regular = len(rows) > 0 and all(len(row) == len(header) for row in rows)
        if not dialect.title_lines and (any if told else all)([_are_names(header), regular]):
            return dialect
    one_word = _COLUMN_NAME.fullmatch(first) and " " not in first
    return one_column if forced or (told and one_word) else None


def _dialects(
    lines: list[str], forced: InputFormat | None, *, titled: bool, whole: bool
) -> Iterator[Dialect]:
    """For each delimiter, the first line that it splits into several cells is the header."""
    filled = [number for number, line in enumerate(lines) if line.strip()]
    for delimiter in _DELIMITERS.get(forced or "", "\t,;|"):
        for start in filled[: 1 + titled * _MAX_TITLE_LINES]:
            cells = next(csv.reader([lines[start].replace("\r", " ")], delimiter=delimiter))
            # A spreadsheet pads a title with empty cells, and pandas leaves its index unnamed.
            if len(cells) > 1 and (any(cells[1:]) or not titled):
                raw = delimiter == "\t" and not forced and _never_quotes(lines[start:], whole)
                quoted = not raw and forced != "tsv-raw"
                yield Dialect(delimiter, quoted, start if start > filled[0] else 0)
                break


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


def _are_names(header: list[str]) -> bool:
    names = header if header[0] else header[1:]
    return len(names) > 1 and all(_COLUMN_NAME.fullmatch(name) for name in names)
