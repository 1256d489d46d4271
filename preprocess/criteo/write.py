"""The stage that writes a day's three arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.criteo.catalog import DayFiles
from dprep.formats.criteo.columns import DENSE, LABEL, SPARSE
from dprep.formats.storage import npy
from dprep.preprocess.criteo.dense import scale
from dprep.preprocess.criteo.scratch import ParsedRows, by_row, spans
from dprep.preprocess.criteo.settings import CriteoSettings
from dprep.preprocess.criteo.shuffle import ShuffledDay
from dprep.preprocess.criteo.tally import TALLY, Tally
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

BLOCK_ROWS = 16_000

Arrays = Sequence[npt.NDArray[Any]]
BlockReader = Callable[[], Arrays]
"""Reads a block's labels and integers, then its ids unless the parse stage wrote those."""


def task_name(day: int) -> str:
    return f"write-{day}"


class WriteTask(Task[int], frozen=True):
    """Its result is how many values were clamped."""

    day: int
    settings: CriteoSettings
    memory: int

    def run(self, context: TaskContext) -> int:
        tally = context.result(TALLY, Tally)
        day, minimum = tally.days[self.day], self.settings.dense_minimum(tally.minimum)
        id_type = np.int32 if self.settings.contiguous else np.int64
        files = [context.create(name) for name in self.outputs]  # dense, labels and perhaps sparse
        layouts = (np.float32, DENSE), (np.int32, 1), (id_type, SPARSE)
        for file, (dtype, width) in zip(files, layouts, strict=False):
            file.write(npy.header(dtype, (day.rows, width)))

        def convert(read: BlockReader) -> tuple[Arrays, int]:
            numbers, *ids = read()
            dense, clamped = scale(numbers, self.settings.dense, minimum)
            return (dense, numbers[:, LABEL].copy(), *ids), clamped

        def store(converted: tuple[Arrays, int]) -> tuple[int, int]:
            arrays, clamped = converted
            for file, array in zip(files, arrays, strict=True):
                file.write(array)
            return len(arrays[0]), clamped

        total, share = 0, Share(context.advance, self.size)
        with_ids = DayFiles(day.name).sparse in self.outputs
        readers = day_readers(context, tally, self.day, self.memory, id_type if with_ids else None)
        for rows, clamped in context.threads.relay(convert, store, readers):
            total += clamped
            share.advance(rows, day.rows)
        return total


def day_readers(
    context: TaskContext,
    tally: Tally,
    day: int,
    memory: int,
    id_type: type | None,
    *,
    in_order: bool = False,
) -> list[BlockReader]:
    """`id_type` is int32 for contiguous ids, int64 for raw ones, and None for neither."""
    if tally.days[day].shuffled and not in_order:
        shuffled = ShuffledDay(context, tally, day, memory)
        return [partial(shuffled.read, window, id_type or np.int64) for window in shuffled.windows]
    parsed = ParsedRows(context.output, tally.part_rows, contiguous=id_type is np.int32)

    def read(rows: range) -> Arrays:
        return parsed.numbers(rows), *([by_row(parsed.ids(rows), id_type)] if id_type else [])

    return [partial(read, span) for span in spans(tally.day_ranges[day], BLOCK_ROWS)]
