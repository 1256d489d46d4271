"""Files that are being written: spills, and outputs that are not yet published."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import numpy.typing as npt

from dprep.formats.base.units import MIB
from dprep.formats.storage import local, remote
from dprep.formats.storage.common import Bytes, Checksum, explained
from dprep.formats.storage.urls import is_url

_WRITEBACK_STEP = 16 * MIB
# Small enough to be in the processor's cache between reading and checksumming.
_CACHED_BLOCK = MIB // 4


class Spill:
    """An anonymous temporary file, for data that must not grow in memory."""

    def __init__(self, folder: str | None = None) -> None:
        folder = None if folder and is_url(folder) else folder
        self._place = f"a temporary file in {folder or tempfile.gettempdir()}"
        with explained("write", self._place):
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, data: Bytes) -> None:
        with explained("write", self._place):
            self.file.write(data)  # type: ignore[arg-type]
            self.file.flush()

    def read_into(self, start: int, array: npt.NDArray[Any]) -> None:
        with explained("read", self._place):
            local.pread_into(self.file.fileno(), start, array)

    def rewind(self) -> None:
        """Write over it from the start."""
        self.file.seek(0)

    def read(self, start: int, size: int) -> bytes:
        """Fewer bytes only at the file's end, although the system reads at most 2 GiB at once."""
        parts = []
        with explained("read", self._place):
            while size and (part := os.pread(self.file.fileno(), size, start)):
                parts.append(part)
                start, size = start + len(part), size - len(part)
        return b"".join(parts)

    def blocks(self, size: int) -> Iterator[bytes]:
        with explained("read", self._place):
            self.file.seek(0)
            while block := self.file.read(size):
                yield block

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()


class StagedFile:
    """A file that appears at its path only once it is complete and on disk.

    An object is written to the temporary folder and then uploaded, because fsspec publishes
    a truncated object when a write to it fails.
    """

    def __init__(self, path: str, staging_folder: str | None) -> None:
        """A local file without a staging folder can only be discarded."""
        self.path = path
        self.size = 0
        self.checksum = Checksum()
        self._flushed = 0
        self._start_pending = False
        self._file: IO[bytes]
        folder = None if is_url(path) else staging_folder
        self._temporary = folder and os.path.join(folder, uuid.uuid4().hex)
        self._place = path if self._temporary else f"{path} through {tempfile.gettempdir()}"
        with explained("write", self._place):
            # An anonymous file leaves nothing behind on a machine where its process is killed.
            self._file = (
                open(self._temporary, "x+b") if self._temporary else tempfile.TemporaryFile()  # noqa: SIM115
            )

    def write(self, data: Bytes) -> None:
        if not self._start_pending:
            self.checksum.update(data)
        with explained("write", self._place):
            self.size += self._file.write(data)  # type: ignore[arg-type]
        behind = self.size - self._flushed >= _WRITEBACK_STEP
        if behind and self._temporary and hasattr(os, "posix_fadvise"):
            # Starts writeback of these pages now, so the final fsync has little to wait for.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size

    def draft_start(self, data: bytes) -> None:
        """Write a placeholder header. `rewrite_start` replaces it and takes the checksum."""
        self._start_pending = True
        self.write(data)

    def rewrite_start(self, data: bytes) -> None:
        """For a header that is known only at the end. The file is read again for its checksum."""
        self.checksum, self._start_pending = Checksum(), False
        block = memoryview(bytearray(_CACHED_BLOCK))
        with explained("write", self._place):
            self._file.seek(0)
            self._file.write(data)
            self._file.seek(0)
            while size := self._file.readinto(block):  # type: ignore[attr-defined]
                self.checksum.update(block[:size])

    def starts_with(self, path: str) -> bool:
        """Whether another file's bytes are all of this one's, or its first."""
        with explained("read", self._place):
            self._file.seek(0)
            blocks = (remote if is_url(path) else local).read_blocks(path, MIB, 0, None)
            return all(self._file.read(len(block)) == block for block in blocks)

    def commit(self) -> None:
        assert not self._start_pending, f"{self.path} still has its draft of a header"
        with explained("write", self._place):
            self._file.flush()
        if self._temporary is None:
            with self._file:
                remote.upload(self._file, self.size, self.path)
            return
        folder = os.path.dirname(self.path)
        local.make_folder(folder)
        with explained("write", self.path):
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._temporary, self.path)
        local.sync_folder(folder)

    def discard(self) -> None:
        """Drop the file, unless it was committed."""
        with suppress(OSError):
            self._file.close()
        if self._temporary:
            with suppress(OSError):
                os.remove(self._temporary)
