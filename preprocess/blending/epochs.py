"""Epochs of samples, cut from documents laid end to end or packed whole."""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.blend.catalog import Packing
from dprep.formats.blend.config import LongDocuments
from dprep.formats.errors import ConfigError
from dprep.formats.tokens.store import Counts, offsets_of
from dprep.preprocess.blending.best_fit import pack
from dprep.preprocess.blending.documents import StreamDocuments, too_long_error
from dprep.preprocess.indexing.arrays import ArrayWriter
from dprep.preprocess.indexing.sample_starts import SampleStarts
from dprep.preprocess.indexing.shuffle import shuffle, spilled_shuffle
from dprep.preprocess.runner.task import TaskContext

CHUNK_DOCUMENTS = 1 << 19
"""The documents that are packed together. It bounds memory, and is part of the order."""


class ConcatEpochs(Struct, frozen=True, tag=True):
    """Every epoch shuffles its documents, cuts them into samples, and shuffles those."""

    documents: StreamDocuments
    entries: int
    """What an epoch adds to the document index."""
    tokens: int
    sequence_length: int
    seed: list[int]

    @property
    def samples(self) -> int:
        return max(0, self.tokens - 1) // self.sequence_length

    def write(
        self,
        context: TaskContext,
        documents: ArrayWriter,
        rows: ArrayWriter,
        add_order: Callable[[Counts], None],
        epochs: range,
    ) -> None:
        first = self.documents.first
        length_bits = min(31, 63 - (self.documents.end - first).bit_length())
        entries, scratch = self._spill_entries(context, length_bits), context.spill()

        def stored(start: int, end: int) -> Counts:
            return np.frombuffer(entries.read(8 * start, 8 * (end - start)), np.int64).copy()

        def shuffles() -> Iterator[tuple[int, bool, Counts]]:
            state = np.random.RandomState(self.seed)
            for epoch in range(epochs.stop):  # each starts from the state that the last one left
                for block in spilled_shuffle(stored, self.entries, state, scratch):
                    yield epoch, True, block
                for block in spilled_shuffle(np.arange, self.samples, state, scratch):
                    yield epoch, False, block

        starts = None
        for epoch, of_documents, block in context.threads.ahead(shuffles()):
            if epoch not in epochs:
                continue
            if of_documents:
                starts = starts or SampleStarts(self.sequence_length, rows.dtype, documents.length)
                documents.append(first + (block >> length_bits))
                for found in starts.rows(block & ((1 << length_bits) - 1)):
                    rows.append(found)
            else:
                starts = None
                add_order(rows.length - (self.samples + 1) + block)

    def _spill_entries(self, context: TaskContext, length_bits: int) -> storage.Spill:
        """Each document's number and length in one int64, so that one shuffle moves both."""
        entries = context.spill()
        checked = context.threads.start(self.documents.require_valid_indices)
        for numbers, lengths in self.documents.blocks():
            if (longest := int(lengths.max(initial=0))) >> length_bits:
                place = f"the source of {self.documents.slices[0].prefix}"
                raise too_long_error(place, longest, length_bits)
            entries.write((numbers - self.documents.first) << length_bits | lengths)
        checked.result()
        return entries


class PackedEpochs(Struct, frozen=True, tag=True):
    """Every epoch shuffles documents of equal length among the samples, and then the samples."""

    documents: StreamDocuments
    entries: int
    """What an epoch adds to the document index."""
    tokens: int
    sequence_length: int
    seed: list[int]
    samples: int
    long_documents: LongDocuments
    packing: Packing
    per_sample: int | None = None
    """How many documents a sample has: 1, or 2 for preference pairs. None for best fit."""

    @classmethod
    def plan(
        cls,
        name: str,
        documents: StreamDocuments,
        length: int,
        long: LongDocuments,
        seed: list[int],
        per_sample: int | None = None,
    ) -> "PackedEpochs":
        """The number of samples is known only by packing them."""
        entries = tokens = samples = longer = dropped = lost = lost_labels = 0
        most, unit = 1, per_sample or 1
        for numbers, lengths in _chunks(documents):
            too_long = lengths > length
            if too_long.any() and (long == "error" or (long == "split" and unit > 1)):
                raise ConfigError(
                    f"document {numbers[too_long][0]:,} of source {name} has "
                    f"{lengths[too_long][0]:,} tokens, and a sequence holds {length:,}",
                    f"Set long_documents to {'split, ' * (unit == 1)}truncate or drop, "
                    "or exclude the document.",
                )
            kept, labels = _kept(documents, numbers, lengths, length, long, unit)
            full, remainders = np.divmod(kept, length * unit)
            _, sizes = _grouped(remainders[remainders > 0], length, per_sample)
            entries += int(full.sum() + sizes.sum())
            samples += int(full.sum()) + len(sizes)
            tokens += int(lengths.sum())
            longer += int(np.sum(too_long & (kept > 0)))
            dropped += int(np.sum((lengths > 0) & (kept == 0)))
            lost, lost_labels = lost + int((lengths - kept).sum()), lost_labels + labels
            most = max(most, int(sizes.max(initial=0)))
        packing = Packing(
            padding_tokens=samples * length * unit - (tokens - lost),
            split_documents=longer * (long == "split"),
            truncated_documents=longer * (long == "truncate"),
            dropped_documents=dropped,
            lost_tokens=lost,
            lost_trained_tokens=lost_labels if long == "truncate" else None,
            most_documents=most,
        )
        return cls(documents, entries, tokens, length, seed, samples, long, packing, per_sample)

    def write(
        self,
        context: TaskContext,
        pieces: ArrayWriter,
        rows: ArrayWriter,
        add_order: Callable[[Counts], None],
        epochs: range,
    ) -> None:
        self.documents.require_valid_indices()
        scratch = context.spill()
        for epoch in epochs:
            state, first_row = np.random.RandomState([*self.seed, epoch]), rows.length
            for block, sizes in context.threads.ahead(self._samples(state)):
                rows.append(pieces.length + offsets_of(sizes)[:-1])
                pieces.append(block)
            rows.append(np.array([pieces.length]))
            for block in spilled_shuffle(np.arange, self.samples, state, scratch):
                add_order(first_row + block)

    def _samples(self, state: np.random.RandomState) -> Iterator[tuple[Counts, Counts]]:
        """Rows of document, offset and length, and how many of them each sample takes."""
        length, long, unit = self.sequence_length, self.long_documents, self.per_sample or 1
        for numbers, lengths in _chunks(self.documents):
            kept, _ = _kept(self.documents, numbers, lengths, length, long, unit)
            full, remainders = np.divmod(kept, length * unit)
            firsts = offsets_of(full)
            for start in range(0, firsts[-1], CHUNK_DOCUMENTS):
                places = np.arange(start, min(start + CHUNK_DOCUMENTS, firsts[-1]))
                owners, ones = np.searchsorted(firsts, places, "right") - 1, np.ones_like(places)
                offsets = (places - firsts[owners]) * length
                yield np.stack([numbers[owners], offsets, ones * length], 1), ones
            owners = np.flatnonzero(remainders)
            if not self.per_sample:
                shuffle(owners, state)
            by_sample, sizes = _grouped(remainders[owners], length, self.per_sample)
            owners = owners[by_sample]
            yield np.stack([numbers[owners], full[owners] * length, remainders[owners]], 1), sizes


def _kept(
    documents: StreamDocuments,
    numbers: Counts,
    lengths: Counts,
    length: int,
    long: LongDocuments,
    unit: int,
) -> tuple[Counts, int]:
    """How many tokens of each document are used, and how many labels truncating loses."""
    if long in ("split", "error"):
        return lengths, 0
    too_long = lengths > length
    dropped, lost = too_long.copy(), 0
    if long == "truncate":
        left, cut_off = documents.trained(numbers[too_long], length)
        dropped[too_long] = left == 0
    if unit > 1:  # a pair goes whole
        dropped = (dropped[::2] | dropped[1::2]).repeat(2)
    if long == "truncate":
        rest = documents.trained(numbers[dropped], length)[0] if unit > 1 else 0
        lost = int(cut_off.sum() + np.sum(rest))
    return np.where(dropped, 0, np.minimum(lengths, length)), lost


def _grouped(lengths: Counts, length: int, per_sample: int | None) -> tuple[Counts, Counts]:
    """The items sample by sample, and how many each sample has."""
    if not per_sample:
        return pack(lengths, length)
    return np.arange(len(lengths)), np.full(len(lengths) // per_sample, per_sample)


def _chunks(documents: StreamDocuments) -> Iterator[Counts]:
    """Numbers and lengths, in chunks that do not depend on how the shards are read."""
    held, count = [], 0
    for block in documents.blocks():
        held.append(np.stack(block))
        if (count := count + len(block[0])) >= CHUNK_DOCUMENTS:
            *chunks, rest = np.hsplit(
                np.hstack(held), range(CHUNK_DOCUMENTS, count + 1, CHUNK_DOCUMENTS)
            )
            yield from chunks
            held, count = [rest], count % CHUNK_DOCUMENTS
    if count:
        yield np.hstack(held)
