"""NumPy's `.npy`, written as a stream and read without unpickling."""

import io
import math
import tokenize
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.errors import DamagedError

_MAX_HEADER = 10_000  # NumPy's own limit
_CURE = "Delete it, and run the command that wrote it again."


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
        raise DamagedError(f"{path} is missing", "Run the command that wrote it again.")
    head = io.BytesIO(storage.read(path, start, _MAX_HEADER))
    try:
        major, _ = np.lib.format.read_magic(head)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(head)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DamagedError(f"{path} has no valid .npy header: {error}", _CURE) from error
    if dtype.kind not in "biuf" or fortran_order or min(shape, default=0) < 0:
        raise DamagedError(f"{path}: expected plain numbers in C order, found {dtype} {shape}")
    layout = NpyLayout(dtype, shape, start + head.tell())
    if (end := size if end is None else min(end, size)) != layout.end:
        raise DamagedError(
            f"{path}: its size is {end - start:,} bytes, but {dtype.name} values of shape "
            f"{shape} take {layout.end - start:,}",
            _CURE,
        )
    return layout
