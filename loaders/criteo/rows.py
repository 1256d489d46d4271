"""A stage's rows, mapped from the files of its days."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.criteo.folder import StoredDay
from dprep.formats.errors import DamagedError
from dprep.formats.storage.npy import Array

Values = npt.NDArray[Any]


class StageRows:
    """Each row has dense features, a label, and one array of ids or, if multi-hot, 26."""

    def __init__(self, spans: Sequence[tuple[StoredDay, range]], *, multi_hot: bool) -> None:
        self._spans = [rows for _, rows in spans]
        self._starts = np.array([0, *accumulate(map(len, self._spans))])
        self._arrays = [
            [day.dense(), day.labels(), *(day.multi_hot() if multi_hot else [day.sparse()])]
            for day, _ in spans
        ]
        self._mapped: dict[int, list[Values]] = {}
        self.widths = _widths(self._arrays[0])
        for arrays in self._arrays:
            if _widths(arrays) != self.widths:
                raise DamagedError(
                    f"{arrays[-1].path} has the multi-hot sizes {_widths(arrays)}, "
                    f"but the first day has {self.widths}",
                    "Convert all the days in one job.",
                )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files again, instead of being sent their contents.
        return self.__dict__ | {"_mapped": {}}

    def read(self, rows: range) -> list[Values]:
        """Copies of the dense features, the labels and the ids."""
        first, last = self._days_of(np.array([rows[0], rows[-1]])).tolist()
        pieces = []
        for day in range(first, last + 1):
            within = slice(max(0, rows.start - self._starts[day]), rows.stop - self._starts[day])
            pieces.append([array[within] for array in self._day(day)])
        return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]

    def gather(self, rows: Values) -> list[Values]:
        """Like `read`, for rows in any order."""
        days = self._days_of(rows := rows.astype(np.int64))
        pieces = []
        for day in np.unique(days).tolist():
            within = rows[days == day] - self._starts[day]
            pieces.append([array[within] for array in self._day(day)])
        places = np.argsort(np.argsort(days, kind="stable"))
        return [np.concatenate(arrays)[places] for arrays in zip(*pieces, strict=True)]

    def _days_of(self, rows: Values) -> Values:
        return np.searchsorted(self._starts, rows, side="right") - 1

    def _day(self, day: int) -> list[Values]:
        if day not in self._mapped:
            arrays, rows = self._arrays[day], self._spans[day]
            files = {path: storage.map_bytes(path) for path in {array.path for array in arrays}}
            self._mapped[day] = [a.within(files[a.path])[rows.start : rows.stop] for a in arrays]
        return self._mapped[day]


def _widths(arrays: list[Array]) -> list[int]:
    return [array.width for array in arrays[2:]]
