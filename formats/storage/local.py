"""Files on a disk or a mount."""

import errno
import fcntl
import glob as globbing
import os
import shutil
import stat as modes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy.typing as npt

from dprep.formats.storage.common import Stat, explained

_STALE_ATTEMPTS = 5


def stat(path: str) -> Stat | None:
    with explained("read", path):
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):  # ValueError: a NUL in it
            return None
    if modes.S_ISREG(found.st_mode):
        return Stat("file", found.st_size, found.st_mtime_ns)
    return Stat("folder" if modes.S_ISDIR(found.st_mode) else "other", 0, found.st_mtime_ns)


def stats(paths: Iterable[str]) -> dict[str, Stat]:
    """Up to date, even if another machine has only just written the files."""
    for folder in set(map(os.path.dirname, paths := list(paths))):
        _refresh_nfs_cache(folder)
    return {path: found for path in paths if (found := stat(path))}


def _refresh_nfs_cache(folder: str) -> None:
    """NFS remembers for up to a minute that a name was missing, unless its folder is opened."""
    if not _try_open(folder) and (parent := os.path.dirname(folder)) != folder:
        _refresh_nfs_cache(parent)
        _try_open(folder)


def _try_open(folder: str) -> bool:
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return False
    return True


def list_folder(folder: str) -> list[str]:
    with explained("list", folder):
        found = stat(folder)
        return sorted(os.listdir(folder)) if found and found.kind == "folder" else []


def glob(pattern: str) -> list[str]:
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    matches = globbing.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return [os.path.normpath(os.path.join(root, match)) for match in matches]


def open_read(path: str) -> BinaryIO:
    with explained("read", path):
        return open(path, "rb")


def read_blocks(path: str, size: int, start: int, end: int | None) -> Iterator[bytes]:
    with explained("read", path), open(path, "rb") as file:
        file.seek(start)
        while block := file.read(size if end is None else min(size, end - start)):
            start += len(block)
            yield block


def read(path: str, start: int, size: int) -> bytes:
    with explained("read", path), open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def read_if_present(path: str, size: int) -> bytes | None:
    with explained("read", path), suppress(FileNotFoundError, NotADirectoryError):
        for attempts_left in reversed(range(_STALE_ATTEMPTS)):
            try:
                with open(path, "rb") as file:
                    return file.read(size)
            except OSError as error:  # on NFS, another machine may have replaced it meanwhile
                if error.errno != errno.ESTALE or not attempts_left:
                    raise
    return None


def read_ranges(path: str, starts: Iterable[int], size: int) -> list[bytes]:
    with explained("read", path), open(path, "rb", buffering=0) as file:
        return [os.pread(file.fileno(), size, start) for start in starts]


def read_into(path: str, start: int, array: npt.NDArray[Any]) -> None:
    with explained("read", path), open(path, "rb", buffering=0) as file:
        pread_into(file.fileno(), start, array)


def pread_into(descriptor: int, start: int, array: npt.NDArray[Any]) -> None:
    unfilled = array.data.cast("B") if array.size else memoryview(b"")
    while unfilled:
        if not (count := os.preadv(descriptor, [unfilled], start)):
            raise OSError(f"it ends before byte {start + len(unfilled):,}")
        unfilled, start = unfilled[count:], start + count


def make_folder(folder: str) -> None:
    with explained("create the folder", folder):
        os.makedirs(folder, exist_ok=True)


def link(existing: str, path: str) -> bool:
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


def remove_folder(folder: str) -> None:
    def ignore_missing(function: object, path: str, error: Any) -> None:
        if not isinstance(error[1], FileNotFoundError):
            raise error[1]

    with explained("remove", folder):
        shutil.rmtree(folder, onerror=ignore_missing)


def sync_folder(folder: str) -> None:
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
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    with explained("read", folder):
        return shutil.disk_usage(folder).free


@contextmanager
def locked(path: str, on_wait: Callable[[], None], shared: bool) -> Iterator[None]:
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
