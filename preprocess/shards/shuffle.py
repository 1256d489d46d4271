"""A shuffle of any size, as an external sort by a random key for each document.

The first stage writes the input as runs that each fit in memory, sorted by key. The second gives
each shard a range of keys, and takes a stretch of that range at a time from every run. Memory
decides only how long runs and stretches are, and so never the order.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens.store import Counts
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.shards.record_feed import RecordFeed
from dprep.preprocess.shards.rows import Rows, ShardResult, SortedRuns
from dprep.preprocess.shards.shard_feed import ShardFeed, blocks_of
from dprep.preprocess.shards.sort_buffer import SortBuffer
from dprep.preprocess.shards.targets import ShardTarget

_KEYS = 1 << 63
_LONG = np.dtype("<i8")


class SortedFeed(Struct, frozen=True, tag=True):
    """Another feed's rows, in sorted runs."""

    feed: ShardFeed | RecordFeed
    scratch: ShardTarget
    stem: str
    seed: tuple[int, int]
    room: int
    """The bytes of documents that it may hold."""
    pairs: bool = False

    @property
    def size(self) -> int:
        return self.feed.size

    @property
    def uses_threads(self) -> bool:
        return self.feed.uses_threads

    def rows(self, context: TaskContext, result: ShardResult) -> Iterator[Rows]:
        runs = result.runs = SortedRuns(self.stem)
        pairs, buffer = context.create(_keys_file(self.stem)), _buffer(self.scratch)
        documents = 0

        def end_run() -> Iterator[Rows]:
            runs.ends.append(documents)
            runs.size += buffer.size
            for rows, keys in buffer.drain():
                pairs.write(np.column_stack([keys, rows.places]))
                yield rows

        for rows in filter(len, self.feed.rows(context, result)):
            buffer.add(rows, self._keys(documents, documents := documents + len(rows)))
            if buffer.size >= self.room:
                yield from end_run()
        if buffer.size:
            yield from end_run()

    def _keys(self, first: int, end: int) -> Counts:
        """The two sides of a pair get keys that differ only in their last bit."""
        unit, random = 1 + self.pairs, np.random.PCG64(self.seed)
        drawn = random.advance(first // unit).random_raw(-(-end // unit) - first // unit)
        keys: Counts = (drawn >> np.uint64(1)).astype(np.int64)
        if self.pairs:
            keys = (keys[:, None] & -2 | [0, 1]).ravel()[first % 2 :][: end - first]
        return keys


def _buffer(scratch: ShardTarget) -> SortBuffer:
    return SortBuffer(len(scratch.tensors), masked=scratch.layout.masked)


def _keys_file(stem: str) -> str:
    """A key and a place for each document."""
    return f"{stem}.keys"


class ShuffledFeed(Struct, frozen=True, tag=True):
    number: int
    sorters: list[str]
    """The first stage's tasks. There are as many shards as these."""
    scratch: ShardTarget
    room: int
    size: int
    uses_threads: ClassVar = False

    def rows(self, context: TaskContext, result: ShardResult) -> Iterator[Rows]:
        sorted_ = [r for task in self.sorters if (r := context.result(task, ShardResult).runs)]
        files, shards = RandomAccess(use_mmap=False), len(self.sorters)
        low, high = (_KEYS * number // shards for number in (self.number, self.number + 1))
        cursors = [
            _Cursors(context.output.path(runs.stem), self.scratch, runs.ends, files, low)
            for runs in sorted_
            if runs.ends
        ]
        steps = 1 + sum(runs.size for runs in sorted_) // (shards * self.room)
        buffer, share = _buffer(self.scratch), Share(context.advance, self.size)
        for step in range(1, steps + 1):
            for cursor in cursors:
                cursor.take_below(low + (high - low) * step // steps, buffer)
            yield from (rows for rows, _ in buffer.drain())
            share.advance(1, steps)


class _Cursors:
    """How far each run of one task has been read."""

    def __init__(
        self, stem: str, scratch: ShardTarget, ends: list[int], files: RandomAccess, low: int
    ) -> None:
        self._stores = list(map(scratch.format.open, scratch.prefixes(stem)))
        self._path, self._ends = _keys_file(stem), ends
        self._pairs = files.values(self._path, 0, 2 * ends[-1], _LONG)
        self._firsts = [self._find(low, a, b) for a, b in zip([0, *ends], ends, strict=False)]

    def take_below(self, bound: int, buffer: SortBuffer) -> None:
        for run, (start, end) in enumerate(zip(self._firsts, self._ends, strict=True)):
            self._firsts[run] = self._find(bound, start, end)
            for first, last in blocks_of(self._stores, start, self._firsts[run]):
                pairs = np.empty((last - first, 2), np.int64)
                storage.read_into(self._path, first * 2 * _LONG.itemsize, pairs)
                tensors = [store.read(first, last) for store in self._stores]
                buffer.add(Rows(tensors, pairs[:, 1]), pairs[:, 0])

    def _find(self, key: int, first: int, end: int) -> int:
        return bisect_left(range(end), key, first, end, key=lambda at: self._pairs[2 * at])
