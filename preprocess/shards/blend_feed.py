"""Rows from a built blend: each sample is a document, whose sequences attention keeps apart."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec import Struct

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.config import Split
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import DamagedError
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.runner.threads import reuse_freed_memory
from dprep.preprocess.shards.rows import IdRange, Rows, ShardResult

BLOCK_TOKENS = 1 << 19
"""A block is a row group in Parquet, so this decides bytes."""


class BlendFeed(Struct, frozen=True, tag=True):
    path: str
    key: str
    split: Split
    first: int
    last: int
    size: int
    ids: IdRange
    padded: bool
    source: str | None = None
    uses_threads: ClassVar = False

    def rows(self, context: TaskContext, result: ShardResult) -> Iterator[Rows]:
        blend, sources = find_blend(self.path)
        if blend.catalog.key != self.key:
            raise DamagedError(f"{self.path} or its data changed while it was in use")
        sources = sources or blend.current_sources()
        # Mapped, all the tokens and masks that were read would count as this process's memory.
        files = (list(shard.stats) for source in sources for shard in source.all_shards)
        bulk = {path for data, _, *mask in files for path in (data, *mask)}
        index = SampleIndex(blend, sources, self.split, source=self.source, unmapped=bulk)
        reuse_freed_memory()
        share = Share(context.advance, self.size)
        step = max(1, BLOCK_TOKENS // blend.catalog.sequence_length)
        for first in range(self.first, self.last, step):
            samples = range(first, min(first + step, self.last))
            batch = index.read_inputs(samples, padded=self.padded)
            self.ids.require(batch, f"{self.path}, sample", first)
            result.read += len(samples)
            yield Rows([batch], np.zeros(len(samples), np.int64))
            share.advance(len(samples), self.last - self.first)
