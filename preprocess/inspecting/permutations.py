"""Whether an array holds each of some numbers equally often, in one pass and flat memory.

The sums of the values' first four powers are held to what they must be. Only if they differ is
the array read again, to name the entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dprep.formats.blend.ranges import Ranges, count, within
from dprep.formats.findings import Breaches, Finding, Rule
from dprep.formats.npy import Array

_BLOCK = 1 << 15
_COUNTED_AT_ONCE = 1 << 22

_Sums = tuple[int, ...]


def check_permutation(array: Array, values: Ranges, repeats: int = 1) -> Iterator[Finding]:
    """It must hold each of `values` exactly `repeats` times."""
    if array.rows != (size := repeats * count(values)):
        problem = f"it has {array.rows:,} entries, but a permutation of its values has {size:,}"
        yield Finding.of("permutation", array.path, problem, found=array.rows, expected=size)
    elif size and not (shuffle := _Shuffle(array, values, repeats)).fits():
        yield from shuffle.findings()


@dataclass(frozen=True)
class _Shuffle:
    array: Array
    values: Ranges
    repeats: int

    def fits(self, among: range | None = None) -> bool:
        sums, spans = [0] * 5, self.values
        for block in self.array.blocks(_BLOCK):
            if among:
                block = block[(block >= among.start) & (block < among.stop)]
            squares = (wide := block.astype(np.uint64)) * wide
            powers: tuple[Any, ...]
            powers = len(wide), wide.sum(), squares.sum(), squares @ wide, squares @ squares
            sums = [total + int(power) for total, power in zip(sums, powers, strict=True)]
        if among:
            spans = [(max(low, among.start), min(high, among.stop)) for low, high in spans]
        for low, high in (span for span in spans if span[0] < span[1]):
            below = zip(sums, _power_sums(low), _power_sums(high), strict=True)
            sums = [total - self.repeats * (upper - lower) for total, lower, upper in below]
        return not any(total % (1 << 64) for total in sums)

    def findings(self) -> Iterator[Finding]:
        """Every stray entry, and the repeated ones of the first range of values that has any."""
        whole = among = range(self.values[0][0], self.values[-1][1])
        while len(among) > _COUNTED_AT_ONCE:
            lower, upper = among[: len(among) // 2], among[len(among) // 2 :]
            among = upper if self.fits(lower) else lower
        counts = np.zeros(len(among), np.int64)
        for block in self.array.blocks(_BLOCK):
            inside = block[(block >= among.start) & (block < among.stop)]
            np.add.at(counts, inside.astype(np.int64) - among.start, 1)
        wanted = within(np.arange(among.start, among.stop), self.values)
        lacking = np.flatnonzero(wanted & (counts < self.repeats))[:1] + among.start
        surplus = wanted & (counts > self.repeats)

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
        for start, stored in self.array.numbered_blocks(_BLOCK):
            block = stored.astype(np.int64)
            stray.check(~within(block, self.values), start, stored)
            counted = (block >= among.start) & (block < among.stop)
            repeated.check(counted & surplus.take(block - among.start, mode="clip"), start, stored)
        unplaced = Finding.of("permutation", self.array.path, f"{subject} another is repeated")
        yield from [*stray, *repeated] or [unplaced]


def _power_sums(n: int) -> _Sums:
    """Of the numbers below `n`, from the power 0 to the power 4."""
    linear = n * (n - 1) // 2
    squares = linear * (2 * n - 1) // 3
    return n, linear, squares, linear**2, squares * (3 * n * n - 3 * n - 1) // 5
