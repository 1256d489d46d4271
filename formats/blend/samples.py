"""From a sample's number to its spans and its tokens, in constant time.

Loaders and inspect both come through here, so what inspect shows is what was trained on.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dprep.formats import npy
from dprep.formats.blend.built import StoredBlend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS
from dprep.formats.blend.config import SPLITS, Split
from dprep.formats.blend.sources import Source
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.random_access import RandomAccess, Values
from dprep.formats.tokens.store import Lookup, Tokens


class Span(NamedTuple):
    source: int
    document: int
    """Counted through the source's shards."""
    offset: int
    length: int


class SampleIndex:
    """One split. Files are opened when a sample first needs them."""

    def __init__(
        self, blend: StoredBlend, sources: list[Source], split: Split, *, use_mmap: bool = True
    ) -> None:
        catalog = blend.catalog
        if split not in catalog.splits:
            cure = "Give it a share in the config's `split`." if split in SPLITS else ""
            raise InputError(
                f"{blend.output.folder} has no split {split!r}, only {', '.join(catalog.splits)}",
                cure,
            )
        self.catalog = catalog
        self.streams = catalog.splits[split].streams
        self._length = catalog.splits[split].samples
        self._output = blend.output
        self._sources = sources
        self._files = RandomAccess(use_mmap=use_mmap)
        self._firsts = [[0, *accumulate(entry.shard_documents)] for entry in catalog.sources]
        self._arrays: dict[int, list[Values]] = {}
        self._lookups: dict[tuple[int, int], Lookup] = {}
        self._blend = [self._array(catalog.splits[split].files + name) for name in BLEND_ARRAYS]

    def __len__(self) -> int:
        return self._length

    def spans(self, sample: int) -> list[Span]:
        """Together they hold `sequence_length + 1` tokens."""
        stream, pieces = self._resolve(sample)
        source, spans = self.streams[stream].source, []
        for shard, lookup, unit, start, end in pieces:
            document, document_start = lookup.document_of(unit)
            first = self._firsts[source][shard]
            spans.append(Span(source, first + document, start - document_start, end - start))
        return [span for span in spans if span.length]

    def read(self, samples: Sequence[int]) -> tuple[Tokens, list[int]]:
        """A row of `sequence_length + 1` tokens for each sample, and the number of its stream."""
        dtype, width = self.catalog.dtype, self.catalog.sequence_length + 1
        parts: list[bytes | memoryview] = []
        streams = []
        for sample in samples:
            stream, pieces = self._resolve(sample)
            streams.append(stream)
            for _, lookup, _, start, end in pieces:
                part = lookup.tokens[start:end]
                parts.append(part if dtype else np.frombuffer(part, lookup.dtype).astype("i8").data)
        tokens = np.frombuffer(b"".join(parts), dtype or "i8")
        if len(tokens) != len(samples) * width:
            raise self._mismatch()
        return tokens.reshape(len(samples), width), streams

    def _resolve(self, sample: int) -> tuple[int, list[tuple[int, Lookup, int, int, int]]]:
        """The stream, and for each piece its shard, lookup, unit, and first and last token."""
        if not -self._length <= sample < self._length:
            raise IndexError(f"sample {sample} is outside 0 to {self._length - 1}")
        try:
            number = self._blend[0][sample]
            documents, rows, shuffle = self._arrays.get(number) or self._open_stream(number)
            row = 2 * shuffle[self._blend[1][sample]]
            first, last = rows[row], rows[row + 2]
            stream = self.streams[number]
            firsts, pieces = self._firsts[stream.source], []
            for position in range(first, last + 1):
                unit = documents[position]
                if (shard := stream.shard) is None:
                    shard = bisect_right(firsts, unit) - 1
                    unit -= firsts[shard]
                lookup = self._lookups.get((stream.source, shard)) or self._open_shard(
                    number, shard
                )
                start, end = lookup.extent(unit)
                if position == last:
                    end = start + rows[row + 3] + 1
                if position == first:
                    start += rows[row + 1]
                pieces.append((shard, lookup, unit, start, end))
        except IndexError as error:  # which a loop would take for the end of the data
            raise self._mismatch() from error
        return number, pieces

    def _open_stream(self, number: int) -> list[Values]:
        files = self.streams[number].files
        self._arrays[number] = [self._array(files + name) for name in STREAM_ARRAYS]
        return self._arrays[number]

    def _open_shard(self, number: int, shard: int) -> Lookup:
        stream = self.streams[number]
        store = self._sources[stream.source].shards[shard].open()
        lookup = store.lookup(self._files, by_sequence=stream.shard is not None)
        self._lookups[stream.source, shard] = lookup
        return lookup

    def _array(self, name: str) -> Values:
        layout = npy.read_layout(path := self._output.path(name))
        return self._files.values(path, layout.offset, math.prod(layout.shape), layout.dtype)

    def _mismatch(self) -> DamagedError:
        return DamagedError(
            f"the indices in {self._output.folder} do not fit their data",
            f"To find the damage, run: dprep inspect {self._output.folder} --verify",
        )
