"""All file access. A path is a local path or a URL, and a failure is a `StorageError`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, BinaryIO, TypeVar

import numpy as np
import numpy.typing as npt

from dprep.formats.base.units import MIB, UNLIMITED
from dprep.formats.errors import StorageError
from dprep.formats.storage import local, remote
from dprep.formats.storage.common import Bytes as Bytes
from dprep.formats.storage.common import Checksum as Checksum
from dprep.formats.storage.common import Stat as Stat
from dprep.formats.storage.common import checksum_of as checksum_of
from dprep.formats.storage.common import explained as explained
from dprep.formats.storage.read_cache import cached_reads as cached_reads
from dprep.formats.storage.requests import concurrent_map
from dprep.formats.storage.staged import Spill as Spill
from dprep.formats.storage.staged import StagedFile as StagedFile
from dprep.formats.storage.urls import absolute as absolute
from dprep.formats.storage.urls import is_url as is_url
from dprep.formats.storage.urls import redact as redact
from dprep.formats.storage.urls import relative as relative
from dprep.formats.storage.urls import resolve as resolve

Item = TypeVar("Item")
Result = TypeVar("Result")


def each(
    function: Callable[[Item], Result], items: Sequence[Item], path: Callable[[Item], str] = str
) -> list[Result]:
    """`function` of every item, in order. Items whose paths are URLs run concurrently."""
    if any(is_url(path(item)) for item in items):
        return concurrent_map(function, items)
    return list(map(function, items))


def stat(path: str) -> Stat | None:
    return remote.stat(path) if is_url(path) else local.stat(path)


def stats(paths: Iterable[str]) -> dict[str, Stat]:
    """The stats of the paths that exist. Many objects in one folder take only a listing."""
    paths = list(paths)
    return local.stats(p for p in paths if not is_url(p)) | remote.stats(filter(is_url, paths))


def is_folder(path: str) -> bool:
    return (found := stat(path)) is not None and found.kind == "folder"


def file_size(path: str) -> int | None:
    return found.size if (found := stat(path)) and found.kind == "file" else None


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def real_paths(paths: Iterable[str]) -> list[str]:
    """`real_path` of many files, with each folder resolved once."""
    real_folder = cache(real_path)

    def real(path: str) -> str:
        if is_url(path) or os.path.islink(path):
            return real_path(path)
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    return list(map(real, paths))


def list_folder(folder: str) -> list[str]:
    """The names in a folder, or none if it does not exist."""
    return remote.list_folder(folder) if is_url(folder) else local.list_folder(folder)


def glob(pattern: str) -> list[str]:
    """The matches of an absolute pattern. Folders that exist are not taken for patterns."""
    return list(remote.glob(pattern)) if is_url(pattern) else local.glob(pattern)


def folder_stats(folder: str) -> Mapping[str, Stat | None]:
    """What `list_folder` finds, by path. A link to nothing has no `Stat`."""
    if is_url(folder):
        return remote.all_entries(folder)
    paths = (os.path.join(folder, name) for name in local.list_folder(folder))
    return {path: local.stat(path) for path in paths}


def glob_stats(pattern: str) -> Mapping[str, Stat | None]:
    """Like `folder_stats`, for the matches of a pattern."""
    if is_url(pattern):
        return remote.glob(pattern)
    return {path: local.stat(path) for path in local.glob(pattern)}


def open_read(path: str) -> BinaryIO:
    return remote.open_read(path) if is_url(path) else local.open_read(path)


def read_blocks(path: str, size: int, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """The bytes from `start` up to `end` or the end of the file, `size` at a time."""
    return (remote.read_blocks if is_url(path) else local.read_blocks)(path, size, start, end)


def read(path: str, start: int = 0, size: int = -1) -> bytes:
    return (remote.read if is_url(path) else local.read)(path, start, size)


def read_if_present(path: str, size: int = -1) -> bytes | None:
    """For a file that another process may remove at any moment."""
    return (remote.read_if_present if is_url(path) else local.read_if_present)(path, size)


def read_ranges(path: str, starts: Iterable[int], size: int) -> list[bytes]:
    return (remote.read_ranges if is_url(path) else local.read_ranges)(path, starts, size)


def read_into(path: str, start: int, array: npt.NDArray[Any]) -> None:
    """Fill a contiguous array with the bytes from `start` on."""
    (remote.read_into if is_url(path) else local.read_into)(path, start, array)


def map_bytes(path: str) -> npt.NDArray[np.uint8]:
    """A whole file as a read-only array, which holds one descriptor while it lives."""
    if is_url(path):
        raise StorageError(f"cannot map {path} into memory", "Copy or mount the files locally.")
    with explained("read", path):
        return np.asarray(np.memmap(path, np.uint8, "r"))


def checksum_file(path: str) -> str:
    checksum = Checksum()
    for block in read_blocks(path, MIB):
        checksum.update(block)
    return str(checksum)


def make_folder(folder: str) -> None:
    if not is_url(folder):
        local.make_folder(folder)


def require_writable(folder: str) -> None:
    """Raise unless the folder is writable, or could be created."""
    if not is_url(folder):
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
            raise StorageError(f"{folder} is not a folder that you can write to", "Choose another.")


def link(existing: str, path: str) -> bool:
    """Make a hard link, and say whether the file system allowed it."""
    return not (is_url(existing) or is_url(path)) and local.link(existing, path)


def remove(path: str) -> None:
    (remote.remove if is_url(path) else local.remove)(path)


def remove_all(paths: Iterable[str]) -> None:
    each(remove, list(paths))


def remove_folder(folder: str) -> None:
    (remote.remove_folder if is_url(folder) else local.remove_folder)(folder)


def sync_folder(folder: str) -> None:
    """Make the renames and removals in a folder survive a power cut."""
    if not is_url(folder):
        local.sync_folder(folder)


def free_bytes(folder: str) -> int:
    return UNLIMITED if is_url(folder) else local.free_bytes(folder)


def locked(
    path: str, on_wait: Callable[[], None], *, shared: bool = False
) -> AbstractContextManager[None]:
    """Hold a lock that ends with this process, where the file system has locks."""
    return nullcontext() if is_url(path) else local.locked(path, on_wait, shared)
