"""The one door to files. Paths are strings, and a refusal by the system is a `StorageError`."""

import errno
import fcntl
import glob as globbing
import os
import shutil
import stat as modes
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

from dprep.formats.errors import StorageError
from dprep.formats.units import MIB

Bytes: TypeAlias = bytes | bytearray | memoryview | npt.NDArray[Any]

_WRITEBACK_STEP = 16 * MIB
_NO_SPACE = "Free some space, then run the same command: it resumes."
_CURES = {
    errno.ENOSPC: _NO_SPACE,
    errno.EDQUOT: _NO_SPACE,
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or lower --shard-size.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Choose a folder that can be written to.",
    errno.ENOENT: "Check the path.",
}


class Stat(NamedTuple):
    kind: Literal["file", "folder", "other"]
    size: int
    mtime_ns: int


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot {action} {path}: {error.strerror or error}", _CURES.get(error.errno or 0, "")
        ) from error


def absolute(path: str | os.PathLike[str]) -> str:
    if "://" in (text := os.fspath(path)):
        scheme = text.partition("://")[0]
        raise StorageError(f"cannot open {scheme}:// URLs", "Copy or mount the files locally.")
    return os.path.abspath(os.path.expanduser(text))


def stat(path: str) -> Stat | None:
    with explained("read", path):
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
    if modes.S_ISREG(found.st_mode):
        return Stat("file", found.st_size, found.st_mtime_ns)
    return Stat("folder" if modes.S_ISDIR(found.st_mode) else "other", 0, found.st_mtime_ns)


def stats(paths: Iterable[str]) -> dict[str, Stat]:
    """Those of the paths that exist."""
    return {path: found for path in paths if (found := stat(path))}


def is_folder(path: str) -> bool:
    return (found := stat(path)) is not None and found.kind == "folder"


def file_size(path: str) -> int | None:
    return found.size if (found := stat(path)) and found.kind == "file" else None


def real_path(path: str) -> str:
    return os.path.realpath(path)


def list_folder(folder: str) -> list[str]:
    """The names in a folder, or none if it does not exist."""
    with explained("list", folder):
        return sorted(os.listdir(folder)) if is_folder(folder) else []


def glob(pattern: str) -> list[str]:
    """The matches of an absolute pattern. Folders that exist are not taken for patterns."""
    root = os.path.dirname(pattern)
    while not is_folder(root):
        root = os.path.dirname(root)
    matches = globbing.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return [os.path.normpath(os.path.join(root, match)) for match in matches]


def open_read(path: str) -> BinaryIO:
    with explained("read", path):
        return open(path, "rb")


def read_blocks(path: str, size: int, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """The bytes from `start` up to `end` or the end of the file, `size` at a time."""
    with explained("read", path), open(path, "rb") as file:
        file.seek(start)
        while block := file.read(size if end is None else min(size, end - start)):
            start += len(block)
            yield block


def read(path: str, start: int = 0, size: int = -1) -> bytes:
    with explained("read", path), open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def read_if_present(path: str, size: int = -1) -> bytes | None:
    """For a file that another process may remove at any moment."""
    absent = FileNotFoundError, NotADirectoryError
    with explained("read", path), suppress(*absent), open(path, "rb") as file:
        return file.read(size)
    return None


def read_ranges(path: str, starts: Iterable[int], size: int) -> list[bytes]:
    with explained("read", path), open(path, "rb", buffering=0) as file:
        return [os.pread(file.fileno(), size, start) for start in starts]


def read_into(path: str, start: int, array: npt.NDArray[Any]) -> None:
    """Fill a contiguous array with the bytes from `start` on."""
    with explained("read", path), open(path, "rb", buffering=0) as file:
        _fill(file.fileno(), start, array)


def _fill(descriptor: int, start: int, array: npt.NDArray[Any]) -> None:
    unfilled = array.data.cast("B") if array.size else memoryview(b"")
    while unfilled:
        if not (count := os.preadv(descriptor, [unfilled], start)):
            raise OSError(f"it ends before byte {start + len(unfilled):,}")
        unfilled, start = unfilled[count:], start + count


def map_bytes(path: str) -> npt.NDArray[np.uint8]:
    """A whole file as a read-only array, which holds one descriptor while it lives."""
    with explained("read", path):
        return np.asarray(np.memmap(path, np.uint8, "r"))


def make_folder(folder: str) -> None:
    with explained("create the folder", folder):
        os.makedirs(folder, exist_ok=True)


def link(existing: str, path: str) -> bool:
    """Give a file a second name, if the file system can."""
    make_folder(os.path.dirname(path))
    remove(path)
    try:
        os.link(existing, path)
    except OSError:
        return False
    sync_folder(os.path.dirname(path))
    return True


def remove(path: str) -> None:
    with explained("remove", path), suppress(FileNotFoundError):
        os.remove(path)


def remove_all(paths: Iterable[str]) -> None:
    for path in paths:
        remove(path)


def remove_folder(folder: str) -> None:
    def unless_gone(function: object, path: str, error: Any) -> None:
        if not isinstance(error[1], FileNotFoundError):
            raise error[1]

    with explained("remove", folder):
        shutil.rmtree(folder, onerror=unless_gone)


def sync_folder(folder: str) -> None:
    """Make the renames and removals in a folder survive a power cut."""
    with explained("write", folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot
                raise
        finally:
            os.close(descriptor)


def free_bytes(folder: str) -> int:
    while not is_folder(folder):
        folder = os.path.dirname(folder)
    with explained("read", folder):
        return shutil.disk_usage(folder).free


@contextmanager
def locked(path: str, on_wait: Callable[[], None], *, shared: bool = False) -> Iterator[None]:
    """Hold a lock that ends with this process, where the file system has locks."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with explained("write", path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


class Spill:
    """A nameless file for what must not grow in memory. It vanishes with its process."""

    def __init__(self, folder: str | None = None) -> None:
        self._place = f"a temporary file in {folder or tempfile.gettempdir()}"
        with explained("write", self._place):
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, data: Bytes) -> None:
        with explained("write", self._place):
            self.file.write(data)  # type: ignore[arg-type]
            self.file.flush()

    def read_into(self, start: int, array: npt.NDArray[Any]) -> None:
        with explained("read", self._place):
            _fill(self.file.fileno(), start, array)

    def rewind(self) -> None:
        """Write over it from the start."""
        self.file.seek(0)

    def read(self, start: int, size: int) -> bytes:
        with explained("read", self._place):
            return os.pread(self.file.fileno(), size, start)

    def blocks(self, size: int) -> Iterator[bytes]:
        with explained("read", self._place):
            self.file.seek(0)
            while block := self.file.read(size):
                yield block

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()


class Checksum:
    """The checksum that manifests hold: XXH3, 128 bits."""

    def __init__(self) -> None:
        self._state = xxhash.xxh3_128()

    def update(self, data: Bytes) -> None:
        self._state.update(data)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self._state.hexdigest()


def checksum_of(*parts: Bytes) -> str:
    checksum = Checksum()
    for part in parts:
        checksum.update(part)
    return str(checksum)


def checksum_file(path: str) -> str:
    checksum = Checksum()
    for block in read_blocks(path, MIB):
        checksum.update(block)
    return str(checksum)


class StagedFile:
    """A file that takes its name only once it is whole and on disk."""

    def __init__(self, path: str, staging_folder: str) -> None:
        self.path = path
        self.size = 0
        self.checksum = Checksum()
        self._flushed = 0
        self._temporary = os.path.join(staging_folder, uuid.uuid4().hex)
        with explained("write", path):
            self._file = open(self._temporary, "xb")  # noqa: SIM115

    def write(self, data: Bytes) -> None:
        self.checksum.update(data)
        with explained("write", self.path):
            self.size += self._file.write(data)  # type: ignore[arg-type]
        if self.size - self._flushed >= _WRITEBACK_STEP and hasattr(os, "posix_fadvise"):
            # Starts the disk on these pages now, which leaves the final fsync little to wait for.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size

    def rewrite_start(self, data: bytes) -> None:
        """For a header that is known only at the end. The file is read again for its checksum."""
        with explained("write", self.path):
            self._file.seek(0)
            self._file.write(data)
            self._file.seek(0, os.SEEK_END)
        self.checksum = Checksum()
        for block in read_blocks(self._temporary, MIB):
            self.checksum.update(block)

    def commit(self) -> None:
        folder = os.path.dirname(self.path)
        make_folder(folder)
        with explained("write", self.path):
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._temporary, self.path)
        sync_folder(folder)

    def discard(self) -> None:
        """Drop the file, unless it was committed."""
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.remove(self._temporary)
