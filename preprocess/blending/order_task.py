"""The task that writes a split's order: what it keeps of an earlier blend's, then phases."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
from msgspec import Struct, field

from dprep.formats.base.jit import compiled
from dprep.formats.blend.ranges import Ranges
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.stream_task import StoredArray
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts, OrderWriter, order_layouts
from dprep.preprocess.indexing.interleave import interleave
from dprep.preprocess.runner.task import TaskContext

Streams = npt.NDArray[np.int16]

LOOKAHEAD = 1 << 19
"""The samples that the shard orders of all sources together work out ahead."""


class ShardQuotas(Struct, frozen=True):
    """What each of a source's shards gives in each epoch, where each shard is a stream."""

    streams: list[int]
    by_epoch: list[list[int]]


class OrderTask(ArrayTask[list[int]], frozen=True):
    """Returns how many samples each stream gives. Every stream gives them in its own order."""

    streams: int
    quotas: list[list[int]]
    """For each phase after the `kept` samples, the samples of each source."""
    shard_quotas: list[ShardQuotas] | None
    """For each source. None if each source is one stream."""
    stored: int
    """Megatron wants a few more entries than training reads."""
    earlier: StoredArray | None = None
    kept: Ranges = field(default_factory=list)
    """The samples of the continued blend's order, `earlier`, whose streams come first."""

    def layouts(self) -> Layouts:
        return order_layouts(self.stored, self.streams)

    def run(self, context: TaskContext) -> list[int]:
        writer = OrderWriter(self.create_arrays(context), self.streams)
        drawn = np.zeros(self.streams, np.int64)
        for streams in context.threads.ahead(self._blocks()):
            writer.append(streams, numbers := _positions(streams, drawn))
        if padding := self.stored - int(drawn.sum()):
            writer.append(streams[-1:].repeat(padding), numbers[-1:].repeat(padding))
        return [int(count) for count in drawn]

    def _blocks(self) -> Iterator[Streams]:
        if self.earlier:
            self.earlier.verify_checksum()
            for first, last in self.kept:
                yield from (block.astype(np.int16) for _, block in self.earlier.blocks(first, last))
        by_shard = self.shard_quotas or []
        orders = [_ShardOrder(quotas, max(1, LOOKAHEAD // len(by_shard))) for quotas in by_shard]
        for sources in _interleaved(self.quotas):
            if orders:
                by_source, counts = np.argsort(sources, kind="stable"), np.bincount(sources)
                taken = [orders[source].take(counts[source]) for source in np.flatnonzero(counts)]
                sources[by_source] = np.concatenate(taken)
            yield sources


class _ShardOrder:
    """The stream of each of a source's samples in turn."""

    def __init__(self, quotas: ShardQuotas, block: int) -> None:
        self._streams = np.array(quotas.streams, np.int16)
        self._blocks = _interleaved(quotas.by_epoch, block)
        self._pending = np.empty(0, np.int16)

    def take(self, count: int) -> Streams:
        parts, pending = [self._pending], len(self._pending)
        while pending < count:
            parts.append(next(self._blocks))
            pending += len(parts[-1])
        taken, self._pending = np.split(np.concatenate(parts), [count])
        return self._streams[taken]


def _interleaved(quota_lists: list[list[int]], block: int = 0) -> Iterator[Streams]:
    """Each list of quotas is used up before the next."""
    for quotas in quota_lists:
        if total := sum(quotas):
            weights = [quota / total for quota in quotas]
            yield from (chosen for chosen, _ in interleave(weights, total, quotas, block))


@compiled
def _positions(streams: Streams, drawn: Counts) -> Counts:
    """Each sample's position in its stream. Counts them into `drawn`."""
    numbers = np.empty(len(streams), np.int64)
    for at, stream in enumerate(streams):
        numbers[at] = drawn[stream]
        drawn[stream] += 1
    return numbers
