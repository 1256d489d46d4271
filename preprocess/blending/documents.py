"""The documents that a stream draws from, described so that a task can carry them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats.blend.ranges import Ranges, within
from dprep.formats.blend.splits import DocumentHasher
from dprep.formats.errors import InputError
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens.collection import ShardFinder
from dprep.formats.tokens.megatron import MegatronStore
from dprep.formats.tokens.registry import open_store
from dprep.formats.tokens.store import Counts, Mask
from dprep.preprocess.indexing.tasks import require_valid_index


class DocumentSlice(Struct, frozen=True):
    """Documents `first` up to `last` of a shard."""

    prefix: str
    shard: int
    first: int
    last: int
    tokens: int


class StreamDocuments(Struct, frozen=True):
    """Consecutive documents, numbered from `first`, less the excluded ones."""

    slices: list[DocumentSlice]
    first: int
    excluded: Ranges
    by_sequence: bool = False
    """Whether they are one shard's sequences, which are Megatron's documents."""
    hashes: tuple[int, int] | None = None
    """With `holdout`, the slices are whole shards, and only documents with such a hash count."""

    @property
    def end(self) -> int:
        return self.first + sum(part.last - part.first for part in self.slices)

    def blocks(self) -> Iterator[tuple[Counts, Counts]]:
        """Their numbers and their lengths."""
        number = self.first
        for prefix, lengths, chosen in self._chosen():
            if lengths.max() >> 31:
                raise too_long_error(prefix, int(lengths.max()), 31)
            numbers = np.arange(number, number := number + len(lengths))
            if chosen is not None:
                numbers, lengths = numbers[chosen], lengths[chosen]
            kept = ~within(numbers, self.excluded) if self.excluded else slice(None)
            yield numbers[kept], lengths[kept].astype(np.int64, copy=False)

    def _chosen(self) -> Iterator[tuple[str, npt.NDArray[Any], Mask | None]]:
        """Blocks of a shard's lengths, and which of them the hash chooses."""
        finder, hasher = ShardFinder(), DocumentHasher()
        for part in self.slices:
            if not self.hashes:
                yield from ((part.prefix, lengths, None) for lengths in self._lengths(part))
                continue
            shard, first = finder.shard(part.prefix), 0
            for chosen in hasher.within(shard, self.hashes):
                lengths = shard.store.document_lengths(first, first := first + len(chosen))
                yield part.prefix, np.concatenate([*lengths]), chosen

    def totals(self) -> tuple[int, int]:
        """How many they are, and their tokens."""
        if not (self.excluded or self.hashes):
            return self.end - self.first, sum(part.tokens for part in self.slices)
        if self.excluded:
            sums = [(len(lengths), int(lengths.sum())) for _, lengths in self.blocks()]
        else:
            chosen = ((lengths, np.asarray(mask)) for _, lengths, mask in self._chosen())
            sums = [
                (int(np.count_nonzero(mask)), int(lengths.sum(where=mask, dtype="i8")))
                for lengths, mask in chosen
            ]
        return sum(count for count, _ in sums), sum(tokens for _, tokens in sums)

    def trained(self, numbers: Counts, length: int) -> tuple[Counts, Counts]:
        """How many labels each of some documents, in order, has up to `length`, and beyond."""
        found, first = np.zeros((len(numbers), 2), np.int64), self.first
        for part in self.slices:
            before, first = first - part.first, first + part.last - part.first
            low, high = np.searchsorted(numbers, [before + part.first, first])
            if low == high:
                continue
            lookup = open_store(part.prefix).lookup(RandomAccess(use_mmap=False))
            for at, number in enumerate(numbers[low:high].tolist(), low):
                start, end = lookup.extent(number - before)
                pieces = (start + 1, min(end, start + length)), (min(end, start + length), end)
                mask = lookup.loss_mask
                found[at] = [np.count_nonzero(mask(a, b)) if mask else b - a for a, b in pieces]
        return found[:, 0], found[:, 1]

    def require_valid_indices(self) -> None:
        for part in self.slices:
            require_valid_index(open_store(part.prefix))

    def _lengths(self, part: DocumentSlice) -> Iterator[npt.NDArray[Any]]:
        if self.by_sequence:
            return MegatronStore(part.prefix).sequence_lengths(part.first, part.last)
        return open_store(part.prefix).document_lengths(part.first, part.last)


def too_long_error(place: str, tokens: int, bits: int) -> InputError:
    return InputError(
        f"{place} has a document of {tokens:,} tokens, and the limit is 2^{bits}",
        "Split the document.",
    )
