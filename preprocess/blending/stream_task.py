"""The task that writes a stream: what the blend it continues had, and then new epochs."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.storage import npy
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.epochs import ConcatEpochs
from dprep.preprocess.blending.packing import PackedEpochs
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts, index_type
from dprep.preprocess.runner.task import TaskContext

Epochs = ConcatEpochs | PackedEpochs

_BLOCK = 1 << 18


class StoredArray(Struct, frozen=True):
    """An array of another blend."""

    path: str
    checksum: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, output: Output, file: OutputFile) -> "StoredArray":
        layout = npy.read_layout(path := output.path(file.name))
        return cls(path, file.xxh3_128, layout.dtype.str, layout.shape)

    def require_sound(self) -> None:
        if storage.checksum_file(self.path) != self.checksum:
            raise DamagedError(
                f"{self.path} does not have the checksum that its manifest records",
                "Build that blend again, with --overwrite.",
            )

    def blocks(self, first: int = 0, last: int | None = None) -> Iterator[tuple[int, Counts]]:
        """Rows `first` up to `last`, each block with the number of its first row."""
        array = npy.Array(self.path, npy.read_layout(self.path))
        blocks = array.numbered_blocks(_BLOCK, range(array.rows)[first:last])
        return ((start, block.astype(np.int64)) for start, block in blocks)


class StreamTask(ArrayTask[bool], frozen=True):
    """Returns whether the arrays came from the donor."""

    base: list[StoredArray]
    left_out: bytes
    """The base's samples that are not carried over, as sorted int64."""
    fresh: Epochs | None
    epochs: tuple[int, int]
    """The first new epoch, and the end."""
    donor: tuple[str, list[OutputFile]] | None = None
    """A blend's folder that has these very arrays."""

    def layouts(self) -> Layouts:
        entries, rows, samples = [array.shape[0] for array in self.base] or (0, 0, 0)
        packed = bool(self.base) and len(self.base[0].shape) == 2
        highest = 2**31 if self.base and self.base[0].dtype == "<i8" else 0
        if fresh := self.fresh:
            epochs, packed = len(range(*self.epochs)), isinstance(fresh, PackedEpochs)
            entries += epochs * fresh.entries
            rows += epochs * (fresh.samples + 1)
            samples += epochs * fresh.samples
            highest = max(highest, fresh.documents.end)
        # The longest document is not known yet, but it is refused if it needs more than int32.
        return [
            (index_type(highest), (entries, 3) if packed else (entries,)),
            (index_type(entries), (rows,) if packed else (max(1, rows), 2)),
            (index_type(rows), (samples - len(self.left_out) // 8,)),
        ]

    def run(self, context: TaskContext) -> bool:
        if self.donor and context.adopt(Output(self.donor[0]), self.donor[1]):
            context.advance(self.size)
            return True
        arrays = self.create_arrays(context)
        left_out = np.frombuffer(self.left_out, np.int64)
        for old, new in zip(self.base, arrays, strict=False):
            old.require_sound()
            for start, block in old.blocks():
                low, high = np.searchsorted(left_out, [start, start + len(block)])
                new.append(
                    np.delete(block, left_out[low:high] - start) if new is arrays[2] else block
                )
        if self.fresh and range(*self.epochs):
            self.fresh.write(context, arrays, range(*self.epochs))
        if not arrays[1].length:  # Megatron takes a dataset's length to be its rows less one
            arrays[1].append(np.zeros((1, 2)))
        return False
