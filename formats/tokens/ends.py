"""Shards of unsigned ids, whose index has an int64 for each document: the token where it ends."""

from collections.abc import Iterator

import numpy as np

from dprep.formats import storage
from dprep.formats.findings import Finding, Rule
from dprep.formats.storage.random_access import RandomAccess, Values
from dprep.formats.tokens.offsets import OrderCheck
from dprep.formats.tokens.store import ENTRIES, Counts, Lookup, TokenStore

END = np.dtype("<i8")
FALLING = Rule(
    "offsets",
    "document",
    "document ends must not fall, but document {position} runs from token {expected} to {found}",
)


class EndsStore(TokenStore):
    _ends_path: str

    def offsets(self, first: int, last: int) -> Counts:
        return self._ordered(self._read_offsets(first, last))

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup:
        ends = self._ends(files)
        return Lookup(
            files.values(self.data_path, 0, self.tokens, self.dtype),
            self.dtype,
            lambda unit: (ends[unit - 1] if unit else 0, ends[unit]),
            lambda unit: (unit, ends[unit - 1] if unit else 0),
            self._mask_lookup(files),
        )

    def index_findings(self) -> Iterator[Finding]:
        order = OrderCheck(self._ends_path, FALLING)
        for first in range(0, self.documents, ENTRIES):
            offsets = self._read_offsets(first, min(first + ENTRIES, self.documents))
            order.check(first, offsets[:-1], offsets[1:])
        return iter(order)

    def _set_counts(self, documents: int) -> None:
        self.documents = self.sequences = documents
        self.tokens = int(self._read_offsets(documents, documents)[0])

    def _set_dtype(self, size: int, stated_width: int | None) -> None:
        """Where no width is stated, the size of the data decides."""
        widths = [stated_width] if stated_width else [2, 4]
        width = min(widths, key=lambda width: abs(width * self.tokens - size))
        if width * self.tokens != size:
            claim = " or ".join(f"{width * self.tokens:,}" for width in widths)
            raise self._wrong_data_size(size, width * self.tokens, claim)
        self.dtype = np.dtype(f"<u{width}")

    def _ends(self, files: RandomAccess) -> Values:
        return files.values(self._ends_path, 0, self.documents, END)

    def _read_offsets(self, first: int, last: int) -> Counts:
        """The file lacks the 0 at which the first document starts."""
        offsets = np.zeros(last - first + 1, END)
        storage.read_into(self._ends_path, max(0, first - 1) * END.itemsize, offsets[first == 0 :])
        return offsets
