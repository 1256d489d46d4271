"""A token store is a sequence of documents. Only a format's own module knows its bytes."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import DamagedError
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.random_access import RandomAccess, Values

Tokens: TypeAlias = npt.NDArray[Any]
Counts: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]

TOKENS, MASK = "input_ids", "loss_mask"
"""The names of the tensors that every format has."""
MASK_SUFFIX = ".loss"
NO_LOSS = -100
"""The label that torch's losses ignore."""
ENTRIES = 1 << 16
"""How many index entries are read at a time. More would fall out of the processor's cache."""
BLOCK_BYTES = 4 * MIB
COPY_AGAIN = "Copy its files again, or tokenize it again."

_MASK_VALUES = Rule(
    "mask", "token", "a loss mask holds 0 and 1, but token {position:,} has {found}"
)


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


class TokenWriter(ABC):
    """Streams the tokens and any mask to their files. The index is each format's own."""

    documents = sequences = tokens = 0
    keeps_sentences: ClassVar = False
    _data: storage.StagedFile

    def __init__(self, files: FileMaker, prefix: str, dtype: str, *, masked: bool) -> None:
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._mask = files.create(prefix + MASK_SUFFIX) if masked else None

    def append(self, batch: Documents) -> None:
        self._add_to_index(batch)
        self._data.write(np.ascontiguousarray(batch.tokens, self._dtype))
        if self._mask:
            self._mask.write(mask_of(batch))
        self.documents += len(batch)
        self.sequences += len(batch.sequence_lengths if self.keeps_sentences else batch)
        self.tokens += len(batch.tokens)

    @abstractmethod
    def _add_to_index(self, batch: Documents) -> None:
        """The counts do not include the batch yet."""

    @abstractmethod
    def finish(self) -> None: ...


class MaskLookup(NamedTuple):
    values: Values
    dtype: np.dtype[Any]

    def __call__(self, start: int, end: int) -> Mask:
        mask: Mask = np.frombuffer(self.values[start:end], self.dtype) != 0
        return mask


class Lookup(NamedTuple):
    """Random access to a store's units: its documents, or else its sequences."""

    tokens: Values
    dtype: np.dtype[Any]
    extent: Callable[[int], tuple[int, int]]
    """Where in `tokens` a unit starts and ends."""
    extents: Callable[[Counts], tuple[Counts, Counts]]
    """The same for many units."""
    document_of: Callable[[int], tuple[int, int]]
    """The document that holds a unit, and where in `tokens` that starts."""
    loss_mask: MaskLookup | None = None
    """The mask of the tokens from a start to an end."""


class MaskFile(NamedTuple):
    """A value for each token, 1 where it is trained on and 0 where it is not."""

    path: str
    dtype: np.dtype[Any] = np.dtype("u1")

    def read(self, start: int, end: int) -> Mask:
        values = _values(self.path, self.dtype, start, end)
        invalid = Violations(_MASK_VALUES, self.path)
        invalid.check(values >> 1 != 0, start, values)
        for finding in invalid:
            raise finding.error()
        return values.astype(np.bool_)

    def findings(self) -> Iterator[Finding]:
        invalid, start = Violations(_MASK_VALUES, self.path), 0
        for block in storage.read_blocks(self.path, MIB):
            values = np.frombuffer(block, f"<u{self.dtype.itemsize}")
            if values.max() > 1:
                invalid.check(values > 1, start, values.view(self.dtype))
            start += len(values)
        return iter(invalid)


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
    """If the format's own files record it."""
    has_modes = False
    """Whether it gives each sequence a mode, as Megatron's multimodal shards do."""
    id_shift = 0
    """What the data file adds to each id."""
    _mask: MaskFile | None = None

    @abstractmethod
    def offsets(self, first: int, last: int) -> Counts:
        """At which token each of these documents starts, and where the last ends."""

    @abstractmethod
    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup: ...

    @abstractmethod
    def index_findings(self) -> Iterator[Finding]:
        """One for each rule that the index breaks."""

    def check_index(self) -> Iterator[str]:
        return (finding.message for finding in self.index_findings())

    def mask_findings(self) -> Iterator[Finding]:
        return self._mask.findings() if self._mask else iter(())

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    @property
    def paths(self) -> list[str]:
        return [self.data_path, self.index_path, *([self._mask.path] if self._mask else [])]

    def read(self, first: int, last: int) -> Documents:
        offsets = self.offsets(first, last)
        start, end = int(offsets[0]), int(offsets[-1])
        tokens = self.ids(_values(self.data_path, self.dtype, start, end))
        return Documents.whole(tokens, np.diff(offsets), self._mask and self._mask.read(start, end))

    def tokens_before(self, document: int) -> int:
        return int(self.offsets(document, document)[0])

    def document_lengths(self, first: int = 0, last: int | None = None) -> Iterator[Counts]:
        last = self.documents if last is None else last
        for start in range(first, last, ENTRIES):
            yield np.diff(self.offsets(start, min(start + ENTRIES, last)))

    def batches(self) -> Iterator[Documents]:
        for first in range(0, self.documents, ENTRIES):
            offsets = self.offsets(first, min(first + ENTRIES, self.documents))
            for low, high in runs_of(offsets, BLOCK_BYTES // self.dtype.itemsize):
                yield self.read(first + low, first + high)

    def token_windows(self, size: int, overlap: int) -> Iterator[tuple[Tokens, Tokens]]:
        """Blocks of `size` bytes, each with a view that starts up to `overlap` tokens earlier.

        They share one buffer, since fresh memory would cost more than the reading does.
        """
        path, step = self.data_path, size // self.dtype.itemsize
        streamed = storage.read_blocks(path, size) if storage.is_url(path) else None
        buffer, kept = np.empty(overlap + min(step, self.tokens), self.dtype), 0
        for start in range(0, self.tokens, step):
            window = buffer[: kept + min(step, self.tokens - start)]
            block = window[kept:]
            if streamed:
                block[:] = np.frombuffer(next(streamed), self.dtype)
            else:
                storage.read_into(path, start * self.dtype.itemsize, block)
            if self.id_shift:
                block -= self.dtype.type(self.id_shift)
            yield block, window
            kept = min(overlap, len(window))
            buffer[:kept] = window[len(window) - kept :]

    def ids(self, stored: storage.Bytes) -> Tokens:
        """The ids in some bytes of the data file."""
        values = np.frombuffer(stored, self.dtype)
        return values - self.dtype.type(self.id_shift) if self.id_shift else values

    def require_as_long(self, other: "TokenStore") -> None:
        """The tensors of one shard must have the same number of rows."""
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
            claim = f"a loss mask has one for each of the {self.tokens:,} tokens"
            raise Finding.of_size(path, size, self.tokens, claim).error(COPY_AGAIN)
        self._mask = MaskFile(path)

    def _mask_lookup(self, files: RandomAccess) -> MaskLookup | None:
        if self._mask is None:
            return None
        path, dtype = self._mask
        return MaskLookup(files.values(path, 0, self.tokens, dtype), dtype)

    def _size_of(self, path: str) -> int:
        if (size := storage.file_size(path)) is None:
            message = f"{path} is missing: a shard needs its data and index"
            raise Finding(rule="missing", file=path, message=message).error(COPY_AGAIN)
        return size

    def _header(self, layout: struct.Struct, magic: bytes) -> tuple[int, ...]:
        """The fields after an index's magic, of which the first is the version, 1."""
        size = self._size_of(self.index_path)
        header = storage.read(self.index_path, 0, layout.size)
        if not header.startswith(magic):
            found = repr(header[: len(magic)])
            problem = f"expected the magic {magic!r}, found {found}"
            raise self._damaged("magic", problem, "", found=found, expected=repr(magic))
        if len(header) < layout.size:
            claim = f"the header alone takes {layout.size}"
            raise Finding.of_size(self.index_path, size, layout.size, claim).error(COPY_AGAIN)
        if (fields := layout.unpack(header)[1:])[0] != 1:
            problem = f"expected version 1, found {fields[0]}"
            raise self._damaged("version", problem, found=fields[0], expected=1)
        return fields

    def _dtype_of(self, code: int, dtypes: dict[int, np.dtype[Any]]) -> np.dtype[Any]:
        if code not in dtypes:
            problem = f"expected a dtype code from 1 to {len(dtypes)}, found {code}"
            raise self._damaged("dtype", problem, found=code)
        return dtypes[code]

    def _require_index_size(self, expected: int, contents: str) -> None:
        if (size := self._size_of(self.index_path)) != expected:
            claim = f"{contents} take {expected:,}"
            raise Finding.of_size(self.index_path, size, expected, claim).error(COPY_AGAIN)

    def _ordered(self, offsets: Counts) -> Counts:
        if offsets[0] < 0 or offsets[-1] > self.tokens or (offsets[1:] < offsets[:-1]).any():
            raise self._broken_index()
        return offsets

    def _broken_index(self) -> DamagedError:
        """After a read has met a bad entry, check the whole index to name the first."""
        for finding in self.index_findings():
            return finding.error(COPY_AGAIN)
        return self._damaged("offsets", "an offset is out of range")

    def _wrong_data_size(
        self, size: int, expected: int, claim: str = "", cure: str = COPY_AGAIN
    ) -> DamagedError:
        """The index is blamed if it contradicts itself, and otherwise the data."""
        claim = f"its index describes {claim or format(expected, ',')}"
        found = [*self.index_findings()] or [Finding.of_size(self.data_path, size, expected, claim)]
        return found[0].error(cure, others=found[1:])

    def _damaged(
        self, rule: str, problem: str, cure: str = COPY_AGAIN, /, **facts: object
    ) -> DamagedError:
        return Finding.of(rule, self.index_path, problem, **facts).error(cure)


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


def shared_start(one: Tokens, other: Tokens) -> int:
    """How many ids both start with."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def runs_of(offsets: Counts, size: int) -> Iterator[tuple[int, int]]:
    """Cut items into runs of up to `size` in all, or of one item that is larger."""
    low = 0
    while low < len(offsets) - 1:
        high = max(low + 1, int(np.searchsorted(offsets, offsets[low] + size, "right")) - 1)
        yield low, high
        low = high
