"""A batch of documents with all their tensors: what every reader here gives and writer takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from dprep.formats.tokens.store import (
    BLOCK_BYTES,
    Counts,
    Documents,
    Tokens,
    mask_of,
    offsets_of,
    runs_of,
)

DOCUMENT_BYTES = 64
"""What a tensor's row takes in memory besides its values, while it is being sorted."""


class Tally(Struct):
    """What became of a task's input."""

    rejected: int = 0
    cut_short: list[str] = []
    keys_left_out: list[str] = []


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

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*(part.tensors for part in parts), strict=True)
        return cls(list(map(_joined, columns)), np.concatenate([part.places for part in parts]))

    def reordered(self, order: Counts) -> Iterator["Rows"]:
        """A block at a time, so that there is never a second copy of them all."""
        offsets = [(t.offsets(), offsets_of(t.sequence_counts)) for t in self.tensors]
        sizes = np.diff(offsets[0][0])[order] * self.tensors[0].tokens.itemsize + DOCUMENT_BYTES
        for low, high in runs_of(offsets_of(sizes), BLOCK_BYTES):
            chosen = order[low:high]
            tensors = [_taken(t, chosen, *at) for t, at in zip(self.tensors, offsets, strict=True)]
            yield Rows(tensors, self.places[chosen])


def _joined(parts: Sequence[Documents]) -> Documents:
    masked = any(part.loss_mask is not None for part in parts)
    return Documents(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([part.sequence_lengths for part in parts]),
        np.concatenate([part.sequence_counts for part in parts]),
        np.concatenate(list(map(mask_of, parts))) if masked else None,
    )


def _taken(batch: Documents, chosen: Counts, tokens_at: Counts, sequences_at: Counts) -> Documents:
    return Documents(
        _gathered(batch.tokens, tokens_at, chosen),
        _gathered(batch.sequence_lengths, sequences_at, chosen),
        batch.sequence_counts[chosen],
        None if batch.loss_mask is None else _gathered(batch.loss_mask, tokens_at, chosen),
    )


def _gathered(values: Tokens, offsets: Counts, chosen: Counts) -> Tokens:
    view, runs = (
        values.data,
        zip(offsets[chosen].tolist(), offsets[chosen + 1].tolist(), strict=True),
    )
    return np.frombuffer(b"".join([view[start:end] for start, end in runs]), values.dtype)
