"""Rows from records: one thread reads in order, and a pool parses, transforms and encodes."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import ClassVar, Protocol

import numpy as np
from msgspec import Struct

from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records, Reject
from dprep.formats.corpus.source import Piece, count_lines
from dprep.formats.tokens.origins import LINE_BITS
from dprep.preprocess.runner.rejects import PendingReject, RejectPolicy, save
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.runner.threads import reuse_freed_memory
from dprep.preprocess.shards.id_encoder import IdEncoder
from dprep.preprocess.shards.rows import EncodedBlock, PieceResult, Rows, ShardResult, total
from dprep.preprocess.shards.sentences import SplitSentences
from dprep.preprocess.shards.shaping import ShapeRecords
from dprep.preprocess.shards.text_encoder import EncodeOptions, TextEncoder

_LEAST_BLOCK = CHUNK_BYTES * 7 // 4
_MAX_CHUNKS_PER_BLOCK = 256

Steps = tuple[SplitSentences | ShapeRecords, ...]
"""Each is a `RecordStep`."""


class RecordStep(Protocol):
    """A frozen, tagged `Struct`, so that it travels with its task. Add it to `Steps`."""

    def options(self) -> dict[str, object]:
        """All that decides what it gives, by flag. It becomes part of the job's fingerprint."""

    def apply(self, records: Records) -> Records:
        """On any thread. A record that is neither kept nor rejected counts as filtered."""


@dataclass
class Block:
    """About a thread's worth of chunks."""

    chunks: list[Chunk] = field(default_factory=list)
    pieces: list[int] = field(default_factory=list)
    """The number of each chunk's piece."""
    size: int = 0
    consumed: int = 0
    read: int = 0
    filtered: int = 0


def shard_name(number: int, total: int) -> str:
    return f"shard-{number:0{max(5, len(str(total - 1)))}d}"


class RecordFeed(Struct, frozen=True, tag=True):
    reading: ReadOptions
    steps: Steps
    encoding: EncodeOptions | IdEncoder
    policy: RejectPolicy
    pieces: list[Piece] = []
    rejects_file: str = ""
    position: tuple[int, int] | None = None
    """Its shard's number, and the number of shards. None if its pieces are whole files."""
    uses_threads: ClassVar = True

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def encoder(self) -> TextEncoder | IdEncoder:
        return self.encoding if isinstance(self.encoding, IdEncoder) else encoder_for(self.encoding)

    def encode(self, block: Block) -> tuple[Block, EncodedBlock]:
        chunks = [chunk.parse() for chunk in block.chunks]
        block.chunks, block.read = [], sum(map(len, chunks))
        for step in self.steps:
            chunks = list(map(step.apply, chunks))
        block.filtered = block.read - sum(len(each) - len(each.filtered) for each in chunks)
        return block, self.encoder().encode(chunks)

    def rows(self, context: TaskContext, result: ShardResult) -> Iterator[Rows]:
        reuse_freed_memory()
        if isinstance(encoder := self.encoder(), TextEncoder):
            result.engine, result.engine_note = encoder.engine.name, encoder.engine.note
        result.pieces = [PieceResult.unread(piece) for piece in self.pieces]
        for block, encoded in context.threads.map(self.encode, self.blocks(), lambda b: b.size):
            if encoded.chunks:
                yield self._counted(block, encoded, context, result)
            context.advance(block.consumed)
        for piece in self.pieces:
            piece.source.file.require_unchanged()

    def blocks(self) -> Iterator[Block]:
        """Small files are gathered, so that they keep the threads as busy as a large one."""
        block = Block()
        for number, piece in enumerate(self.pieces):
            reader, reported = PieceReader(piece, self.reading), 0
            for chunk in reader:
                block.chunks.append(chunk)
                block.pieces.append(number)
                block.size += chunk.size
                if block.size >= _LEAST_BLOCK or len(block.chunks) >= _MAX_CHUNKS_PER_BLOCK:
                    block.consumed += reader.consumed - reported
                    yield block
                    block, reported = Block(), reader.consumed
            block.consumed += piece.size - reported
        yield block

    def _counted(
        self, block: Block, encoded: EncodedBlock, context: TaskContext, result: ShardResult
    ) -> Rows:
        """Add a block to the result, and save its rejects."""
        places = []
        for number, chunk in zip(block.pieces, encoded.chunks, strict=True):
            piece, done = self.pieces[number], result.pieces[number]
            for reject in chunk.rejects:
                self._reject(piece, done.lines + reject.line, reject, context, result)
            # The lines before a piece are known only at the end, and then go in the manifest.
            first = done.lines + (0 if self.position else piece.input << LINE_BITS)
            places.append(first + np.array(chunk.lines, np.int64))
            done.lines += chunk.span
            done.documents += len(chunk.lines)
        result.read += block.read
        result.filtered += block.filtered
        result.empty += encoded.empty
        result.special_tokens = total([result.special_tokens, encoded.special_tokens])
        result.left_out = total([result.left_out, encoded.left_out])
        result.doubled = total([result.doubled, encoded.doubled])
        if (mask := encoded.tensors[0].loss_mask) is not None:
            result.trained_tokens += int(np.count_nonzero(mask))
        context.records_kept = result.read - result.rejected
        return Rows(encoded.tensors, np.concatenate(places))

    def _reject(
        self, piece: Piece, line: int, reject: Reject, context: TaskContext, result: ShardResult
    ) -> None:
        result.rejected += 1
        place = partial(self.place, piece, line, context)
        self.policy.admit(context, result.rejected, place, reject)
        result.cut_short += [piece.input] * reject.ends_file
        pending = PendingReject(piece.input, line, reject.reason, reject.record)
        save(context, self.rejects_file, pending)

    def place(self, piece: Piece, line: int, context: TaskContext) -> str:
        """For a message. Earlier shards' receipts know most lines, and the rest are counted."""
        path, start = piece.source.file.path, 0 if piece.row_groups else piece.start
        own, shards = self.position or (0, 0)
        for number in reversed(range(own if start else 0)):
            earlier = context.find_result(shard_name(number, shards), ShardResult)
            if earlier and (last := earlier.pieces[-1]).input == piece.input:
                line += last.lines + count_lines(path, last.end, start)
                start = last.start
            if not start:
                break
        line += piece.rows_before + count_lines(path, 0, start)
        return f"{path}, {piece.source.numbering} {line}"


def _load(options: EncodeOptions) -> TextEncoder:
    if not options.chat:
        return TextEncoder(options)
    from dprep.preprocess.shards.chat_encoder import ChatEncoder  # Jinja is slow to import

    return ChatEncoder(options)


@lru_cache(maxsize=1)
def loading_encoder(options: EncodeOptions) -> Future[TextEncoder]:
    """One for all the tasks of a process. It is slow to load, so that happens on a thread."""
    loader = ThreadPoolExecutor(1)
    encoder = loader.submit(_load, options)
    loader.shutdown(wait=False)
    return encoder


def encoder_for(options: EncodeOptions) -> TextEncoder:
    try:
        return loading_encoder(options).result()
    except Exception:
        loading_encoder.cache_clear()
        raise
