"""A token store is a sequence of documents. Only a format's own module knows its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.random_access import RandomAccess, Values
from dprep.formats.units import MIB

Tokens: TypeAlias = npt.NDArray[Any]
Counts: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]

MASK_SUFFIX = ".loss"
ENTRIES = 1 << 18
"""How much of an index is read at a time."""
BLOCK_BYTES = 4 * MIB
COPY_AGAIN = "Copy its files again, or tokenize it again."


@dataclass(frozen=True)
class Documents:
    """A batch. A document is usually one sequence, but may be several sentences, or none."""

    tokens: Tokens
    sequence_lengths: Counts
    sequence_counts: Counts
    """How many sequences each document has."""
    loss_mask: Mask | None = None
    """For each token, whether it is trained on as a label."""

    @classmethod
    def whole(cls, tokens: Tokens, lengths: Counts, loss_mask: Mask | None = None) -> "Documents":
        """Documents of one sequence each."""
        return cls(tokens, lengths, np.ones(len(lengths), np.int64), loss_mask)

    def __len__(self) -> int:
        return len(self.sequence_counts)

    def offsets(self) -> Counts:
        """Where in `tokens` each document starts, and where the last ends."""
        return offsets_of(self.sequence_lengths)[offsets_of(self.sequence_counts)]

    def select(self, keep: Mask) -> "Documents":
        sequences = np.repeat(keep, self.sequence_counts)
        tokens = np.repeat(sequences, self.sequence_lengths)
        return Documents(
            self.tokens[tokens],
            self.sequence_lengths[sequences],
            self.sequence_counts[keep],
            None if self.loss_mask is None else self.loss_mask[tokens],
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
    loss_mask: Callable[[int, int], Mask] | None = None
    """The mask of the tokens from a start to an end."""


class MaskFile(NamedTuple):
    """A value for each token, 1 where it is trained on and 0 where it is not."""

    path: str
    dtype: np.dtype[Any] = np.dtype("u1")

    def read(self, start: int, end: int) -> Mask:
        values = _values(self.path, self.dtype, start, end)
        if (odd := values >> 1 != 0).any():
            at = int(np.argmax(odd))
            raise DamagedError(
                f"{self.path}: a loss mask holds 0 and 1, but token {start + at:,} has {values[at]}"
            )
        return values.astype(np.bool_)


class TokenStore(ABC):
    """Opening one checks all that can be checked in constant time."""

    kind: ClassVar[str]
    data_path: str
    index_path: str
    dtype: np.dtype[Any]
    documents: int
    sequences: int
    tokens: int
    tokenizer_name: str | None = None
    """As the format itself records it."""
    has_modes = False
    """Whether it gives each sequence a mode, as Megatron's multimodal shards do."""
    _mask: MaskFile | None = None

    @abstractmethod
    def offsets(self, first: int, last: int) -> Counts:
        """At which token each of these documents starts, and where the last ends."""

    @abstractmethod
    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup: ...

    @abstractmethod
    def check_index(self) -> Iterator[str]:
        """A message for each rule that the index breaks."""

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    @property
    def paths(self) -> list[str]:
        return [self.data_path, self.index_path, *([self._mask.path] if self._mask else [])]

    def read(self, first: int, last: int) -> Documents:
        offsets = self.offsets(first, last)
        start, end = int(offsets[0]), int(offsets[-1])
        tokens = _values(self.data_path, self.dtype, start, end)
        return Documents.whole(tokens, np.diff(offsets), self._mask and self._mask.read(start, end))

    def document(self, number: int) -> Tokens:
        return self.read(number, number + 1).tokens

    def document_mask(self, number: int) -> Mask | None:
        return self.read(number, number + 1).loss_mask

    def tokens_before(self, document: int) -> int:
        return int(self.offsets(document, document)[0])

    def document_lengths(self, first: int = 0, last: int | None = None) -> Iterator[Counts]:
        last = self.documents if last is None else last
        for start in range(first, last, ENTRIES):
            yield np.diff(self.offsets(start, min(start + ENTRIES, last)))

    def batches(self) -> Iterator[Documents]:
        for lengths_at in range(0, self.documents, ENTRIES):
            offsets = self.offsets(lengths_at, min(lengths_at + ENTRIES, self.documents))
            for low, high in runs_of(offsets, BLOCK_BYTES // self.dtype.itemsize):
                yield self.read(lengths_at + low, lengths_at + high)

    def token_blocks(self) -> Iterator[Tokens]:
        """All tokens in order, without trusting the index."""
        for block in storage.read_blocks(self.data_path, BLOCK_BYTES):
            yield np.frombuffer(block, self.dtype)

    def require_as_long(self, other: "TokenStore") -> None:
        """For the tensors of one shard, whose rows belong together."""
        if other.documents != self.documents:
            raise DamagedError(
                f"{other.index_path} has {other.documents:,} rows, "
                f"but {self.index_path} has {self.documents:,}",
                "Write all the tensors again, from the same records.",
            )

    def _find_byte_mask(self, path: str) -> None:
        if (size := storage.file_size(path)) is None:
            return
        if size != self.tokens:
            raise DamagedError(
                f"{path}: its size is {size:,} bytes, but a loss mask has one for each of the "
                f"{self.tokens:,} tokens",
                COPY_AGAIN,
            )
        self._mask = MaskFile(path)

    def _mask_lookup(self, files: RandomAccess) -> Callable[[int, int], Mask] | None:
        if self._mask is None:
            return None
        path, dtype = self._mask
        values = files.values(path, 0, self.tokens, dtype)
        return lambda start, end: np.frombuffer(values[start:end], dtype) != 0

    def _size_of(self, path: str) -> int:
        if (size := storage.file_size(path)) is None:
            raise DamagedError(f"{path} is missing: a shard needs its data and index", COPY_AGAIN)
        return size

    def _damaged(self, problem: str, cure: str = COPY_AGAIN) -> DamagedError:
        return DamagedError(f"{self.index_path}: {problem}", cure)


def _values(path: str, dtype: np.dtype[Any], start: int, end: int) -> Tokens:
    values = np.empty(end - start, dtype)
    storage.read_into(path, start * dtype.itemsize, values)
    return values


def mask_of(batch: Documents) -> Mask:
    """Without a mask of its own, every token is trained on."""
    return np.ones(len(batch.tokens), np.bool_) if batch.loss_mask is None else batch.loss_mask


def offsets_of(lengths: npt.NDArray[Any]) -> Counts:
    """Where each length starts, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def runs_of(offsets: Counts, size: int) -> Iterator[tuple[int, int]]:
    """Cut items into runs of up to `size` in all, or of one item that is larger."""
    low = 0
    while low < len(offsets) - 1:
        high = max(low + 1, int(np.searchsorted(offsets, offsets[low] + size, "right")) - 1)
        yield low, high
        low = high
