"""Arrays of 32-bit values that one task keeps on disk instead of in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dprep.formats import storage
from dprep.formats.criteo.rows import Hashes, Int32s
from dprep.preprocess.criteo.scratch import spans


class ArraySpill:
    """Writes many arrays, one after another, to one temporary file."""

    def __init__(self, spill: storage.Spill) -> None:
        self._spill = spill
        self._start = self._end = 0

    def append(self, values: Hashes | Int32s) -> None:
        self._spill.write(values)
        self._end += values.size

    def finish(self, blocks: Iterable[Hashes | Int32s] = ()) -> "SpilledArray":
        """End the current array with these blocks, and start the next."""
        for block in blocks:
            self.append(block)
        start, self._start = self._start, self._end
        return SpilledArray(self._spill, start, self._end - start)


@dataclass
class SpilledArray:
    spill: storage.Spill
    start: int
    count: int
    taken: int = 0

    def __len__(self) -> int:
        return self.count

    def read(self, span: range) -> Hashes:
        self.spill.read_into(4 * (self.start + span.start), values := np.empty(len(span), "u4"))
        return values

    def take(self, count: int) -> Hashes:
        """The next `count` values, for reading it as a queue."""
        self.taken += count
        return self.read(range(self.taken - count, self.taken))

    def blocks(self, size: int) -> Iterator[Hashes]:
        return map(self.read, spans(range(self.count), size))
