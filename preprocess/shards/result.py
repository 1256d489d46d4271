"""What a task that reads or writes a shard leaves in its receipt."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from dprep.formats.corpus.source import Numbering, Piece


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
