"""The task that turns pieces of input into one shard: read in order, encode in parallel."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec import Struct

from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Reject
from dprep.formats.corpus.source import Numbering, Piece
from dprep.formats.text import count_lines
from dprep.formats.tokens.origins import OriginsWriter
from dprep.formats.tokens.store import TokenWriter
from dprep.preprocess.rejects import PendingReject, RejectPolicy, save
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task
from dprep.preprocess.runner.threads import reuse_freed_memory
from dprep.preprocess.tokenizing.encoder import Batch, EncodeOptions, encoder_for

_LEAST_BLOCK = CHUNK_BYTES * 7 // 4
_MAX_CHUNKS_PER_BLOCK = 256


class PieceResult(Struct):
    input: int
    start: int
    end: int
    rows_before: int | None
    """Known in advance for Parquet, and for text only once the earlier pieces are read."""
    numbering: Numbering
    lines: int = 0
    documents: int = 0

    @classmethod
    def unread(cls, piece: Piece) -> "PieceResult":
        rows_before = piece.rows_before if piece.row_groups else None
        return cls(piece.input, piece.start, piece.end, rows_before, piece.source.numbering)


class ShardResult(Struct, kw_only=True):
    pieces: list[PieceResult]
    engine: str
    engine_note: str
    written: bool = False
    """False if there were no documents, since Megatron cannot open an empty shard."""
    read: int = 0
    empty: int = 0
    rejected: int = 0
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    special_tokens: dict[str, int] = {}
    cut_short: list[int] = []
    trained_tokens: int = 0
    left_out: dict[str, int] = {}
    doubled: dict[str, int] = {}


class ShardFiles(Struct, frozen=True):
    prefix: str
    origins: str
    rejects: str


@dataclass
class _Block:
    """About a thread's worth of chunks."""

    chunks: list[Chunk] = field(default_factory=list)
    pieces: list[int] = field(default_factory=list)
    """The number of each chunk's piece."""
    size: int = 0
    consumed: int = 0


def shard_name(number: int, total: int) -> str:
    return f"shard-{number:0{max(5, len(str(total - 1)))}d}"


class ShardTask(Task[ShardResult], frozen=True):
    number: int
    total: int
    pieces: list[Piece]
    files: ShardFiles
    reading: ReadOptions
    encoding: EncodeOptions
    policy: RejectPolicy

    def run(self, context: TaskContext) -> ShardResult:
        reuse_freed_memory()
        encoder = encoder_for(self.encoding)

        def encode(block: _Block) -> tuple[list[int], Batch, int]:
            return block.pieces, encoder.encode([c.parse() for c in block.chunks]), block.consumed

        result = ShardResult(
            pieces=[PieceResult.unread(piece) for piece in self.pieces],
            engine=encoder.engine.name,
            engine_note=encoder.engine.note,
        )
        sink = _Sink(self, context, result)
        for pieces, batch, consumed in context.threads.map(
            encode, self._blocks(), lambda b: b.size
        ):
            sink.add(pieces, batch)
            context.advance(consumed)
        for piece_read in self.pieces:
            piece_read.source.file.require_unchanged()
        sink.finish()
        return result

    def _blocks(self) -> Iterator[_Block]:
        """Small files are gathered, so that they keep the threads as busy as a large one."""
        block = _Block()
        for number, piece in enumerate(self.pieces):
            reader, reported = PieceReader(piece, self.reading), 0
            for chunk in reader:
                block.chunks.append(chunk)
                block.pieces.append(number)
                block.size += chunk.size
                if block.size >= _LEAST_BLOCK or len(block.chunks) >= _MAX_CHUNKS_PER_BLOCK:
                    block.consumed += reader.consumed - reported
                    yield block
                    block, reported = _Block(), reader.consumed
            block.consumed += piece.size - reported
        yield block

    def place(self, piece: Piece, line: int, context: TaskContext) -> str:
        line += self._lines_before(piece, context)
        return f"{piece.source.file.path}, {piece.source.numbering} {line}"

    def _lines_before(self, piece: Piece, context: TaskContext) -> int:
        """Earlier shards' receipts know most of it, and the rest is counted."""
        if piece.row_groups:
            return piece.rows_before
        lines, position = 0, piece.start
        for number in reversed(range(self.number if position else 0)):
            earlier = context.find_result(shard_name(number, self.total), ShardResult)
            if earlier and (last := earlier.pieces[-1]).input == piece.input:
                lines += last.lines + count_lines(piece.source.file.path, last.end, position)
                position = last.start
            if not position:
                break
        return lines + count_lines(piece.source.file.path, 0, position)


class _Sink:
    """Takes batches in order, writes them, and keeps the shard's accounts."""

    def __init__(self, task: ShardTask, context: TaskContext, result: ShardResult) -> None:
        self._task = task
        self._context = context
        self._result = result
        self._special_tokens: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._doubled: Counter[str] = Counter()
        self._writers: tuple[TokenWriter, OriginsWriter] | None = None

    def add(self, pieces: list[int], batch: Batch) -> None:
        result, lines = self._result, []
        for piece, account in zip(pieces, batch.accounts, strict=True):
            position = result.pieces[piece]
            for reject in account.rejects:
                self._reject(self._task.pieces[piece], position.lines + reject.line, reject)
            lines.append(position.lines + np.array(account.document_lines, np.int64))
            position.lines += account.span
            position.documents += len(account.document_lines)
            result.read += account.read
            result.empty += account.empty
            self._context.records_kept += account.read - len(account.rejects)
        if len(batch.documents):
            tokens, origins = self._writers or self._open()
            tokens.append(batch.documents)
            origins.append(np.concatenate(lines))
        self._special_tokens.update(batch.special_tokens)
        self._left_out.update(batch.left_out)
        self._doubled.update(batch.doubled)
        if (mask := batch.documents.loss_mask) is not None:
            result.trained_tokens += int(np.count_nonzero(mask))

    def finish(self) -> None:
        result = self._result
        result.special_tokens = dict(sorted(self._special_tokens.items()))
        result.left_out = dict(sorted(self._left_out.items()))
        result.doubled = dict(sorted(self._doubled.items()))
        if self._writers:
            tokens, origins = self._writers
            tokens.finish()
            origins.finish()
            result.written = True
            result.documents, result.sequences = tokens.documents, tokens.sequences
            result.tokens = tokens.tokens

    def _open(self) -> tuple[TokenWriter, OriginsWriter]:
        files, context = self._task.files, self._context
        self._writers = (
            self._task.encoding.layout.writer(context, files.prefix),
            OriginsWriter(context.create(files.origins)),
        )
        return self._writers

    def _reject(self, piece: Piece, line: int, reject: Reject) -> None:
        task, result = self._task, self._result
        result.rejected += 1
        place = partial(task.place, piece, line, self._context)
        task.policy.admit(self._context, result.rejected, place, reject)
        if reject.ends_file:
            result.cut_short.append(piece.input)
        pending = PendingReject(piece.input, line, reject.reason, reject.record)
        save(self._context, task.files.rejects, pending)
