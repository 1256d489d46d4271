"""A table that numbers hashes from 0 in the order it meets them, until it is full."""

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper, kernel
from dprep.formats.criteo.rows import Hashes
from dprep.formats.criteo.vectors import prefetch

ABSENT = 0xFFFFFFFF
BYTES_PER_HASH = 36
"""Two slots, the hash, its count, and the arrays that turn its number into an id."""

_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)

_FIRST_ROOM, _CACHED_SLOTS = 1 << 13, 1 << 16
_AHEAD = 24
"""How many hashes in advance a slot is fetched from memory."""

Slots = npt.NDArray[np.uint64]


class HashTable:
    """Open addressing. An empty slot is 0, and a used one is `hash << 32 | (number + 1)`."""

    def __init__(self, capacity: int) -> None:
        self._hashes = np.empty(capacity, np.uint32)
        self._slots: Slots = np.zeros(1, np.uint64)
        self._size = 0

    @property
    def hashes(self) -> Hashes:
        """In the order of their numbers."""
        return self._hashes[: self._size]

    def add(self, hashes: Hashes) -> Hashes:
        """The number of each, or ABSENT for a new one that found no room."""
        numbers, capacity, done = np.empty(len(hashes), np.uint32), len(self._hashes), 0
        while True:
            room = min(capacity, len(self._slots) // 2)
            table = self._slots, self._hashes[:room], self._size, room < capacity
            self._size, count = _look_up(*table, hashes[done:], numbers[done:])
            if (done := done + count) == len(hashes):
                return numbers
            del table, self._slots  # free the old slots before allocating the new
            self._slots = np.zeros(2 * min(capacity, max(_FIRST_ROOM, 4 * room)), np.uint64)
            _rehash(self._slots, self.hashes)

    def find(self, hashes: Hashes) -> Hashes:
        """The number of each, or ABSENT."""
        numbers = np.empty(len(hashes), np.uint32)
        _look_up(self._slots, self.hashes, self._size, False, hashes, numbers)
        return numbers


@kernel
def count_into(counts: Hashes, numbers: Hashes, enough: int) -> None:
    """Counts stop at `enough`, so that they cannot wrap."""
    for number in numbers:
        if number != ABSENT:
            counts[number] += counts[number] < enough


@kernel
def _look_up(
    slots: Slots, known: Hashes, size: int, grows: bool, hashes: Hashes, numbers: Hashes
) -> tuple[int, int]:
    """Returns the new size, and where it ended or stopped for the table to grow."""
    for at in range(len(hashes)):
        _fetch_ahead(slots, hashes, at)
        key = np.uint64(hashes[at])
        place = _place(slots, key)
        if not slots[place] and size < len(known):
            known[size] = key
            size += 1
            slots[place] = key << _HALF | np.uint64(size)
        elif not slots[place] and grows:
            return size, at
        numbers[at] = slots[place] - np.uint64(1)  # an empty slot gives ABSENT
    return size, len(hashes)


@kernel
def _rehash(slots: Slots, hashes: Hashes) -> None:
    for number in range(len(hashes)):
        _fetch_ahead(slots, hashes, number)
        key = np.uint64(hashes[number])
        slots[_place(slots, key)] = key << _HALF | np.uint64(number + 1)


@helper
def _fetch_ahead(slots: Slots, hashes: Hashes, at: int) -> None:
    if len(slots) > _CACHED_SLOTS and at + _AHEAD < len(hashes):
        prefetch(slots, _home(slots, np.uint64(hashes[at + _AHEAD])))


@helper
def _home(slots: Slots, key: np.uint64) -> np.uint64:
    return (key * _FIBONACCI_MULTIPLIER >> _HALF) * np.uint64(len(slots)) >> _HALF


@helper
def _place(slots: Slots, key: np.uint64) -> np.uint64:
    """The slot that holds `key`, or the empty one where it belongs."""
    place = _home(slots, key)
    while slots[place] >> _HALF != key and slots[place]:
        place += np.uint64(1)
        if place == np.uint64(len(slots)):
            place = np.uint64(0)
    return place
