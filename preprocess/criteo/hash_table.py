"""A table that numbers hashes from 0 in the order it meets them, until it is full."""

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import inlined, kernel
from dprep.formats.criteo.rows import Hashes

ABSENT = 0xFFFFFFFF
BYTES_PER_HASH = 36
"""Two slots, the hash, its count, and the arrays that turn its number into an id."""

_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)

Slots = npt.NDArray[np.uint64]


class HashTable:
    """Open addressing. An empty slot is 0, and a used one is `hash << 32 | (number + 1)`."""

    def __init__(self, capacity: int) -> None:
        self._hashes = np.empty(capacity, np.uint32)
        self._slots: Slots = np.zeros(2, np.uint64)
        self._size = 0

    @property
    def hashes(self) -> Hashes:
        """In the order of their numbers."""
        return self._hashes[: self._size]

    def add(self, hashes: Hashes) -> Hashes:
        """The number of each, or ABSENT for a new one that found no room."""
        capacity = len(self._hashes)
        if len(self._slots) < 2 * min(capacity, self._size + len(hashes)):
            del self._slots  # free the old slots before allocating the new
            self._slots = np.zeros(2 * min(capacity, 3 * (self._size + len(hashes))), np.uint64)
            _rehash(self._slots, self.hashes)
        return self._look_up(hashes, capacity)

    def find(self, hashes: Hashes) -> Hashes:
        """The number of each, or ABSENT."""
        return self._look_up(hashes, self._size)

    def _look_up(self, hashes: Hashes, limit: int) -> Hashes:
        numbers = np.empty(len(hashes), np.uint32)
        self._size = _look_up(self._slots, self._hashes, self._size, limit, hashes, numbers)
        return numbers


@kernel
def count_into(counts: Hashes, numbers: Hashes, enough: int) -> None:
    """Counts stop at `enough`, so that they cannot wrap."""
    for number in numbers:
        if number != ABSENT:
            counts[number] += counts[number] < enough


@kernel
def _look_up(
    slots: Slots, known: Hashes, size: int, limit: int, hashes: Hashes, numbers: Hashes
) -> int:
    for at in range(len(hashes)):
        key = np.uint64(hashes[at])
        place = _place(slots, key)
        if slots[place]:
            numbers[at] = slots[place] - np.uint64(1)
        elif size < limit:
            known[size], numbers[at] = key, size
            size += 1
            slots[place] = key << _HALF | np.uint64(size)
        else:
            numbers[at] = ABSENT
    return size


@kernel
def _rehash(slots: Slots, hashes: Hashes) -> None:
    for number in range(len(hashes)):
        key = np.uint64(hashes[number])
        slots[_place(slots, key)] = key << _HALF | np.uint64(number + 1)


@inlined
def _place(slots: Slots, key: np.uint64) -> np.uint64:
    """The slot that holds `key`, or the empty one where it belongs."""
    count = np.uint64(len(slots))
    place = (key * _FIBONACCI_MULTIPLIER >> _HALF) * count >> _HALF
    while slots[place] and slots[place] >> _HALF != key:
        place += np.uint64(1)
        if place == count:
            place = np.uint64(0)
    return place
