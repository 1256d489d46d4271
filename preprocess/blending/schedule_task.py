"""The task that writes a split's order: stretches of an earlier blend's, and then phases."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
from msgspec import Struct, field

from dprep.formats.base.jit import compiled
from dprep.formats.blend.ranges import Ranges
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.stream_task import StoredArray
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts
from dprep.preprocess.indexing.interleave import interleave
from dprep.preprocess.indexing.order_writer import OrderWriter, order_layouts
from dprep.preprocess.runner.task import TaskContext

Streams = npt.NDArray[np.int16]

_HELD = 1 << 19
"""The turns that all the dealers together work out ahead."""


class ShardQuotas(Struct, frozen=True):
    """How a source's samples are drawn from its streams. One round is used up before the next."""

    streams: list[int]
    rounds: list[list[int]]


class ScheduleTask(ArrayTask[list[int]], frozen=True):
    """Returns how many samples each stream gives. Every stream gives them in its own order."""

    streams: int
    quotas: list[list[int]]
    """For each phase after the `kept` samples, the samples of each source."""
    deals: list[ShardQuotas] | None
    """For each source, unless it is its own stream."""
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
            writer.append(streams, numbers := _numbered(streams, drawn))
        if padding := self.stored - int(drawn.sum()):
            writer.append(streams[-1:].repeat(padding), numbers[-1:].repeat(padding))
        return [int(count) for count in drawn]

    def _blocks(self) -> Iterator[Streams]:
        if self.earlier:
            self.earlier.require_sound()
            for first, last in self.kept:
                yield from (block.astype(np.int16) for _, block in self.earlier.blocks(first, last))
        deals = self.deals or []
        dealers = [_Dealer(deal, max(1, _HELD // len(deals))) for deal in deals]
        for sources in _in_turns(self.quotas):
            if dealers:
                by_source, counts = np.argsort(sources, kind="stable"), np.bincount(sources)
                dealt = [dealers[source].take(counts[source]) for source in np.flatnonzero(counts)]
                sources[by_source] = np.concatenate(dealt)
            yield sources


class _Dealer:
    def __init__(self, deal: ShardQuotas, block: int) -> None:
        self._streams = np.array(deal.streams, np.int16)
        self._blocks = _in_turns(deal.rounds, block)
        self._held = np.empty(0, np.int16)

    def take(self, count: int) -> Streams:
        parts, held = [self._held], len(self._held)
        while held < count:
            parts.append(next(self._blocks))
            held += len(parts[-1])
        taken, self._held = np.split(np.concatenate(parts), [count])
        return self._streams[taken]


def _in_turns(rounds: list[list[int]], block: int = 0) -> Iterator[Streams]:
    for quotas in rounds:
        if total := sum(quotas):
            weights = [quota / total for quota in quotas]
            yield from (turns for turns, _ in interleave(weights, total, quotas, block))


@compiled
def _numbered(streams: Streams, drawn: Counts) -> Counts:
    numbers = np.empty(len(streams), np.int64)
    for at, stream in enumerate(streams):
        numbers[at] = drawn[stream]
        drawn[stream] += 1
    return numbers
