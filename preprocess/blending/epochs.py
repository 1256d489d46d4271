"""Epochs whose samples are cut from documents laid end to end."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.documents import StreamDocuments, too_long
from dprep.preprocess.indexing.arrays import ArrayWriter
from dprep.preprocess.indexing.sample_starts import SampleStarts
from dprep.preprocess.indexing.shuffle import spilled_shuffle
from dprep.preprocess.runner.task import TaskContext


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

    def write(self, context: TaskContext, arrays: list[ArrayWriter], epochs: range) -> None:
        documents, rows, order = arrays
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
                order.append(rows.length - (self.samples + 1) + block)

    def _spill_entries(self, context: TaskContext, length_bits: int) -> storage.Spill:
        """Each document's number and length in one int64, so that one shuffle moves both."""
        entries = context.spill()
        checked = context.threads.start(self.documents.require_valid_indices)
        for numbers, lengths in self.documents.blocks():
            if (longest := int(lengths.max(initial=0))) >> length_bits:
                place = f"the source of {self.documents.slices[0].prefix}"
                raise too_long(place, longest, length_bits)
            entries.write((numbers - self.documents.first) << length_bits | lengths)
        checked.result()
        return entries
