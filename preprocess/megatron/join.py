"""Megatron writes one pair of files, so parts that were tokenized side by side are joined."""

from collections.abc import Iterator

import numpy as np

from dprep.formats.tokens import origins
from dprep.formats.tokens.catalog import Shard
from dprep.formats.tokens.megatron import MegatronStore, MegatronWriter
from dprep.formats.tokens.store import Documents
from dprep.preprocess.progress import Share
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task
from dprep.preprocess.tokenizing.shard import ShardFiles, ShardResult
from dprep.preprocess.tokenizing.summary import SummaryTask


class JoinTask(Task[int], frozen=True):
    parts: dict[str, ShardFiles]
    prefix: str
    origins: str | None
    dtype: str
    hands: int
    """Megatron deals documents to this many partitions in turn, and joins the partitions."""

    def run(self, context: TaskContext) -> int:
        parts = [f for name, f in self.parts.items() if context.result(name, ShardResult).written]
        if not parts:
            return 0
        writer = MegatronWriter(context, self.prefix, self.dtype)
        share = Share(context.advance, self.size)
        for hand, first, part in self._steps(parts, context):
            for batch in _dealt(part, first, hand, self.hands):
                writer.append(batch)
            share.advance(1, self.hands * len(parts))
        writer.finish()
        if self.origins:
            joined = origins.OriginsWriter(context.create(self.origins))
            for files in parts:
                for lines in origins.read_lines(context.output.path(files.origins)):
                    joined.append(lines)
            joined.finish()
        return writer.documents

    def _steps(
        self, parts: list[ShardFiles], context: TaskContext
    ) -> Iterator[tuple[int, int, MegatronStore]]:
        for hand in range(self.hands):
            first = 0
            for files in parts:
                part = MegatronStore(context.output.path(files.prefix))
                yield hand, first, part
                first += part.documents


def _dealt(part: MegatronStore, first: int, hand: int, hands: int) -> Iterator[Documents]:
    for batch in part.batches():
        numbers = np.arange(first, first := first + len(batch))
        yield batch if hands == 1 else batch.select(numbers % hands == hand)


class JoinedSummaryTask(SummaryTask, frozen=True):
    prefix: str
    origins: str | None

    def published(self, shards: list[Shard]) -> list[Shard]:
        whole = Shard(
            self.prefix,
            documents=sum(shard.documents for shard in shards),
            sequences=sum(shard.sequences for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            origins=self.origins,
            stretches=[stretch for shard in shards for stretch in shard.stretches],
        )
        return [whole] if shards else []
