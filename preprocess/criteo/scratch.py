"""The files that stages leave for each other: headerless arrays, with lengths in the receipts."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.base.jit import kernel
from dprep.formats.criteo.columns import FIRST_ID, SPARSE
from dprep.formats.criteo.rows import Hashes, Int32s
from dprep.formats.manifest import Output

SCRATCH = Output("").scratch


def numbers_file(part: str) -> str:
    """Each row's label and integers, as int32."""
    return f"{SCRATCH}/{part}/numbers"


def hashes_file(part: str, column: int) -> str:
    return f"{SCRATCH}/{part}/hashes-{column}"


def rejects_file(part: str) -> str:
    return f"{SCRATCH}/{part}/rejects"


def ids_file(column: int) -> str:
    """A column's contiguous ids, for every row of the job."""
    return f"{SCRATCH}/ids-{column}"


class JoinedFiles:
    """Files that are read as one array. `rows` has the number of rows in each."""

    def __init__(self, output: Output, rows: Mapping[str, int]) -> None:
        self._paths = list(map(output.path, rows))
        self._starts = [0, *accumulate(rows.values())]

    def __len__(self) -> int:
        return self._starts[-1]

    def read_into(self, start: int, array: npt.NDArray[Any]) -> None:
        while len(array):
            file = bisect_right(self._starts, start) - 1
            count = min(len(array), self._starts[file + 1] - start)
            offset = (start - self._starts[file]) * array.strides[0]
            storage.read_into(self._paths[file], offset, array[:count])
            array, start = array[count:], start + count

    def read(self, span: range) -> Hashes:
        self.read_into(span.start, block := np.empty(len(span), np.uint32))
        return block

    def blocks(self, size: int) -> Iterator[Hashes]:
        return map(self.read, spans(range(len(self)), size))


class ParsedRows:
    """The job's rows in input order, with their final ids and their integers still unscaled."""

    def __init__(self, output: Output, part_rows: Mapping[str, int], *, contiguous: bool) -> None:
        self._folder = output.folder
        self._numbers = JoinedFiles(output, {numbers_file(p): n for p, n in part_rows.items()})
        self._columns = [
            JoinedFiles(output, {ids_file(column): len(self._numbers)})
            if contiguous
            else column_hashes(output, part_rows, column)
            for column in range(SPARSE)
        ]

    def numbers(self, rows: range) -> Int32s:
        self._numbers.read_into(rows.start, numbers := np.empty((len(rows), FIRST_ID), np.int32))
        return numbers

    def ids(self, rows: range) -> Hashes:
        """Shaped (26, rows)."""
        ids = np.empty((SPARSE, len(rows)), np.uint32)
        storage.each(
            lambda column: self._columns[column].read_into(rows.start, ids[column]),
            range(SPARSE),
            lambda column: self._folder,
        )
        return ids


def column_hashes(output: Output, part_rows: Mapping[str, int], column: int) -> JoinedFiles:
    return JoinedFiles(output, {hashes_file(part, column): n for part, n in part_rows.items()})


def spans(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def by_row(by_column: Hashes, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """Transpose ids to the output's shape, (rows, 26)."""
    _transpose(by_column, rows := np.empty(by_column.shape[::-1], dtype))
    return rows


@kernel
def _transpose(by_column: Hashes, rows: npt.NDArray[Any]) -> None:
    for row in range(len(rows)):
        for column in range(SPARSE):
            rows[row, column] = by_column[column, row]
