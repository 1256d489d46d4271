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
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts, index_type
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


class StreamTask(ArrayTask[bool], frozen=True):
    """Returns whether the arrays were linked from another blend."""

    inherited: list[StoredArray]
    left_out: bytes
    """The inherited samples that are not carried over, as sorted int64."""
    new_epochs: Epochs | None
    epoch_range: tuple[int, int]
    """The first new epoch, and the end."""
    cached: tuple[str, list[OutputFile]] | None = None
    """Another blend's folder, and its files that hold these very arrays."""

    def layouts(self) -> Layouts:
        entries, rows, samples = [array.shape[0] for array in self.inherited] or (0, 0, 0)
        packed = bool(self.inherited) and len(self.inherited[0].shape) == 2
        highest = 2**31 if self.inherited and self.inherited[0].dtype == "<i8" else 0
        if new := self.new_epochs:
            epochs, packed = len(range(*self.epoch_range)), isinstance(new, PackedEpochs)
            entries += epochs * new.entries
            rows += epochs * (new.samples + 1)
            samples += epochs * new.samples
            highest = max(highest, new.documents.end)
        # The longest document is not known yet, but it is refused if it needs more than int32.
        return [
            (index_type(highest), (entries, 3) if packed else (entries,)),
            (index_type(entries), (rows,) if packed else (max(1, rows), 2)),
            (index_type(rows), (samples - len(self.left_out) // 8,)),
        ]

    def run(self, context: TaskContext) -> bool:
        if self.cached and context.adopt(Output(self.cached[0]), self.cached[1]):
            context.advance(self.size)
            return True
        arrays = self.create_arrays(context)
        left_out = np.frombuffer(self.left_out, np.int64)
        for old, new in zip(self.inherited, arrays, strict=False):
            old.verify_checksum()
            for start, block in old.blocks():
                if new is arrays[2]:  # the shuffle index, which has an entry for each sample
                    low, high = np.searchsorted(left_out, [start, start + len(block)])
                    block = np.delete(block, left_out[low:high] - start)
                new.append(block)
        if self.new_epochs and range(*self.epoch_range):
            self.new_epochs.write(context, arrays, range(*self.epoch_range))
        if not arrays[1].length:  # Megatron takes a dataset's length to be its rows less one
            arrays[1].append(np.zeros((1, 2)))
        return False
