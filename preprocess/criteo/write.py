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
from dprep.preprocess.criteo.scratch import by_row, spans
from dprep.preprocess.criteo.settings import Settings
from dprep.preprocess.criteo.shuffle import ShuffledDay
from dprep.preprocess.criteo.tally import TALLY, ParsedRows, Tally
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

_BLOCK_ROWS = 16_000

Block = Callable[[], Sequence[npt.NDArray[Any]]]
"""Reads some rows' numbers, and their ids unless parsing has written those."""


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
        names = DayFiles(day.name)
        kinds = {
            names.dense: (np.float32, DENSE),
            names.labels: (np.int32, 1),
            names.sparse: (id_type, SPARSE),
        }
        files = [context.create(name) for name in self.outputs]
        for name, file in zip(self.outputs, files, strict=True):
            dtype, width = kinds[name]
            file.write(npy.header(dtype, (day.rows, width)))

        def finish(block: Block) -> tuple[Sequence[npt.NDArray[Any]], int]:
            numbers, *ids = block()
            dense, clamped = scale(numbers, self.settings.dense, minimum)
            return (dense, numbers[:, LABEL].copy(), *ids), clamped

        def store(finished: tuple[Sequence[npt.NDArray[Any]], int]) -> tuple[int, int]:
            arrays, clamped = finished
            for file, array in zip(files, arrays, strict=True):
                file.write(array)
            return len(arrays[0]), clamped

        total, share = 0, Share(context.advance, self.size)
        blocks = self._blocks(context, tally, id_type)
        for rows, clamped in context.threads.relay(finish, store, blocks):
            total += clamped
            share.advance(rows, day.rows)
        return total

    def _blocks(self, context: TaskContext, tally: Tally, id_type: npt.DTypeLike) -> list[Block]:
        day = tally.days[self.day]
        if day.shuffled:
            shuffled = ShuffledDay(context, tally, self.day, self.memory)
            return [partial(shuffled.read, window, id_type) for window in shuffled.windows]
        parsed = ParsedRows(context.output, tally, contiguous=self.settings.ids == "contiguous")
        with_ids = DayFiles(day.name).sparse in self.outputs

        def read(rows: range) -> Sequence[npt.NDArray[Any]]:
            ids = [by_row(parsed.ids(rows), id_type)] if with_ids else []
            return parsed.numbers(rows), *ids

        first = tally.first_row(self.day)
        return [partial(read, span) for span in spans(range(first, first + day.rows), _BLOCK_ROWS)]
