"""Click logs as text: cut into whole lines on one thread, and parsed on any."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from dprep.formats.base.text import LongLine, whole_lines
from dprep.formats.base.units import MIB
from dprep.formats.corpus.source import PieceStream
from dprep.formats.criteo import scanner
from dprep.formats.criteo.columns import FIRST_ID, ClickFile, is_header, slots_of
from dprep.formats.criteo.rows import ClickChunk, ClickRows
from dprep.formats.criteo.sniff import split_fields
from dprep.formats.errors import InputError, excerpt

BLOCK_BYTES = 4 * MIB
"""Also the longest line. Each block costs a write for every column, so they are large."""

_FEW_LINES = 128
_PART_OF_ID = re.compile(r"[0-9a-fA-F]{1,7}")
_COPY_AGAIN = "If the file was cut short, download or copy it again."


def read_text(
    table: ClickFile,
    stream: PieceStream,
    parse: Callable[[ClickFile, bytes], ClickRows] | None = None,
) -> Iterator[ClickChunk]:
    above = 0 if stream.piece.start else table.lines_above
    parse, unterminated = parse or parse_lines, False

    def chunk(block: bytes) -> ClickChunk:
        nonlocal above
        if above:
            *blanked, rest = block.split(b"\n", above)
            block, above = b"\n" * len(blanked) + rest, above - len(blanked)
        return ClickChunk(len(block), partial(_parse_last if unterminated else parse, table, block))

    def watched(blocks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal unterminated
        block = b"\n"
        for block in blocks:
            yield block
        unterminated = not block.endswith((b"\r", b"\n"))

    for size, read in stream.unread_lines(BLOCK_BYTES, BLOCK_BYTES * 7 // 8):
        unread = ClickChunk(size, partial(lambda read: parse(table, read()), read))
        yield chunk(read()) if above else unread
    for block in whole_lines(watched(stream.text()), BLOCK_BYTES):
        if isinstance(block, LongLine):
            error = InputError("the line is longer than 4 MiB", "Check the file's line ends.")
            yield ClickChunk(
                0, partial(ClickRows.rejected, error, block.head.decode(errors="replace"))
            )
        else:
            yield chunk(block)


def parse_lines(table: ClickFile, block: bytes) -> ClickRows:
    delimiter = table.source.dialect.delimiter
    if (header := table.numbered_header.encode()) and header in block:
        block = re.sub(rb"(?m)^(\xef\xbb\xbf)?%b\r?$" % re.escape(header), b"", block)
    rows, lines = scanner.scan_lines(block, delimiter, table.slots, table.least_fields)
    rows.padded = int(np.count_nonzero(lines.padded & ~lines.unknown))
    records = (
        (
            row,
            block[lines.ends[row] + 1 : lines.ends[row + 1]].decode(errors="replace").rstrip("\r"),
        )
        for row in np.flatnonzero(lines.unknown).tolist()
    )
    rows.parse_in_python(records, partial(checked_fields, table), table.slots)
    return rows


def parse_lowest(table: ClickFile, block: bytes) -> ClickRows:
    """Perhaps only the rows that may hold an integer below -1. Their `span` is the block's."""
    places, delimiter = np.empty(_FEW_LINES, np.int64), ord(table.source.dialect.delimiter)
    lines, signs = scanner.find_below_minus_one(np.frombuffer(block, np.uint8), delimiter, places)
    if signs > len(places):
        return parse_lines(table, block)
    starts = {block.rfind(b"\n", 0, place) + 1 for place in places[:signs].tolist()}
    chosen = b"".join(block[start : block.index(b"\n", start) + 1] for start in starts)
    rows = parse_lines(table, chosen) if chosen else ClickRows.allocate(0)
    rows.span = lines
    return rows


def checked_fields(table: ClickFile, line: str) -> list[str]:
    """A line's fields, if there are as many as there should be."""
    fields, columns = split_fields(line, table.source.dialect.delimiter), len(table.slots)
    if not fields or _repeats_header(table, fields):
        return []
    # An empty field too many may be a stray delimiter that has shifted the rest of the row.
    if any(fields[columns:]) or columns < len(fields) != table.usual_fields:
        column = next((at for at in range(columns, len(fields)) if fields[at]), columns)
        raise InputError(
            f"column {column + 1}: expected {columns} fields, found {len(fields)}", "Mend the row."
        )
    if len(fields) < columns and (len(fields) < table.least_fields or _ends_mid_row(table, fields)):
        raise InputError(
            f"column {len(fields) + 1}: expected {columns} fields, found {len(fields)}",
            f"Mend the row. {_COPY_AGAIN}",
        )
    return fields


def _repeats_header(table: ClickFile, fields: list[str]) -> bool:
    """Files that were joined each bring their header."""
    try:
        return is_header(fields[:FIRST_ID] + fields[-2:]) and slots_of(fields) == table.slots
    except InputError:
        return False


def _ends_mid_row(table: ClickFile, fields: list[str]) -> bool:
    """Stripping leaves a whole field at the end of a line, and truncation seldom does."""
    last = fields[-1]
    return not last or (table.slots[len(fields) - 1] >= FIRST_ID and _is_cut_id(fields))


def _is_cut_id(fields: list[str]) -> bool:
    return bool(_PART_OF_ID.fullmatch(fields[-1])) and any(len(field) == 8 for field in fields)


def _parse_last(table: ClickFile, block: bytes) -> ClickRows:
    """A last line without its newline may be where a download stopped."""
    line = block[:-1].decode(errors="replace")
    fields = split_fields(line, table.source.dialect.delimiter)
    if len(fields) == len(table.slots) and table.slots[-1] >= FIRST_ID and _is_cut_id(fields):
        error = InputError(
            f"column {len(fields)}: the file ends in the middle of the id {excerpt(fields[-1])}",
            f"{_COPY_AGAIN} If the id is whole, end the line with a newline.",
        )
        return ClickRows.rejected(error, line)
    return parse_lines(table, block)
