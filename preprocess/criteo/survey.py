"""A quick pass over plain text, after which one more writes raw days' arrays as they will stay.

An array's header holds its rows, and its checksum starts with that header. The dense scale
depends on the whole job's lowest integer. Both are far quicker to find than the rows are to parse.
"""

from functools import partial

from msgspec import Struct

from dprep.formats.base.units import MIB
from dprep.formats.corpus.reader import cut
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.source import Piece
from dprep.formats.criteo.columns import ClickFile
from dprep.formats.criteo.reader import survey_piece
from dprep.preprocess.criteo.plan import DayPart
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.runner.threads import reuse_freed_memory

_THREAD_BYTES = 32 * MIB


class Survey(Struct):
    rows: int = 0
    """Too many if there are blank lines or bad rows."""
    minimum: int = -1
    """Exactly the lower of -1 and the lowest integer."""


def task_name(part: str) -> str:
    return f"survey-{part}"


class SurveyTask(Task[Survey], frozen=True):
    part: DayPart

    def run(self, context: TaskContext) -> Survey:
        def look(table: ClickFile, piece: Piece) -> tuple[int, int, int]:
            return *survey_piece(table, piece), piece.size

        reuse_freed_memory()
        survey = Survey()
        for table, whole in self.part.pieces:
            pieces = cut(whole, ReadOptions(), _THREAD_BYTES, _THREAD_BYTES)
            for rows, minimum, size in context.threads.map(partial(look, table), pieces):
                survey = Survey(survey.rows + rows, min(survey.minimum, minimum))
                context.advance(size)
        return survey
