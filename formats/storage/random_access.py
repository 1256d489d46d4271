"""Small reads from anywhere in thousands of files, with few of them open. Safe across fork."""

import ctypes
import mmap
import os
import struct
import weakref
from collections.abc import Container
from contextlib import suppress
from itertools import repeat
from typing import Any, BinaryIO, Protocol, overload

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.errors import DamagedError

MAX_MAPPED = 16_000  # a quarter of Linux's usual limit for a process
MAX_OPEN = 64

Integers = npt.NDArray[np.int64]

# Python's own mmap keeps a descriptor open for as long as the mapping lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Values(Protocol):
    """Integers in a file. An index gives one, and a slice gives a buffer of their bytes."""

    @overload
    def __getitem__(self, at: int, /) -> int: ...
    @overload
    def __getitem__(self, at: slice, /) -> bytes | memoryview: ...


def take(values: Values, at: Integers) -> Integers:
    """The values at many indices."""
    if isinstance(values, memoryview):
        return np.asarray(values)[at].astype(np.int64, copy=False)
    return np.array([values[index] for index in at.ravel().tolist()], np.int64).reshape(at.shape)


def slices(values: Values, starts: Integers, ends: Integers) -> list[bytes]:
    """The bytes of many slices. One that lies outside the values comes short."""
    if isinstance(values, _UnmappedValues):
        return values.slices(starts, ends)
    return [bytes(values[own]) for own in map(slice, starts.tolist(), ends.tolist())]


class RandomAccess:
    """Maps up to `MAX_MAPPED` local files, and reads the rest with pread or range requests."""

    def __init__(self, *, use_mmap: bool = True, unmapped: Container[str] = ()) -> None:
        self._use_mmap, self._unmapped = use_mmap, unmapped
        self._mapped: dict[str, memoryview] = {}
        self._open: dict[str, BinaryIO] = {}

    def values(self, path: str, start: int, count: int, dtype: np.dtype[Any]) -> Values:
        mappable = self._use_mmap and path not in self._unmapped and not storage.is_url(path)
        if mappable and path not in self._mapped and len(self._mapped) < MAX_MAPPED:
            with storage.open_read(path) as file, suppress(OSError):
                self._mapped[path] = _map(file)
        if (whole := self._mapped.get(path)) is None:
            return _UnmappedValues(self, path, start, count, dtype)
        view: Any = whole[start : start + count * dtype.itemsize]
        values: Values = view.cast(dtype.char)
        return values

    def read(self, path: str, start: int, size: int) -> bytes:
        file = self._open.get(path) or self._open_local(path)
        try:
            data = os.pread(file.fileno(), size, start) if file else storage.read(path, start, size)
        except OSError:
            with storage.explained("read", path):  # around each read, it would double the time
                raise
        if len(data) < size:
            raise DamagedError(f"{path} ends before byte {start + size:,}: it changed while in use")
        return data

    def read_many(self, path: str, starts: list[int], sizes: list[int]) -> list[bytes]:
        if file := self._open.get(path) or self._open_local(path):
            with storage.explained("read", path):
                parts = list(map(os.pread, repeat(file.fileno()), sizes, starts))
            if sum(map(len, parts)) == sum(sizes):
                return parts
        return list(map(self.read, repeat(path), starts, sizes))  # which names one that is short

    def _open_local(self, path: str) -> BinaryIO | None:
        if storage.is_url(path):
            return None
        # A file closes with its last reference, so another thread's read of it is safe.
        if len(self._open) >= MAX_OPEN:
            self._open.pop(next(iter(self._open)), None)
        file = self._open[path] = storage.open_read(path)
        return file


def _map(file: BinaryIO) -> memoryview:
    size = os.fstat(file.fileno()).st_size
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), "mmap was refused")
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return memoryview(pages).cast("B").toreadonly()


class _UnmappedValues:
    def __init__(
        self, files: RandomAccess, path: str, start: int, count: int, dtype: np.dtype[Any]
    ) -> None:
        self._files, self._path, self._start = files, path, start
        self._places = range(count)
        self._item = struct.Struct(dtype.char)

    def slices(self, starts: Integers, ends: Integers) -> list[bytes]:
        starts, ends = np.clip([starts, ends], 0, len(self._places)) * self._item.size
        sizes = (ends - starts).tolist()
        return self._files.read_many(self._path, (self._start + starts).tolist(), sizes)

    def __getitem__(self, at: int | slice) -> Any:
        width = self._item.size
        if isinstance(at, slice):
            run = self._places[at]
            return self._files.read(self._path, self._start + run.start * width, len(run) * width)
        position = self._start + self._places[at] * width
        return self._item.unpack(self._files.read(self._path, position, width))[0]
