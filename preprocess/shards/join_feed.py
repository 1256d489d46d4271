"""Rows from a job's own earlier shards, for Megatron, which writes one pair of files."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec import Struct

from dprep.formats.tokens import origins
from dprep.formats.tokens.registry import open_store
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.shards.result import ShardResult
from dprep.preprocess.shards.rows import Rows
from dprep.preprocess.shards.shard_feed import PlaceReader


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
                    own = (
                        np.arange(first, first := first + len(batch)) % self.partitions == partition
                    )
                    places = lines.take(len(batch))[own]
                    yield Rows([batch if self.partitions == 1 else batch.select(own)], places)
                share.advance(1, self.partitions * len(prefixes))
