"""Check that an array is a permutation, in one pass and constant memory.

The sums of the values' first four powers are compared with the expected sums. Only if they differ
is the array read again, to find the wrong entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.blend.ranges import Ranges, count, within
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.store import Counts, Mask

COUNTED_AT_ONCE = 1 << 22
"""How many distinct values one pass over an array counts."""

_BLOCK = 1 << 15
_Sums = tuple[int, ...]


def check_permutation(array: Array, values: Ranges, repeats: int = 1) -> Iterator[Finding]:
    """It must hold each of `values` exactly `repeats` times."""
    if array.rows != (size := repeats * count(values)):
        problem = f"it has {array.rows:,} entries, but a permutation of its values has {size:,}"
        yield Finding.of("permutation", array.path, problem, found=array.rows, expected=size)
    elif size and any((check := _PermutationCheck(array, values, repeats)).excess()):
        yield from check.findings()


def check_distinct(array: Array, end: int, memory: int) -> Iterator[Finding]:
    """Its values must be distinct and below `end`: a permutation with some values left out."""
    subject = f"it is not a permutation of numbers from 0 to {end - 1}: "
    wrong = Violations(
        Rule("permutation", "entry", subject + "entry {position} holds {found}"), array.path
    )
    for start, block in array.numbered_blocks(_BLOCK):
        wrong.check((block < 0) | (block >= end), start, block)
    step = max(COUNTED_AT_ONCE, memory // 16)
    for among in (range(low, min(low + step, end)) for low in range(0, end, step)):
        if (surplus := _counts(array, among) > 1).any():
            for start, block in array.numbered_blocks(_BLOCK):
                wrong.check(_marked(block, among, surplus), start, block)
    return iter(wrong)


@dataclass(frozen=True)
class _PermutationCheck:
    array: Array
    values: Ranges
    repeats: int

    def excess(self, among: range | None = None) -> _Sums:
        """By how much each sum is too large. The first is a count."""
        sums, spans = [0] * 5, self.values
        for block in self.array.blocks(_BLOCK):
            if among:
                block = block[(block >= among.start) & (block < among.stop)]
            squares = (wide := block.astype(np.uint64)) * wide
            powers: list[Any] = [len(wide), wide.sum(), squares.sum()]
            powers += squares @ wide, squares @ squares
            sums = [total + int(power) for total, power in zip(sums, powers, strict=True)]
        if among:
            spans = [(max(low, among.start), min(high, among.stop)) for low, high in spans]
        for low, high in (span for span in spans if span[0] < span[1]):
            below = zip(sums, _power_sums(low), _power_sums(high), strict=True)
            sums = [total - self.repeats * (upper - lower) for total, lower, upper in below]
        return sums[0], *(total % (1 << 64) for total in sums[1:])

    def findings(self) -> Iterator[Finding]:
        """Every entry that is out of range, and the repeats in the first range that has any."""
        whole = range(self.values[0][0], self.values[-1][1])
        among, balance = self._bisect(whole, -1)
        missing = np.flatnonzero(balance < 0)[:1] + among.start
        among, balance = self._bisect(whole, 1)
        surplus = balance > 0

        subject = f"it is not a permutation of {whole.start} to {whole.stop - 1}"
        subject += f", {self.repeats} times over" * (self.repeats > 1)
        subject += "".join(f": {value} is missing, and" for value in missing) or ":"
        outside, repeated = (
            Violations(Rule("permutation", "entry", f"{subject} {what}"), self.array.path)
            for what in (
                "entry {position} holds {found}, which is not among them",
                "entry {position} holds {found}, which is repeated",
            )
        )
        for start, block in self.array.numbered_blocks(_BLOCK):
            outside.check(~within(block, self.values), start, block)
            repeated.check(_marked(block, among, surplus), start, block)
        unplaced = Finding.of("permutation", self.array.path, f"{subject} another is repeated")
        yield from [*outside, *repeated] or [unplaced]

    def _bisect(self, among: range, sign: int) -> tuple[range, Counts]:
        """Find a range with values that come too often (1) or too seldom (-1), and each excess."""
        while among.stop - among.start > COUNTED_AT_ONCE:
            middle = (among.start + among.stop) // 2
            entries, *powers = self.excess(lower := range(among.start, middle))
            is_lower = sign * entries > 0 if entries else any(powers)
            among = lower if is_lower else range(middle, among.stop)
        wanted = within(np.arange(among.start, among.stop), self.values)
        return among, np.where(wanted, _counts(self.array, among) - self.repeats, 0)


def _counts(array: Array, among: range) -> Counts:
    counts = np.zeros(len(among), np.int64)
    for block in array.blocks(_BLOCK):
        inside = block[(block >= among.start) & (block < among.stop)]
        np.add.at(counts, inside.astype(np.int64) - among.start, 1)
    return counts


def _marked(block: npt.NDArray[Any], among: range, marks: Mask) -> Mask:
    inside = (block >= among.start) & (block < among.stop)
    marked: Mask = inside & marks.take(block.astype(np.int64) - among.start, mode="clip")
    return marked


def _power_sums(n: int) -> _Sums:
    """The sums of the powers 0 to 4 of the numbers below `n`."""
    linear = n * (n - 1) // 2
    squares = linear * (2 * n - 1) // 3
    return n, linear, squares, linear**2, squares * (3 * n * n - 3 * n - 1) // 5
