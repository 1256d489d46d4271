"""Writing a split's order: each sample's stream and its number there."""

import math

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.blend.catalog import BLEND_ARRAYS, tally_name, tally_stride
from dprep.formats.blend.config import Split
from dprep.formats.storage import npy
from dprep.formats.tokens.store import Counts
from dprep.preprocess.runner.task import TaskContext

Arrays = list[tuple[str, tuple[int, ...]]]
"""The dtype and shape of each."""


def array_bytes(arrays: Arrays) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in arrays)


def create_arrays(
    context: TaskContext, names: tuple[str, ...], arrays: Arrays
) -> list[storage.StagedFile]:
    files = [context.create(name) for name in names[: len(arrays)]]
    for file, (dtype, shape) in zip(files, arrays, strict=True):
        file.write(npy.header(dtype, shape))
    return files


def order_names(split: Split) -> tuple[str, ...]:
    return *(f"{split}-{name}" for name in BLEND_ARRAYS), tally_name(split)


def order_arrays(samples: int, streams: int) -> Arrays:
    tallies = samples // tally_stride(streams) + 1
    return [("<i2", (samples,)), ("<i8", (samples,)), ("<i8", (tallies, streams))]


class OrderWriter:
    """`names` are those of `order_arrays`. Megatron's own cache leaves out the tallies."""

    def __init__(
        self, context: TaskContext, names: tuple[str, ...], samples: int, streams: int
    ) -> None:
        self.drawn = np.zeros(streams, np.int64)
        self._context = context
        self._written = 0
        arrays = order_arrays(samples, streams)[: len(names)]
        self._streams, self._numbers, *self._tallies = create_arrays(context, names, arrays)
        self._write_tally()

    def append(self, streams: npt.NDArray[np.int16], numbers: Counts) -> None:
        self._streams.write(streams)
        self._numbers.write(numbers)
        stride = tally_stride(len(self.drawn))
        for part in np.split(streams, range(stride - self._written % stride, len(streams), stride)):
            self.drawn += np.bincount(part, minlength=len(self.drawn))
            self._written += len(part)
            if len(part) and self._written % stride == 0:
                self._write_tally()
        self._context.advance(streams.nbytes + numbers.nbytes)

    def _write_tally(self) -> None:
        for file in self._tallies:
            file.write(self.drawn)
