"""What disks and object stores have in common: stats, checksums and error messages."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy.typing as npt
import xxhash

from dprep.formats.errors import StorageError

Bytes: TypeAlias = bytes | bytearray | memoryview | npt.NDArray[Any]

_NO_SPACE = "Free some space, then run the same command: it resumes."
_CURES = {
    errno.ENOSPC: _NO_SPACE,
    errno.EDQUOT: _NO_SPACE,
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or write smaller shards.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Choose a folder that can be written to.",
    errno.ENOENT: "Check the path.",
}


class Stat(NamedTuple):
    kind: Literal["file", "folder", "other"]
    size: int
    mtime_ns: int
    etag: str = ""
    """An object's ETag, which is used instead of its time to detect changes."""


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that names the path and a cure."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot {action} {path}: {error.strerror or error}", _CURES.get(error.errno or 0, "")
        ) from error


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
