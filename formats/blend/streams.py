"""From a stream's k-th sample to its pieces of documents, for each kind of stream."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import ClassVar

from dprep.formats.blend.catalog import STREAM_ARRAYS, WINDOW_ARRAYS, Cut, SourceEntry
from dprep.formats.blend.sources import BlendSource
from dprep.formats.errors import DamagedError
from dprep.formats.storage.random_access import RandomAccess, Values
from dprep.formats.tokens.store import Lookup

Piece = tuple[int, Lookup, int, int, int]
"""A shard, its lookup, a document or sequence, and the piece's start and end in the shard."""


class SourceGoneError(DamagedError):
    """A sample from a source that the run no longer uses, and that has since been removed."""


class ShardLookups(dict[int, Lookup]):
    """A source's lookups by shard, each opened when it is first needed."""

    def __init__(
        self, source: BlendSource, entry: SourceEntry, files: RandomAccess, *, by_sequence: bool
    ) -> None:
        self.firsts = [0, *accumulate(entry.shard_documents)]
        self._source, self._files, self._by_sequence = source, files, by_sequence

    def __missing__(self, shard: int) -> Lookup:
        if not self._source.shards:
            raise SourceGoneError(
                f"this sample is from source {self._source.name}, which is gone or has changed",
                "Restore it, or read only the steps that came after its last.",
            )
        store = self._source.shards[shard].open()
        self[shard] = store.lookup(self._files, by_sequence=self._by_sequence)
        return self[shard]


class StreamReader:
    ARRAYS: ClassVar[tuple[str, ...]] = STREAM_ARRAYS

    def __init__(
        self, array: Callable[[str], Values], shards: ShardLookups, shard: int | None, width: int
    ) -> None:
        self.shards = shards
        self.arrays = [array(name) for name in self.ARRAYS]
        self.shard = shard
        self._width = width

    def pieces(self, sample: int) -> list[Piece]:
        raise NotImplementedError

    def runs(self, sample: int) -> list[Piece]:
        """The same tokens, for a reader that does not care where documents end."""
        return self.pieces(sample)


class _ConcatReader(StreamReader):
    def pieces(self, sample: int) -> list[Piece]:
        documents, rows, shuffle = self.arrays
        row = 2 * shuffle[sample]
        first, last = rows[row], rows[row + 2]
        shards, firsts, pieces = self.shards, self.shards.firsts, []
        for position in range(first, last + 1):
            unit = documents[position]
            if (shard := self.shard) is None:
                shard = bisect_right(firsts, unit) - 1
                unit -= firsts[shard]
            lookup = shards[shard]
            start, end = lookup.extent(unit)
            if position == last:
                end = start + rows[row + 3] + 1
            if position == first:
                start += rows[row + 1]
            pieces.append((shard, lookup, unit, start, end))
        return pieces

    runs = pieces


class _PackedReader(StreamReader):
    def pieces(self, sample: int) -> list[Piece]:
        entries, rows, shuffle = self.arrays
        row = shuffle[sample]
        shards, firsts, pieces = self.shards, self.shards.firsts, []
        for at in range(3 * rows[row], 3 * rows[row + 1], 3):
            shard = bisect_right(firsts, entries[at]) - 1
            lookup, document = shards[shard], entries[at] - firsts[shard]
            start, end = lookup.extent(document)
            start += entries[at + 1]
            if start + entries[at + 2] > end:
                raise IndexError("a piece runs past the end of its document")
            pieces.append((shard, lookup, document, start, start + entries[at + 2]))
        return pieces

    runs = pieces


class _WindowReader(StreamReader):
    ARRAYS = WINDOW_ARRAYS

    def pieces(self, sample: int) -> list[Piece]:
        [(shard, lookup, document, start, last)] = self.runs(sample)
        pieces = []
        while (end := lookup.extent(document)[1]) < last:
            pieces.append((shard, lookup, document, start, end))
            document, start = document + 1, end
        pieces.append((shard, lookup, document, start, last))
        return pieces

    def runs(self, sample: int) -> list[Piece]:
        rows, row = self.arrays[0], 3 * sample
        shard, start = rows[row], rows[row + 2]
        return [(shard, self.shards[shard], rows[row + 1], start, start + self._width)]


READERS: dict[Cut, type[StreamReader]] = {
    "concat": _ConcatReader,
    "packed": _PackedReader,
    "windows": _WindowReader,
}
