"""Megatron's `.bin` and `.idx`. docs/formats.md gives the layout."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.random_access import RandomAccess
from dprep.formats.tokens.store import Counts, Documents, FileMaker, Lookup, Tokens, offsets_of
from dprep.formats.units import MIB

SUFFIXES = ".bin", ".idx"

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1)
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_ENTRIES = 1 << 18
_BLOCK_BYTES = 4 * MIB
_CURE = "Copy the pair again, or tokenize it again."


class MegatronWriter:
    """Streams tokens to the `.bin`. The index waits on disk, since its header needs the totals."""

    def __init__(self, files: FileMaker, prefix: str, dtype: npt.DTypeLike) -> None:
        self.documents = self.sequences = self.tokens = 0
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._data = files.create(f"{prefix}.bin")
        self._index = files.create(f"{prefix}.idx")
        self._lengths = files.spill()
        self._boundaries = files.spill()

    def append(self, batch: Documents) -> None:
        if batch.sequence_lengths.max(initial=0) > np.iinfo(_LENGTH).max:
            raise InputError(
                f"{self._data.path}: a document has 2^31 tokens or more, which .idx cannot hold",
                "Split the document.",
            )
        self._data.write(np.ascontiguousarray(batch.tokens, self._dtype))
        self._lengths.write(batch.sequence_lengths.astype(_LENGTH))
        self._boundaries.write(self.sequences + np.cumsum(batch.sequence_counts, dtype=_OFFSET))
        self.documents += len(batch)
        self.sequences += len(batch.sequence_lengths)
        self.tokens += len(batch.tokens)

    def finish(self) -> None:
        code = _CODES[self._dtype]
        self._index.write(_HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1))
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


class MegatronStore:
    kind = "megatron"

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in SUFFIXES)
        self.dtype, self.sequences, self.documents = self._read_header()
        self._offsets_at = _HEADER.size + _LENGTH.itemsize * self.sequences
        self._boundaries_at = self._offsets_at + _OFFSET.itemsize * self.sequences
        self._check_index_size()
        self._data_size = self._size_of(self.data_path)
        self.tokens = self._data_size // self.dtype.itemsize
        self._check_data_size()

    def document(self, number: int) -> Tokens:
        start, end = self._byte_positions(self._boundaries(number, number + 2)).tolist()
        return self._read_tokens(start, end)

    def tokens_before(self, document: int) -> int:
        position = self._byte_positions(self._boundaries(document, document + 1))
        return int(position[0]) // self.dtype.itemsize

    def document_lengths(self, first: int = 0, last: int | None = None) -> Iterator[Counts]:
        last = self.documents if last is None else last
        for start in range(first, last, _ENTRIES):
            boundaries = self._boundaries(start, min(start + _ENTRIES, last) + 1)
            yield np.diff(self._byte_positions(boundaries)) // self.dtype.itemsize

    def sequence_lengths(self, first: int, last: int) -> Iterator[npt.NDArray[np.int32]]:
        start, end = (_HEADER.size + _LENGTH.itemsize * at for at in (first, last))
        for block in storage.read_blocks(self.index_path, _BLOCK_BYTES, start, end):
            yield np.frombuffer(block, _LENGTH)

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

        def document_of(unit: int) -> tuple[int, int]:
            if not by_sequence:
                return unit, extent(unit)[0]
            document = bisect_right(range(self.documents), unit, key=boundaries.__getitem__) - 1
            return document, extent(boundaries[document])[0]

        data = files.values(self.data_path, 0, tokens, self.dtype)
        return Lookup(data, self.dtype, extent, document_of)

    def batches(self) -> Iterator[Documents]:
        for first in range(0, self.documents, _ENTRIES):
            boundaries = self._boundaries(first, min(first + _ENTRIES, self.documents) + 1)
            positions = self._byte_positions(boundaries)
            low = 0
            while low < len(positions) - 1:
                fitting = np.searchsorted(positions, positions[low] + _BLOCK_BYTES, "right") - 1
                high = max(low + 1, int(fitting))
                yield Documents(
                    self._read_tokens(int(positions[low]), int(positions[high])),
                    self._lengths(int(boundaries[low]), int(boundaries[high])),
                    np.diff(boundaries[low : high + 1]),
                )
                low = high

    def token_blocks(self) -> Iterator[Tokens]:
        for block in storage.read_blocks(self.data_path, _BLOCK_BYTES):
            yield np.frombuffer(block, self.dtype)

    def check_index(self) -> Iterator[str]:
        for finding in (self._check_sequences(), self._check_boundaries()):
            if finding:
                yield f"{self.index_path}: {finding}"

    def _check_sequences(self) -> str | None:
        start = 0
        for first in range(0, self.sequences, _ENTRIES):
            last = min(first + _ENTRIES, self.sequences)
            lengths, offsets = self._lengths(first, last), self._offsets(first, last)
            expected = start + offsets_of(lengths) * self.dtype.itemsize
            if (lengths < 0).any():
                at = int(np.argmax(lengths < 0))
                return f"sequence {first + at} has the negative length {lengths[at]}"
            if (wrong := offsets != expected[:-1]).any():
                at = int(np.argmax(wrong))
                wrapped = (int(expected[at]) - int(offsets[at])) % (1 << 32) == 0
                return (
                    f"sequence {first + at} has the byte offset {offsets[at]}, but the lengths "
                    f"before it add up to {expected[at]}"
                    + (": the offsets wrapped at 32 bits" if wrapped else "")
                )
            start = int(expected[-1])
        return None

    def _check_boundaries(self) -> str | None:
        for first in range(0, self.documents, _ENTRIES):
            boundaries = self._boundaries(first, min(first + _ENTRIES, self.documents) + 1)
            if (falls := boundaries[1:] < boundaries[:-1]).any():
                at = int(np.argmax(falls))
                return (
                    f"document boundaries must not fall, but document {first + at} runs from "
                    f"sequence {boundaries[at]} to {boundaries[at + 1]}"
                )
        return None

    def _read_header(self) -> tuple[np.dtype[Any], int, int]:
        self._size_of(self.index_path)
        header = storage.read(self.index_path, 0, _HEADER.size)
        if not header.startswith(_MAGIC):
            raise self._damaged(f"expected the magic {_MAGIC!r}, found {header[:9]!r}", "")
        if len(header) < _HEADER.size:
            raise self._damaged(f"its size is {len(header)} bytes, less than the header alone")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f"expected version 1, found {version}")
        if self._size_of(self.index_path) == 26 + 12 * sequences:
            raise self._damaged("this is fairseq's index, which has no document boundaries", "")
        if code not in _DTYPES:
            raise self._damaged(f"expected a dtype code from 1 to 8, found {code}")
        if boundaries == 0:
            raise self._damaged("expected at least one document boundary, found none")
        return _DTYPES[code], sequences, boundaries - 1

    def _check_index_size(self) -> None:
        size = self._size_of(self.index_path)
        expected = self._boundaries_at + _OFFSET.itemsize * (self.documents + 1)
        if size not in (expected, expected + self.sequences):  # multimodal adds a byte each
            raise self._damaged(
                f"its size is {size:,} bytes, but {self.sequences:,} sequences in "
                f"{self.documents:,} documents take {expected:,}"
            )
        ends = [int(self._boundaries(at, at + 1)[0]) for at in (0, self.documents)]
        if ends != [0, self.sequences]:
            raise self._damaged(
                f"document boundaries must run from 0 to {self.sequences}, "
                f"but run from {ends[0]} to {ends[1]}"
            )

    def _check_data_size(self) -> None:
        expected = 0
        if last := self.sequences:
            length, offset = self._lengths(last - 1, last), self._offsets(last - 1, last)
            expected = int(offset[0]) + int(length[0]) * self.dtype.itemsize
        if self._data_size != expected or expected % self.dtype.itemsize:
            if finding := self._check_sequences():
                raise self._damaged(finding)
            raise DamagedError(
                f"{self.data_path}: its size is {self._data_size:,} bytes, "
                f"but its index describes {expected:,}",
                _CURE,
            )

    def _byte_positions(self, boundaries: Counts) -> Counts:
        """Where in the `.bin` each of these document boundaries lies."""
        if boundaries[0] < 0 or boundaries[-1] > self.sequences or (np.diff(boundaries) < 0).any():
            raise self._damaged(self._check_boundaries() or "a document boundary is out of range")
        positions = np.full(len(boundaries), self._data_size, np.int64)
        low, inside = 0, int(np.searchsorted(boundaries, self.sequences))
        while low < inside:
            first = int(boundaries[low])
            high = min(inside, int(np.searchsorted(boundaries, first + _ENTRIES)))
            offsets = self._offsets(first, int(boundaries[high - 1]) + 1)
            positions[low:high] = offsets[boundaries[low:high] - first]
            low = high
        edges = np.concatenate([[0], positions, [self._data_size]])
        if (edges[1:] < edges[:-1]).any() or (positions % self.dtype.itemsize).any():
            raise self._damaged(self._check_sequences() or "a byte offset is out of range")
        return positions

    def _read_tokens(self, start: int, end: int) -> Tokens:
        return np.frombuffer(storage.read(self.data_path, start, end - start), self.dtype)

    def _lengths(self, first: int, last: int) -> Counts:
        return self._entries(_HEADER.size, _LENGTH, first, last)

    def _offsets(self, first: int, last: int) -> Counts:
        return self._entries(self._offsets_at, _OFFSET, first, last)

    def _boundaries(self, first: int, last: int) -> Counts:
        return self._entries(self._boundaries_at, _OFFSET, first, last)

    def _entries(self, table_at: int, dtype: np.dtype[Any], first: int, last: int) -> Counts:
        width = dtype.itemsize
        data = storage.read(self.index_path, table_at + first * width, (last - first) * width)
        return np.frombuffer(data, dtype).astype(np.int64, copy=False)

    def _size_of(self, path: str) -> int:
        if (size := storage.file_size(path)) is None:
            raise DamagedError(f"{path} is missing: a shard is a .bin and an .idx", _CURE)
        return size

    def _damaged(self, problem: str, cure: str = _CURE) -> DamagedError:
        return DamagedError(f"{self.index_path}: {problem}", cure)
