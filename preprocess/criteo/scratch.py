"""What the stages leave for each other: bare arrays, whose lengths are in the receipts."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.base.jit import kernel
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.rows import Hashes
from dprep.formats.manifest import Output

SCRATCH = Output("").scratch


def numbers_file(part: str) -> str:
    """Each row's label and integers, as int32."""
    return f"{SCRATCH}/{part}/numbers"


def hashes_file(part: str, column: int) -> str:
    return f"{SCRATCH}/{part}/hashes-{column}"


def ids_file(column: int) -> str:
    """A column's contiguous ids, for every row of the job."""
    return f"{SCRATCH}/ids-{column}"


class Chain:
    """Files that are read as one array."""

    def __init__(self, paths: Sequence[str], rows: Sequence[int]) -> None:
        self._paths = paths
        self._starts = [0, *accumulate(rows)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read_into(self, start: int, array: npt.NDArray[Any]) -> None:
        while len(array):
            file = bisect_right(self._starts, start) - 1
            count = min(len(array), self._starts[file + 1] - start)
            offset = (start - self._starts[file]) * array.strides[0]
            storage.read_into(self._paths[file], offset, array[:count])
            array, start = array[count:], start + count

    def blocks(self, size: int) -> Iterator[Hashes]:
        for span in spans(range(len(self)), size):
            self.read_into(span.start, block := np.empty(len(span), np.uint32))
            yield block


class Tape:
    """Many lists of 32-bit values, one after another in one temporary file."""

    def __init__(self, spill: storage.Spill) -> None:
        self._spill = spill
        self._cut = self._end = 0

    def append(self, values: npt.NDArray[np.uint32] | npt.NDArray[np.int32]) -> None:
        self._spill.write(values)
        self._end += values.size

    def cut(self) -> "Clip":
        """Everything that was appended since the last cut."""
        start, self._cut = self._cut, self._end
        return Clip(self._spill, start, self._end - start)


@dataclass
class Clip:
    spill: storage.Spill
    start: int
    count: int
    taken: int = 0

    def __len__(self) -> int:
        return self.count

    def read(self, span: range) -> Hashes:
        self.spill.read_into(4 * (self.start + span.start), values := np.empty(len(span), "u4"))
        return values

    def take(self, count: int) -> Hashes:
        """The next values that have not been taken."""
        self.taken += count
        return self.read(range(self.taken - count, self.taken))

    def blocks(self, size: int) -> Iterator[Hashes]:
        return map(self.read, spans(range(self.count), size))


def spans(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def by_row(by_column: Hashes, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """Ids as the output holds them."""
    _transpose(by_column, rows := np.empty(by_column.shape[::-1], dtype))
    return rows


@kernel
def _transpose(by_column: Hashes, rows: npt.NDArray[Any]) -> None:
    for row in range(len(rows)):
        for column in range(SPARSE):
            rows[row, column] = by_column[column, row]
