"""The second stage: total what parsing found, so that later tasks read one receipt."""

from collections import Counter

import msgspec
import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.criteo.catalog import Day
from dprep.formats.criteo.columns import FIRST_ID, SPARSE
from dprep.formats.criteo.rows import Hashes, Int32s
from dprep.formats.errors import InputError
from dprep.formats.manifest import Output
from dprep.preprocess.criteo.parse import Parsed, rejects_file
from dprep.preprocess.criteo.scratch import Chain, hashes_file, ids_file, numbers_file
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.task import Task, TaskContext

TALLY = "tally"


class PartRows(Struct, frozen=True):
    name: str
    day: int
    rows: int


class Tally(Struct, frozen=True, kw_only=True):
    """Rows are numbered through the whole job, in input order."""

    days: list[Day]
    parts: list[PartRows]
    minimum: int
    padded: int
    rejected: int
    cut_short: list[str]

    @property
    def rows(self) -> int:
        return sum(day.rows for day in self.days)

    @property
    def shuffled_rows(self) -> int:
        return sum(day.rows for day in self.days if day.shuffled)

    def first_row(self, day: int, *, among_shuffled: bool = False) -> int:
        return sum(each.rows for each in self.days[:day] if each.shuffled or not among_shuffled)

    def hashes(self, output: Output, column: int) -> Chain:
        paths = [output.path(hashes_file(part.name, column)) for part in self.parts]
        return Chain(paths, [part.rows for part in self.parts])


class ParsedRows:
    """The job's rows in input order, with their final ids and their integers as they were."""

    def __init__(self, output: Output, tally: Tally, *, contiguous: bool) -> None:
        paths = [output.path(numbers_file(part.name)) for part in tally.parts]
        self._folder = output.folder
        self._numbers = Chain(paths, [part.rows for part in tally.parts])
        self._columns = [
            Chain([output.path(ids_file(column))], [tally.rows])
            if contiguous
            else tally.hashes(output, column)
            for column in range(SPARSE)
        ]

    def numbers(self, rows: range) -> Int32s:
        self._numbers.read_into(rows.start, numbers := np.empty((len(rows), FIRST_ID), np.int32))
        return numbers

    def ids(self, rows: range) -> Hashes:
        """By column."""
        ids = np.empty((SPARSE, len(rows)), np.uint32)
        storage.each(
            lambda column: self._columns[column].read_into(rows.start, ids[column]),
            range(SPARSE),
            lambda column: self._folder,
        )
        return ids


class TallyTask(Task[Tally], frozen=True):
    days: list[Day]
    """With their rows yet to be counted."""
    parts: dict[str, int]
    """The day of each."""
    inputs: list[tuple[str, str]]
    """Each file's path, and whether it has lines or rows."""

    def run(self, context: TaskContext) -> Tally:
        results = {name: context.result(name, Parsed) for name in self.parts}
        parts = [PartRows(name, day, results[name].rows) for name, day in self.parts.items()]
        days = [
            msgspec.structs.replace(day, rows=sum(p.rows for p in parts if p.day == number))
            for number, day in enumerate(self.days)
        ]
        self._save_rejects(context, results, days)
        if empty := [day.name for day in days if not day.rows]:
            raise InputError(f"{empty[0]} holds no rows", "Leave it out.")
        return Tally(
            days=days,
            parts=parts,
            minimum=min(result.minimum for result in results.values()),
            padded=sum(result.padded for result in results.values()),
            rejected=sum(result.rejected for result in results.values()),
            cut_short=[self.inputs[n][0] for result in results.values() for n in result.cut_short],
        )

    def _save_rejects(
        self, context: TaskContext, results: dict[str, Parsed], days: list[Day]
    ) -> None:
        paths, lines_before = [path for path, _ in self.inputs], Counter[int]()
        for name, result in results.items():
            if result.rejected:
                pending, day = context.output.path(rejects_file(name)), days[self.parts[name]]
                for number, reject in rejects.read_pending(pending, paths, lines_before):
                    if not day.rows:
                        cure = "Mend the file, or leave it out."
                        raise reject.nothing_left(
                            f"row of {day.name}", self.inputs[number][1], cure
                        )
                    rejects.save(context, rejects.FILE_NAME, reject)
            lines_before.update(result.lines)
