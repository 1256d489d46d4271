"""A stage's rows, mapped from the files of its days."""

import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.criteo.folder import CriteoFolder, StoredDay
from dprep.formats.errors import DamagedError, InputError, list_choices
from dprep.formats.storage.npy import Array

STAGES = "train", "val", "test"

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


def stage_spans(
    folder: CriteoFolder, stage: str, names: Sequence[str] | None
) -> list[tuple[StoredDay, range]]:
    """Train is all labelled days but the last, whose halves are val and test."""
    named = {day.name: day for day in folder.days}
    for name in names or ():
        if name not in named:
            raise InputError(
                f"{folder.path} has no day {name!r}. It has {list_choices(name, named)}"
            )
    days = [named[name] for name in names or named if named[name].is_labelled()]
    if not days:
        raise InputError(
            f"no day in {folder.path} has labels, and unlabelled days belong to no stage",
            "Convert a labelled file, such as Kaggle's train.txt.",
        )
    if stage == "train":
        return [(day, range(day.dense().rows)) for day in days[:-1] or days]
    if len(days) == 1:
        warnings.warn(
            f"{days[0].name} is the only labelled day, so val and test are both its second half, "
            "as for Kaggle in dlrm. They overlap the training rows, so their scores are inflated.",
            stacklevel=3,
        )
    rows = range(days[-1].dense().rows)
    middle = (len(rows) + 1) // 2
    return [(days[-1], rows[:middle] if stage == "val" and len(days) > 1 else rows[middle:])]


def _widths(arrays: list[Array]) -> list[int]:
    return [array.width for array in arrays[2:]]
