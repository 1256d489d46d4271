"""Tasks that write `.npy` arrays whose shapes are known beforehand, such as a split's order."""

import math
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from dprep.formats.blend.catalog import BLEND_ARRAYS, tally_name, tally_stride
from dprep.formats.blend.config import Split
from dprep.formats.storage import npy
from dprep.formats.tokens.store import Counts
from dprep.preprocess.runner.task import Result, Task, TaskContext

Layouts = list[tuple[str, tuple[int, ...]]]
"""The dtype and shape of each array."""


def index_type(highest: int) -> str:
    return "<i4" if highest < 2**31 else "<i8"


class ArrayWriter:
    def __init__(self, context: TaskContext, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        self.length = 0
        self.dtype = dtype
        self.file = context.create(name)
        self.file.write(npy.header(dtype, shape))
        self._advance = context.advance

    def append(self, block: npt.NDArray[Any]) -> None:
        """This reports progress, so only the task's own thread may call it."""
        self.file.write(stored := np.ascontiguousarray(block, self.dtype).reshape(-1))
        self._advance(stored.nbytes)
        self.length += len(block)


class ArrayTask(Task[Result], frozen=True, kw_only=True):
    description: str | None = None
    """In a Megatron cache, the text of the last output."""

    def layouts(self) -> Layouts:
        """Only as many are written as `outputs` has names for."""
        raise NotImplementedError

    def with_size(self) -> Self:
        sizes = (math.prod(shape) * np.dtype(dtype).itemsize for _, dtype, shape in self._arrays())
        return replace(self, size=sum(sizes))

    def create_arrays(self, context: TaskContext) -> list[ArrayWriter]:
        writers = [ArrayWriter(context, *array) for array in self._arrays()]
        if self.description:  # it is published last, so Megatron never finds it without its arrays
            context.create(self.outputs[-1]).write(self.description.encode())
        return writers

    def _arrays(self) -> list[tuple[str, str, tuple[int, ...]]]:
        names = self.outputs[:-1] if self.description else self.outputs
        return [(name, *layout) for name, layout in zip(names, self.layouts(), strict=False)]


def order_names(split: Split) -> tuple[str, ...]:
    return *(f"{split}-{name}" for name in BLEND_ARRAYS), tally_name(split)


def order_layouts(samples: int, streams: int) -> Layouts:
    tallies = samples // tally_stride(streams) + 1
    return [("<i2", (samples,)), ("<i8", (samples,)), ("<i8", (tallies, streams))]


class OrderWriter:
    """Fills the arrays of `order_layouts`. Megatron's own cache leaves out the tallies."""

    def __init__(self, arrays: list[ArrayWriter], streams: int) -> None:
        self.drawn = np.zeros(streams, np.int64)
        self._streams, self._numbers, *self._tallies = arrays
        self._written = 0
        self._write_tally()

    def append(self, streams: npt.NDArray[np.int16], numbers: Counts) -> None:
        self._streams.append(streams)
        self._numbers.append(numbers)
        stride = tally_stride(len(self.drawn))
        for part in np.split(streams, range(stride - self._written % stride, len(streams), stride)):
            self.drawn += np.bincount(part, minlength=len(self.drawn))
            self._written += len(part)
            if len(part) and self._written % stride == 0:
                self._write_tally()

    def _write_tally(self) -> None:
        for tallies in self._tallies:
            tallies.append(self.drawn[None])
