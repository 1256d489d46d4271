"""Parsed rows, and the slow, exact parser for the rows that the compiled readers pass on."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.corpus.records import Reject
from dprep.formats.criteo.columns import FIRST_ID, IGNORED, LABEL, NO_LABEL, SPARSE, slot_name
from dprep.formats.errors import InputError, excerpt

Int32s = npt.NDArray[np.int32]
Hashes = npt.NDArray[np.uint32]

INT32 = np.iinfo(np.int32)

_NUMBER = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]{0,30})?([eE][+-]?[0-9]{1,2})?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.000")
_HASH = re.compile(r"(0[xX])?[0-9a-fA-F]{1,8}")
_MISSING = re.compile(r"na|<na>|n/a|nan|null|none|\\n", re.IGNORECASE)
_TRUTH = {"false": 0, "true": 1}
_CURE = "Mend the row."
_ID_AS_NUMBER = "A spreadsheet or pandas may have taken the id for a number: read the ids as text."


@dataclass
class ClickRows:
    """Consecutive rows of a file. The line numbers of its rejects count from 1 at its start."""

    numbers: Int32s
    """Shaped (rows, 14): the label, then the integers."""
    ids: Hashes
    """Shaped (26, rows), because vocabularies are built a column at a time."""
    span: int
    """How many lines it covers."""
    padded: int = 0
    """How many rows lacked their last fields."""
    rejects: list[Reject] = field(default_factory=list)

    @classmethod
    def allocate(cls, count: int) -> "ClickRows":
        numbers = np.empty((count, FIRST_ID), np.int32)
        numbers[:, LABEL] = NO_LABEL
        return cls(numbers, np.empty((SPARSE, count), np.uint32), count)

    @classmethod
    def rejected(
        cls, error: InputError, record: str = "", *, ends_file: bool = False
    ) -> "ClickRows":
        rows = cls.allocate(0)
        rows.span = 1
        rows.rejects.append(Reject(1, error.message, error.cure, record, ends_file))
        return rows

    def __len__(self) -> int:
        return len(self.numbers)

    def parse_in_python(
        self,
        records: Iterable[tuple[int, str]],
        split: Callable[[str], Sequence[str]],
        slots: Sequence[int],
    ) -> None:
        """Parse the rows with these indices from their text. Blank and bad ones are removed."""
        removed = []
        for row, record in records:
            try:
                fields = split(record)
                if fields:
                    self._fill(row, fields, slots)
                    continue
            except InputError as error:
                self.rejects.append(Reject(row + 1, error.message, error.cure, record))
            removed.append(row)
        if removed:
            self.numbers = np.delete(self.numbers, removed, axis=0)
            self.ids = np.ascontiguousarray(np.delete(self.ids, removed, axis=1))

    def _fill(self, row: int, fields: Sequence[str], slots: Sequence[int]) -> None:
        for column, slot in enumerate(slots):
            if slot == IGNORED:
                continue
            text = fields[column] if column < len(fields) else ""
            try:
                value = parse_field(text, slot)
            except ValueError as expected:
                raise InputError(
                    f"column {column + 1} ({slot_name(slot)}): "
                    f"expected {expected}, found {excerpt(text)}",
                    _ID_AS_NUMBER if slot >= FIRST_ID and _NUMBER.fullmatch(text) else _CURE,
                ) from None
            if slot < FIRST_ID:
                self.numbers[row, slot] = value
            else:
                self.ids[slot - FIRST_ID, row] = value
        self.padded += len(fields) < len(slots)


class ClickChunk(NamedTuple):
    """Rows that have been read but not parsed. Any thread may call `parse`."""

    size: int
    parse: Callable[[], ClickRows]


def parse_field(text: str, slot: int) -> int:
    """The value of a field. A `ValueError` says what was expected."""
    if slot != LABEL and (not text or _MISSING.fullmatch(text)):
        return 0
    if slot >= FIRST_ID:
        if not _HASH.fullmatch(text):
            raise ValueError("an id of up to 8 hexadecimal digits")
        return int(text, 16)
    if slot == LABEL and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    number = Decimal(text) if _NUMBER.fullmatch(text) else None
    if slot == LABEL and number not in (0, 1):
        raise ValueError("0 or 1")
    if number is None or number != int(number):
        raise ValueError("an integer")
    if _MAYBE_THOUSANDS.fullmatch(text):
        raise ValueError("an integer whose point cannot be a thousands separator")
    if not INT32.min <= number <= INT32.max:
        raise ValueError(f"an integer in the range {INT32.min} to {INT32.max}")
    return int(number)
