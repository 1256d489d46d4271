"""dlrm's synthetic multi-hot ids: each id is followed by its row of a table of random draws."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dprep.formats.criteo.catalog import DayFiles, MultiHot
from dprep.formats.criteo.choices import Distribution
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.folder import StoredDay
from dprep.formats.criteo.npz import NewMember, write_members
from dprep.formats.criteo.rows import INT32, Hashes, Int32s
from dprep.formats.storage.npy import Array, NpyLayout
from dprep.preprocess.criteo import vocabulary
from dprep.preprocess.criteo.scratch import SCRATCH, spans
from dprep.preprocess.criteo.spill import ArraySpill, SpilledArray
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

DRAW = "draw"

BLOCK_VALUES, BLOCK_ROWS = 1 << 20, 1 << 16
"""How many multi-hot ids are made at a time, and how many rows of a day are read."""

_PARETO_SHAPE = 0.25
_MIN_SLICE_ROWS = 16


def table_file(feature: int) -> str:
    return f"{SCRATCH}/table-{feature}"


class DrawTask(Task[list[int]], frozen=True):
    """Its result is how many rows of each table it saved: those that an id can reach."""

    table_sizes: list[int]
    multi_hot: MultiHot
    contiguous: bool

    def run(self, context: TaskContext) -> list[int]:
        state = np.random.RandomState(0)  # one stream serves all the features, as in dlrm
        shapes = zip(self.table_sizes, self.multi_hot.sizes, strict=True)
        saved = [self._reachable(context, feature) for feature in range(SPARSE)]
        for feature, (size, width) in enumerate(shapes):
            file = context.create(table_file(feature))
            for rows in spans(range(size), max(1, BLOCK_VALUES // width)):
                draws = _draw(state, self.multi_hot.distribution, size, (len(rows), width - 1))
                if kept := range(rows.start, min(rows.stop, saved[feature])):
                    own = np.arange(kept.start, kept.stop, dtype=np.int32)
                    file.write(np.column_stack([own, draws[: len(kept)]]))
                context.advance(4 * len(rows) * width)
        return saved

    def _reachable(self, context: TaskContext, feature: int) -> int:
        if not self.contiguous:
            return self.table_sizes[feature]
        ids = context.result(vocabulary.task_name(feature), vocabulary.VocabularyCounts)
        return min(self.table_sizes[feature], ids.size)


def _draw(
    state: np.random.RandomState, distribution: Distribution, size: int, shape: tuple[int, int]
) -> Int32s:
    if distribution == "uniform":
        return state.randint(0, size, shape, np.int32)
    draws = state.pareto(_PARETO_SHAPE, shape)
    # dlrm casts to int32, which on x86 turns whatever is too large into the lowest value.
    return np.where(draws < INT32.max + 1, draws, INT32.min).astype(np.int32) % np.int32(size)


class ExpandTask(Task[int], frozen=True):
    """Writes a day's `.npz`. Its result is the number of rows."""

    day: DayFiles
    table_sizes: list[int]
    widths: list[int]
    memory: int

    def run(self, context: TaskContext) -> int:
        sparse = StoredDay(context.output.folder, self.day).sparse()
        # The ids are spilled by feature, modulo their tables' sizes, so the day is read only once.
        spill, sizes = ArraySpill(context.spill()), np.array(self.table_sizes, sparse.layout.dtype)
        spilled = [
            spill.finish([np.ascontiguousarray((block % sizes).T, np.uint32)])
            for block in sparse.blocks(BLOCK_ROWS)
        ]
        table_rows, share = context.result(DRAW, list[int]), Share(context.advance, self.size)

        def blocks(feature: int, width: int) -> Iterator[Int32s]:
            layout = NpyLayout(np.dtype(np.int32), (table_rows[feature], width), 0)
            table = Array(context.output.path(table_file(feature)), layout)
            ids = partial(_feature_ids, spilled, feature, max(1, BLOCK_VALUES // width))
            for block in self._expand(context, table, ids):
                share.advance(block.size, sparse.rows * sum(self.widths))
                yield block

        members = (
            NewMember(str(feature), np.int32, (sparse.rows, width), blocks(feature, width))
            for feature, width in enumerate(self.widths)
        )
        write_members(context.create(self.day.multi_hot), members)
        return sparse.rows

    def _expand(
        self, context: TaskContext, table: Array, ids: Callable[[], Iterator[Hashes]]
    ) -> Iterator[Int32s]:
        """The table's row for each id.

        A table too large for memory is read in slices. The rows wanted from each later slice are
        spilled in order, and merged in during the pass over the first.
        """
        slice_rows = max(_MIN_SLICE_ROWS, self.memory // (4 * table.width))
        first, *others = spans(range(table.rows), slice_rows)
        spill = ArraySpill(file := context.spill())
        later = [_spill_rows(spill, table, rows, ids()) for rows in others]
        loaded = table.read(first.start, first.stop)
        for block in ids():
            expanded = loaded.take(block, axis=0, mode="clip")
            if later:
                slices = block // slice_rows
                for number in np.unique(slices[slices > 0]).tolist():
                    places = np.flatnonzero(slices == number)
                    rows = later[number - 1].take(len(places) * table.width)
                    expanded[places] = rows.reshape(-1, table.width)
            yield expanded
        file.close()


def _feature_ids(spilled: list[SpilledArray], feature: int, size: int) -> Iterator[Hashes]:
    """One feature's ids, `size` at a time, from blocks shaped (26, rows)."""
    for block in spilled:
        rows = len(block) // SPARSE
        yield from map(block.read, spans(range(feature * rows, (feature + 1) * rows), size))


def _spill_rows(
    spill: ArraySpill, table: Array, rows: range, ids: Iterator[Hashes]
) -> SpilledArray:
    """The table's rows for those ids that lie in `rows`, in order."""
    loaded = table.read(rows.start, rows.stop)
    for block in ids:
        inside = block[(rows.start <= block) & (block < rows.stop)]
        spill.append(loaded.take(inside - rows.start, axis=0))
    return spill.finish()
