"""What flows through the pipeline: encoded blocks, rows of documents, and a shard's counts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dprep.formats.corpus.records import Reject
from dprep.formats.corpus.source import Numbering, Piece
from dprep.formats.errors import InputError
from dprep.formats.tokens.store import Counts, Documents, Tokens

DOCUMENT_BYTES = 64
"""What a tensor's row takes in memory besides its values, while it is being sorted."""


class EncodedChunk(NamedTuple):
    """Lines count from 1 at the start of the chunk."""

    lines: list[int]
    """Of each document."""
    span: int
    rejects: list[Reject]


class EncodedBlock(NamedTuple):
    """What an encoder makes of some chunks of records."""

    tensors: list[Documents]
    chunks: list[EncodedChunk]
    empty: int = 0
    special_tokens: Mapping[str, int] = {}
    left_out: Mapping[str, int] = {}
    """For each thing that the output has no place for, how many records held it."""
    doubled: Mapping[str, int] = {}
    """How many texts already had the BOS, or the EOS, that was added."""


class IdRange(Struct, frozen=True):
    lowest: int
    highest: int
    why: str
    cure: str

    def first_outside(self, ids: Tokens) -> int | None:
        if not len(ids):
            return None
        limits = np.iinfo(ids.dtype)
        if (limits.min >= self.lowest or ids.min() >= self.lowest) and (
            limits.max <= self.highest or ids.max() <= self.highest
        ):
            return None
        wide = ids.astype(np.int64)
        return int(np.argmax((wide < self.lowest) | (wide > self.highest)))

    def problem(self, token_id: int) -> str:
        return f"the id {token_id:,} does not fit: {self.why}"

    def require(self, batch: Documents, place: str, first: int) -> None:
        """A message names a document by `place` and its number, which counts from `first`."""
        if (at := self.first_outside(batch.tokens)) is not None:
            number = first + np.searchsorted(batch.offsets(), at, "right") - 1
            problem = self.problem(int(batch.tokens[at]))
            raise InputError(f"{place} {number:,}: {problem}", self.cure)


@dataclass(frozen=True)
class Rows:
    tensors: Sequence[Documents]
    """The first is the tokens."""
    places: Counts
    """Where each document came from, as `Provenance.places` gives it."""

    def __len__(self) -> int:
        return len(self.places)

    @property
    def size(self) -> int:
        return sum(
            t.tokens.size * (t.tokens.itemsize + (t.loss_mask is not None))
            + DOCUMENT_BYTES * len(t.sequence_lengths)
            for t in self.tensors
        ) + DOCUMENT_BYTES * len(self)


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


class SortedRuns(Struct):
    stem: str
    ends: list[int] = []
    """In documents."""
    size: int = 0


class ShardResult(Struct, kw_only=True):
    # Filled in by the feed.
    pieces: list[PieceResult]
    engine: str = ""
    engine_note: str = ""
    versions: dict[str, str] = {}
    read: int = 0
    empty: int = 0
    rejected: int = 0
    filtered: int = 0
    cut_short: list[int] = []
    trained_tokens: int = 0
    special_tokens: dict[str, int] = {}
    left_out: dict[str, int] = {}
    doubled: dict[str, int] = {}
    runs: SortedRuns | None = None
    # Filled in by the target.
    written: bool = False
    """False if there were no documents, since trainers cannot open an empty shard."""
    documents: int = 0
    sequences: int = 0
    tokens: int = 0


def total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """By name, in order."""
    return dict(sorted(sum(map(Counter, counts), Counter[str]()).items()))
