"""Megatron's `.bin` and `.idx`. docs/formats.md gives the layout."""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import InputError
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.random_access import RandomAccess, take
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.offsets import OffsetCheck
from dprep.formats.tokens.store import (
    BLOCK_BYTES,
    ENTRIES,
    MASK_SUFFIX,
    Counts,
    Documents,
    FileMaker,
    Lookup,
    TokenStore,
    TokenWriter,
    offsets_of,
)

SUFFIXES = ".bin", ".idx"

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1)
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")

_FALLING = Rule(
    "boundaries",
    "document",
    "document boundaries must not fall, but document {position} runs from sequence {expected} "
    "to {found}",
)


def is_fairseqs(index: str) -> bool:
    """fairseq's has the same magic but no boundaries. Two signs suffice, in case of damage."""
    header, size = storage.read(index, 0, _HEADER.size), storage.file_size(index) or 0
    lengths_at = _HEADER.size - _OFFSET.itemsize
    if not header.startswith(MAGIC) or size < lengths_at:
        return False
    *_, sequences, two_lengths = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    first_offset = storage.read(index, min(size, lengths_at + 4 * sequences), 8)
    signs = size == lengths_at + 12 * sequences, two_lengths >= 1 << 32, not any(first_offset)
    return sum(signs) >= 2


class MegatronWriter(TokenWriter):
    """Streams tokens to the `.bin`. The index waits on disk, since its header needs the totals."""

    keeps_sentences = True

    def __init__(self, files: FileMaker, prefix: str, layout: ShardLayout) -> None:
        super().__init__(files, prefix, layout.dtype, masked=layout.masked)
        self._data = files.create(f"{prefix}.bin")
        self._index = files.create(f"{prefix}.idx")
        self._lengths = files.spill()
        self._boundaries = files.spill()

    def _add_to_index(self, batch: Documents) -> None:
        if batch.sequence_lengths.max(initial=0) > np.iinfo(_LENGTH).max:
            raise InputError(
                f"{self._data.path}: a document has 2^31 tokens or more, which .idx cannot hold",
                "Split the document.",
            )
        self._lengths.write(batch.sequence_lengths.astype(_LENGTH))
        self._boundaries.write(self.sequences + np.cumsum(batch.sequence_counts, dtype=_OFFSET))

    def finish(self) -> None:
        code = _CODES[self._dtype]
        self._index.write(_HEADER.pack(MAGIC, 1, code, self.sequences, self.documents + 1))
        for block in self._lengths.blocks(MIB):
            self._index.write(block)
        start = 0
        for block in self._lengths.blocks(MIB):
            offsets = start + offsets_of(np.frombuffer(block, _LENGTH)) * self._dtype.itemsize
            self._index.write(offsets[:-1].astype(_OFFSET))
            start = int(offsets[-1])
        self._index.write(np.zeros(1, _OFFSET))
        for block in self._boundaries.blocks(MIB):
            self._index.write(block)


class MegatronStore(TokenStore):
    kind = "megatron"
    _lengths_at = _HEADER.size

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in SUFFIXES)
        self.dtype, self.sequences, self.documents = self._read_header()
        self._offsets_at = self._lengths_at + _LENGTH.itemsize * self.sequences
        self._boundaries_at = self._offsets_at + _OFFSET.itemsize * self.sequences
        self._check_index_size()
        self._data_size = self._size_of(self.data_path)
        self.tokens = self._data_size // self.dtype.itemsize
        self._check_data_size()
        self._find_byte_mask(prefix + MASK_SUFFIX)

    def offsets(self, first: int, last: int) -> Counts:
        return self._byte_positions(self._boundaries(first, last + 1)) // self.dtype.itemsize

    def read(self, first: int, last: int) -> Documents:
        batch, boundaries = super().read(first, last), self._boundaries(first, last + 1)
        lengths = self._lengths(int(boundaries[0]), int(boundaries[-1]))
        split = replace(batch, sequence_lengths=lengths, sequence_counts=np.diff(boundaries))
        if lengths.min(initial=0) < 0 or (split.offsets() != batch.offsets()).any():
            raise self._broken_index()
        return split

    def sequences_before(self, document: int) -> int:
        return int(self._boundaries(document, document + 1)[0])

    def sequence_lengths(self, first: int, last: int) -> Iterator[npt.NDArray[np.int32]]:
        start, end = (self._lengths_at + _LENGTH.itemsize * at for at in (first, last))
        for block in storage.read_blocks(self.index_path, BLOCK_BYTES, start, end):
            yield np.frombuffer(block, _LENGTH)

    def modes(self) -> Iterator[bytes]:
        """A multimodal index ends with these."""
        start = self._boundaries_at + _OFFSET.itemsize * (self.documents + 1)
        return storage.read_blocks(self.index_path, BLOCK_BYTES, start)

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup:
        width, sequences, tokens = self.dtype.itemsize, self.sequences, self.tokens
        offsets = files.values(self.index_path, self._offsets_at, sequences, _OFFSET)
        boundaries = files.values(self.index_path, self._boundaries_at, self.documents + 1, _OFFSET)

        def extent(unit: int) -> tuple[int, int]:
            first, last = (
                (unit, unit + 1) if by_sequence else (boundaries[unit], boundaries[unit + 1])
            )
            return (
                offsets[first] // width if first < sequences else tokens,
                offsets[last] // width if last < sequences else tokens,
            )

        def extents(units: Counts) -> tuple[Counts, Counts]:
            bounds = units + np.arange(2)[:, None]
            bounds = bounds if by_sequence else take(boundaries, bounds)
            found, inside = np.full_like(bounds, tokens), bounds < sequences
            found[inside] = take(offsets, bounds[inside]) // width
            return found[0], found[1]

        def document_of(unit: int) -> tuple[int, int]:
            if not by_sequence:
                return unit, extent(unit)[0]
            document = bisect_right(range(self.documents), unit, key=boundaries.__getitem__) - 1
            return document, extent(boundaries[document])[0]

        data = files.values(self.data_path, 0, tokens, self.dtype)
        return Lookup(data, self.dtype, extent, extents, document_of, self._mask_lookup(files))

    def index_findings(self) -> Iterator[Finding]:
        offsets, start = OffsetCheck(self.index_path, "sequence", "byte offset"), 0
        for first in range(0, self.sequences, ENTRIES):
            last = min(first + ENTRIES, self.sequences)
            lengths = self._lengths(first, last)
            expected = start + offsets_of(lengths) * self.dtype.itemsize
            offsets.check(first, lengths, self._offsets(first, last), expected[:-1])
            start = int(expected[-1])
        falls = Violations(_FALLING, self.index_path)
        for first in range(0, self.documents, ENTRIES):
            edges = self._boundaries(first, min(first + ENTRIES, self.documents) + 1)
            falls.check(edges[1:] < edges[:-1], first, edges[1:], edges[:-1])
        yield from (*offsets, *falls)

    def _read_header(self) -> tuple[np.dtype[Any], int, int]:
        _, code, sequences, boundaries = self._header(_HEADER, MAGIC)
        if is_fairseqs(self.index_path):
            problem = "this is fairseq's index, which has no document boundaries"
            raise self._damaged("magic", problem, "")
        if boundaries == 0:
            raise self._damaged("boundaries", "expected at least one document boundary, found none")
        return self._dtype_of(code, DTYPES), sequences, boundaries - 1

    def _check_index_size(self) -> None:
        expected = self._boundaries_at + _OFFSET.itemsize * (self.documents + 1)
        # A mode takes a byte.
        self.has_modes = expected < self._size_of(self.index_path) == expected + self.sequences
        contents = f"{self.sequences:,} sequences in {self.documents:,} documents"
        self._require_index_size(expected + self.has_modes * self.sequences, contents)
        low, high = (int(self._boundaries(at, at + 1)[0]) for at in (0, self.documents))
        if (low, high) != (0, self.sequences):
            raise self._damaged(
                "boundaries",
                f"document boundaries must run from 0 to {self.sequences}, "
                f"but run from {low} to {high}",
                unit="document",
                position=0 if low else self.documents,
                found=low or high,
                expected=0 if low else self.sequences,
            )

    def _check_data_size(self) -> None:
        expected = 0
        if last := self.sequences:
            length, offset = self._lengths(last - 1, last), self._offsets(last - 1, last)
            expected = int(offset[0]) + int(length[0]) * self.dtype.itemsize
        if self._data_size != expected or expected % self.dtype.itemsize:
            raise self._wrong_data_size(self._data_size, expected)

    def _byte_positions(self, boundaries: Counts) -> Counts:
        """Where in the `.bin` each of these document boundaries lies."""
        steps = np.diff(boundaries)
        if boundaries.min() < 0 or boundaries.max() > self.sequences or steps.min(initial=0) < 0:
            raise self._broken_index()
        positions = np.full(len(boundaries), self._data_size, np.int64)
        low, inside = 0, int(np.searchsorted(boundaries, self.sequences))
        while low < inside:
            first = int(boundaries[low])
            high = min(inside, int(np.searchsorted(boundaries, first + ENTRIES)))
            offsets = self._offsets(first, int(boundaries[high - 1]) + 1)
            one_each = len(offsets) == high - low and steps[low : high - 1].all()
            positions[low:high] = offsets if one_each else offsets[boundaries[low:high] - first]
            low = high
        ordered = (positions[1:] >= positions[:-1]).all()
        aligned = np.bitwise_or.reduce(positions) % self.dtype.itemsize == 0
        if not (ordered and aligned and positions[0] >= 0 and positions[-1] <= self._data_size):
            raise self._broken_index()
        return positions

    def _lengths(self, first: int, last: int) -> Counts:
        return self._entries(self._lengths_at, _LENGTH, first, last)

    def _offsets(self, first: int, last: int) -> Counts:
        return self._entries(self._offsets_at, _OFFSET, first, last)

    def _boundaries(self, first: int, last: int) -> Counts:
        return self._entries(self._boundaries_at, _OFFSET, first, last)

    def _entries(self, table_at: int, dtype: np.dtype[Any], first: int, last: int) -> Counts:
        width = dtype.itemsize
        data = storage.read(self.index_path, table_at + first * width, (last - first) * width)
        return np.frombuffer(data, dtype).astype(np.int64, copy=False)


class MegatronFormat(TokenFormat):
    name, open, writer = "megatron", MegatronStore, MegatronWriter
    suffixes, dtypes = SUFFIXES, ("uint16", "int32", "int64", "int16", "uint8", "int8")
    has_sentences = read_by_megatron = True

    def owns(self, prefix: str) -> bool:
        return storage.stat(f"{prefix}.idx") is not None

    def prefix_of(self, path: str) -> str | None:
        stem, suffix = os.path.splitext(path)
        return stem if suffix in SUFFIXES else None


FORMAT = MegatronFormat()
