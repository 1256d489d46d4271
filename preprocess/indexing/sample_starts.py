"""Where each sample starts in a stream of documents."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import compiled

BLOCK_ROWS = 1 << 18
"""The most rows that are given at a time."""


class SampleStarts:
    """Row k is the position and offset of token `k * stride`, which also ends sample k - 1."""

    def __init__(self, stride: int, dtype: npt.DTypeLike, first_position: int = 0) -> None:
        self._stride = stride
        self._position = first_position
        self._offset = 0
        self._rows = np.empty((BLOCK_ROWS, 2), dtype)

    def rows(self, lengths: npt.NDArray[Any]) -> Iterator[npt.NDArray[Any]]:
        """The rows that fall in the next documents. Each block is overwritten by the next."""
        while len(lengths):
            passed, found, self._offset = _scan(
                lengths, self._stride, self._position, self._offset, self._rows
            )
            yield self._rows[:found]
            self._position += passed
            lengths = lengths[passed:]


@compiled
def _scan(
    lengths: npt.NDArray[Any], stride: int, position: int, offset: int, rows: npt.NDArray[Any]
) -> tuple[int, int, int]:
    """Returns the documents passed, the rows filled, and the next row's offset from there."""
    passed = found = 0
    # Each step keeps a row or passes a document. A branch here could not be predicted.
    while passed < len(lengths) and found < len(rows):
        length = lengths[np.uint64(passed)]
        rows[np.uint64(found), 0], rows[np.uint64(found), 1] = position + passed, offset
        inside = offset < length
        found += inside
        passed += 1 - inside
        offset += inside * (stride + length) - length
    return passed, found, offset
