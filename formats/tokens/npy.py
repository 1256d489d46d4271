"""OLMo-core's `.npy`, which has no header, and its `.csv.gz` of document offsets.

A gzip file has no random access, so dprep writes the same offsets as `.ends` too. The csv is what
counts: an `.ends` that was not written with it is ignored. docs/formats.md gives the layout.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from dprep.formats import storage
from dprep.formats.base.compression import decompress
from dprep.formats.base.units import MIB
from dprep.formats.errors import DamagedError, InputError, excerpt
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.random_access import MAX_MAPPED, RandomAccess, Values
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.offsets import END, FALLING, EndsStore
from dprep.formats.tokens.store import (
    COPY_AGAIN,
    MASK_SUFFIX,
    Counts,
    Documents,
    FileMaker,
    TokenWriter,
)

SUFFIXES = ".npy", ".csv.gz"
ENDS_SUFFIX = ".ends"

_FOOTER = struct.Struct("<8sII8s")
_MAGIC = b"DPREPEND"
_GZIP_TRAILER = 8  # the checksum and the size of the text
_ROW = re.compile(rb"^(\d{1,18},\d{1,18})(?:,.*|\r*)$", re.MULTILINE)
_USUAL_NAME = re.compile(r"/(shard|part-\d+)-\d{5}$")  # dprep's and dolma's
_GAP = Rule(
    "offsets", "document", "document {position} must start at token {expected}, not {found}"
)
_DIFFERS = Rule(
    "offsets", "document", "document {position} ends at token {found}, but the csv gives {expected}"
)


class NpyWriter(TokenWriter):
    def __init__(self, files: FileMaker, prefix: str, layout: ShardLayout) -> None:
        super().__init__(files, prefix, layout.dtype, masked=layout.masked)
        # Trainers look for the `.npy`, so that is published last.
        self._index = files.create(prefix + ENDS_SUFFIX)
        self._csv = files.create(f"{prefix}.csv.gz")
        self._data = files.create(f"{prefix}.npy")
        self._ends = files.spill()

    def _add_to_index(self, batch: Documents) -> None:
        self._ends.write((self.tokens + batch.offsets()[1:]).astype(END))

    def finish(self) -> None:
        # zlib's header has no time or name, and even blocks keep the bytes free of the batching.
        gzip, offsets = zlib.compressobj(level=1, wbits=31), [0]
        for block in self._ends.blocks(MIB // 8):
            self._index.write(block)
            offsets = [offsets[-1], *np.frombuffer(block, END).tolist()]
            self._csv.write(gzip.compress(b"".join(b"%d,%d\n" % row for row in pairwise(offsets))))
        self._csv.write(last := gzip.flush())
        self._index.write(_FOOTER.pack(_MAGIC, 1, self._dtype.itemsize, last[-_GZIP_TRAILER:]))


def _csv_text(path: str) -> Iterator[bytes]:
    """Whole lines, of which only the first two columns are sure to be complete."""
    rest = b""
    try:
        for block in decompress(storage.read_blocks(path, MIB), "gzip", MIB):
            text, newline, rest = (rest + block).rpartition(b"\n")
            rest = rest[:100]
            if newline:
                yield text
    except InputError as error:
        raise Finding.of("unreadable", path, error.message).error(COPY_AGAIN) from error
    if rest:
        yield rest


def _csv_ends(path: str) -> Iterator[Counts]:
    """Like OLMo-core, take a line's first two columns. dolma adds an id, a file and a line."""
    gaps, falling, first, start = Violations(_GAP, path), Violations(FALLING, path), 0, 0
    for text in _csv_text(path):
        if len(rows := _ROW.findall(text)) <= text.count(b"\n"):
            lines = enumerate(text.split(b"\n"), first + 1)
            number, line = next((n, line) for n, line in lines if not _ROW.match(line))
            found = excerpt(line.decode(errors="replace"))
            problem = f"expected START,END at line {number:,}, found {found}"
            finding = Finding.of("offsets", path, problem, unit="line", position=number)
            raise finding.error(COPY_AGAIN)
        starts, ends = np.fromstring(b",".join(rows), END, sep=",").reshape(-1, 2).T.copy()
        expected = np.append(start, ends[:-1])
        gaps.check(starts != expected, first, starts, expected)
        falling.check(ends < starts, first, ends, starts)
        first, start = first + len(ends), ends[-1]
        yield ends
    if findings := [*gaps, *falling]:
        raise findings[0].error(COPY_AGAIN, others=findings[1:])


@lru_cache(MAX_MAPPED)
def _csv_offsets(path: str, _version: object) -> Counts:
    """Read once in a process, into a nameless file. Mapped, that holds no memory or descriptor."""
    spill = storage.Spill()
    with spill.file:
        spill.write(bytes(END.itemsize))
        for ends in _csv_ends(path):
            spill.write(ends)
        count = spill.file.tell() // END.itemsize
        mapped = RandomAccess().values(f"/dev/fd/{spill.file.fileno()}", 0, count, END)
        return np.frombuffer(mapped[:], END)


class NpyStore(EndsStore):
    kind = "npy"

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in SUFFIXES)
        self._ends_path = prefix + ENDS_SUFFIX
        size, csv_size = self._size_of(self.data_path), self._size_of(self.index_path)
        trailer = storage.read(self.index_path, max(0, csv_size - _GZIP_TRAILER), _GZIP_TRAILER)
        self._parsed: Counts | None = None
        documents, width = self._read_footer(trailer)
        if width is None:
            self._parsed = _csv_offsets(self.index_path, (storage.stat(self.index_path), trailer))
            documents = len(self._parsed) - 1
        self._set_counts(documents)
        self._set_dtype(size, width)
        self._find_byte_mask(prefix + MASK_SUFFIX)

    @property
    def paths(self) -> list[str]:
        return super().paths + [self._ends_path] * (self._parsed is None)

    def check_index(self) -> Iterator[str]:
        """A blend relies on the `.ends` alone, so it is spared the csv."""
        return (finding.message for finding in super().index_findings())

    def index_findings(self) -> Iterator[Finding]:
        if self._parsed is not None:  # it was checked as it was read
            return
        differs, count = Violations(_DIFFERS, self._ends_path), 0
        try:
            for ends in _csv_ends(self.index_path):
                first, count = count, count + len(ends)
                if count <= self.documents:
                    found = self._read_offsets(first, count)[1:]
                    differs.check(found != ends, first, found, ends)
        except DamagedError as error:
            yield from Finding.from_error(error, self.index_path)
            return
        yield from differs
        if count != self.documents:
            problem = f"it has {self.documents:,} documents, but the csv has {count:,}"
            yield Finding.of("size", self._ends_path, problem, found=self.documents, expected=count)

    def _read_footer(self, trailer: bytes) -> tuple[int, int | None]:
        """The documents and the bytes in a token, if there is an `.ends` that goes with the csv."""
        start = (storage.file_size(self._ends_path) or 0) - _FOOTER.size
        if start >= 0 and start % END.itemsize == 0:
            footer = storage.read(self._ends_path, start, _FOOTER.size)
            for width in 2, 4:
                if footer == _FOOTER.pack(_MAGIC, 1, width, trailer):
                    return start // END.itemsize, width
        return 0, None

    def _ends(self, files: RandomAccess) -> Values:
        return super()._ends(files) if self._parsed is None else self._parsed[1:].data

    def _read_offsets(self, first: int, last: int) -> Counts:
        if self._parsed is None:
            return super()._read_offsets(first, last)
        return self._parsed[first : last + 1].copy()


class NpyFormat(TokenFormat):
    name, open, writer = "npy", NpyStore, NpyWriter
    suffixes, dtypes = SUFFIXES, ("uint16", "uint32")

    def owns(self, prefix: str) -> bool:
        """A shard that has lost a file counts too where that is certain, so the loss is seen."""
        data, csv = (prefix + suffix for suffix in SUFFIXES)
        if storage.file_size(data) is None:
            return storage.file_size(prefix + ENDS_SUFFIX) is not None
        paired = _USUAL_NAME.search(prefix) or storage.stat(csv)
        magic = np.lib.format.MAGIC_PREFIX
        return bool(paired) and storage.read(data, 0, len(magic)) != magic

    def prefix_of(self, path: str) -> str | None:
        stems = (path.removesuffix(suffix) for suffix in SUFFIXES if path.endswith(suffix))
        return next(filter(self.owns, stems), None)

    def outputs(self, prefix: str, *, masked: bool) -> list[str]:
        return [*super().outputs(prefix, masked=masked), prefix + ENDS_SUFFIX]


FORMAT = NpyFormat()
