"""Tasks that write `.npy` arrays whose shapes are known beforehand."""

import math
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from dprep.formats.storage import npy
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
