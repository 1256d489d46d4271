"""A row's 40 values, and the names that headers give them.

A value's slot is its place in the original logs: the label, 13 integers, then 26 ids.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from dprep.formats.corpus.source import CorpusFile, Piece
from dprep.formats.errors import InputError, excerpt

DENSE, SPARSE = 13, 26
LABEL, FIRST_ID, SLOTS = 0, 1 + DENSE, 1 + DENSE + SPARSE
IGNORED = -1
"""The slot of a column that is none of these, such as a row number."""
NO_LABEL = -1

DENSE_NAMES = [f"int_{number}" for number in range(DENSE)]
SPARSE_NAMES = [f"cat_{number}" for number in range(SPARSE)]

_FEATURE = re.compile(r"(?:(i|int|integerfeature)|c|cat|categoricalfeature)(\d{1,2})")
_LABEL = re.compile(r"label|click(ed)?|target")
_INDEX_COLUMN = re.compile(r"|id|index|unnamed:0|indexlevel0|day")
_FIRST_PLACEHOLDER = re.compile(r"(_c|f|v|x|column_?)?[01]", re.IGNORECASE)
NOT_CRITEO_CURE = (
    "dprep converts only Criteo's own logs: a label, 13 integers and 26 hexadecimal ids a row. "
    "Check that this is the right file."
)
_CURE = "Name the columns label, I1 to I13 and C1 to C26."


def slot_name(slot: int) -> str:
    if slot == LABEL:
        return "label"
    return f"I{slot}" if slot < FIRST_ID else f"C{slot - DENSE}"


def is_header(names: Sequence[str]) -> bool:
    # `c1` is also hexadecimal, so only the names of integers tell a header from a row.
    return any((match := _FEATURE.fullmatch(_normalized(name))) and match[1] for name in names)


def are_placeholders(names: Sequence[str]) -> bool:
    """What pandas, Spark, R or polars call the columns of a file that had no header."""
    if not names or not _FIRST_PLACEHOLDER.fullmatch(names[0]):
        return False
    stem, first = names[0][:-1], int(names[0][-1])
    return all(name == f"{stem}{number}" for number, name in enumerate(names, first))


def slots_of(names: Sequence[str]) -> tuple[int, ...]:
    """The slot of each named column. Features may count from 1, or from 0 as torchrec's do."""
    data = [name for name in names if not _INDEX_COLUMN.fullmatch(_normalized(name))]
    if len(data) in (SLOTS - 1, SLOTS) and are_placeholders(data):
        by_name = {name: slot for slot, name in enumerate(data, SLOTS - len(data))}
        return tuple(by_name.get(name, IGNORED) for name in names)
    features = [_FEATURE.fullmatch(_normalized(name)) for name in names]
    if 2 * sum(map(bool, features)) < DENSE + SPARSE:
        raise InputError(
            f"this is not a Criteo click log: its {len(names)} columns are named "
            f"{excerpt(', '.join(names))}",
            f"{NOT_CRITEO_CURE} If it is, name the columns label, I1 to I13 and C1 to C26.",
        )
    first = min([1, *(int(match[2]) for match in features if match)])
    # Without a label, a column of an unknown name may be the label.
    labelled = any(_LABEL.fullmatch(_normalized(name)) for name in names)
    slots: list[int] = []
    for name, match in zip(names, features, strict=True):
        if match and int(match[2]) - first < (DENSE if match[1] else SPARSE):
            slot = (1 if match[1] else FIRST_ID) + int(match[2]) - first
        elif _LABEL.fullmatch(_normalized(name)):
            slot = LABEL
        elif _INDEX_COLUMN.fullmatch(_normalized(name)) or (labelled and not match):
            slot = IGNORED
        else:
            raise InputError(f"column {len(slots) + 1} has the unknown name {excerpt(name)}", _CURE)
        if slot != IGNORED and slot in slots:
            raise InputError(f"column {len(slots) + 1} repeats {slot_name(slot)}", _CURE)
        slots.append(slot)
    if missing := [slot_name(slot) for slot in range(1, SLOTS) if slot not in slots]:
        raise InputError(f"there is no column for {', '.join(missing)}", _CURE)
    return tuple(slots)


def _normalized(name: str) -> str:
    return re.sub(r"[\s_#\ufeff-]", "", name.casefold())


class ClickFile(Struct, frozen=True):
    """An input file and its layout."""

    source: CorpusFile
    slots: tuple[int, ...]
    """The slot of each of the file's columns."""
    rows: int
    """Exact for Parquet, and estimated for text."""
    lines_above: int = 0
    """The header, and any title above it."""
    least_fields: int = 0
    """Fewer than the columns where trailing delimiters may have been stripped."""
    usual_fields: int = 0
    """More than the columns where every row ends in further delimiters."""
    numbered_header: str = ""
    """A header such as `0,1,2,...`, kept so that a repeat of it is not parsed as a row."""

    @property
    def labelled(self) -> bool:
        return LABEL in self.slots

    def whole(self, number: int) -> Piece:
        return Piece(self.source, number, 0, self.source.file.size)
