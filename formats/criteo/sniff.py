"""How a file of click logs is laid out. Its content decides, never its name."""

import csv
import os
import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from dprep.formats.base.units import KIB
from dprep.formats.corpus.source import Dialect, FileHead, read_head
from dprep.formats.criteo.columns import (
    DENSE,
    FIRST_ID,
    IGNORED,
    LABEL,
    NOT_CRITEO_CURE,
    SLOTS,
    ClickFile,
    are_placeholders,
    is_header,
    slot_name,
    slots_of,
)
from dprep.formats.criteo.rows import parse_field
from dprep.formats.errors import InputError, excerpt
from dprep.formats.storage.inputs import InputFile
from dprep.formats.storage.signatures import binary_kind

_HEAD_BYTES = 256 * KIB
_SAMPLE_LINES = 1000
_MAX_TITLE_LINES = 10
_DELIMITERS = "\t,;|"
# No row of the published logs ends in more empty fields than this.
_USUALLY_STRIPPED = 3
# Stripping shortens about half of Kaggle's rows. Far fewer short rows may be damage.
_SHORT_SHARE = 0.1
# A damaged row has a bad field or two. In another table, every row has more.
_FOREIGN_FIELDS = 4
_UNPACKERS = {"a zip archive": "unzip {} -d {}", "a tar archive": "tar -xf {} -C {}"}
_EXCELS_HINT = re.compile("sep=.?", re.IGNORECASE)
_WHOLE_ID = re.compile(r"[0-9a-fA-F]{8}")
_SHORT_INTEGER = re.compile(r"-?[0-9]{1,7}(\.0)?")


def sniff(file: InputFile) -> ClickFile:
    try:
        head = read_head(file, _HEAD_BYTES, 8 * KIB)
        if head.damage and b"\n" not in head.data:
            raise head.damage
        if head.data.startswith(b"PAR1"):
            from dprep.formats.criteo.parquet import describe

            return describe(replace(head.source, format="parquet", numbering="row"))
        return _text_table(head)
    except InputError as error:
        raise InputError(f"{file.path}: {error.message}", error.cure) from error


def split_fields(line: str, delimiter: str) -> list[str]:
    """The fields of a line, less quotes and padding. A blank line has none."""
    line = line.removeprefix("\ufeff").rstrip("\r")  # a mark is where two files were joined
    try:
        quoted = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
        fields = next(quoted) if '"' in line else line.split(delimiter)
    except csv.Error:
        fields = line.split(delimiter)
    fields = [field.strip() for field in fields]
    return fields if any(fields) else []


def _text_table(head: FileHead) -> ClickFile:
    head.require_text(_cure_for_binary(head))
    delimiter = max(_DELIMITERS, key=head.text.count)
    source = replace(head.source, dialect=Dialect(delimiter))
    lines = head.text.split("\n")
    if len(head.data) >= _HEAD_BYTES and len(lines) > 1:
        lines.pop()
    rows = [split_fields(line, delimiter) for line in lines[:_SAMPLE_LINES]]
    if not any(rows):
        raise InputError("it holds no rows", "Leave it out.")
    above = _lines_above(rows)
    header = rows[above - 1] if above else []
    if is_header(header):
        slots, numbered = slots_of(_names(header)), ""
    else:
        index = (_is_numbered(header) and not header[0]) or _counts_rows(rows[above:])
        data = [row[index:] if line >= above else [] for line, row in enumerate(rows)]
        slots = (IGNORED,) * index + _unnamed_slots(data)
        numbered = lines[above - 1].strip("\ufeff\r") if _is_numbered(header) else ""
    filled = [row for row in rows[above:] if row]
    _require_criteo(filled, slots)
    widths = _least_fields(filled, slots), _usual_fields(filled, slots)
    return ClickFile(source, slots, round(len(lines) / head.share), above, *widths, numbered)


def _cure_for_binary(head: FileHead) -> str:
    path, kind = head.source.file.path, binary_kind(head.data, head.text) or ""
    for archive, command in _UNPACKERS.items():
        if kind.startswith(archive):
            unpack = command.format(*map(shlex.quote, (path, os.path.dirname(path))))
            return f"Unpack it, and name the click logs that it holds:\n  {unpack}"
    return (
        "Click logs are read as text or Parquet, plain or as .gz, .zst, .bz2 or .xz. "
        "Unpack or convert the file, or leave it out."
    )


def _require_criteo(rows: list[list[str]], slots: Sequence[int]) -> None:
    """Another data set, or Criteo's after someone scaled it, has no row to mend."""

    def misfits(row: list[str]) -> list[str]:
        wrong = [
            f"{slot_name(slot)} cannot be {excerpt(field)}"
            for field, slot in zip(row, slots, strict=False)
            if slot != IGNORED and not _fits(field, slot)
        ]
        absent, extra = len(slots[len(row) :]) * bool(wrong), sum(map(bool, row[len(slots) :]))
        return [f"there are {len(row)} fields, not {SLOTS}"] * (absent + extra) + wrong

    if len(rows) > 1 and all(len(misfits(row)) >= _FOREIGN_FIELDS for row in rows):
        raise InputError(
            f"this is not a Criteo click log: none of its first {len(rows):,} rows fits one. "
            f"In the first, {misfits(rows[0])[0]}",
            NOT_CRITEO_CURE,
        )


def _names(header: list[str]) -> list[str]:
    while not header[-1]:
        header = header[:-1]
    return header


def _lines_above(rows: list[list[str]]) -> int:
    for number, row in enumerate(rows[: _MAX_TITLE_LINES + 1], 1):
        if sum(map(bool, row)) > DENSE:
            if is_header(row) or _is_numbered(row):
                return number
            break
    return int(bool(_EXCELS_HINT.fullmatch("".join(rows[0]))))


def _is_numbered(header: list[str]) -> bool:
    """pandas leaves its index unnamed."""
    return any(header) and are_placeholders(_names(header)[not header[0] :])


def _counts_rows(rows: list[list[str]]) -> bool:
    """Whether the first column is an index, and so cannot be the label or the first integer."""
    firsts = [row[0] for row in rows if len(row) >= SLOTS]
    counts = (list(map(str, range(first, first + len(firsts)))) for first in (0, 1))
    return len(firsts) > 2 and firsts in counts


def _unnamed_slots(rows: list[list[str]]) -> tuple[int, ...]:
    votes = [vote for row in rows if (vote := _has_label(row)) is not None]
    if votes and 2 * sum(votes) != len(votes):
        return tuple(range(0 if 2 * sum(votes) > len(votes) else 1, SLOTS))
    if not any(rows):
        raise InputError("it holds no rows", "Leave it out.")
    line, row = next((line, row) for line, row in enumerate(rows, 1) if row)
    if max(map(len, rows)) < SLOTS - 1 - _USUALLY_STRIPPED:
        raise InputError(
            f"this is not a Criteo click log: expected Criteo's {SLOTS} fields, or {SLOTS - 1} "
            f"without a label, but line {line} has {len(row)}, starting with {excerpt(row[0])}",
            "Check that it is a click log, with tabs, commas or semicolons between its fields.",
        )
    raise InputError(
        "cannot tell whether the first field is a label, or the first integer",
        "Add a header: label (if there is one), I1 to I13 and C1 to C26.",
    )


def _has_label(row: list[str]) -> bool | None:
    """With trailing tabs stripped, only the place where ids begin shows whether there is one."""
    if len(row) <= FIRST_ID:
        return None
    boundary = row[DENSE]
    if _WHOLE_ID.fullmatch(boundary) and not boundary.isdigit():
        return False
    if len(row) >= SLOTS:
        return bool(row[SLOTS - 1]) or _fits(row[0], LABEL)
    if not _fits(row[0], LABEL) or (len(row) == SLOTS - 1 and not row[-1]):
        return False
    if _SHORT_INTEGER.fullmatch(boundary) and _WHOLE_ID.fullmatch(row[FIRST_ID]):
        return True
    return None


def _fits(field: str, slot: int) -> bool:
    try:
        parse_field(field, slot)
    except ValueError:
        return False
    return True


def _least_fields(rows: list[list[str]], slots: Sequence[int]) -> int:
    """A short row is damage in a file that keeps its trailing delimiters, and usual in others."""
    if any(len(row) == len(slots) and not row[-1] for row in rows):
        return len(slots)
    short = sum(len(row) < len(slots) for row in rows)
    several, common = short > max(2, len(rows) // 100), short > _SHORT_SHARE * len(rows)
    if not (several or common):
        return len(slots)
    through_numbers = max(column for column, slot in enumerate(slots, 1) if slot < FIRST_ID)
    return max(through_numbers, 0 if several and common else len(slots) - _USUALLY_STRIPPED)


def _usual_fields(rows: list[list[str]], slots: Sequence[int]) -> int:
    widths = sorted(map(len, rows))
    return max(len(slots), widths[(len(widths) - 1) // 2] if widths else 0)
