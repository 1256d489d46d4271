"""Objects at URLs, through fsspec. A folder is the objects whose names start with it."""

import errno
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache
from typing import IO, Any, BinaryIO

import numpy.typing as npt

from dprep.formats.base.units import KIB, MIB
from dprep.formats.errors import StorageError
from dprep.formats.storage.common import Stat
from dprep.formats.storage.read_cache import cacheable, is_caching
from dprep.formats.storage.requests import S3_SCHEMES, concurrent_map, request

MIN_FETCH, READ_AHEAD_FROM, MAX_FETCH = 64 * KIB, 4 * MIB, 16 * MIB
"""Sequential reads fetch ranges that double in size, and prefetch once those are large."""
SMALL_READ, PAGE = MIB, 4 * MIB
"""Within `cached_reads`, a read of less than `SMALL_READ` bytes fetches and keeps its page."""
UPLOAD_PART = 16 * MIB
"""The size of a multipart upload's parts, unless that would make too many."""

_MAX_UPLOAD_PARTS = 9000
_MIN_URLS_FOR_LISTING = 8
_FOLDER = Stat("folder", 0, 0)
_WILDCARD = re.compile(r"[*?[]")
_NO_END = 1 << 50


@cacheable(4096)
def stat(url: str) -> Stat | None:
    def send(files: Any) -> Stat | None:
        try:
            return _stat_of(files.info(url))
        except FileNotFoundError:
            return None

    found = request("read", url, send)
    # Some tools mark a folder with an empty object of its name.
    return _FOLDER if found and found.kind == "file" and not found.size and entries(url) else found


def stats(urls: Iterable[str]) -> dict[str, Stat]:
    by_folder = defaultdict(list)
    for url in (urls := list(urls)):
        by_folder[os.path.dirname(url)].append(url)
    listed = {f for f, own in by_folder.items() if len(own) >= _MIN_URLS_FOR_LISTING and "://" in f}
    single = [url for url in urls if os.path.dirname(url) not in listed]
    found = dict(zip(single, concurrent_map(stat, single), strict=True))
    for listing in concurrent_map(entries, listed):
        found |= listing
    return {url: known for url in urls if (known := found.get(url))}


def list_folder(folder: str) -> list[str]:
    return sorted(map(os.path.basename, entries(folder)))


def glob(pattern: str) -> dict[str, Stat]:
    """Matches as on a disk. fsspec's glob matches hidden files, and lists every object."""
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
    """Like `entries`, but refuses objects that no path can name, so that no input is missed."""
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


@cacheable(4)
def _listing(folder: str) -> list[tuple[str, Stat]]:
    """Names and stats, without the empty objects that mark folders."""

    def send(files: Any) -> list[tuple[str, Stat]]:
        try:
            listing = files.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        start = f"{files._strip_protocol(folder).rstrip('/')}/"
        # A listing of a file holds that file.
        inside = (entry for entry in listing if entry["name"].startswith(start))
        return [(entry["name"][len(start) :].strip("/"), _stat_of(entry)) for entry in inside]

    named = request("list", folder, send)
    marked = {"", *(name for name, found in named if found == _FOLDER)}
    return [(name, s) for name, s in named if s.size or s == _FOLDER or name not in marked]


def _stat_of(entry: dict[str, Any]) -> Stat:
    if entry["type"] == "directory":
        return _FOLDER
    if etag := entry.get("ETag") or entry.get("etag"):
        return Stat("file", entry["size"], 0, str(etag).strip('"'))
    changed = entry.get("mtime") or entry.get("LastModified") or entry.get("created") or 0
    seconds = changed.timestamp() if isinstance(changed, datetime) else float(changed)
    return Stat("file", entry["size"], int(seconds) * 10**9)


def read(url: str, start: int, size: int) -> bytes:
    if not (0 < size < SMALL_READ and is_caching()):
        return _read(url, start, size)
    page, at = divmod(start, PAGE)
    data = _page(url, page)[at : at + size]
    return data + _page(url, page + 1)[: at + size - PAGE] if at + size > PAGE else data


@cacheable(8)
def _page(url: str, number: int) -> bytes:
    return _read(url, number * PAGE, PAGE)


def _read(url: str, start: int, size: int) -> bytes:
    if (data := _fetch(url, start, size)) is None:
        raise StorageError(f"cannot read {url}: there is no such object", "Check the URL.")
    return data


@cacheable(8)
def read_if_present(url: str, size: int) -> bytes | None:
    return _fetch(url, 0, size)


def _fetch(url: str, start: int, size: int) -> bytes | None:
    def send(files: Any) -> bytes | None:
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

    end = start + (_NO_END if size < 0 else size)
    return request("read", url, send) if size else b""


def read_ranges(url: str, starts: Iterable[int], size: int) -> list[bytes]:
    return concurrent_map(lambda start: read(url, start, size), starts)


def read_blocks(url: str, size: int, start: int, end: int | None) -> Iterator[bytes]:
    for data in _fetches(url, size, start, _NO_END if end is None else end):
        for at in range(0, len(data), size):
            yield data[at : at + size]


def read_into(url: str, start: int, array: npt.NDArray[Any]) -> None:
    unfilled = array.data.cast("B") if array.size else memoryview(b"")
    end = start + len(unfilled)
    for data in _fetches(url, MAX_FETCH, start, end):
        unfilled[: len(data)] = data
        unfilled = unfilled[len(data) :]
    if unfilled:
        raise StorageError(f"cannot read {url}: it ends before byte {end:,}")


def _fetches(url: str, size: int, start: int, end: int) -> Generator[bytes, None, None]:
    """Ranges that double in size, so a short read is cheap. A long one prefetches the next."""
    pool, prefetch = ThreadPoolExecutor(1), None
    try:
        while wanted := max(0, min(size, end - start)):
            data = prefetch.result() if prefetch else read(url, start, wanted)
            if len(data) < wanted:
                end = start
            start += len(data)
            size = 2 * size if 2 * size <= MAX_FETCH else size
            if size >= READ_AHEAD_FROM and start < end:
                prefetch = pool.submit(read, url, start, min(size, end - start))
            if data:
                yield data
    finally:
        pool.shutdown(wait=False)


class _ObjectReader(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size = url, size
        self._position = self._buffer_start = 0
        self._buffer = memoryview(b"")
        self._next_ranges: Iterator[bytes] = iter(())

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
        while not 0 <= (at := self._position - self._buffer_start) < len(self._buffer):
            # A short step forward, as over a Parquet file's other columns, does not start over.
            if 0 <= at < 2 * len(self._buffer):
                self._buffer_start += len(self._buffer)
            else:
                size = min(max(len(buffer), MIN_FETCH), MAX_FETCH)
                self._next_ranges = _fetches(self._url, size, self._position, self._size)
                self._buffer_start = self._position
            self._buffer = memoryview(b"")  # in case the request fails
            self._buffer = memoryview(next(self._next_ranges, b""))
            if not self._buffer:
                raise StorageError(f"cannot read {self._url}: it changed while in use")
        data = self._buffer[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_read(url: str) -> BinaryIO:
    size: int = request("read", url, lambda files: files.size(url))
    return io.BufferedReader(_ObjectReader(url, size))


def upload(file: IO[bytes], size: int, url: str) -> None:
    """The object appears whole, or not at all."""
    part = max(UPLOAD_PART, size // _MAX_UPLOAD_PARTS)
    # s3fs would hold ten parts of 50 MiB.
    limits = {"chunksize": part, "max_concurrency": 4} if url.split(":")[0] in S3_SCHEMES else {}

    def send(files: Any) -> None:
        os.lseek(file.fileno(), 0, os.SEEK_SET)  # macOS shares the position
        files.put_file(f"/dev/fd/{file.fileno()}", url, **limits)

    request("write", url, send)


def remove(url: str) -> None:
    def send(files: Any) -> None:
        with suppress(FileNotFoundError):
            files.rm_file(url)

    request("remove", url, send)


def remove_folder(folder: str) -> None:
    listing = entries(folder)
    concurrent_map(remove, (url for url, found in listing.items() if found.kind == "file"))
    for url, found in listing.items():
        if found.kind == "folder":
            remove_folder(url)
