"""From a sample's number to its spans and its tokens, in constant time.

Loaders and inspect both come through here, so what inspect shows is what was trained on.
"""

import math
from collections.abc import Container, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from dprep.formats.blend.built import StoredBlend
from dprep.formats.blend.catalog import BLEND_ARRAYS, tally_name, tally_stride
from dprep.formats.blend.config import SPLITS, Split
from dprep.formats.blend.inputs import read_inputs
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.streams import READERS, Piece, ShardLookups, StreamReader
from dprep.formats.errors import DamagedError, InputError, list_choices
from dprep.formats.storage import npy
from dprep.formats.storage.random_access import RandomAccess, Values, take
from dprep.formats.tokens.store import Counts, Documents, Mask, Tokens

_BLOCK = 1 << 20


class Span(NamedTuple):
    source: int
    document: int
    """Counted through the source's shards."""
    offset: int
    length: int


class SampleBatch(NamedTuple):
    """Each array has a row of `sequence_length + 1` for each sample."""

    tokens: Tokens
    streams: list[int]
    positions: Counts
    trained: Mask | None
    """Whether each token is trained on as a label. None if all are, as `all_trained` says."""


class _Arange:
    """0, step, 2 * step and so on, in place of an array."""

    def __init__(self, step: int, dtype: str) -> None:
        self._step, self._dtype = step, dtype

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return (np.arange(at.start, at.stop) * self._step).astype(self._dtype).data
        return at * self._step

    def take(self, at: Counts) -> Counts:
        return at * self._step


class SampleIndex:
    """One split, or one source's samples in it. Files are opened when a sample first needs them."""

    def __init__(
        self,
        blend: StoredBlend,
        sources: list[BlendSource],
        split: Split,
        *,
        source: str | None = None,
        use_mmap: bool = True,
        unmapped: Container[str] = (),
    ) -> None:
        catalog = blend.catalog
        if split not in catalog.splits:
            cure = (
                "Give it a share in the config's `holdout` or `split`." if split in SPLITS else ""
            )
            raise InputError(
                f"{blend.output.folder} has no split {split!r}, only {', '.join(catalog.splits)}",
                cure,
            )
        index = catalog.splits[split]
        self.catalog = catalog
        self.streams = index.streams
        self.packed = catalog.cut == "packed"
        self.all_trained = not (self.packed or catalog.masked)
        packings = (stream.packing for stream in index.streams if stream.packing)
        self.most_documents = max((packing.most_documents for packing in packings), default=0)
        self._length = index.samples
        self._period = index.period or index.samples
        self._width = catalog.sample_length + 1
        self._side: int | None = None
        self._output = blend.output
        self._sources = [each.data_for(split) for each in sources]
        self._entries = [entry.data_for(split) for entry in catalog.sources]
        self._files = RandomAccess(use_mmap=use_mmap, unmapped=unmapped)
        self._readers: dict[int, StreamReader] = {}
        self._shards: dict[int, ShardLookups] = {}
        self._order: list[Values] = [_Arange(0, "<i2"), _Arange(1, "<i8")]
        if index.files:
            least = min(self._length, self._period)
            self._order = [
                self._array(index.files + name, dtype, least)
                for name, dtype in zip(BLEND_ARRAYS, ("<i2", None), strict=True)
            ]
        self._tallies = next((f.name for f in blend.files if f.name == tally_name(split)), None)
        if source is not None:
            self._keep_only(source, split)

    def _keep_only(self, source: str, split: Split) -> None:
        if source not in (names := self.catalog.sources_in(split)):
            raise InputError(
                f"the {split} split of {self._output.folder} has no samples of source {source!r}",
                f"Its sources are: {list_choices(source, names)}",
            )
        own = [n for n, s in enumerate(self.streams) if self._entries[s.source].name == source]
        kept: list[list[Any]] = [[], []]
        for first in range(0, self._length, self._period):
            stored = min(self._period, self._length - first)
            for low in range(0, stored, _BLOCK):
                block = [np.asarray(a[low : min(low + _BLOCK, stored)]) for a in self._order]
                for found, values in zip(kept, block, strict=True):
                    found.append(values[np.isin(block[0], own)])
        self._order = [np.concatenate(found).data for found in kept]
        self._length = self._period = sum(map(len, kept[0]))
        self._tallies = None

    def __len__(self) -> int:
        return self._length

    def side(self, number: int) -> Self:
        """Of preference pairs: only the chosen documents for 0, or the rejected ones for 1."""
        own = copy(self)
        own._side, own._width, own.most_documents = number, self.catalog.sequence_length + 1, 1
        return own

    def stream_of(self, sample: int) -> int:
        stream = self._order[0][sample % self._length % self._period]
        if not 0 <= stream < len(self.streams):
            raise self._mismatch()
        return stream

    def spans(self, sample: int) -> list[Span]:
        """Together they hold `sequence_length + 1` tokens, less a packed sample's padding."""
        [stream], [pieces] = self._resolve([sample])
        source, firsts = self.streams[stream].source, self._readers[stream].shards.firsts
        spans = []
        for shard, lookup, unit, start, end in pieces:
            document, origin = lookup.document_of(unit)
            if min(stream, shard, unit, document, start - origin, end - start) < 0:
                raise self._mismatch()
            spans.append(Span(source, firsts[shard] + document, start - origin, end - start))
        return [span for span in spans if span.length]

    def read(self, samples: Sequence[int]) -> tuple[Tokens, list[int]]:
        """A read-only row of `sequence_length + 1` tokens for each sample, and its stream."""
        streams, rows = self._resolve(samples, by_document=False)
        return self._tokens(rows), streams

    def read_with_positions(self, samples: Sequence[int]) -> tuple[Tokens, list[int], Counts]:
        """As `read`, with positions that restart at each row and at each document."""
        streams, rows = self._resolve(samples)
        return self._tokens(rows), streams, self._positions(rows)

    def read_with_masks(self, samples: Sequence[int]) -> SampleBatch:
        """As `read_with_positions`, with what the loss masks and the packing leave to train on."""
        streams, rows = self._resolve(samples)
        tokens, positions = self._tokens(rows), self._positions(rows)
        trained = None if self.all_trained else self._trained(rows)
        if self.packed and trained is not None:
            trained &= positions > 0
        return SampleBatch(tokens, streams, positions, trained)

    def read_inputs(self, samples: Sequence[int], *, padded: bool) -> Documents:
        """For a trainer that shifts labels itself: each sample, less its last, as a document.

        The documents that are packed in it are its sequences, and so is any padding that is kept.
        """
        places = np.asarray(samples) % self._period
        streams, numbers = (
            values.take(places) if isinstance(values, _Arange) else take(values, places)
            for values in self._order
        )
        try:
            return read_inputs(
                lambda stream: self._readers.get(stream) or self._open_stream(stream),
                streams,
                numbers,
                self.catalog.cut,
                self._width - 1,
                masked=not self.all_trained,
                padded=padded,
            )
        except IndexError as error:
            raise self._mismatch() from error

    def drawn_before(self, sample: int) -> list[int]:
        """How many samples each stream gives among the first `sample`."""
        if not 0 <= sample <= self._length:
            raise IndexError(f"sample {sample} is outside 0 to {self._length}")
        periods, rest = divmod(sample, max(1, self._period))
        drawn = self._tally(rest) + (periods * self._tally(self._period) if periods else 0)
        return [int(count) for count in drawn]

    def drawn_between(self, start: int, end: int) -> Counts:
        """The same, among those from `start` up to `end`."""
        if not self._tallies and end <= self._period:
            return self._tally(end, start)
        return np.array(self.drawn_before(end), np.int64) - self.drawn_before(start)

    def _tally(self, end: int, start: int = 0) -> Counts:
        count = len(self.streams)
        drawn = np.zeros(count, np.int64)
        if self._tallies:
            row = end // tally_stride(count)
            start = row * tally_stride(count)
            stored = self._array(self._tallies, "<i8", (row + 1) * count)
            drawn += np.frombuffer(stored[row * count : (row + 1) * count], "<i8")
        for low in range(start, end, _BLOCK):
            streams = np.frombuffer(self._order[0][low : min(low + _BLOCK, end)], "<i2")
            if not 0 <= streams.min() <= streams.max() < count:
                raise self._mismatch()
            drawn += np.bincount(streams, minlength=count)
        return drawn

    def _resolve(
        self, samples: Sequence[int], *, by_document: bool = True
    ) -> tuple[list[int], list[list[Piece]]]:
        """Each sample's stream and pieces."""
        length, period, readers = self._length, self._period, self._readers
        for sample in (min(samples), max(samples)) if len(samples) else ():
            if not -length <= sample < length:
                raise IndexError(f"sample {sample} is outside 0 to {length - 1}")
        stream_at, number_at = self._order
        streams, rows = [], []
        try:
            for sample in samples:
                place = sample % length % period
                streams.append(stream := stream_at[place])
                reader = readers.get(stream) or self._open_stream(stream)
                rows.append((reader.pieces if by_document else reader.runs)(number_at[place]))
            if self._side is not None:
                rows = [[row[self._side]] for row in rows]
        except IndexError as error:  # which a loop would take for the end of the data
            raise self._mismatch() from error
        return streams, rows

    def _tokens(self, rows: list[list[Piece]]) -> Tokens:
        dtype = self.catalog.dtype
        parts: list[bytes | memoryview] = []
        for pieces in rows:
            for _, lookup, _, start, end in pieces:
                part = lookup.tokens[start:end]
                parts.append(part if dtype else np.frombuffer(part, lookup.dtype).astype("i8").data)
            if self.packed:
                parts.append(bytes(self._padding(pieces) * np.dtype(dtype or "i8").itemsize))
        tokens = np.frombuffer(b"".join(parts), dtype or "i8")
        if len(tokens) != len(rows) * self._width:
            raise self._mismatch()
        return tokens.reshape(len(rows), self._width)

    def _positions(self, rows: list[list[Piece]]) -> Counts:
        ramp = np.arange(self._width, dtype=np.int64).data
        parts = []
        for pieces in rows:
            parts += [ramp[: end - start] for _, _, _, start, end in pieces]
            if self.packed:
                parts.append(ramp[: self._padding(pieces)])
        return np.frombuffer(bytearray().join(parts), np.int64).reshape(len(rows), self._width)

    def _trained(self, rows: list[list[Piece]]) -> Mask:
        trained = np.zeros((len(rows), self._width), np.bool_)
        for row, pieces in zip(trained, rows, strict=True):
            at = 0
            for _, lookup, _, start, end in pieces:
                mask = lookup.loss_mask(start, end) if lookup.loss_mask else True
                row[at : (at := at + end - start)] = mask
        return trained

    def _padding(self, pieces: list[Piece]) -> int:
        return max(0, self._width - sum(end - start for _, _, _, start, end in pieces))

    def _open_stream(self, number: int) -> StreamReader:
        stream = self.streams[number]
        if stream.source not in self._shards:
            source, entry = self._sources[stream.source], self._entries[stream.source]
            by_sequence = stream.shard is not None
            self._shards[stream.source] = ShardLookups(
                source, entry, self._files, by_sequence=by_sequence
            )
        self._readers[number] = READERS[self.catalog.cut](
            lambda name: self._array(stream.files + name),
            self._shards[stream.source],
            stream.shard,
            self._width,
        )
        return self._readers[number]

    def _array(self, name: str, dtype: str | None = None, least: int = 0) -> Values:
        layout = npy.read_integers(path := self._output.path(name), None)
        if (count := math.prod(layout.shape)) < least or (dtype and layout.dtype != dtype):
            raise self._mismatch()
        return self._files.values(path, layout.offset, count, layout.dtype)

    def _mismatch(self) -> DamagedError:
        return DamagedError(
            f"the indices in {self._output.folder} do not fit their data",
            f"To find the damage, run: dprep inspect {self._output.folder} --verify",
        )
