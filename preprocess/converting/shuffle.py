"""A shuffle of any size, as an external sort by a random key for each document.

The first stage writes the input as runs that each fit in memory, sorted by key. The second gives
each shard a range of keys, and takes a stretch of that range at a time from every run. Memory
decides only how long runs and stretches are, and so never the order.
"""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.random_access import RandomAccess
from dprep.formats.tokens.registry import open_store
from dprep.preprocess.converting.pile import Pile
from dprep.preprocess.converting.records import RecordFeed
from dprep.preprocess.converting.rows import Rows, Tally
from dprep.preprocess.converting.shards import ShardFeed, blocks_of
from dprep.preprocess.converting.target import ShardTarget
from dprep.preprocess.progress import Share
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task

_KEYS = 1 << 63
_LONG = np.dtype("<i8")


class Runs(Struct):
    tally: Tally
    stem: str
    ends: list[int] = []
    """In documents."""
    size: int = 0


class SortTask(Task[Runs], frozen=True):
    feed: ShardFeed | RecordFeed
    scratch: ShardTarget
    stem: str
    seed: tuple[int, int]
    room: int
    """The bytes of documents that it may hold."""

    def run(self, context: TaskContext) -> Runs:
        runs = Runs(Tally(), self.stem)
        batches = self._sorted(context.create(keys_file(self.stem)), context, runs)
        self.scratch.write(self.stem, batches, context)
        return runs

    def _sorted(
        self, pairs: storage.StagedFile, context: TaskContext, runs: Runs
    ) -> Iterator[Rows]:
        random, pile, documents = np.random.PCG64(self.seed), _pile(self.scratch), 0

        def end_run() -> Iterator[Rows]:
            runs.ends.append(documents)
            runs.size += pile.size
            for rows, keys in pile.drain():
                pairs.write(np.column_stack([keys, rows.places]))
                yield rows

        for rows in filter(len, self.feed.rows(context, runs.tally)):
            pile.add(rows, (random.random_raw(len(rows)) >> np.uint64(1)).astype(np.int64))
            documents += len(rows)
            if pile.size >= self.room:
                yield from end_run()
        if pile.size:
            yield from end_run()


def _pile(scratch: ShardTarget) -> Pile:
    return Pile(len(scratch.tensors), masked=scratch.layout.masked)


def keys_file(stem: str) -> str:
    """A key and a place for each document."""
    return f"{stem}.keys"


class ShuffledFeed(Struct, frozen=True, tag=True):
    number: int
    sorters: list[str]
    """The first stage's tasks. There are as many shards as these."""
    scratch: ShardTarget
    room: int
    size: int

    def rows(self, context: TaskContext, tally: Tally) -> Iterator[Rows]:
        results = [context.result(task, Runs) for task in self.sorters]
        files, shards = RandomAccess(use_mmap=False), len(self.sorters)
        low, high = (_KEYS * number // shards for number in (self.number, self.number + 1))
        cursors = [
            _Cursors(context.output.path(runs.stem), self.scratch, runs.ends, files, low)
            for runs in results
            if runs.ends
        ]
        steps = 1 + sum(runs.size for runs in results) // (shards * self.room)
        pile, share = _pile(self.scratch), Share(context.advance, self.size)
        for step in range(1, steps + 1):
            for cursor in cursors:
                cursor.take_below(low + (high - low) * step // steps, pile)
            yield from (rows for rows, _ in pile.drain())
            share.advance(1, steps)


class _Cursors:
    """How far each run of one task has been read."""

    def __init__(
        self, stem: str, scratch: ShardTarget, ends: list[int], files: RandomAccess, low: int
    ) -> None:
        self._stores = [open_store(p, scratch.layout.format) for p in scratch.prefixes(stem)]
        self._path, self._ends = keys_file(stem), ends
        self._pairs = files.values(self._path, 0, 2 * ends[-1], _LONG)
        self._firsts = [self._find(low, a, b) for a, b in zip([0, *ends], ends, strict=False)]

    def take_below(self, bound: int, pile: Pile) -> None:
        for run, (start, end) in enumerate(zip(self._firsts, self._ends, strict=True)):
            self._firsts[run] = self._find(bound, start, end)
            for first, last in blocks_of(self._stores, start, self._firsts[run]):
                pairs = np.empty((last - first, 2), np.int64)
                storage.read_into(self._path, first * 2 * _LONG.itemsize, pairs)
                tensors = [store.read(first, last) for store in self._stores]
                pile.add(Rows(tensors, pairs[:, 1]), pairs[:, 0])

    def _find(self, key: int, first: int, end: int) -> int:
        return bisect_left(range(end), key, first, end, key=lambda at: self._pairs[2 * at])
