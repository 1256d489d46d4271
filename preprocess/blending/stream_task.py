"""The task that writes a stream: what the blend it continues had, and then new epochs."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.storage import npy
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.epochs import ConcatEpochs, PackedEpochs
from dprep.preprocess.indexing.arrays import ArrayTask, ArrayWriter, Layouts, index_type
from dprep.preprocess.indexing.interleave import interleave
from dprep.preprocess.runner.task import TaskContext

Epochs = ConcatEpochs | PackedEpochs

BLOCK_ROWS = 1 << 18
"""How much of another blend's array is read at a time."""


class StoredArray(Struct, frozen=True):
    """An array of another blend."""

    path: str
    checksum: str
    dtype: str
    shape: tuple[int, ...]

    def verify_checksum(self) -> None:
        if storage.checksum_file(self.path) != self.checksum:
            raise DamagedError(
                f"{self.path} does not have the checksum that its manifest records",
                "Build that blend again, with --overwrite.",
            )

    def blocks(self, first: int = 0, last: int | None = None) -> Iterator[tuple[int, Counts]]:
        """Rows `first` up to `last`, each block with the number of its first row."""
        array = npy.Array(self.path, npy.read_layout(self.path))
        blocks = array.numbered_blocks(BLOCK_ROWS, range(array.rows)[first:last])
        return ((start, block.astype(np.int64)) for start, block in blocks)


class Addition(Struct, frozen=True):
    """An epoch of a source's new documents, spread among its old samples `start` to `end`.

    The old samples after those were cut without the new documents, and are dropped.
    """

    epoch: Epochs
    start: int
    end: int


class _SpilledOrder:
    """Part of a shuffle index, which waits to be merged with another."""

    def __init__(self, context: TaskContext) -> None:
        self._spill, self._taken = context.spill(), 0

    def append(self, block: Counts) -> None:
        self._spill.write(np.ascontiguousarray(block, np.int64))

    def take(self, count: int) -> Counts:
        self._taken += count
        return np.frombuffer(self._spill.read(8 * (self._taken - count), 8 * count), np.int64)


class StreamTask(ArrayTask[bool], frozen=True):
    """Returns whether the arrays were linked from another blend."""

    inherited: list[StoredArray]
    left_out: bytes
    """The inherited samples that are not carried over, as sorted int64."""
    new_epochs: Epochs | None
    epoch_range: tuple[int, int]
    """The first new epoch, and the end."""
    addition: Addition | None = None
    cached: tuple[str, list[OutputFile]] | None = None
    """Another blend's folder, and its files that hold these very arrays."""

    def layouts(self) -> Layouts:
        entries, rows, samples = [array.shape[0] for array in self.inherited] or (0, 0, 0)
        packed = bool(self.inherited) and len(self.inherited[0].shape) == 2
        highest = 2**31 if self.inherited and self.inherited[0].dtype == "<i8" else 0
        samples = self.addition.end if self.addition else samples - len(self.left_out) // 8
        parts = [(self.addition.epoch, 1)] if self.addition and self.addition.epoch.samples else []
        parts += [(self.new_epochs, len(range(*self.epoch_range)))] if self.new_epochs else []
        for new, epochs in parts:
            packed = isinstance(new, PackedEpochs)
            entries += epochs * new.entries
            rows += epochs * (new.samples + 1)
            samples += epochs * new.samples
            highest = max(highest, new.documents.end)
        # The longest document is not known yet, but it is refused if it needs more than int32.
        return [
            (index_type(highest), (entries, 3) if packed else (entries,)),
            (index_type(entries), (rows,) if packed else (max(1, rows), 2)),
            (index_type(rows), (samples,)),
        ]

    def run(self, context: TaskContext) -> bool:
        if self.cached and context.adopt(Output(self.cached[0]), self.cached[1]):
            context.advance(self.size)
            return True
        documents, rows, order = self.create_arrays(context)
        for array in self.inherited:
            array.verify_checksum()
        for old, new in zip(self.inherited, (documents, rows), strict=False):
            for _, block in old.blocks():
                new.append(block)
        if self.addition:
            self._add(self.addition, context, documents, rows, order)
        else:
            for block in self._inherited_order():
                order.append(block)
        if self.new_epochs and range(*self.epoch_range):
            self.new_epochs.write(context, documents, rows, order.append, range(*self.epoch_range))
        if not rows.length:  # Megatron takes a dataset's length to be its rows less one
            rows.append(np.zeros((1, 2)))
        return False

    def _inherited_order(self) -> Iterator[Counts]:
        left_out = np.frombuffer(self.left_out, np.int64)
        for start, block in self.inherited[2].blocks() if self.inherited else ():
            low, high = np.searchsorted(left_out, [start, start + len(block)])
            yield np.delete(block, left_out[low:high] - start)

    def _add(
        self,
        addition: Addition,
        context: TaskContext,
        documents: ArrayWriter,
        rows: ArrayWriter,
        order: ArrayWriter,
    ) -> None:
        old, new = _SpilledOrder(context), _SpilledOrder(context)
        for block in self._inherited_order():
            given, rest = np.split(block, [addition.start - order.length])
            order.append(given)
            old.append(rest)
        quotas = [addition.end - addition.start, addition.epoch.samples]
        if addition.epoch.samples:
            addition.epoch.write(context, documents, rows, new.append, range(1))
        total = sum(quotas)
        for chosen, _ in interleave([n / max(1, total) for n in quotas], total, quotas):
            block, is_new = np.empty(len(chosen), np.int64), chosen == 1
            block[is_new] = new.take(int(is_new.sum()))
            block[~is_new] = old.take(int((~is_new).sum()))
            order.append(block)
