"""The `.npz` of multi-hot ids: members `0.npy` to `25.npy`, uncompressed so they can be mapped."""

import struct
import zipfile
from collections.abc import Iterable
from typing import IO, NamedTuple, cast

import numpy as np

from dprep.formats import storage
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.rows import Int32s
from dprep.formats.errors import DamagedError
from dprep.formats.findings import Finding
from dprep.formats.storage import npy

_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP_ERRORS = zipfile.BadZipFile, KeyError, ValueError, NotImplementedError, OSError, OverflowError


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


def write_members(
    file: storage.StagedFile, members: Iterable[tuple[tuple[int, int], Iterable[Int32s]]]
) -> None:
    """Write each feature from its shape and its blocks of rows."""
    with zipfile.ZipFile(cast(IO[bytes], _ZipSink(file)), "w") as archive:
        for feature, (shape, blocks) in enumerate(members):
            # A bare ZipInfo has a fixed date, so the bytes do not depend on the clock.
            with archive.open(zipfile.ZipInfo(f"{feature}.npy"), "w", force_zip64=True) as member:
                member.write(npy.header(np.int32, shape))
                for block in blocks:
                    member.write(block.data.cast("B"))


class ArchiveMember(NamedTuple):
    layout: npy.NpyLayout
    start: int
    """Where its `.npy` header starts. The checksum covers that too."""
    crc32: int


def read_members(path: str) -> list[ArchiveMember]:
    """Where each feature's array lies in the file."""
    try:
        with storage.open_read(path) as file, zipfile.ZipFile(file) as archive:
            members = [archive.getinfo(f"{feature}.npy") for feature in range(SPARSE)]
        return [_locate(path, member) for member in members]
    except _ZIP_ERRORS as error:
        message = f"{path} is not an archive of 0.npy to 25.npy: {error}"
        raise Finding(rule="header", file=path, message=message).error(npy.REWRITE_CURE) from error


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
