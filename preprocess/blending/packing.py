"""Epochs in which each sample is whole documents, and then padding."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dprep.formats.blend.catalog import Packing
from dprep.formats.blend.config import LongDocuments
from dprep.formats.errors import ConfigError
from dprep.formats.tokens.store import Counts, offsets_of
from dprep.preprocess.blending.best_fit import pack
from dprep.preprocess.blending.documents import StreamDocuments
from dprep.preprocess.indexing.arrays import ArrayWriter
from dprep.preprocess.indexing.shuffle import shuffle, spilled_shuffle
from dprep.preprocess.runner.task import TaskContext

CHUNK_DOCUMENTS = 1 << 19
"""The documents that are packed together. It bounds memory, and is part of the order."""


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

    @classmethod
    def plan(
        cls,
        name: str,
        documents: StreamDocuments,
        length: int,
        long: LongDocuments,
        seed: list[int],
    ) -> "PackedEpochs":
        """The number of samples is known only by packing them."""
        entries = tokens = samples = longer = lost = 0
        most = 1
        for numbers, lengths in _chunks(documents):
            too_long = lengths > length
            if long == "error" and too_long.any():
                raise ConfigError(
                    f"document {numbers[too_long][0]:,} of source {name} has "
                    f"{lengths[too_long][0]:,} tokens, and a sequence holds {length:,}",
                    "Set long_documents to split or drop, or exclude the document.",
                )
            full, remainders = _cut(lengths, length, long)
            _, sizes = pack(remainders[remainders > 0], length)
            entries += int(full.sum() + sizes.sum())
            samples += int(full.sum()) + len(sizes)
            tokens += int(lengths.sum())
            longer += int(too_long.sum())
            lost += int(lengths[too_long].sum()) * (long == "drop")
            most = max(most, int(sizes.max(initial=0)))
        packing = Packing(
            padding_tokens=samples * length - (tokens - lost),
            split_documents=longer * (long == "split"),
            dropped_documents=longer * (long == "drop"),
            lost_tokens=lost,
            most_documents=most,
        )
        return cls(documents, entries, tokens, length, seed, samples, long, packing)

    def write(self, context: TaskContext, arrays: list[ArrayWriter], epochs: range) -> None:
        pieces, rows, order = arrays
        self.documents.require_valid_indices()
        scratch = context.spill()
        for epoch in epochs:
            state, first_row = np.random.RandomState([*self.seed, epoch]), rows.length
            for block, sizes in context.threads.ahead(self._samples(state)):
                rows.append(pieces.length + offsets_of(sizes)[:-1])
                pieces.append(block)
            rows.append(np.array([pieces.length]))
            for block in spilled_shuffle(np.arange, self.samples, state, scratch):
                order.append(first_row + block)

    def _samples(self, state: np.random.RandomState) -> Iterator[tuple[Counts, Counts]]:
        """Rows of document, offset and length, and how many of them each sample takes."""
        length = self.sequence_length
        for numbers, lengths in _chunks(self.documents):
            full, remainders = _cut(lengths, length, self.long_documents)
            firsts = offsets_of(full)
            for start in range(0, firsts[-1], CHUNK_DOCUMENTS):
                places = np.arange(start, min(start + CHUNK_DOCUMENTS, firsts[-1]))
                owners, ones = np.searchsorted(firsts, places, "right") - 1, np.ones_like(places)
                offsets = (places - firsts[owners]) * length
                yield np.stack([numbers[owners], offsets, ones * length], 1), ones
            shuffle(owners := np.flatnonzero(remainders), state)
            by_sample, sizes = pack(remainders[owners], length)
            owners = owners[by_sample]
            yield np.stack([numbers[owners], full[owners] * length, remainders[owners]], 1), sizes


def _cut(lengths: Counts, length: int, long: LongDocuments) -> tuple[Counts, Counts]:
    """How many full sequences each document gives, and the tokens that are left to pack."""
    return np.divmod(lengths * (lengths <= length) if long == "drop" else lengths, length)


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
