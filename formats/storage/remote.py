"""Objects at URLs, through fsspec. A folder is the objects whose names start with it."""

import errno
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache
from typing import IO, Any, BinaryIO

import numpy.typing as npt

from dprep.formats.base.units import KIB, MIB
from dprep.formats.errors import StorageError
from dprep.formats.storage.common import Stat
from dprep.formats.storage.read_cache import is_recalling, recalled
from dprep.formats.storage.requests import S3_SCHEMES, at_once, request

_FOLDER = Stat("folder", 0, 0)
_WILDCARD = re.compile(r"[*?[]")
_ENDLESS = 1 << 50
_LEAST_FETCH, _READ_AHEAD_FROM, _LARGEST_FETCH = 64 * KIB, 4 * MIB, 16 * MIB
_UPLOAD_PART, _MAX_UPLOAD_PARTS = 16 * MIB, 9000
_WORTH_A_LISTING = 8
_SMALL_READ, _PAGE = MIB, 4 * MIB


@recalled(4096)
def stat(url: str) -> Stat | None:
    def ask(files: Any) -> Stat | None:
        try:
            return _stat_of(files.info(url))
        except FileNotFoundError:
            return None

    found = request("read", url, ask)
    # Some tools mark a folder with an empty object of its name.
    return _FOLDER if found and found.kind == "file" and not found.size and entries(url) else found


def stats(urls: Iterable[str]) -> dict[str, Stat]:
    by_folder = defaultdict(list)
    for url in (urls := list(urls)):
        by_folder[os.path.dirname(url)].append(url)
    listed = {f for f, own in by_folder.items() if len(own) >= _WORTH_A_LISTING and "://" in f}
    single = [url for url in urls if os.path.dirname(url) not in listed]
    found = dict(zip(single, at_once(stat, single), strict=True))
    for listing in at_once(entries, listed):
        found |= listing
    return {url: known for url in urls if (known := found.get(url))}


def list_folder(folder: str) -> list[str]:
    return sorted(map(os.path.basename, entries(folder)))


def glob(pattern: str) -> dict[str, Stat]:
    """As on a disk, which fsspec's own is not: that matches hidden files, and lists them all."""
    scheme, _, rest = pattern.partition("://")
    bucket, *steps = rest.split("/")
    root = f"{scheme}://{bucket}"
    while len(steps) > 1 and (not _WILDCARD.search(steps[0]) or stat(f"{root}/{steps[0]}")):
        root += f"/{steps.pop(0)}"
    if not _WILDCARD.search("".join(steps)):
        return {}
    return dict(_matches(root, steps, cache(all_entries)))


def _matches(
    folder: str, steps: list[str], listed: Callable[[str], dict[str, Stat]]
) -> Iterator[tuple[str, Stat]]:
    step, *rest = steps
    if step == "**" and rest:
        yield from _matches(folder, rest, listed)
    for url, found in listed(folder).items():
        name = os.path.basename(url)
        if fnmatchcase(name, step) and (step.startswith(".") or not name.startswith(".")):
            if not rest:
                yield url, found
            if found.kind == "folder" and (rest or step == "**"):
                yield from _matches(url, steps if step == "**" else rest, listed)


def entries(folder: str) -> dict[str, Stat]:
    return {f"{folder}/{name}": found for name, found in _listing(folder) if name}


def all_entries(folder: str) -> dict[str, Stat]:
    """The same for a folder of inputs, where objects that no path leads to must not be missed."""
    known: dict[str, Stat] = {}
    for name, found in _listing(folder):
        url = f"{folder}/{name}"
        if not name and not folder.startswith(S3_SCHEMES):  # others list the folder itself
            continue
        if not name or url in known:
            problem = "has an object's name too" if name else "has a doubled slash"
            raise StorageError(
                f"cannot read the objects under {url}/, since that folder {problem}",
                "Rename them, or name only the other inputs.",
            )
        known[url] = found
    return known


@recalled(4)
def _listing(folder: str) -> list[tuple[str, Stat]]:
    """Less the empty objects that mark folders."""

    def ask(files: Any) -> list[tuple[str, Stat]]:
        try:
            listing = files.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        start = f"{files._strip_protocol(folder).rstrip('/')}/"
        # A listing of a file holds that file.
        inside = (entry for entry in listing if entry["name"].startswith(start))
        return [(entry["name"][len(start) :].strip("/"), _stat_of(entry)) for entry in inside]

    named = request("list", folder, ask)
    marked = {"", *(name for name, found in named if found == _FOLDER)}
    return [(name, it) for name, it in named if it.size or it == _FOLDER or name not in marked]


def _stat_of(entry: dict[str, Any]) -> Stat:
    if entry["type"] == "directory":
        return _FOLDER
    if etag := entry.get("ETag") or entry.get("etag"):
        return Stat("file", entry["size"], 0, str(etag).strip('"'))
    changed = entry.get("mtime") or entry.get("LastModified") or entry.get("created") or 0
    seconds = changed.timestamp() if isinstance(changed, datetime) else float(changed)
    return Stat("file", entry["size"], int(seconds) * 10**9)


def read(url: str, start: int, size: int) -> bytes:
    if not (0 < size < _SMALL_READ and is_recalling()):
        return _read(url, start, size)
    page, at = divmod(start, _PAGE)
    data = _page(url, page)[at : at + size]
    return data + _page(url, page + 1)[: at + size - _PAGE] if at + size > _PAGE else data


@recalled(8)
def _page(url: str, number: int) -> bytes:
    return _read(url, number * _PAGE, _PAGE)


def _read(url: str, start: int, size: int) -> bytes:
    if (data := _fetch(url, start, size)) is None:
        raise StorageError(f"cannot read {url}: there is no such object", "Check the URL.")
    return data


@recalled(8)
def read_if_present(url: str, size: int) -> bytes | None:
    return _fetch(url, 0, size)


def _fetch(url: str, start: int, size: int) -> bytes | None:
    def ask(files: Any) -> bytes | None:
        try:
            data: bytes = files.cat_file(url, start=start, end=end)
        except FileNotFoundError:
            return None
        except OSError as error:  # S3 refuses a range that starts at the end
            if error.errno != errno.EINVAL or files.size(url) > start:
                raise
            return b""
        if len(data) > end - start:
            raise StorageError(f"cannot read {url}: its server does not serve ranges")
        return data

    end = start + (_ENDLESS if size < 0 else size)
    return request("read", url, ask) if size else b""


def read_ranges(url: str, starts: Iterable[int], size: int) -> list[bytes]:
    return at_once(lambda start: read(url, start, size), starts)


def read_blocks(url: str, size: int, start: int, end: int | None) -> Iterator[bytes]:
    for data in _fetches(url, size, start, _ENDLESS if end is None else end):
        for at in range(0, len(data), size):
            yield data[at : at + size]


def read_into(url: str, start: int, array: npt.NDArray[Any]) -> None:
    unfilled = array.data.cast("B") if array.size else memoryview(b"")
    end = start + len(unfilled)
    for data in _fetches(url, _LARGEST_FETCH, start, end):
        unfilled[: len(data)] = data
        unfilled = unfilled[len(data) :]
    if unfilled:
        raise StorageError(f"cannot read {url}: it ends before byte {end:,}")


def _fetches(url: str, size: int, start: int, end: int) -> Generator[bytes, None, None]:
    """Ranges that double, so a glance is cheap. A long read has its next range on the way."""
    pool, coming = ThreadPoolExecutor(1), None
    try:
        while wanted := max(0, min(size, end - start)):
            data = coming.result() if coming else read(url, start, wanted)
            if len(data) < wanted:
                end = start
            start += len(data)
            size = 2 * size if 2 * size <= _LARGEST_FETCH else size
            if size >= _READ_AHEAD_FROM and start < end:
                coming = pool.submit(read, url, start, min(size, end - start))
            if data:
                yield data
    finally:
        pool.shutdown(wait=False)


class _Reader(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size = url, size
        self._position = self._held_from = 0
        self._held = memoryview(b"")
        self._following: Iterator[bytes] = iter(())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        while not 0 <= (at := self._position - self._held_from) < len(self._held):
            # A short step forward, as over a Parquet file's other columns, keeps the run going.
            if 0 <= at < 2 * len(self._held):
                self._held_from += len(self._held)
            else:
                size = min(max(len(buffer), _LEAST_FETCH), _LARGEST_FETCH)
                self._following = _fetches(self._url, size, self._position, self._size)
                self._held_from = self._position
            self._held = memoryview(b"")  # in case the request fails
            self._held = memoryview(next(self._following, b""))
            if not self._held:
                raise StorageError(f"cannot read {self._url}: it changed while in use")
        data = self._held[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_read(url: str) -> BinaryIO:
    size: int = request("read", url, lambda files: files.size(url))
    return io.BufferedReader(_Reader(url, size))


def upload(file: IO[bytes], size: int, url: str) -> None:
    """The object appears whole, or not at all."""
    part = max(_UPLOAD_PART, size // _MAX_UPLOAD_PARTS)
    # s3fs would hold ten parts of 50 MiB.
    limits = {"chunksize": part, "max_concurrency": 4} if url.split(":")[0] in S3_SCHEMES else {}

    def send(files: Any) -> None:
        os.lseek(file.fileno(), 0, os.SEEK_SET)  # macOS shares the position
        files.put_file(f"/dev/fd/{file.fileno()}", url, **limits)

    request("write", url, send)


def remove(url: str) -> None:
    def ask(files: Any) -> None:
        try:
            files.rm_file(url)
        except FileNotFoundError:
            return

    request("remove", url, ask)


def remove_folder(folder: str) -> None:
    listing = entries(folder)
    at_once(remove, (url for url, found in listing.items() if found.kind == "file"))
    for url, found in listing.items():
        if found.kind == "folder":
            remove_folder(url)
