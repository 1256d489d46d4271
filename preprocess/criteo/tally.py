"""The second stage: total what parsing found, so that later tasks read one receipt."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats.criteo.catalog import Day
from dprep.formats.errors import InputError
from dprep.preprocess.criteo.parse import ParseCounts
from dprep.preprocess.criteo.scratch import rejects_file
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
    def part_rows(self) -> dict[str, int]:
        return {part.name: part.rows for part in self.parts}

    @property
    def shuffled_rows(self) -> int:
        return sum(day.rows for day in self.days if day.shuffled)

    def first_row(self, day: int, *, among_shuffled: bool = False) -> int:
        return sum(each.rows for each in self.days[:day] if each.shuffled or not among_shuffled)


class TallyTask(Task[Tally], frozen=True):
    days: list[Day]
    """Their `rows` are estimates, which this task replaces with counts."""
    parts: dict[str, int]
    """The number of each part's day, by the part's name."""
    inputs: list[tuple[str, str]]
    """Each file's path, and the word for its records: "line" or "row"."""

    def run(self, context: TaskContext) -> Tally:
        results = {name: context.result(name, ParseCounts) for name in self.parts}
        parts = [PartRows(name, day, results[name].rows) for name, day in self.parts.items()]
        days = [
            replace(day, rows=sum(p.rows for p in parts if p.day == number))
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
