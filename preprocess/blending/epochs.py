"""What a stream's epochs are made from, and the epochs of documents laid end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.blend.ranges import Ranges, within
from dprep.formats.errors import InputError
from dprep.formats.tokens.megatron import MegatronStore
from dprep.formats.tokens.registry import open_store
from dprep.formats.tokens.store import Counts
from dprep.preprocess.indexing.order_writer import Arrays, create_arrays
from dprep.preprocess.indexing.spilled_shuffle import shuffled
from dprep.preprocess.indexing.tasks import DatasetSlice, require_sound_index
from dprep.preprocess.indexing.windows import Windows
from dprep.preprocess.runner.task import TaskContext


class Documents(Struct, frozen=True):
    """Those of one stream: consecutive ones, numbered from `first`, less the excluded."""

    slices: list[DatasetSlice]
    first: int
    excluded: Ranges
    by_sequence: bool = False
    """Whether they are one shard's sequences, which are Megatron's documents."""

    @property
    def end(self) -> int:
        return self.first + sum(part.last - part.first for part in self.slices)

    def blocks(self) -> Iterator[tuple[Counts, Counts]]:
        """Their numbers and their lengths."""
        number = self.first
        for part in self.slices:
            for lengths in self._lengths(part):
                if lengths.max() >> 31:
                    raise too_long(part.prefix, int(lengths.max()), 31)
                numbers = np.arange(number, number := number + len(lengths))
                kept = ~within(numbers, self.excluded) if self.excluded else slice(None)
                yield numbers[kept], lengths[kept].astype(np.int64, copy=False)

    def totals(self) -> tuple[int, int]:
        """How many they are, and their tokens."""
        if not self.excluded:
            return self.end - self.first, sum(part.tokens for part in self.slices)
        sums = [(len(lengths), int(lengths.sum())) for _, lengths in self.blocks()]
        return sum(count for count, _ in sums), sum(tokens for _, tokens in sums)

    def require_sound(self) -> None:
        for part in self.slices:
            require_sound_index(open_store(part.prefix))

    def _lengths(self, part: DatasetSlice) -> Iterator[npt.NDArray[Any]]:
        if self.by_sequence:
            return MegatronStore(part.prefix).sequence_lengths(part.first, part.last)
        return open_store(part.prefix).document_lengths(part.first, part.last)


def too_long(place: str, tokens: int, bits: int) -> InputError:
    return InputError(
        f"{place} has a document of {tokens:,} tokens, and the limit is 2^{bits}",
        "Split the document.",
    )


class ArrayWriter:
    """One of a stream's arrays, and how long it is so far."""

    def __init__(self, context: TaskContext, file: storage.StagedFile, dtype: str) -> None:
        self.length = 0
        self.dtype = dtype
        self._context, self._file = context, file

    @classmethod
    def create(
        cls, context: TaskContext, names: tuple[str, ...], arrays: Arrays
    ) -> "list[ArrayWriter]":
        files = create_arrays(context, names, arrays)
        return [cls(context, file, dtype) for file, (dtype, _) in zip(files, arrays, strict=True)]

    def append(self, block: npt.NDArray[Any]) -> None:
        self._file.write(stored := np.ascontiguousarray(block, self.dtype).reshape(-1))
        self._context.advance(stored.nbytes)
        self.length += len(block)


class ConcatEpochs(Struct, frozen=True, tag=True):
    """Every epoch shuffles its documents, cuts them into samples, and shuffles those."""

    documents: Documents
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
        entries, scratch = self._spilled(context, length_bits), context.spill()

        def stored(start: int, end: int) -> Counts:
            return np.frombuffer(entries.read(8 * start, 8 * (end - start)), np.int64).copy()

        def shuffles() -> Iterator[tuple[int, bool, Counts]]:
            state = np.random.RandomState(self.seed)
            for epoch in range(epochs.stop):  # each starts from the state that the last one left
                for block in shuffled(stored, self.entries, state, scratch):
                    yield epoch, True, block
                for block in shuffled(np.arange, self.samples, state, scratch):
                    yield epoch, False, block

        windows = None
        for epoch, of_documents, block in context.threads.ahead(shuffles()):
            if epoch not in epochs:
                continue
            if of_documents:
                windows = windows or Windows(self.sequence_length, rows.dtype, documents.length)
                documents.append(first + (block >> length_bits))
                for found in windows.rows(block & ((1 << length_bits) - 1)):
                    rows.append(found)
            else:
                windows = None
                order.append(rows.length - (self.samples + 1) + block)

    def _spilled(self, context: TaskContext, length_bits: int) -> storage.Spill:
        """Each document's number with its length, which a shuffle then carries along."""
        entries = context.spill()
        checked = context.threads.start(self.documents.require_sound)
        for numbers, lengths in self.documents.blocks():
            if (longest := int(lengths.max(initial=0))) >> length_bits:
                place = f"the source of {self.documents.slices[0].prefix}"
                raise too_long(place, longest, length_bits)
            entries.write((numbers - self.documents.first) << length_bits | lengths)
        checked.result()
        return entries
