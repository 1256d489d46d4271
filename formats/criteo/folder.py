"""A folder of converted days, whether dprep or torchrec's scripts wrote it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import npy, storage
from dprep.formats.criteo import multi_hot
from dprep.formats.criteo.catalog import JOB, CriteoCatalog, Day, DayFiles
from dprep.formats.criteo.columns import DENSE, NO_LABEL, SPARSE
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.inputs import natural_key
from dprep.formats.manifest import Output, OutputFile

_DENSE_SUFFIX = DayFiles("").dense
_CURE = "Delete it, and run the command that wrote it again."


@dataclass(frozen=True)
class Array:
    """A checked two-dimensional array in a file."""

    path: str
    layout: npy.NpyLayout

    @property
    def rows(self) -> int:
        return self.layout.shape[0]

    @property
    def width(self) -> int:
        return self.layout.shape[1]

    def read(self, start: int, stop: int) -> npt.NDArray[Any]:
        rows = np.empty((min(stop, self.rows) - start, self.width), self.layout.dtype)
        storage.read_into(self.path, self.layout.offset + start * self.width * rows.itemsize, rows)
        return rows

    def blocks(self, rows: int) -> Iterator[npt.NDArray[Any]]:
        return (self.read(start, start + rows) for start in range(0, self.rows, rows))

    def within(self, file: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
        """The array as a view of its mapped file."""
        layout = self.layout
        return file[layout.offset : layout.end].view(layout.dtype).reshape(layout.shape)


@dataclass(frozen=True)
class StoredDay:
    """Each method checks its arrays' type and shape, and reads none of their values."""

    folder: str
    files: DayFiles
    recorded: Day | None = None

    @property
    def name(self) -> str:
        return self.files.name

    def dense(self) -> Array:
        rows = self.recorded.rows if self.recorded else None
        return self._array(self.files.dense, ["float32"], DENSE, rows)

    def labels(self) -> Array:
        return self._array(self.files.labels, ["int32"], 1, self.dense().rows)

    def sparse(self) -> Array:
        return self._array(self.files.sparse, ["int32", "int64"], SPARSE, self.dense().rows)

    def multi_hot(self) -> list[Array]:
        path, rows = os.path.join(self.folder, self.files.multi_hot), self.dense().rows
        if not self.holds(self.files.multi_hot):
            raise InputError(
                f"{path} is missing", "Convert the days with --multi-hot-sizes and --table-sizes."
            )
        layouts = multi_hot.read_layouts(path)
        return [_checked(Array(path, layout), ["int32"], None, rows) for layout in layouts]

    def holds(self, name: str) -> bool:
        return storage.stat(os.path.join(self.folder, name)) is not None

    def is_labelled(self) -> bool:
        return self.recorded.labelled if self.recorded else NO_LABEL not in self.labels().read(0, 1)

    def _array(self, name: str, dtypes: list[str], width: int, rows: int | None) -> Array:
        path = os.path.join(self.folder, name)
        return _checked(Array(path, npy.read_layout(path)), dtypes, width, rows)


@dataclass(frozen=True)
class CriteoFolder:
    path: str
    days: list[StoredDay]
    catalog: CriteoCatalog | None
    """None if another program wrote the folder."""
    files: list[OutputFile]


def holds_days(path: str | os.PathLike[str]) -> bool:
    folder = storage.absolute(path)
    if not storage.is_folder(folder):
        return False
    manifest = Output(folder).finished_manifest()
    return manifest.recipe.job == JOB if manifest else bool(_day_names(folder))


def open_folder(path: str | os.PathLike[str]) -> CriteoFolder:
    """The days in the order they were converted, or else in natural order."""
    output = Output(storage.absolute(path))
    if not holds_days(path):
        raise InputError(
            f"{os.fspath(path)} is not a folder of converted Criteo days",
            "Check the path, or run: dprep criteo convert INPUT... -o DIR",
        )
    if not (manifest := output.finished_manifest()):
        days = [StoredDay(output.folder, DayFiles(name)) for name in _day_names(output.folder)]
        return CriteoFolder(output.folder, days, None, [])
    catalog = output.read_contents(manifest, CriteoCatalog)
    days = [StoredDay(output.folder, DayFiles(day.name), day) for day in catalog.days]
    return CriteoFolder(output.folder, days, catalog, manifest.files)


def _day_names(folder: str) -> list[str]:
    names = (name for name in storage.list_folder(folder) if not name.startswith("."))
    dense = (name for name in names if name.endswith(_DENSE_SUFFIX))
    return sorted((name.removesuffix(_DENSE_SUFFIX) for name in dense), key=natural_key)


def _checked(array: Array, dtypes: list[str], width: int | None, rows: int | None) -> Array:
    dtype, shape, _ = array.layout
    if (
        dtype not in map(np.dtype, dtypes)
        or len(shape) != 2
        or not shape[1]
        or rows not in (None, shape[0])
        or width not in (None, shape[1])
    ):
        raise DamagedError(
            f"{array.path}: expected {' or '.join(dtypes)} values of shape "
            f"({'N' if rows is None else rows}, {width or 'K'}), found {dtype} {shape}",
            _CURE,
        )
    return array
