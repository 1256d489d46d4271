"""From text or Parquet to integers, with a scratch file for each id column.

Raw ids that stay in order need no later stage, so they go straight to their day's file. After a
survey, so do the labels and the dense values.
"""

from functools import partial

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.corpus.records import Reject
from dprep.formats.corpus.source import Piece, count_lines
from dprep.formats.criteo.catalog import DayFiles
from dprep.formats.criteo.columns import DENSE, LABEL, SPARSE, ClickFile
from dprep.formats.criteo.reader import read_piece
from dprep.formats.criteo.rows import ClickChunk, ClickRows
from dprep.formats.storage import npy
from dprep.preprocess.criteo import survey
from dprep.preprocess.criteo.dense import scale
from dprep.preprocess.criteo.plan import DayPart
from dprep.preprocess.criteo.scratch import by_row, hashes_file, numbers_file, rejects_file
from dprep.preprocess.criteo.settings import CriteoSettings
from dprep.preprocess.runner.rejects import PendingReject, RejectPolicy, save
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.runner.threads import reuse_freed_memory


class ParseCounts(Struct):
    rows: int = 0
    minimum: int = -1
    """The lower of -1 and the lowest integer."""
    padded: int = 0
    rejected: int = 0
    lines: dict[int, int] = {}
    """How many lines were read, by the input's number."""
    cut_short: list[int] = []
    clamped: int = 0
    scaled_by: int | None = None
    """The m of the dense values, if the task wrote them."""


class _ParsedBlock(Struct):
    rows: ClickRows
    arrays: list[storage.Bytes]
    """One for each of the task's files."""
    minimum: int
    clamped: int
    input_bytes: int


def parse_outputs(part: str, direct: DayFiles | None, *, surveyed: bool) -> tuple[str, ...]:
    """The rejects, then a file for each of a parsed block's arrays."""
    files = [numbers_file(part), *(hashes_file(part, column) for column in range(SPARSE))]
    if direct:
        files = [*([direct.dense, direct.labels] if surveyed else files[:1]), direct.sparse]
    return rejects_file(part), *files


class ParseTask(Task[ParseCounts], frozen=True):
    part: DayPart
    policy: RejectPolicy
    settings: CriteoSettings
    direct: DayFiles | None
    """The day, if this task writes its raw ids instead of a file for each column."""
    surveyed: list[str]
    """All the job's parts, if there was a survey. Then this task writes all of the day's files."""

    def run(self, context: TaskContext) -> ParseCounts:
        reuse_freed_memory()
        files = [context.create(name) for name in self.outputs[1:]]
        arrays: list[tuple[storage.StagedFile, npt.DTypeLike, int]] = []
        if self.surveyed:
            arrays += (files[0], np.float32, DENSE), (files[1], np.int32, 1)
        if self.direct:
            arrays.append((files[-1], np.int64, SPARSE))
        expected, minimum = self._expectations(context)
        for file, dtype, width in arrays:
            start = file.draft_start if expected is None else file.write
            start(npy.header(dtype, (expected or 0, width)))
        result = ParseCounts(scaled_by=minimum if self.surveyed else None)
        for table, piece in self.part.pieces:
            self._add_piece(context, table, piece, files, result, minimum)
        # NumPy pads a header to the same length for any number of rows.
        for file, dtype, width in arrays if result.rows != expected else ():
            file.rewrite_start(npy.header(dtype, (result.rows, width)))
        return result

    def _expectations(self, context: TaskContext) -> tuple[int | None, int]:
        """The likely number of rows, if it is known, and the minimum that a survey found.

        A trial of the first rows has no survey.
        """
        own = context.find_result(survey.task_name(self.part.name), survey.Survey)
        if self.surveyed and own is not None:
            found = (context.result(survey.task_name(p), survey.Survey) for p in self.surveyed)
            return own.rows, self.settings.dense_minimum(min(each.minimum for each in found))
        counted = all(table.source.format == "parquet" for table, _ in self.part.pieces)
        return self.part.estimated_rows if counted else None, -1

    def _add_piece(
        self,
        context: TaskContext,
        table: ClickFile,
        piece: Piece,
        files: list[storage.StagedFile],
        result: ParseCounts,
        minimum: int,
    ) -> None:
        lines = 0

        def store(block: _ParsedBlock) -> int:
            nonlocal lines
            for reject in block.rows.rejects:
                self._reject(context, result, piece, reject._replace(line=lines + reject.line))
            for file, array in zip(files, block.arrays, strict=True):
                file.write(array)
            lines += block.rows.span
            result.rows += len(block.rows)
            context.records_kept += len(block.rows)
            result.padded += block.rows.padded
            result.minimum = min(result.minimum, block.minimum)
            result.clamped += block.clamped
            return block.input_bytes

        parse = partial(self._parse, minimum)
        for consumed in context.threads.relay(parse, store, read_piece(table, piece)):
            context.advance(consumed)
        result.lines[piece.input] = result.lines.get(piece.input, 0) + lines
        piece.source.file.require_unchanged()

    def _parse(self, minimum: int, item: tuple[ClickChunk, int]) -> _ParsedBlock:
        chunk, consumed = item
        rows, clamped = chunk.parse(), 0
        if self.settings.max_ind_range:
            rows.ids %= self.settings.max_ind_range
        arrays: list[storage.Bytes] = [rows.numbers]
        if self.surveyed:
            dense, clamped = scale(rows.numbers, self.settings.dense, minimum)
            arrays = [dense, rows.numbers[:, LABEL].copy()]
        arrays += [by_row(rows.ids, np.int64)] if self.direct else list(rows.ids)
        # No label is below -1, so labels cannot lower the minimum.
        return _ParsedBlock(rows, arrays, int(rows.numbers.min(initial=-1)), clamped, consumed)

    def _reject(
        self, context: TaskContext, result: ParseCounts, piece: Piece, reject: Reject
    ) -> None:
        def place() -> str:
            path = piece.source.file.path
            before = piece.rows_before if piece.row_groups else count_lines(path, 0, piece.start)
            return f"{path}, {piece.source.numbering} {before + reject.line}"

        result.rejected += 1
        self.policy.admit(context, result.rejected, place, reject, "row")
        if reject.ends_file:
            result.cut_short.append(piece.input)
        line = result.lines.get(piece.input, 0) + reject.line
        pending = PendingReject(piece.input, line, reject.reason, reject.record)
        save(context, rejects_file(self.name), pending)
