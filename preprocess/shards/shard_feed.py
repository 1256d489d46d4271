"""Rows from token shards: the inputs', or those that an earlier stage wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import ClassVar

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.manifest import Output
from dprep.formats.tokens import origins
from dprep.formats.tokens.catalog import OriginFile
from dprep.formats.tokens.collection import Provenance, ShardFinder
from dprep.formats.tokens.origins import LINE_BITS
from dprep.formats.tokens.registry import open_store
from dprep.formats.tokens.store import BLOCK_BYTES, ENTRIES, Counts, Documents, TokenStore, runs_of
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.shards.rows import DOCUMENT_BYTES, IdRange, Rows, ShardResult


class ShardSlice(Struct, frozen=True):
    """Documents `first` to `last` of a shard."""

    shard: str
    prefixes: tuple[str, ...]
    """Of each tensor that is read, which need not include the shard's own."""
    first: int
    last: int
    size: int
    first_origin_file: int = 0
    """Where the files of its manifest start among the output's."""


class OriginFiles:
    """The source files of all the inputs' manifests, in one list."""

    def __init__(self) -> None:
        self.files: list[OriginFile] = []
        self._firsts: dict[Output, int] = {}

    def add(self, own: Provenance | None) -> int:
        """Where its files start in the list."""
        if own and own.output not in self._firsts:
            self._firsts[own.output] = len(self.files)
            self.files += own.origin_files
        return self._firsts[own.output] if own else 0


class ShardFeed(Struct, frozen=True, tag=True):
    slices: list[ShardSlice]
    ids: IdRange | None
    dtype: str
    masked: bool
    uses_threads: ClassVar = False

    @property
    def size(self) -> int:
        return sum(part.size for part in self.slices)

    def rows(self, context: TaskContext, result: ShardResult) -> Iterator[Rows]:
        finder = ShardFinder()
        for part in self.slices:
            stores, own = list(map(finder.open, part.prefixes)), finder.provenance(part.shard)
            places, checksums = PlaceReader(_places(own, part)), _Checksums(own, stores, part)
            share = Share(context.advance, part.size)
            for first, last in blocks_of(stores, part.first, part.last):
                tensors = [store.read(first, last) for store in stores]
                checksums.update(tensors)
                if self.ids:
                    self.ids.require(tensors[0], f"{stores[0].data_path}, document", first)
                tensors[0] = replace(
                    tensors[0],
                    tokens=tensors[0].tokens.astype(self.dtype, copy=False),
                    loss_mask=tensors[0].loss_mask if self.masked else None,
                )
                result.read += last - first
                yield Rows(tensors, places.take(last - first))
                share.advance(last - first, part.last - part.first)
            checksums.compare()


def blocks_of(stores: Sequence[TokenStore], first: int, last: int) -> Iterator[tuple[int, int]]:
    """Cut some documents of a shard's tensors into ranges that stay in the processor's cache."""
    for start in range(first, last, ENTRIES):
        end = min(start + ENTRIES, last)
        sizes = DOCUMENT_BYTES * np.arange(end - start + 1)
        for store in stores:
            sizes += store.offsets(start, end) * store.dtype.itemsize
        yield from ((start + low, start + high) for low, high in runs_of(sizes, BLOCK_BYTES))


class PlaceReader:
    """Blocks of documents' places, cut to the length of each batch."""

    def __init__(self, blocks: Iterator[Counts]) -> None:
        self._blocks, self._held = blocks, np.empty(0, np.int64)

    def take(self, count: int) -> Counts:
        while len(self._held) < count:
            self._held = np.concatenate([self._held, next(self._blocks)])
        places, self._held = np.split(self._held, [count])
        return places


def _places(own: Provenance | None, part: ShardSlice) -> Iterator[Counts]:
    """With their files numbered as in the output."""
    if not own:
        return repeat(np.zeros(ENTRIES, np.int64))
    shift = part.first_origin_file << LINE_BITS
    return (np.where(places, places + shift, 0) for places in own.places(part.shard, part.first))


class _Checksums:
    """A damaged shard must not come out with new checksums that vouch for it."""

    def __init__(
        self, own: Provenance | None, stores: Sequence[TokenStore], part: ShardSlice
    ) -> None:
        self._recorded = own.files if own else {}
        self._stores, self._part = stores, part
        whole = (part.first, part.last) == (0, stores[0].documents)
        self._streamed = [storage.Checksum() for _ in stores] if own and whole else []

    def update(self, tensors: Sequence[Documents]) -> None:
        for checksum, tensor in zip(self._streamed, tensors, strict=False):
            checksum.update(tensor.tokens)

    def compare(self) -> None:
        """A shard that was cut is checked by the task that has its start."""
        if self._part.first:
            return
        known = dict(zip((s.data_path for s in self._stores), self._streamed, strict=False))
        for path in (path for store in self._stores for path in store.paths):
            if (file := self._recorded.get(path)) and file.xxh3_128 != str(
                known.get(path) or storage.checksum_file(path)
            ):
                raise DamagedError(
                    f"{path}: its checksum is not the one in its manifest",
                    "Copy it again, or delete it and run the command that wrote it again.",
                )


class JoinFeed(Struct, frozen=True, tag=True):
    parts: dict[str, str]
    """The prefix of each task's shard, which is also that of its origins."""
    partitions: int
    """Megatron deals documents to this many in turn, and joins them."""
    size: int
    uses_threads: ClassVar = False

    def rows(self, context: TaskContext, result: ShardResult) -> Iterator[Rows]:
        written = (p for task, p in self.parts.items() if context.result(task, ShardResult).written)
        prefixes, share = list(map(context.output.path, written)), Share(context.advance, self.size)
        for partition in range(self.partitions):
            first = 0
            for prefix in prefixes:
                lines = PlaceReader(origins.read_lines(prefix + origins.SUFFIX))
                for batch in open_store(prefix).batches():
                    own = (first + np.arange(len(batch))) % self.partitions == partition
                    first += len(batch)
                    places = lines.take(len(batch))[own]
                    yield Rows([batch if self.partitions == 1 else batch.select(own)], places)
                share.advance(1, self.partitions * len(prefixes))
