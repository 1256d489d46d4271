"""NumPy's `.npz`, written as a stream and uncompressed, so that its members can be mapped."""

import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.errors import DamagedError
from dprep.formats.findings import Finding
from dprep.formats.storage import npy

MULTI_HOT_MEMBERS = list(map(str, range(SPARSE)))

_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(KeyError, ValueError, OSError, OverflowError),
)


class _ZipSink:
    """Adapts a staged file for zipfile. Without `seek`, sizes follow each member."""

    def __init__(self, file: storage.StagedFile) -> None:
        self._file = file

    def write(self, data: bytes) -> int:
        before = self._file.size
        self._file.write(data)
        return self._file.size - before

    def flush(self) -> None:
        pass


class NewMember(NamedTuple):
    name: str
    dtype: npt.DTypeLike
    shape: tuple[int, ...]
    blocks: Iterable[npt.NDArray[Any]]


def write_members(file: storage.StagedFile, members: Iterable[NewMember]) -> None:
    with zipfile.ZipFile(cast(IO[bytes], _ZipSink(file)), "w") as archive:
        for name, dtype, shape, blocks in members:
            # A bare ZipInfo has a fixed date, so the bytes do not depend on the clock.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                member.write(npy.header(dtype, shape))
                for block in blocks:
                    member.write(np.ascontiguousarray(block, dtype).ravel().data.cast("B"))


class ArchiveMember(NamedTuple):
    layout: npy.NpyLayout
    start: int
    """Where its `.npy` header starts. The checksum covers that too."""
    crc32: int


def read_members(path: str, names: list[str]) -> list[ArchiveMember]:
    """Where each array lies in the file."""
    with _explained(path, names):
        return [_locate(path, member) for member in _entries(path, names)]


def read_arrays(path: str, names: list[str]) -> list[npy.Array]:
    """Also those that cannot be mapped, as `numpy.savez_compressed` writes them."""
    with _explained(path, names):
        return [
            npy.Array(path, _locate(path, member).layout)
            if member.compress_type == zipfile.ZIP_STORED
            else _CompressedArray.of(path, name)
            for name, member in zip(names, _entries(path, names), strict=True)
        ]


@contextmanager
def _explained(path: str, names: list[str]) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        files = [f"{name}.npy" for name in names]
        listed = ", ".join(files) if len(files) < SPARSE else f"{files[0]} to {files[-1]}"
        message = f"{path} is not an archive of {listed}: {error}"
        raise Finding(rule="header", file=path, message=message).error(npy.REWRITE_CURE) from error


def _entries(path: str, names: list[str]) -> list[zipfile.ZipInfo]:
    with storage.open_read(path) as file, zipfile.ZipFile(file) as archive:
        return [archive.getinfo(f"{name}.npy") for name in names]


def _locate(path: str, member: zipfile.ZipInfo) -> ArchiveMember:
    if member.compress_type != zipfile.ZIP_STORED:
        raise DamagedError(
            f"{path} is compressed, so it cannot be mapped", "Write it with numpy.savez."
        )
    header = storage.read(path, member.header_offset, _LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size:
        raise ValueError(f"{member.filename} starts past the end")
    start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    return ArchiveMember(npy.read_layout(path, start, start + member.file_size), start, member.CRC)


@dataclass(frozen=True)
class _CompressedArray(npy.Array):
    """Quick to read only in order. One in Fortran's order is read at a place for each column."""

    name: str
    stream_count: int
    streams: list[IO[bytes]] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, path: str, name: str) -> "_CompressedArray":
        with storage.open_read(path) as file, zipfile.ZipFile(file).open(f"{name}.npy") as stream:
            layout, by_column = npy.parse_header(path, stream.read(npy.MAX_HEADER))
        return cls(path, layout, name, layout.shape[-1] if by_column and layout.shape[1:] else 1)

    def read(self, start: int, stop: int) -> npt.NDArray[Any]:
        dtype, shape, offset = self.layout
        stop, row_bytes = min(stop, self.rows), dtype.itemsize * self.width // self.stream_count
        with _explained(self.path, [self.name]):
            if not self.streams:
                archive = zipfile.ZipFile(storage.open_read(self.path))
                self.streams.extend(
                    archive.open(f"{self.name}.npy") for _ in range(self.stream_count)
                )
            columns = []
            for column, stream in enumerate(self.streams):
                stream.seek(offset + (column * self.rows + start) * row_bytes)
                columns.append(np.frombuffer(stream.read((stop - start) * row_bytes), dtype))
            return np.column_stack(columns).reshape(stop - start, *shape[1:])
