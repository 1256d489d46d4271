"""The tasks that write the original trainer's files, in place of torchrec's arrays."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace

from dprep.formats.criteo import dlrm
from dprep.formats.criteo.catalog import FIRST_KEPT_ID, Day
from dprep.formats.criteo.columns import DENSE, FIRST_ID, LABEL, SPARSE
from dprep.formats.criteo.npz import NewMember, write_members
from dprep.formats.criteo.rows import Int32s
from dprep.preprocess.criteo.settings import CriteoSettings
from dprep.preprocess.criteo.spill import ArraySpill
from dprep.preprocess.criteo.tally import TALLY, Tally
from dprep.preprocess.criteo.vocabulary import vocabulary_counts
from dprep.preprocess.criteo.write import BLOCK_ROWS, BlockReader, day_readers
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

_WHOLE_ROW_BYTES, _DAY_ROW_BYTES = 4 * FIRST_ID + 8 * SPARSE, 8 * (FIRST_ID + SPARSE)


def dlrm_tasks(
    days: list[Day], settings: CriteoSettings, names: dlrm.DlrmNames, memory: int
) -> Iterator[Task[Any]]:
    def task(kind: type[_RowsTask], file: str, own: range, row_bytes: int) -> _RowsTask:
        size = row_bytes * sum(days[day].rows for day in own)
        return kind(name=f"write-{file}", outputs=(file,), size=size, days=[*own], memory=memory)

    everything = range(len(days))
    if settings.format == "dlrm-bin":
        train, test, val = map(names.binary, dlrm.BINARY_SPLITS)
        yield task(BinaryTask, train, everything[:-1], dlrm.BINARY_ROW_BYTES)
        halves = task(BinaryTask, test, everything[-1:], dlrm.BINARY_ROW_BYTES)
        yield replace(halves, outputs=(test, val))
    else:
        if not settings.memory_map:
            yield task(WholeTask, names.whole, everything, _WHOLE_ROW_BYTES)
        for day in everything:
            yield task(DayTask, names.day(day), range(day, day + 1), _DAY_ROW_BYTES)
    yield CountsTask(name="write-counts", outputs=(names.counts, names.day_rows))


class CountsTask(Task[int], frozen=True):
    def run(self, context: TaskContext) -> int:
        rows = np.array([day.rows for day in context.result(TALLY, Tally).days])
        members = _counts(context), NewMember(dlrm.DAY_ROWS, np.int64, rows.shape, [rows])
        for name, member in zip(self.outputs, members, strict=True):
            write_members(context.create(name), [member])
        return len(rows)


def _counts(context: TaskContext) -> NewMember:
    sizes = np.array([column.size for column in vocabulary_counts(context)])
    return NewMember(dlrm.COUNTS, np.int32, sizes.shape, [sizes - FIRST_KEPT_ID])


class _RowsTask(Task[int], frozen=True):
    """Its result is the number of rows."""

    days: list[int]
    memory: int

    def rows(self, context: TaskContext) -> int:
        tally = context.result(TALLY, Tally)
        return sum(tally.days[day].rows for day in self.days)

    def blocks(self, context: TaskContext, *, in_order: bool) -> Iterator[tuple[Int32s, Int32s]]:
        """The labels and integers, with negatives as 0, and the ids, which count from 0."""

        def convert(read: BlockReader) -> tuple[Int32s, Int32s]:
            numbers, ids = read()
            return np.maximum(numbers, 0, out=numbers), np.subtract(ids, FIRST_KEPT_ID, out=ids)

        tally, share = context.result(TALLY, Tally), Share(context.advance, self.size)
        total = self.rows(context)
        for day in self.days:
            readers = day_readers(context, tally, day, self.memory, np.int32, in_order=in_order)
            for numbers, ids in context.threads.map(convert, readers):
                for at in range(0, len(ids), BLOCK_ROWS):  # they grow as they are written
                    yield numbers[at : at + BLOCK_ROWS], ids[at : at + BLOCK_ROWS]
                share.advance(len(ids), total)

    def members(self, context: TaskContext, dtype: type, *, in_order: bool) -> Iterator[NewMember]:
        """The numbers wait in a temporary file while the ids are written."""
        rows, spill = self.rows(context), ArraySpill(context.spill())

        def ids() -> Iterator[Int32s]:
            for numbers, block in self.blocks(context, in_order=in_order):
                spill.append(numbers)
                yield block

        yield NewMember(dlrm.IDS, np.float64, (rows, SPARSE), ids())
        spilled = spill.finish()
        for name, shape, columns in (
            (dlrm.INTEGERS, (rows, DENSE), slice(LABEL + 1, None)),
            (dlrm.LABELS, (rows,), slice(LABEL + 1)),
        ):
            blocks = spilled.blocks(FIRST_ID * BLOCK_ROWS)
            yield NewMember(
                name, dtype, shape, (b.reshape(-1, FIRST_ID)[:, columns] for b in blocks)
            )


class WholeTask(_RowsTask, frozen=True):
    """The file that the trainer holds in memory. It is never shuffled: the trainer does that."""

    def run(self, context: TaskContext) -> int:
        members = chain(self.members(context, np.int32, in_order=True), [_counts(context)])
        write_members(context.create(self.outputs[0]), members)
        return self.rows(context)


class DayTask(_RowsTask, frozen=True):
    """A day for `--memory-map`, in which the trainer's own code leaves everything as float64."""

    def run(self, context: TaskContext) -> int:
        members = self.members(context, np.float64, in_order=False)
        write_members(context.create(self.outputs[0]), members)
        return self.rows(context)


class BinaryTask(_RowsTask, frozen=True):
    """With two files, the first takes half of the rows, rounded up."""

    def run(self, context: TaskContext) -> int:
        files = list(map(context.create, self.outputs))
        room = -(-self.rows(context) // len(files))
        for block in map(np.hstack, self.blocks(context, in_order=False)):
            files[0].write(block[:room])
            files[-1].write(block[room:])
            room = max(0, room - len(block))
        return self.rows(context)
