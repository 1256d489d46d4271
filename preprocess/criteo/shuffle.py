"""torchrec's or dlrm's shuffle, without holding the rows.

The permutation is inverted, which gives each row its destination. Rows are then read in runs,
and each run is saved sorted by bucket, a bucket being a range of destinations. A window of the
output is whole buckets, so it is gathered with one read from each run.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.base.jit import kernel
from dprep.formats.base.units import KIB
from dprep.formats.criteo.columns import FIRST_ID, SLOTS, SPARSE
from dprep.formats.criteo.rows import Hashes, Int32s
from dprep.formats.errors import InputError
from dprep.preprocess.criteo.dlrm_order import dlrm_order
from dprep.preprocess.criteo.scratch import SCRATCH, ParsedRows, spans
from dprep.preprocess.criteo.spill import ArraySpill
from dprep.preprocess.criteo.sub_sample import state_after
from dprep.preprocess.criteo.tally import TALLY, Tally
from dprep.preprocess.indexing.shuffle import shuffle
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

DESTINATIONS = f"{SCRATCH}/destinations"
MAX_ROWS = 1 << 32
RECORD_BYTES = 4 * (SLOTS + 1)
"""A row's values, then its destination."""

_BLOCK = 1 << 20
_MIN_BUCKET_BITS, _BUCKET_COUNT_BITS = 9, 16
_EFFICIENT_READ = 128 * KIB
# A row in flight is held both as it was read and as it will be written.
_BYTES_PER_ROW_IN_FLIGHT = 3 * RECORD_BYTES


def runs_file(part: str, run_rows: int) -> str:
    """For each run: the offsets of its buckets, then its records.

    The size of a run depends on the machine, so it is in the name: a task that runs twice must
    never write different bytes under the same name.
    """
    return f"{SCRATCH}/{part}/runs-{run_rows}"


def scatter_name(part: str) -> str:
    return f"scatter-{part}"


def too_many_rows(rows: int) -> InputError:
    return InputError(
        f"--shuffle takes up to {MAX_ROWS:,} rows, and these days hold about {rows:,}",
        "Convert fewer days at once.",
    )


@dataclass(frozen=True)
class Buckets:
    rows: int

    @property
    def bits(self) -> int:
        return max(_MIN_BUCKET_BITS, self.rows.bit_length() - _BUCKET_COUNT_BITS)

    @property
    def count(self) -> int:
        return ((self.rows - 1) >> self.bits) + 1

    def rows_at_once(self, memory: int, threads: int) -> int:
        """The size of a run or a window. Larger ones make longer reads, and miss the cache."""
        fitting = memory // ((2 * threads + 2) * _BYTES_PER_ROW_IN_FLIGHT)
        enough = math.isqrt(self.rows * _EFFICIENT_READ // RECORD_BYTES)
        return max(1, min(fitting, enough) >> self.bits) << self.bits


class PermuteTask(Task[int], frozen=True):
    """Saves each row's destination. Its result is the number of rows."""

    seed: int
    for_dlrm: bool

    @property
    def memory(self) -> int:
        return self.size

    def run(self, context: TaskContext) -> int:
        tally = context.result(TALLY, Tally)
        if (rows := tally.shuffled_rows) > MAX_ROWS:
            raise too_many_rows(rows)
        state = state_after(self.seed, tally.draws)
        if self.for_dlrm:
            order = dlrm_order([day.rows for day in tally.days], state)
        else:
            shuffle(order := np.arange(rows, dtype=np.uint32), state)
        # Inverted through a temporary file, so that one array in memory is enough.
        sources, file = ArraySpill(context.spill()).finish([order]), context.create(DESTINATIONS)
        for span in spans(range(rows), _BLOCK):
            order[sources.read(span)] = np.arange(span.start, span.stop, dtype=np.uint32)
        for span in spans(range(rows), _BLOCK):
            file.write(order[span.start : span.stop])
        context.advance(self.size)
        return rows


class ScatterTask(Task[int], frozen=True):
    """Sorts one part's rows into runs. Its result is the number of rows in a run."""

    part: int
    contiguous: bool
    memory: int

    def run(self, context: TaskContext) -> int:
        tally = context.result(TALLY, Tally)
        parsed = ParsedRows(context.output, tally.part_rows, contiguous=self.contiguous)
        buckets, part = Buckets(tally.shuffled_rows), tally.parts[self.part]
        places = tally.among_shuffled(own := tally.part_ranges[self.part])
        own = own[: len(places)]
        run_rows = buckets.rows_at_once(self.memory, context.threads.count)

        def sort(rows: range) -> tuple[Hashes, Hashes]:
            destinations = np.empty(len(rows), np.uint32)
            offset = (places.start + rows.start - own.start) * destinations.itemsize
            storage.read_into(context.output.path(DESTINATIONS), offset, destinations)
            starts = np.zeros(buckets.count + 1, np.uint32)
            records = np.empty((len(rows), SLOTS + 1), np.uint32)
            numbers, ids = parsed.numbers(rows), parsed.ids(rows)
            _sort_by_bucket(numbers, ids, destinations, buckets.bits, starts, records)
            return starts, records

        file = context.create(runs_file(part.name, run_rows))
        share = Share(context.advance, self.size)

        def store(run: tuple[Hashes, Hashes]) -> int:
            for array in run:
                file.write(array)
            return len(run[1])

        for stored in context.threads.relay(sort, store, spans(own, run_rows)):
            share.advance(stored, len(own))
        return run_rows


class _SortedRun(NamedTuple):
    path: str
    offset: int
    """The byte at which its records start."""
    starts: Hashes
    """The record at which each window starts, and the last one ends."""


class ShuffledDay:
    """A day's rows in their shuffled order, a window at a time."""

    def __init__(self, context: TaskContext, tally: Tally, day: int, memory: int) -> None:
        buckets = Buckets(tally.shuffled_rows)
        self._rows = tally.among_shuffled(tally.day_ranges[day])
        self._window_rows = buckets.rows_at_once(memory, context.threads.count)
        self._aligned = self._rows.start >> buckets.bits << buckets.bits
        self.windows = range(-(-(self._rows.stop - self._aligned) // self._window_rows))
        edges = self._aligned + np.arange(len(self.windows) + 1) * self._window_rows
        self._runs = list(_runs(context, tally, np.minimum(edges >> buckets.bits, buckets.count)))

    def read(self, window: int, dtype: npt.DTypeLike) -> tuple[Int32s, npt.NDArray[Any]]:
        """The numbers and the ids, both by row."""
        records, filled = np.empty((self._window_rows, SLOTS + 1), np.uint32), 0
        reads = []
        for path, offset, starts in self._runs:
            start, stop = starts[window : window + 2].tolist()
            if count := stop - start:
                reads.append((path, offset + start * RECORD_BYTES, records[filled:][:count]))
                filled += count
        storage.each(lambda read: storage.read_into(*read), reads, lambda read: read[0])
        low = self._aligned + window * self._window_rows
        rows = range(max(low, self._rows.start), min(low + self._window_rows, self._rows.stop))
        numbers = np.empty((len(rows), FIRST_ID), np.int32)
        ids = np.empty((len(rows), SPARSE), dtype)
        _place(records[:filled], rows.start, numbers, ids)
        return numbers, ids


def _runs(context: TaskContext, tally: Tally, edges: npt.NDArray[Any]) -> Iterator[_SortedRun]:
    starts = np.empty(Buckets(tally.shuffled_rows).count + 1, np.uint32)
    for part, own in zip(tally.parts, tally.part_ranges, strict=True):
        if places := tally.among_shuffled(own):
            run_rows = context.result(scatter_name(part.name), int)
            path, offset = context.output.path(runs_file(part.name, run_rows)), 0
            for rows in spans(places, run_rows):
                storage.read_into(path, offset, starts)
                yield _SortedRun(path, offset + starts.nbytes, starts[edges])
                offset += starts.nbytes + len(rows) * RECORD_BYTES


@kernel
def _sort_by_bucket(
    numbers: Int32s, ids: Hashes, destinations: Hashes, bits: int, starts: Hashes, records: Hashes
) -> None:
    """Each of `starts` is first its bucket's end, and moves down as the bucket fills."""
    for destination in destinations:
        starts[destination >> bits] += 1
    for bucket in range(1, len(starts)):
        starts[bucket] += starts[bucket - 1]
    for row in range(len(destinations) - 1, -1, -1):
        bucket = destinations[row] >> bits
        starts[bucket] -= 1
        place = starts[bucket]
        for slot in range(FIRST_ID):
            records[place, slot] = numbers[row, slot]
        for column in range(SPARSE):
            records[place, FIRST_ID + column] = ids[column, row]
        records[place, SLOTS] = destinations[row]


@kernel
def _place(records: Hashes, first: int, numbers: Int32s, ids: npt.NDArray[Any]) -> None:
    for record in range(len(records)):
        row = records[record, SLOTS] - first
        if 0 <= row < len(numbers):  # a bucket may reach into the day before or after
            for slot in range(FIRST_ID):
                numbers[row, slot] = records[record, slot]
            for column in range(SPARSE):
                ids[row, column] = records[record, FIRST_ID + column]
