"""fairseq's two kinds of `.idx`, which dprep inspects but neither writes nor trains on."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import InputError
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens import megatron
from dprep.formats.tokens.offsets import OffsetCheck
from dprep.formats.tokens.store import ENTRIES, Counts, Lookup, TokenStore, offsets_of

LAZY_MAGIC = b"TNTIDX\0\0"

_DTYPES = megatron.DTYPES | {c: np.dtype(n) for c, n in {7: "<f8", 9: "<u4", 10: "<u8"}.items()}
_MAPPED_HEADER = struct.Struct("<9sQBQ")
# The magic, the version, a dtype's code and size, the items, and their dimensions in all.
_LAZY_HEADER = struct.Struct("<8sQQQQQ")
_LONG = np.dtype("<i8")

_DIMENSIONS = Rule(
    "dimensions", "item", "item {position} has its size at entry {found}, not {expected}"
)


def open_index(prefix: str) -> TokenStore | None:
    """None unless the index is one of fairseq's."""
    if storage.file_size(path := f"{prefix}.idx") is None:
        return None
    if storage.read(path, 0, len(LAZY_MAGIC)) == LAZY_MAGIC:
        return LazyStore(prefix)
    return MappedStore(prefix) if megatron.is_fairseqs(path) else None


class MappedStore(megatron.MegatronStore):
    """`--dataset-impl mmap`: Megatron's layout without the documents."""

    kind = "fairseq"
    _lengths_at = _MAPPED_HEADER.size

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup:
        raise _not_for_training(self)

    def _read_header(self) -> tuple[np.dtype[Any], int, int]:
        _, code, sequences = self._header(_MAPPED_HEADER, megatron.MAGIC)
        return self._dtype_of(code, _DTYPES), sequences, sequences

    def _check_index_size(self) -> None:
        self._require_index_size(self._boundaries_at, f"{self.sequences:,} sequences")

    def _boundaries(self, first: int, last: int) -> Counts:
        return np.arange(first, last)


class LazyStore(TokenStore):
    """`--dataset-impl lazy` and `cached`. Offsets count tokens, and each id is stored plus 1."""

    kind = "fairseq"
    id_shift = 1

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in megatron.SUFFIXES)
        _, code, width, items, sizes = self._header(_LAZY_HEADER, LAZY_MAGIC)
        self.dtype = np.dtype("<f4") if (code, width) == (6, 4) else self._dtype_of(code, _DTYPES)
        if width != self.dtype.itemsize:
            problem = f"{self.dtype.name} takes {self.dtype.itemsize} bytes, not {width}"
            raise self._damaged("dtype", problem, found=width, expected=self.dtype.itemsize)
        self.documents = self.sequences = items
        expected = _LAZY_HEADER.size + _LONG.itemsize * (2 * (items + 1) + sizes)
        self._refuse_megatrons(expected)
        self._require_index_size(expected, f"{items:,} items")
        if sizes != items:
            problem = f"its {items:,} items have {sizes:,} dimensions, so they are not rows of ids"
            raise self._damaged("dimensions", problem, "", found=sizes, expected=items)
        self.tokens = int(self._table(1, items, items + 1)[0])
        if (size := self._size_of(self.data_path)) != self.tokens * width:
            raise self._wrong_data_size(size, self.tokens * width)

    def offsets(self, first: int, last: int) -> Counts:
        return self._ordered(self._table(1, first, last + 1))

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup:
        raise _not_for_training(self)

    def index_findings(self) -> Iterator[Finding]:
        dimensions = Violations(_DIMENSIONS, self.index_path)
        offsets, start = OffsetCheck(self.index_path, "item", "offset"), 0
        for first in range(0, self.documents + 1, ENTRIES):
            last = min(first + ENTRIES, self.documents + 1)
            stated, entries = self._table(0, first, last), np.arange(first, last)
            dimensions.check(stated != entries, first, stated, entries)
            lengths = self._table(2, first, min(last, self.documents))
            expected = start + offsets_of(lengths)
            offsets.check(first, lengths, self._table(1, first, last), expected[: last - first])
            start = int(expected[-1])
        yield from (*offsets, *dimensions)

    def _refuse_megatrons(self, end: int) -> None:
        """Early versions of Megatron added a count of documents, and their boundaries."""
        documents = int.from_bytes(storage.read(self.index_path, _LAZY_HEADER.size, 8), "little")
        if documents and self._size_of(self.index_path) == end + _LONG.itemsize * (1 + documents):
            raise InputError(
                f"{self.index_path} is an early Megatron's index for --dataset-impl lazy or "
                "cached, which neither dprep nor today's Megatron reads",
                "Tokenize the text again.",
            )

    def _table(self, number: int, first: int, last: int) -> Counts:
        """The tables are each item's first dimension, its offset, and the dimensions' sizes."""
        entries = np.empty(last - first, _LONG)
        at = number * (self.documents + 1) + first
        storage.read_into(self.index_path, _LAZY_HEADER.size + at * _LONG.itemsize, entries)
        return entries


def _not_for_training(store: TokenStore) -> InputError:
    return InputError(f"{store.index_path} is fairseq's index, which dprep only inspects")
