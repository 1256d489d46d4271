"""The first stage: from text or Parquet to integers, with a scratch file for each id column."""

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.corpus.records import Reject
from dprep.formats.corpus.source import Piece, count_lines
from dprep.formats.criteo.columns import SPARSE, ClickFile
from dprep.formats.criteo.reader import read_piece
from dprep.formats.criteo.rows import ClickChunk, ClickRows
from dprep.formats.storage import npy
from dprep.preprocess.criteo.plan import DayPart
from dprep.preprocess.criteo.scratch import by_row, hashes_file, numbers_file, rejects_file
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


class _ParsedBlock(Struct):
    rows: ClickRows
    arrays: list[storage.Bytes]
    """One for each of the task's files."""
    minimum: int
    input_bytes: int


class ParseTask(Task[ParseCounts], frozen=True):
    part: DayPart
    policy: RejectPolicy
    sparse: str | None
    """The day's file of raw ids, if this task writes it instead of a file for each column."""
    max_ind_range: int | None

    @classmethod
    def of(
        cls, part: DayPart, policy: RejectPolicy, sparse: str | None, max_ind_range: int | None
    ) -> "ParseTask":
        ids = [sparse] if sparse else [hashes_file(part.name, column) for column in range(SPARSE)]
        return cls(
            name=part.name,
            outputs=(rejects_file(part.name), numbers_file(part.name), *ids),
            size=part.size,
            part=part,
            policy=policy,
            sparse=sparse,
            max_ind_range=max_ind_range,
        )

    def run(self, context: TaskContext) -> ParseCounts:
        reuse_freed_memory()
        files = [context.create(name) for name in self.outputs[1:]]
        if self.sparse:
            files[-1].draft_start(_sparse_header(0))
        result = ParseCounts()
        for table, piece in self.part.pieces:
            self._add_piece(context, table, piece, files, result)
        if self.sparse:
            files[-1].rewrite_start(_sparse_header(result.rows))
        return result

    def _add_piece(
        self,
        context: TaskContext,
        table: ClickFile,
        piece: Piece,
        files: list[storage.StagedFile],
        result: ParseCounts,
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
            return block.input_bytes

        for consumed in context.threads.relay(self._parse, store, read_piece(table, piece)):
            context.advance(consumed)
        result.lines[piece.input] = result.lines.get(piece.input, 0) + lines
        piece.source.file.require_unchanged()

    def _parse(self, item: tuple[ClickChunk, int]) -> _ParsedBlock:
        chunk, consumed = item
        rows = chunk.parse()
        if self.max_ind_range:
            rows.ids %= self.max_ind_range
        ids = [by_row(rows.ids, np.int64)] if self.sparse else list(rows.ids)
        # No label is below -1, so labels cannot lower the minimum.
        return _ParsedBlock(rows, [rows.numbers, *ids], int(rows.numbers.min(initial=-1)), consumed)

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


def _sparse_header(rows: int) -> bytes:
    """NumPy pads it to the same length for any number of rows."""
    return npy.header(np.int64, (rows, SPARSE))
