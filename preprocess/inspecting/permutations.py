"""Whether an array holds each of some numbers equally often, in one pass and flat memory.

The sums of the values' first four powers are held to what they must be. Only if they differ is
the array read again, to name the entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.blend.ranges import Ranges, count, within
from dprep.formats.findings import Breaches, Finding, Rule
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.store import Counts, Mask

_BLOCK = 1 << 15
_COUNTED_AT_ONCE = 1 << 22

_Sums = tuple[int, ...]


def check_permutation(array: Array, values: Ranges, repeats: int = 1) -> Iterator[Finding]:
    """It must hold each of `values` exactly `repeats` times."""
    if array.rows != (size := repeats * count(values)):
        problem = f"it has {array.rows:,} entries, but a permutation of its values has {size:,}"
        yield Finding.of("permutation", array.path, problem, found=array.rows, expected=size)
    elif size and any((shuffle := _Shuffle(array, values, repeats)).excess()):
        yield from shuffle.findings()


def check_distinct(array: Array, end: int, memory: int) -> Iterator[Finding]:
    """For a permutation of the numbers below `end` from which some were taken out."""
    subject = f"it is not a permutation of numbers from 0 to {end - 1}: "
    wrong = Breaches(
        Rule("permutation", "entry", subject + "entry {position} holds {found}"), array.path
    )
    for start, block in array.numbered_blocks(_BLOCK):
        wrong.check((block < 0) | (block >= end), start, block)
    step = max(_COUNTED_AT_ONCE, memory // 16)
    for among in (range(low, min(low + step, end)) for low in range(0, end, step)):
        if (surplus := _counts(array, among) > 1).any():
            for start, block in array.numbered_blocks(_BLOCK):
                wrong.check(_marked(block, among, surplus), start, block)
    return iter(wrong)


@dataclass(frozen=True)
class _Shuffle:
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
        """Every stray entry, and the repeated ones of the first range of values that has any."""
        whole = range(self.values[0][0], self.values[-1][1])
        among, balance = self._narrowed(whole, -1)
        lacking = np.flatnonzero(balance < 0)[:1] + among.start
        among, balance = self._narrowed(whole, 1)
        surplus = balance > 0

        subject = f"it is not a permutation of {whole.start} to {whole.stop - 1}"
        subject += f", {self.repeats} times over" * (self.repeats > 1)
        subject += "".join(f": {value} is missing, and" for value in lacking) or ":"
        stray, repeated = (
            Breaches(Rule("permutation", "entry", f"{subject} {what}"), self.array.path)
            for what in (
                "entry {position} holds {found}, which is not among them",
                "entry {position} holds {found}, which is repeated",
            )
        )
        for start, block in self.array.numbered_blocks(_BLOCK):
            stray.check(~within(block, self.values), start, block)
            repeated.check(_marked(block, among, surplus), start, block)
        unplaced = Finding.of("permutation", self.array.path, f"{subject} another is repeated")
        yield from [*stray, *repeated] or [unplaced]

    def _narrowed(self, among: range, sign: int) -> tuple[range, Counts]:
        """A range of values that come too often (1) or too seldom (-1), and by how much each."""
        while among.stop - among.start > _COUNTED_AT_ONCE:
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
    """Of the numbers below `n`, from the power 0 to the power 4."""
    linear = n * (n - 1) // 2
    squares = linear * (2 * n - 1) // 3
    return n, linear, squares, linear**2, squares * (3 * n * n - 3 * n - 1) // 5
