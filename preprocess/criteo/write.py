"""The stage that writes a day's three arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import npy
from dprep.formats.criteo.catalog import DayFiles
from dprep.formats.criteo.columns import DENSE, LABEL, SPARSE
from dprep.formats.criteo.kernels import kernel
from dprep.formats.criteo.rows import Hashes, Int32s
from dprep.preprocess.criteo.budget import Share
from dprep.preprocess.criteo.dense import scale
from dprep.preprocess.criteo.scratch import spans
from dprep.preprocess.criteo.settings import Settings
from dprep.preprocess.criteo.shuffle import ShuffledDay
from dprep.preprocess.criteo.tally import TALLY, ParsedRows, Tally
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task

_BLOCK_ROWS = 16_000

Block = Callable[[], tuple[Int32s, npt.NDArray[Any]]]
"""Reads some rows' numbers and ids."""


def task_name(day: int) -> str:
    return f"write-{day}"


def dense_minimum(settings: Settings, tally: Tally) -> int:
    return settings.saved.dense_minimum if settings.saved else tally.minimum


class WriteTask(Task[int], frozen=True):
    """Its result is how many values were clamped."""

    day: int
    settings: Settings
    memory: int

    def run(self, context: TaskContext) -> int:
        tally = context.result(TALLY, Tally)
        day, minimum = tally.days[self.day], dense_minimum(self.settings, tally)
        id_type = np.int32 if self.settings.ids == "contiguous" else np.int64
        names, files = DayFiles(day.name), []
        for name, dtype, width in (
            (names.dense, np.float32, DENSE),
            (names.sparse, id_type, SPARSE),
            (names.labels, np.int32, 1),
        ):
            files.append(context.create(name))
            files[-1].write(npy.header(dtype, (day.rows, width)))

        def finish(block: Block) -> tuple[Sequence[npt.NDArray[Any]], int]:
            numbers, ids = block()
            dense, clamped = scale(numbers, self.settings.dense, minimum)
            return (dense, ids, numbers[:, LABEL].copy()), clamped

        total, share = 0, Share(context.advance, self.size)
        for arrays, clamped in context.threads.map(finish, self._blocks(context, tally, id_type)):
            for file, array in zip(files, arrays, strict=True):
                file.write(array)
            total += clamped
            share.advance(len(arrays[0]), day.rows)
        return total

    def _blocks(self, context: TaskContext, tally: Tally, id_type: npt.DTypeLike) -> list[Block]:
        if tally.days[self.day].shuffled:
            day = ShuffledDay(context, tally, self.day, self.memory)
            return [partial(day.read, window, id_type) for window in day.windows]
        parsed = ParsedRows(context.output, tally, contiguous=self.settings.ids == "contiguous")

        def read(rows: range) -> tuple[Int32s, npt.NDArray[Any]]:
            numbers, by_column = parsed.read(rows)
            _transpose(by_column, by_row := np.empty((len(rows), SPARSE), id_type))
            return numbers, by_row

        first = tally.first_row(self.day)
        rows = range(first, first + tally.days[self.day].rows)
        return [partial(read, span) for span in spans(rows, _BLOCK_ROWS)]


@kernel
def _transpose(by_column: Hashes, by_row: npt.NDArray[Any]) -> None:
    for row in range(len(by_row)):
        for column in range(SPARSE):
            by_row[row, column] = by_column[column, row]
