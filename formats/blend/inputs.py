"""Hundreds of samples at once, for an export: what `streams.py` does, but on whole arrays.

A loader's few samples are found sooner one by one.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dprep.formats.blend.catalog import Cut
from dprep.formats.blend.streams import StreamReader
from dprep.formats.storage.random_access import Values, slices, take
from dprep.formats.tokens.store import Counts, Documents, Lookup, Tokens, offsets_of


class _Pieces(NamedTuple):
    counts: Counts
    """How many each sample has. The other arrays have a value for each piece."""
    shards: Counts
    starts: Counts
    ends: Counts


def read_inputs(
    readers: Callable[[int], StreamReader],
    streams: Counts,
    numbers: Counts,
    cut: Cut,
    length: int,
    *,
    masked: bool,
    padded: bool,
) -> Documents:
    """Sample i is number `numbers[i]` of stream `streams[i]`, cut to its first `length` tokens.

    Indices that do not fit their data raise an `IndexError`.
    """
    counts, found = np.empty(len(streams), np.int64), []
    for stream, rows in _groups(streams):
        pieces = _FINDERS[cut](reader := readers(stream), numbers[rows], length)
        counts[rows] = pieces.counts
        found.append((reader, rows, pieces))

    firsts = offsets_of(counts)
    lengths, reads = np.empty(firsts[-1], np.int64), []
    for reader, rows, (_, shards, starts, ends) in found:
        places = _ranges(firsts[rows], counts[rows])
        lengths[places] = ends - starts
        for shard, own in _groups(shards):
            reads.append(_Read(reader.shards[shard], places[own], starts[own], ends[own]))
    rest = length - np.diff(offsets_of(lengths)[firsts])
    if lengths.min() < 0 or rest.min() < 0 or (cut != "packed" and rest.any()):
        raise IndexError("a sample has the wrong length")

    short = padded & (rest > 0)
    padding = firsts[1:][short], rest[short]  # the piece that each run of zeros precedes, its size
    dtype = np.result_type(*{read.lookup.dtype for read in reads})
    tokens = _join(reads, _Read.tokens, dtype, lengths, *padding)
    mask = _join(reads, _Read.mask, np.dtype(bool), lengths, *padding) if masked else None
    if cut != "packed" or mask is None:
        return Documents.whole(tokens, np.full(len(streams), length), mask)
    sequences = np.insert(lengths, *padding)
    sequences = sequences[sequences > 0]
    mask[offsets_of(sequences)[:-1]] = False
    counts = np.diff(offsets_of(lengths > 0)[firsts]) + short
    return Documents(tokens, sequences, counts, mask)


class _Read(NamedTuple):
    """One shard's pieces, and their places among all."""

    lookup: Lookup
    places: Counts
    starts: Counts
    ends: Counts

    def tokens(self, dtype: np.dtype[Any]) -> list[Any]:
        return self._parts(self.lookup.tokens, self.lookup.dtype, dtype)

    def mask(self, dtype: np.dtype[Any]) -> list[Any]:
        if stored := self.lookup.loss_mask:
            return self._parts(stored.values, stored.dtype, dtype)
        return [b"\1" * size for size in (self.ends - self.starts).tolist()]

    def _parts(self, values: Values, stored: np.dtype[Any], dtype: np.dtype[Any]) -> list[Any]:
        parts = slices(values, self.starts, self.ends)
        if stored.itemsize == dtype.itemsize:
            return parts
        return [np.frombuffer(part, stored).astype(dtype).tobytes() for part in parts]


def _join(
    reads: list[_Read],
    read_parts: Callable[[_Read, np.dtype[Any]], list[Any]],
    dtype: np.dtype[Any],
    lengths: Counts,
    zeros_at: Counts,
    zeros: Counts,
) -> Tokens:
    """Every piece's values in the samples' order, with `zeros` before the pieces `zeros_at`."""
    parts = np.empty(len(lengths) + len(zeros), object)
    for read in reads:
        places = read.places + np.searchsorted(zeros_at, read.places, "right")
        parts[places] = np.fromiter(read_parts(read, dtype), object)
    padding = map(bytes, (zeros * dtype.itemsize).tolist())
    parts[zeros_at + np.arange(len(zeros))] = np.fromiter(padding, object)
    joined = bytearray().join(parts.tolist())
    if len(joined) != (lengths.sum() + zeros.sum()) * dtype.itemsize:
        raise IndexError("a piece lies outside its shard")
    return np.frombuffer(joined, "u1") != 0 if dtype.kind == "b" else np.frombuffer(joined, dtype)


def _concatenated(reader: StreamReader, samples: Counts, length: int) -> _Pieces:
    documents, rows, shuffle = reader.arrays
    first, skipped, last, kept = take(rows, 2 * take(shuffle, samples) + np.arange(4)[:, None])
    counts = last - first + 1
    shards, starts, ends = _extents(reader, take(documents, _ranges(first, counts)))
    lasts = counts.cumsum() - 1
    ends[lasts] = starts[lasts] + kept
    starts[lasts - counts + 1] += skipped
    return _Pieces(counts, shards, starts, ends)


def _packed(reader: StreamReader, samples: Counts, length: int) -> _Pieces:
    entries, rows, shuffle = reader.arrays
    first, last = take(rows, take(shuffle, samples) + np.arange(2)[:, None])
    at = 3 * _ranges(first, last - first)
    documents, skipped, kept = take(entries, at + np.arange(3)[:, None])
    shards, starts, ends = _extents(reader, documents)
    if (starts + skipped + kept > ends).any():
        raise IndexError("a piece runs past the end of its document")
    return _Pieces(last - first, shards, starts + skipped, starts + skipped + kept)


def _windows(reader: StreamReader, samples: Counts, length: int) -> _Pieces:
    shards, _, starts = take(reader.arrays[0], 3 * samples + np.arange(3)[:, None])
    return _Pieces(np.ones_like(samples), shards, starts, starts + length)


_FINDERS = {"concat": _concatenated, "packed": _packed, "windows": _windows}


def _extents(reader: StreamReader, units: Counts) -> tuple[Counts, Counts, Counts]:
    """The shard of each document or sequence, and where it starts and ends there."""
    if reader.shard is None:
        firsts = np.array(reader.shards.firsts)
        shards = firsts.searchsorted(units, "right") - 1
        units = units - firsts[shards]
    else:
        shards = np.full_like(units, reader.shard)
    starts, ends = np.empty_like(units), np.empty_like(units)
    for shard, own in _groups(shards):
        starts[own], ends[own] = reader.shards[shard].extents(units[own])
    return shards, starts, ends


def _groups(keys: Counts) -> Iterator[tuple[int, Counts]]:
    """Each distinct key, and where it is."""
    order = keys.argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[places[0]]), places


def _ranges(firsts: Counts, counts: Counts) -> Counts:
    """`range(first, first + count)` for each pair, joined."""
    if counts.min() < 1:
        raise IndexError("a sample has no pieces")
    offsets = offsets_of(counts)
    return np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])
