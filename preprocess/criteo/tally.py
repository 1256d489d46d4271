"""The second stage: total what parsing found, so that later tasks read one receipt."""

from collections import Counter
from itertools import accumulate, pairwise
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats.criteo.catalog import Day
from dprep.formats.errors import DamagedError, InputError
from dprep.preprocess.criteo.days import cut_days
from dprep.preprocess.criteo.parse import ParseCounts
from dprep.preprocess.criteo.scratch import rejects_file
from dprep.preprocess.criteo.settings import CriteoSettings
from dprep.preprocess.criteo.sub_sample import SAMPLED, sub_sample
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.task import Task, TaskContext

TALLY = "tally"


class PartRows(Struct, frozen=True):
    name: str
    rows: int


Counted = TypeVar("Counted", Day, PartRows)


class Tally(Struct, frozen=True, kw_only=True):
    """Rows are numbered through the whole job, in input order."""

    days: list[Day]
    """The output's. A part may lie in several."""
    parts: list[PartRows]
    minimum: int
    padded: int
    rejected: int
    cut_short: list[str]
    clamped: int = 0
    draws: int = 0
    """How many rows there were before `--sub-sample`, if it was used."""

    @property
    def part_rows(self) -> dict[str, int]:
        """By the name of their scratch files."""
        rows = {part.name: part.rows for part in self.parts}
        return {SAMPLED: sum(rows.values())} if self.draws else rows

    @property
    def shuffled_rows(self) -> int:
        return sum(day.rows for day in self.days if day.shuffled)

    @property
    def day_ranges(self) -> list[range]:
        return _ranges(self.days)

    @property
    def part_ranges(self) -> list[range]:
        return _ranges(self.parts)

    def among_shuffled(self, rows: range) -> range:
        """The numbers of those that are shuffled, which come first in a part or a day."""
        days = [own for day, own in zip(self.days, self.day_ranges, strict=True) if day.shuffled]
        start, stop = (
            sum(len(range(day.start, min(day.stop, edge))) for day in days)
            for edge in (rows.start, rows.stop)
        )
        return range(start, stop)


def _ranges(counted: list[Counted]) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *accumulate(each.rows for each in counted)])]


class TallyTask(Task[Tally], frozen=True):
    days: list[Day]
    """The input's. Their `rows` are estimates, which this task replaces with counts."""
    parts: dict[str, int]
    """The number of each part's day, by the part's name."""
    inputs: list[tuple[str, str]]
    """Each file's path, and the word for its records: "line" or "row"."""
    settings: CriteoSettings

    def run(self, context: TaskContext) -> Tally:
        results = {name: context.result(name, ParseCounts) for name in self.parts}
        parts = [PartRows(name, result.rows) for name, result in results.items()]
        days = [
            replace(day, rows=sum(p.rows for p in parts if self.parts[p.name] == number))
            for number, day in enumerate(self.days)
        ]
        self._save_rejects(context, results, days)
        if empty := [day.name for day in days if not day.rows]:
            raise InputError(f"{empty[0]} holds no rows", "Leave it out.")
        tally = Tally(
            days=cut_days(days, self.settings),
            parts=parts,
            minimum=min(result.minimum for result in results.values()),
            padded=sum(result.padded for result in results.values()),
            clamped=sum(result.clamped for result in results.values()),
            rejected=sum(result.rejected for result in results.values()),
            cut_short=[self.inputs[n][0] for result in results.values() for n in result.cut_short],
        )
        scales = {result.scaled_by for result in results.values()}
        if scales - {None, self.settings.dense_minimum(tally.minimum)}:
            raise DamagedError(
                "the lowest integer is not the one that the survey found",
                "Check that the inputs are not changing, and pass --overwrite.",
            )
        if self.settings.sub_sample:
            tally = self._sub_sample(context, tally, days)
        if empty := [day.name for day in tally.days if not day.rows]:
            raise InputError(
                f"there are too few rows: {empty[0]} would get none of the "
                f"{sum(day.rows for day in tally.days):,}",
                "Convert more rows, or change the flags that cut or sample them.",
            )
        return tally

    def _sub_sample(self, context: TaskContext, tally: Tally, read: list[Day]) -> Tally:
        settings = self.settings
        edges = {rows.stop for rows in (*tally.day_ranges, *tally.part_ranges)}
        before, minimum = sub_sample(
            context, tally.part_rows, edges, settings.sub_sample, settings.seed
        )

        def kept(counted: list[Counted]) -> list[Counted]:
            pairs = zip(counted, _ranges(counted), strict=True)
            return [replace(each, rows=before[own.stop] - before[own.start]) for each, own in pairs]

        # dlrm cuts Kaggle's days before it samples. A split's shares are of what is kept.
        days = cut_days(kept(read), settings) if settings.split else kept(tally.days)
        return replace(tally, days=days, parts=kept(tally.parts), minimum=minimum, draws=max(edges))

    def _save_rejects(
        self, context: TaskContext, results: dict[str, ParseCounts], days: list[Day]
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
