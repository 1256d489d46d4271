"""NumPy's `.npy`, written as a stream and read without unpickling."""

import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.findings import Finding

REWRITE_CURE = "Delete it, and run the command that wrote it again."
MAX_HEADER = 10_000  # NumPy's own limit


class NpyLayout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    """Where in the file the values start."""

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def header(dtype: npt.DTypeLike, shape: tuple[int, ...]) -> bytes:
    """The bytes that `numpy.save` puts before such an array, in C order."""
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(written := io.BytesIO(), fields)
    return written.getvalue()


def read_layout(path: str, start: int = 0, end: int | None = None) -> NpyLayout:
    """Check the array that fills the file, or its bytes from `start` to `end`."""
    if (size := storage.file_size(path)) is None:
        missing = Finding(rule="missing", file=path, message=f"{path} is missing")
        raise missing.error("Run the command that wrote it again.")
    layout, fortran_order = parse_header(path, storage.read(path, min(start, size), MAX_HEADER))
    dtype, shape, _ = layout = layout._replace(offset=start + layout.offset)
    if fortran_order:
        raise _not_plain(path, dtype, shape)
    if (end := size if end is None else min(end, size)) != layout.end:
        claim = f"{dtype.name} values of shape {shape} take {layout.end - start:,}"
        raise Finding.of_size(path, end - start, layout.end - start, claim).error(REWRITE_CURE)
    return layout


def parse_header(path: str, data: bytes) -> tuple[NpyLayout, bool]:
    """The layout that an array's first bytes give, and whether it is in Fortran's order."""
    head = io.BytesIO(data)
    try:
        major, _ = np.lib.format.read_magic(head)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a damaged header's escapes and type names
            shape, fortran_order, dtype = read(head)
    except Exception as error:  # NumPy passes on whatever Python's parser and its dtypes raise
        message = f"{path} has no valid .npy header: {str(error)[:200]}"
        raise Finding(rule="header", file=path, message=message).error(REWRITE_CURE) from error
    if dtype.kind not in "biuf" or not _is_possible(shape):
        raise _not_plain(path, dtype, shape)
    return NpyLayout(dtype, shape, head.tell()), fortran_order


def _not_plain(path: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> DamagedError:
    found = "a pickle, which dprep never loads" if dtype.hasobject else f"{dtype} {shape}"
    return Finding.of("shape", path, f"expected plain numbers in C order, found {found}").error()


def _is_possible(shape: tuple[int, ...]) -> bool:
    """An empty array fits its file whatever its other dimensions are, but NumPy limits them."""
    valid = len(shape) <= 32 and all(type(length) is int and length >= 0 for length in shape)
    return valid and math.prod(filter(None, shape)) < 1 << 59


def read_integers(path: str, width: tuple[int, ...] | None = ()) -> NpyLayout:
    """Check an array of whole numbers whose rows have this shape, or any."""
    dtype, shape, _ = layout = read_layout(path)
    if dtype.kind not in "iu" or not dtype.isnative or not shape or width not in (None, shape[1:]):
        wanted = ", ".join(["N", *map(str, width or ())])
        problem = f"expected whole numbers of shape ({wanted}), found {dtype} {shape}"
        raise Finding.of("shape", path, problem, found=f"{dtype} {shape}").error(REWRITE_CURE)
    return layout


@dataclass(frozen=True)
class Array:
    """A checked array in a file, read by rows."""

    path: str
    layout: NpyLayout

    @classmethod
    def of_integers(cls, path: str, width: tuple[int, ...] | None = ()) -> "Array":
        return cls(path, read_integers(path, width))

    @property
    def rows(self) -> int:
        return self.layout.shape[0]

    @property
    def width(self) -> int:
        return math.prod(self.layout.shape[1:])

    def read(self, start: int, stop: int) -> npt.NDArray[Any]:
        shape = max(0, min(stop, self.rows) - start), *self.layout.shape[1:]
        rows = np.empty(shape, self.layout.dtype)
        storage.read_into(self.path, self.layout.offset + start * self.width * rows.itemsize, rows)
        return rows

    def blocks(self, rows: int) -> Iterator[npt.NDArray[Any]]:
        return (block for _, block in self.numbered_blocks(rows))

    def numbered_blocks(
        self, rows: int, span: range | None = None
    ) -> Iterator[tuple[int, npt.NDArray[Any]]]:
        """Each block of a span, or of all rows, with the number of its first row."""
        span = range(self.rows) if span is None else span
        return ((start, self.read(start, min(start + rows, span.stop))) for start in span[::rows])

    def within(self, file: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
        """The array as a view of its mapped file."""
        layout = self.layout
        return file[layout.offset : layout.end].view(layout.dtype).reshape(layout.shape)
