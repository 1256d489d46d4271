"""Fengshen's `P_TENSOR.bin` and `.npy`. docs/formats.md gives the layout."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import InputError
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage import npy
from dprep.formats.storage.random_access import RandomAccess, take
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.offsets import OrderCheck
from dprep.formats.tokens.store import (
    COPY_AGAIN,
    ENTRIES,
    MASK,
    TOKENS,
    Counts,
    Documents,
    FileMaker,
    Lookup,
    MaskFile,
    TokenStore,
    TokenWriter,
    mask_of,
)

SUFFIXES = ".bin", ".npy"

_LONG = np.dtype("<i8")
_GAP = Rule("offsets", "row", "row {position} must run on from {expected}, but starts at {found}")
_FALLING = Rule("offsets", "row", "row {position} runs backwards, from {expected} to {found}")


def mask_prefix(prefix: str) -> str:
    return f"{prefix.removesuffix(f'_{TOKENS}')}_{MASK}"


class FengshenWriter(TokenWriter):
    """The index waits on disk, since its header needs the number of rows."""

    def __init__(self, files: FileMaker, prefix: str, layout: ShardLayout) -> None:
        super().__init__(files, prefix, _LONG.name, masked=False)
        plain, mask = ShardLayout(layout.format, layout.dtype), mask_prefix(prefix)
        self._mask_tensor = FengshenWriter(files, mask, plain) if layout.masked else None
        self._data, self._index = (files.create(prefix + suffix) for suffix in SUFFIXES)
        self._rows = files.spill()

    def append(self, batch: Documents) -> None:
        super().append(batch)
        if self._mask_tensor:
            self._mask_tensor.append(replace(batch, tokens=mask_of(batch)))

    def _add_to_index(self, batch: Documents) -> None:
        offsets = self.tokens + batch.offsets()
        self._rows.write(np.column_stack([offsets[:-1], offsets[1:]]).astype(_LONG))

    def finish(self) -> None:
        if not self.tokens:
            raise InputError(
                f"{self._data.path}: every row is empty, and Fengshen cannot open an empty file",
                "Leave that tensor out, or raise --shard-size.",
            )
        self._index.write(npy.header(_LONG, (self.documents, 2)))
        for block in self._rows.blocks(MIB):
            self._index.write(block)
        if self._mask_tensor:
            self._mask_tensor.finish()


class FengshenStore(TokenStore):
    kind = "fengshen"
    dtype = _LONG

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in SUFFIXES)
        size, _ = self._size_of(self.data_path), self._size_of(self.index_path)
        self._layout = layout = npy.read_layout(self.index_path)
        if layout.shape[1:] != (2,) or layout.dtype.str not in ("<i8", "<i4", "<u8", "<u4"):
            found = f"{layout.dtype} {layout.shape}"
            problem = f"expected whole numbers of shape (rows, 2), found {found}"
            raise self._damaged("shape", problem, found=found)
        self.documents = self.sequences = count = layout.shape[0]
        self.tokens = int(self._rows(count - 1, count)[0, 1]) if count else 0
        if size != self.tokens * _LONG.itemsize:
            narrow = size in (self.tokens, 2 * self.tokens, 4 * self.tokens)
            cure = "If its values are narrower, write them as int64." if narrow else COPY_AGAIN
            expected = self.tokens * _LONG.itemsize
            claim = f"{self.tokens:,} int64 values, which take {expected:,}"
            raise self._wrong_data_size(size, expected, claim, cure)
        if (mask_size := storage.file_size(mask := f"{mask_prefix(prefix)}.bin")) == size:
            self._mask = MaskFile(mask, _LONG)
        elif mask_size is not None:
            # It may mask another tensor. If it is damaged, every token would be trained on.
            FengshenStore(mask_prefix(prefix))

    def offsets(self, first: int, last: int) -> Counts:
        if first == self.documents:
            return np.array([self.tokens])
        rows = self._rows(first, max(last, first + 1))
        offsets = np.append(rows[:, 0], rows[-1, 1])
        if (offsets[1:] != rows[:, 1]).any():
            raise self._broken_index()
        return self._ordered(offsets)[: last - first + 1]

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup:
        layout = self._layout
        rows = files.values(self.index_path, layout.offset, 2 * self.documents, layout.dtype)
        return Lookup(
            files.values(self.data_path, 0, self.tokens, self.dtype),
            self.dtype,
            lambda unit: (rows[2 * unit], rows[2 * unit + 1]),
            lambda units: (take(rows, 2 * units), take(rows, 2 * units + 1)),
            lambda unit: (unit, rows[2 * unit]),
            self._mask_lookup(files),
        )

    def index_findings(self) -> Iterator[Finding]:
        gaps, order = Violations(_GAP, self.index_path), OrderCheck(self.index_path, _FALLING)
        start = 0
        for first in range(0, self.documents, ENTRIES):
            starts, ends = self._rows(first, min(first + ENTRIES, self.documents)).T
            expected = np.append(start, ends[:-1])
            gaps.check(starts != expected, first, starts, expected)
            order.check(first, starts, ends)
            start = int(ends[-1])
        yield from (*gaps, *order)

    def _rows(self, first: int, last: int) -> Counts:
        rows = np.empty((last - first, 2), self._layout.dtype)
        storage.read_into(self.index_path, self._layout.offset + first * 2 * rows.itemsize, rows)
        return rows.astype(np.int64, copy=False)


class FengshenFormat(TokenFormat):
    name, open, writer = "fengshen", FengshenStore, FengshenWriter
    suffixes, dtypes = SUFFIXES, ("int64",)
    has_tensors = True

    def owns(self, prefix: str) -> bool:
        files = (prefix + suffix for suffix in reversed(SUFFIXES))
        return prefix.endswith(f"_{TOKENS}") or all(map(storage.stat, files))

    def prefix_of(self, path: str) -> str | None:
        stem = path.removesuffix(".npy")
        return stem if stem != path and self.owns(stem) else None

    def prefix(self, name: str, tensor: str) -> str:
        return f"{name}_{tensor}"

    def mask_file(self, prefix: str) -> str:
        return f"{mask_prefix(prefix)}.bin"

    def outputs(self, prefix: str, *, masked: bool) -> list[str]:
        tensors = [prefix, *[mask_prefix(prefix)] * masked]
        return [tensor + suffix for tensor in tensors for suffix in SUFFIXES]


FORMAT = FengshenFormat()
