"""The one task that writes a shard: a feed gives rows, and a target writes them."""

from typing import Self

from msgspec.structs import replace

from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.runner.trial import spread
from dprep.preprocess.shards.join_feed import JoinFeed
from dprep.preprocess.shards.record_feed import RecordFeed
from dprep.preprocess.shards.result import ShardResult
from dprep.preprocess.shards.shard_feed import ShardFeed
from dprep.preprocess.shards.shuffle import ShuffledFeed, SortedFeed
from dprep.preprocess.shards.targets import ShardTarget, TextTarget

Feed = RecordFeed | ShardFeed | SortedFeed | ShuffledFeed | JoinFeed
Target = ShardTarget | TextTarget


def records_of(feed: Feed) -> RecordFeed | None:
    inner = feed.feed if isinstance(feed, SortedFeed) else feed
    return inner if isinstance(inner, RecordFeed) else None


class ShardTask(Task[ShardResult], frozen=True):
    feed: Feed
    target: Target
    stem: str
    """What the names of its files start with."""
    origins: str | None

    @classmethod
    def of(cls, name: str, feed: Feed, target: Target, stem: str, origins: str | None) -> Self:
        rejects = records.rejects_file if (records := records_of(feed)) else None
        outputs = tuple(filter(None, (*target.files(stem), origins, rejects)))
        return cls(feed, target, stem, origins, name=name, outputs=outputs, size=feed.size)

    def heads(self) -> Self | None:
        if not (feed := records_of(self.feed)):
            return None
        starts = spread([piece for piece in feed.pieces if not piece.start])
        pieces = [replace(piece, max_records=1) for piece in starts]
        return replace(self, feed=replace(feed, pieces=pieces))

    def run(self, context: TaskContext) -> ShardResult:
        rows = self.feed.rows(context, result := ShardResult(pieces=[]))
        if context.threads.count > 1 and not (self.feed.uses_threads or self.target.uses_threads):
            rows = context.threads.ahead(rows)
        self.target.write(self.stem, self.origins, filter(len, rows), context, result)
        return result
