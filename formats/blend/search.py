"""From a document to the samples that hold it. The indices run the other way, so this scans."""

from collections.abc import Iterable, Iterator

import numpy as np

from dprep.formats.blend.built import StoredBlend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, WINDOW_ARRAYS, Stream
from dprep.formats.blend.config import Split
from dprep.formats.blend.ranges import Ranges, within
from dprep.formats.blend.samples import SampleIndex, Span
from dprep.formats.blend.sources import BlendSource
from dprep.formats.storage import npy
from dprep.formats.tokens.megatron import MegatronStore
from dprep.formats.tokens.store import Counts

Blocks = Iterable[tuple[int, Counts]]
"""An array's rows, each block with the number of its first."""

_BLOCK = 1 << 18
_NONE = np.empty(0, np.int64)


def samples_holding(wanted: Ranges, documents: Blocks, rows: Blocks, shuffle: Blocks) -> Counts:
    """Those of a stream's samples that reach into any of these documents."""
    places = [_NONE]
    for start, block in documents if wanted else ():
        numbers = block[:, 0] if block.ndim == 2 else block
        near = np.flatnonzero((numbers >= wanted[0][0]) & (numbers < wanted[-1][1]))
        places.append(start + near[within(numbers[near], wanted)])
    positions = np.concatenate(places)
    holding, before = [_NONE], _NONE
    for start, block in rows if len(positions) else ():
        packed = block.ndim == 1
        firsts = np.concatenate([before, block if packed else block[:, 0]])
        before, first = firsts[-1:], start - len(before)
        if np.searchsorted(positions, firsts[0]) == np.searchsorted(positions, firsts[-1], "right"):
            continue
        # A packed sample stops short of the next row's position, and any other reaches it.
        ends = np.searchsorted(positions, firsts[1:], "left" if packed else "right")
        found = np.flatnonzero(np.searchsorted(positions, firsts[:-1]) < ends)
        holding.append(first + found)
    return _positions_of(np.concatenate(holding), shuffle)


def _positions_of(values: Counts, blocks: Blocks) -> Counts:
    """Where the blocks hold any of these sorted values."""
    found = [_NONE]
    for start, block in blocks if len(values) else ():
        near = np.flatnonzero((block >= values[0]) & (block <= values[-1]))
        nearest = values[np.searchsorted(values, block[near])]
        found.append(start + near[nearest == block[near]])
    return np.concatenate(found)


class DocumentSearch:
    def __init__(self, blend: StoredBlend, sources: list[BlendSource], split: Split) -> None:
        self._index = SampleIndex(blend, sources, split)
        self._blend, self._split = blend, blend.catalog.splits[split]
        # A source's own evaluation data holds none of the documents that are asked for.
        self._sources = {n: s for n, s in enumerate(sources) if s.data_for(split) is s}

    def spans(self, source: int, shard: int, document: int) -> Iterator[tuple[int, Span]]:
        """Each sample that holds a part of a shard's document, in order, and that part."""
        number = sum(self._blend.catalog.sources[source].shard_documents[:shard]) + document
        drawn = {
            at: self._in_stream(stream, shard, document, number)
            for at, stream in enumerate(self._split.streams)
            if stream.files and stream.source == source and stream.shard in (None, shard)
            if source in self._sources
        }
        parts = [
            (sample, span)
            for sample in self._in_order({at: own for at, own in drawn.items() if len(own)})
            for span in self._index.spans(sample)
            if span.document == number
        ]
        length = len(self._index)
        for start in range(0, length if parts else 0, self._split.period or max(1, length)):
            yield from ((start + at, span) for at, span in parts if start + at < length)

    def _in_stream(self, stream: Stream, shard: int, document: int, number: int) -> Counts:
        store = self._sources[stream.source].shards[shard].open()
        if self._blend.catalog.cut == "windows":
            start, end = store.offsets(document, document + 1)
            start -= self._blend.catalog.sequence_length
            found = [
                at + np.flatnonzero((rows[:, 0] == shard) & within(rows[:, 2], [(start, end)]))
                for at, rows in self._blocks(stream.files + WINDOW_ARRAYS[0])
            ]
            return np.concatenate([_NONE, *found])
        units = number, number + 1
        if stream.shard is not None:
            assert isinstance(store, MegatronStore)
            units = store.sequences_before(document), store.sequences_before(document + 1)
        return samples_holding([units], *(self._blocks(stream.files + n) for n in STREAM_ARRAYS))

    def _in_order(self, drawn: dict[int, Counts]) -> list[int]:
        """From each stream's own numbers for some samples, to the split's."""
        if not (drawn and self._split.files):
            return [int(sample) for own in drawn.values() for sample in own]
        stored = range(min(len(self._index), self._split.period or len(self._index)))
        streams, numbers = (self._blocks(self._split.files + n, stored) for n in BLEND_ARRAYS)
        found: list[int] = []
        for (start, stream_block), (_, number_block) in zip(streams, numbers, strict=True):
            for stream, own in drawn.items():
                masked = np.where(stream_block == stream, number_block, -1)
                found += _positions_of(own, [(start, masked)]).tolist()
        return sorted(found)

    def _blocks(self, name: str, rows: range | None = None) -> Blocks:
        array = npy.Array.of_integers(self._blend.output.path(name), None)
        return array.numbered_blocks(_BLOCK, rows)
