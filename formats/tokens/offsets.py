"""Indices of offsets: the rules that they keep, and the simplest kind, a list of ends."""

from collections.abc import Iterator

import numpy as np

from dprep.formats import storage
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.random_access import RandomAccess, Values, take
from dprep.formats.tokens.store import ENTRIES, Counts, Lookup, TokenStore

WRAPPED = ": the offsets wrapped at 32 bits"
END = np.dtype("<i8")
FALLING = Rule(
    "offsets",
    "document",
    "document ends must not fall, but document {position} runs from token {expected} to {found}",
)


class OffsetCheck:
    """One wrong length or wrap shifts all that follows, so only where a shift starts is listed."""

    def __init__(self, index: str, unit: str, offset: str) -> None:
        subject = f"{unit} {{position}} has the"
        wrong = f"{subject} {offset} {{found}}, but the lengths before it add up to {{expected}}"
        negative = f"{subject} negative length {{found}}"
        self._negative = Violations(Rule("lengths", unit, negative), index)
        self._wrapped = Violations(Rule("wrapped-offsets", unit, wrong + WRAPPED), index)
        self._wrong = Violations(Rule("offsets", unit, wrong), index)
        self._shift = 0

    def check(self, first: int, lengths: Counts, offsets: Counts, expected: Counts) -> None:
        self._negative.check(lengths < 0, first, lengths)
        if (shifts := offsets - expected).any():
            new = (shifts != 0) & (shifts != np.append(self._shift, shifts[:-1]))
            wrapped = shifts % (1 << 32) == 0
            self._wrapped.check(new & wrapped, first, offsets, expected)
            self._wrong.check(new & ~wrapped, first, offsets, expected)
        self._shift = int(shifts[-1])

    def __iter__(self) -> Iterator[Finding]:
        return iter([*self._negative, *self._wrapped, *self._wrong])


class OrderCheck:
    """The same for an index without lengths, in which each entry must not be below the last."""

    def __init__(self, index: str, rule: Rule) -> None:
        wrapped = rule._replace(name="wrapped-offsets", wording=rule.wording + WRAPPED)
        self._wrapped, self._wrong = Violations(wrapped, index), Violations(rule, index)

    def check(self, first: int, starts: Counts, ends: Counts) -> None:
        if (falls := ends < starts).any():
            # Read as 32 bits, the length is then of a usual size.
            length = (ends - starts) + (1 << 32)
            wrapped = (length >= 0) & (length < 1 << 28)
            self._wrapped.check(falls & wrapped, first, ends, starts)
            self._wrong.check(falls & ~wrapped, first, ends, starts)

    def __iter__(self) -> Iterator[Finding]:
        return iter([*self._wrapped, *self._wrong])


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
            lambda units: (take(ends, np.maximum(units - 1, 0)) * (units > 0), take(ends, units)),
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
