"""A token store is a sequence of documents. Only a format's own module knows its bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.random_access import RandomAccess, Values

Tokens: TypeAlias = npt.NDArray[Any]
Counts: TypeAlias = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Documents:
    """A batch. A document is usually one sequence, but may be several sentences, or none."""

    tokens: Tokens
    sequence_lengths: Counts
    sequence_counts: Counts
    """How many sequences each document has."""

    def __len__(self) -> int:
        return len(self.sequence_counts)

    def select(self, keep: npt.NDArray[np.bool_]) -> "Documents":
        sequences = np.repeat(keep, self.sequence_counts)
        return Documents(
            self.tokens[np.repeat(sequences, self.sequence_lengths)],
            self.sequence_lengths[sequences],
            self.sequence_counts[keep],
        )


class FileMaker(Protocol):
    """Where a writer gets its files. They are published in the order they were created."""

    def create(self, name: str) -> storage.StagedFile: ...

    def spill(self) -> storage.Spill: ...


class TokenWriter(Protocol):
    documents: int
    sequences: int
    tokens: int

    def append(self, batch: Documents) -> None: ...

    def finish(self) -> None: ...


class Lookup(NamedTuple):
    """Random access to a store's units: its documents, or else its sequences."""

    tokens: Values
    dtype: np.dtype[Any]
    extent: Callable[[int], tuple[int, int]]
    """Where in `tokens` a unit starts and ends."""
    document_of: Callable[[int], tuple[int, int]]
    """The document that holds a unit, and where in `tokens` that starts."""


class TokenStore(Protocol):
    """Opening one checks all that can be checked in constant time."""

    kind: str
    data_path: str
    dtype: np.dtype[Any]
    documents: int
    sequences: int
    tokens: int

    def document(self, number: int) -> Tokens: ...

    def tokens_before(self, document: int) -> int: ...

    def document_lengths(self, first: int = 0, last: int | None = None) -> Iterator[Counts]: ...

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup: ...

    def batches(self) -> Iterator[Documents]: ...

    def token_blocks(self) -> Iterator[Tokens]:
        """All tokens in order, without trusting the index."""

    def check_index(self) -> Iterator[str]:
        """A message for each rule that the index breaks."""


def offsets_of(lengths: npt.NDArray[Any]) -> Counts:
    """Where each length starts, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
