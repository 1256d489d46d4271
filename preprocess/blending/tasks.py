"""The tasks that write a blend in dprep's own order, and the blend index of either order."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import ConfigError, DamagedError, InputError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.tokens.registry import open_store
from dprep.formats.tokens.store import Counts, TokenStore
from dprep.preprocess.blending.interleave import interleave
from dprep.preprocess.blending.order_writer import Arrays, OrderWriter, create_arrays
from dprep.preprocess.blending.spilled_shuffle import shuffled
from dprep.preprocess.blending.windows import Windows
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task


def require_sound_index(store: TokenStore) -> None:
    for finding in store.check_index():
        raise DamagedError(finding, "Copy the shard again, or tokenize it again.")


class InterleaveTask(Task[list[int]], frozen=True):
    """Returns how many samples each dataset gives."""

    weights: list[float]
    samples: int
    quotas: list[int] | None
    available: tuple[tuple[str, int], ...] = ()
    """For Megatron's order, which may overdraw: each dataset's name and samples."""
    description: str | None = None

    def run(self, context: TaskContext) -> list[int]:
        names = self.outputs[:-1] if self.description else self.outputs
        writer = OrderWriter(context, names, self.samples, len(self.weights))
        for block in context.threads.ahead(interleave(self.weights, self.samples, self.quotas)):
            writer.append(*block)
        drawn = writer.drawn
        for (name, available), wanted in zip(self.available, drawn, strict=False):
            if wanted > available:
                raise ConfigError(
                    f"Megatron's blend would draw {wanted:,} samples from {name}, "
                    f"which has {available:,}, and Megatron would refuse it too",
                    "Give weights, or raise --mid-level-dataset-surplus.",
                )
        if self.description:
            context.create(self.outputs[-1]).write(self.description.encode())
        return [int(count) for count in drawn]


class TextTask(Task[None], frozen=True):
    text: str

    @classmethod
    def of(cls, name: str, text: str) -> "TextTask":
        checksum = storage.checksum_of(text.encode())
        return cls(name=checksum, outputs=(name,), fingerprint=checksum, text=text)

    def run(self, context: TaskContext) -> None:
        context.create(self.outputs[0]).write(self.text.encode())


class Slice(Struct, frozen=True):
    """Documents `first` up to `last` of a shard."""

    prefix: str
    shard: int
    first: int
    last: int
    tokens: int


class EpochsTask(Task[bool], frozen=True):
    """One source's samples in one split. Every epoch shuffles its documents, then its samples.

    Returns whether the arrays came from the donor.
    """

    slices: list[Slice]
    first_document: int
    tokens: int
    sequence_length: int
    epochs: int
    seed: list[int]
    donor: tuple[str, list[OutputFile]] | None = None
    """A blend's folder that has these very arrays."""

    @property
    def documents(self) -> int:
        return sum(part.last - part.first for part in self.slices)

    @property
    def samples_per_epoch(self) -> int:
        return (self.tokens - 1) // self.sequence_length

    def arrays(self) -> Arrays:
        entries, samples = self.epochs * self.documents, self.epochs * self.samples_per_epoch
        rows = samples + self.epochs
        # The longest document is not known yet, but it is refused if it needs more than int32.
        return [
            (index_type(self.first_document + self.documents), (entries,)),
            (index_type(entries), (rows, 2)),
            (index_type(rows), (samples,)),
        ]

    def run(self, context: TaskContext) -> bool:
        if self.donor and context.adopt(Output(self.donor[0]), self.donor[1]):
            context.advance(self.size)
            return True
        self._build(context)
        return False

    def _build(self, context: TaskContext) -> None:
        arrays = self.arrays()
        files = create_arrays(context, self.outputs, arrays)
        documents_type, rows_type, shuffle_type = (dtype for dtype, _ in arrays)
        length_bits = min(31, 63 - self.documents.bit_length())
        entries, scratch = self._entries(context, length_bits), context.spill()
        rows_per_epoch = self.samples_per_epoch + 1

        def stored(start: int, end: int) -> Counts:
            return np.frombuffer(entries.read(8 * start, 8 * (end - start)), np.int64).copy()

        def shuffles() -> Iterator[tuple[int, bool, Counts]]:
            state = np.random.RandomState(self.seed)
            for epoch in range(self.epochs):
                for block in shuffled(stored, self.documents, state, scratch):
                    yield epoch, True, block
                for block in shuffled(np.arange, self.samples_per_epoch, state, scratch):
                    yield epoch, False, block

        windows = None
        for epoch, of_documents, block in context.threads.ahead(shuffles()):
            written = sum(file.size for file in files)
            if of_documents:
                windows = windows or Windows(
                    self.sequence_length, rows_type, epoch * self.documents
                )
                files[0].write(
                    (self.first_document + (block >> length_bits)).astype(documents_type)
                )
                for rows in windows.rows(block & ((1 << length_bits) - 1)):
                    files[1].write(rows)
            else:
                windows = None
                files[2].write((epoch * rows_per_epoch + block).astype(shuffle_type))
            context.advance(sum(file.size for file in files) - written)

    def _entries(self, context: TaskContext, length_bits: int) -> storage.Spill:
        """Each document's number with its length, which a shuffle then carries along."""
        entries, number = context.spill(), 0
        stores = {part: open_store(part.prefix) for part in self.slices}
        checked = context.threads.start(lambda: list(map(require_sound_index, stores.values())))
        for part, store in stores.items():
            for lengths in store.document_lengths(part.first, part.last):
                if lengths.max() >> length_bits:
                    raise InputError(
                        f"{part.prefix} has a document of {lengths.max():,} tokens, "
                        f"and the limit is 2^{length_bits}",
                        "Split the document.",
                    )
                entries.write(
                    np.arange(number, number := number + len(lengths)) << length_bits | lengths
                )
        checked.result()
        return entries


def index_type(highest: int) -> str:
    return "<i4" if highest < 2**31 else "<i8"
