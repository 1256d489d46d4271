"""The rule that an index's offsets are the sums of the lengths before them."""

from collections.abc import Iterator

import numpy as np

from dprep.formats.findings import Breaches, Finding, Rule
from dprep.formats.tokens.store import Counts

WRAPPED = ": the offsets wrapped at 32 bits"


class OffsetCheck:
    """One wrong length or wrap shifts all that follows, so only where a shift starts is listed."""

    def __init__(self, index: str, unit: str, offset: str) -> None:
        subject = f"{unit} {{position}} has the"
        wrong = f"{subject} {offset} {{found}}, but the lengths before it add up to {{expected}}"
        negative = f"{subject} negative length {{found}}"
        self._negative = Breaches(Rule("lengths", unit, negative), index)
        self._wrapped = Breaches(Rule("wrapped-offsets", unit, wrong + WRAPPED), index)
        self._wrong = Breaches(Rule("offsets", unit, wrong), index)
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
        self._wrapped, self._wrong = Breaches(wrapped, index), Breaches(rule, index)

    def check(self, first: int, starts: Counts, ends: Counts) -> None:
        if (falls := ends < starts).any():
            # Read as 32 bits, the length is then of a usual size.
            length = (ends - starts) + (1 << 32)
            wrapped = (length >= 0) & (length < 1 << 28)
            self._wrapped.check(falls & wrapped, first, ends, starts)
            self._wrong.check(falls & ~wrapped, first, ends, starts)

    def __iter__(self) -> Iterator[Finding]:
        return iter([*self._wrapped, *self._wrong])
