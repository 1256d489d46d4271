"""dlrm's synthetic multi-hot ids: each id is followed by its row of a table of random draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dprep.formats import storage
from dprep.formats.criteo.catalog import DayFiles, MultiHot
from dprep.formats.criteo.choices import Distribution
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.folder import Array, StoredDay
from dprep.formats.criteo.multi_hot import write_members
from dprep.formats.criteo.rows import INT32, Hashes, Int32s
from dprep.preprocess.criteo import vocabulary
from dprep.preprocess.criteo.scratch import SCRATCH, Clip, Tape, spans
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

DRAW = "draw"

_BLOCK_VALUES = 1 << 20
_BLOCK_ROWS = 1 << 16
_PARETO_SHAPE = 0.25
_LEAST_SLAB_ROWS = 16


def table_file(feature: int) -> str:
    return f"{SCRATCH}/table-{feature}"


class DrawTask(Task[list[int]], frozen=True):
    """Its result is how many rows of each table it saved: those that an id can reach."""

    table_sizes: list[int]
    multi_hot: MultiHot
    contiguous: bool

    def run(self, context: TaskContext) -> list[int]:
        state = np.random.RandomState(0)  # one stream serves all the features, as in dlrm
        shapes = list(zip(self.table_sizes, self.multi_hot.sizes, strict=True))
        saved = [self._reachable(context, feature) for feature in range(SPARSE)]
        for feature, (size, width) in enumerate(shapes):
            file = context.create(table_file(feature))
            for rows in spans(range(size), max(1, _BLOCK_VALUES // width)):
                draws = _draw(state, self.multi_hot.distribution, size, (len(rows), width - 1))
                if kept := range(rows.start, min(rows.stop, saved[feature])):
                    own = np.arange(kept.start, kept.stop, dtype=np.int32)
                    file.write(np.column_stack([own, draws[: len(kept)]]))
                context.advance(4 * len(rows) * width)
        return saved

    def _reachable(self, context: TaskContext, feature: int) -> int:
        if not self.contiguous:
            return self.table_sizes[feature]
        ids = context.result(vocabulary.task_name(feature), vocabulary.Vocabulary)
        return min(self.table_sizes[feature], ids.size)


def _draw(
    state: np.random.RandomState, distribution: Distribution, size: int, shape: tuple[int, int]
) -> Int32s:
    if distribution == "uniform":
        return state.randint(0, size, shape, np.int32)
    draws = state.pareto(_PARETO_SHAPE, shape)
    # dlrm casts to int32, which on x86 turns whatever is too large into the lowest value.
    return np.where(draws < INT32.max + 1, draws, INT32.min).astype(np.int32) % np.int32(size)


@dataclass(frozen=True)
class _Table:
    path: str
    rows: int
    width: int

    def read(self, rows: range) -> Int32s:
        slab = np.empty((len(rows), self.width), np.int32)
        storage.read_into(self.path, rows.start * self.width * slab.itemsize, slab)
        return slab


class ExpandTask(Task[int], frozen=True):
    """Writes a day's archive. Its result is the number of rows."""

    day: DayFiles
    table_sizes: list[int]
    widths: list[int]
    memory: int

    def run(self, context: TaskContext) -> int:
        sparse = StoredDay(context.output.folder, self.day).sparse()
        columns = self._columns(context, sparse)
        table_rows, share = context.result(DRAW, list[int]), Share(context.advance, self.size)

        def blocks(feature: int) -> Iterator[Int32s]:
            path = context.output.path(table_file(feature))
            table = _Table(path, table_rows[feature], self.widths[feature])
            for block in self._expand(context, table, lambda: columns(feature, table.width)):
                share.advance(block.size, sparse.rows * sum(self.widths))
                yield block

        members = (((sparse.rows, width), blocks(at)) for at, width in enumerate(self.widths))
        write_members(context.create(self.day.multi_hot), members)
        return sparse.rows

    def _columns(
        self, context: TaskContext, sparse: Array
    ) -> Callable[[int, int], Iterator[Hashes]]:
        """Spill the ids by column and folded into their tables, so the day is read only once."""
        tape, clips = Tape(context.spill()), list[Clip]()
        sizes = np.array(self.table_sizes, sparse.layout.dtype)
        for block in sparse.blocks(_BLOCK_ROWS):
            tape.append(np.ascontiguousarray((block % sizes).T, np.uint32))
            clips.append(tape.cut())

        def column(feature: int, width: int) -> Iterator[Hashes]:
            for clip in clips:
                rows = len(clip) // SPARSE
                own = range(feature * rows, (feature + 1) * rows)
                yield from map(clip.read, spans(own, max(1, _BLOCK_VALUES // width)))

        return column

    def _expand(
        self, context: TaskContext, table: _Table, ids: Callable[[], Iterator[Hashes]]
    ) -> Iterator[Int32s]:
        """A table too large to hold is read in slabs. All but the first spill their answers."""
        slab_rows = max(_LEAST_SLAB_ROWS, self.memory // (4 * table.width))
        first, *others = spans(range(table.rows), slab_rows)
        spill = context.spill()
        tape = Tape(spill)
        answers = [_look_up(tape, table, rows, ids()) for rows in others]
        slab = table.read(first)
        for block in ids():
            expanded = slab.take(block, axis=0, mode="clip")
            if answers:
                slabs = block // slab_rows
                for number in np.unique(slabs[slabs > 0]).tolist():
                    places = np.flatnonzero(slabs == number)
                    answer = answers[number - 1].take(len(places) * table.width)
                    expanded[places] = answer.reshape(-1, table.width)
            yield expanded
        spill.close()


def _look_up(tape: Tape, table: _Table, rows: range, ids: Iterator[Hashes]) -> Clip:
    """The table's rows for those ids that lie in `rows`, in order."""
    slab = table.read(rows)
    for block in ids:
        inside = block[(rows.start <= block) & (block < rows.stop)]
        tape.append(slab.take(inside - rows.start, axis=0))
    return tape.cut()
