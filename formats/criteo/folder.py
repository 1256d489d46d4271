"""A folder of converted days, whether dprep or torchrec's scripts wrote it."""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dprep.formats import storage
from dprep.formats.criteo import dlrm, npz
from dprep.formats.criteo.catalog import JOB, CriteoCatalog, Day, DayFiles, vocabulary_file
from dprep.formats.criteo.columns import DENSE, NO_LABEL, SPARSE
from dprep.formats.errors import InputError
from dprep.formats.findings import Finding
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.storage import npy
from dprep.formats.storage.inputs import natural_key
from dprep.formats.storage.npy import REWRITE_CURE, Array

_DENSE_SUFFIX = DayFiles("").dense
_DAY_FILE = re.compile(r"([^.].*)_(?:(?:dense|sparse|labels)\.npy|sparse_multi_hot\.npz)")

Role = Literal["dense", "sparse", "labels", "multi_hot"]
_ROLES: dict[tuple[np.dtype[Any], tuple[int, ...]], Role] = {
    (np.dtype("f4"), (DENSE,)): "dense",
    (np.dtype("i4"), (SPARSE,)): "sparse",
    (np.dtype("i8"), (SPARSE,)): "sparse",
    (np.dtype("i4"), (1,)): "labels",
}


@dataclass(frozen=True)
class StoredDay:
    """Each method checks its arrays' type and shape, and reads none of their values."""

    folder: str
    files: DayFiles
    recorded: Day | None = None
    """Its entry in the manifest, if dprep wrote it."""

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
        return _multi_hot_arrays(path, rows)

    def holds(self, name: str) -> bool:
        return storage.stat(os.path.join(self.folder, name)) is not None

    def is_labelled(self) -> bool:
        return self.recorded.labelled if self.recorded else NO_LABEL not in self.labels().read(0, 1)

    def describe(self) -> Day:
        return self.recorded or Day(self.name, self.dense().rows, self.is_labelled(), False)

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
    fitted_on_train: bool = False
    """Whether its held-out days were kept out of the vocabulary."""

    @property
    def vocabulary(self) -> list[OutputFile]:
        names = set(map(vocabulary_file, range(SPARSE)))
        return [file for file in self.files if file.name in names]

    @property
    def vocabularies(self) -> list[str]:
        """The checksums of those whose ids it keeps, and last of its own."""
        own = storage.checksum_of(*(file.xxh3_128.encode() for file in self.vocabulary))
        return [*(self.catalog.extends if self.catalog else ()), own]


def holds_days(path: str | os.PathLike[str]) -> bool:
    """In any trainer's format."""
    folder = storage.absolute(path)
    if not storage.is_folder(folder):
        return False
    if manifest := Output(folder).finished_manifest():
        return manifest.recipe.job == JOB
    return bool(_day_names(folder)) or any(map(dlrm.holds_rows, storage.list_folder(folder)))


def open_folder(path: str | os.PathLike[str]) -> CriteoFolder:
    """A folder of torchrec's arrays."""
    folder = open_any_format(path)
    if not folder.days:
        raise InputError(
            f"{folder.path} holds the files of dlrm_s_pytorch.py, not torchrec's arrays",
            "Convert the days again with --format torchrec.",
        )
    return folder


def open_any_format(path: str | os.PathLike[str]) -> CriteoFolder:
    """torchrec's days, if any, in the order they were converted or else in natural order."""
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
    recorded = catalog.days if catalog.format == "torchrec" else []
    days = [StoredDay(output.folder, DayFiles(day.name), day) for day in recorded]
    fitted_on_train = manifest.recipe.options.get("fit_on") == "train"
    return CriteoFolder(output.folder, days, catalog, manifest.files, fitted_on_train)


def day_of_file(name: str) -> str | None:
    return match[1] if (match := _DAY_FILE.fullmatch(name)) else None


def lone_array(path: str) -> tuple[Role, list[Array]] | None:
    """Which of a day's arrays a single file is, going by its dtype and shape, not its name."""
    head = storage.read(path, 0, 64)
    if head.startswith(b"PK\3\4") and re.match(rb"\d\d?\.npy", head[30:]):
        return "multi_hot", _multi_hot_arrays(path, None)
    if not head.startswith(np.lib.format.MAGIC_PREFIX) or b"'|O'" in head:
        return None
    dtype, shape, _ = layout = npy.read_layout(path)
    role = _ROLES.get((dtype, shape[1:]))
    return (role, [Array(path, layout)]) if role else None


def _day_names(folder: str) -> list[str]:
    """A day that has lost its dense file still counts, so that the loss is noticed."""
    names = [name for name in storage.list_folder(folder) if day_of_file(name)]
    if not any(name.endswith(_DENSE_SUFFIX) for name in names):
        return []
    return sorted({day for name in names if (day := day_of_file(name))}, key=natural_key)


def _multi_hot_arrays(path: str, rows: int | None) -> list[Array]:
    """All must have `rows` rows, or else as many as the first."""
    arrays = [
        Array(path, member.layout) for member in npz.read_members(path, npz.MULTI_HOT_MEMBERS)
    ]
    rows = next(iter(arrays[0].layout.shape), 0) if rows is None else rows
    return [_checked(array, ["int32"], None, rows) for array in arrays]


def _checked(array: Array, dtypes: list[str], width: int | None, rows: int | None) -> Array:
    dtype, shape, _ = array.layout
    if (
        dtype not in map(np.dtype, dtypes)
        or len(shape) != 2
        or not shape[1]
        or rows not in (None, shape[0])
        or width not in (None, shape[1])
    ):
        found = f"{dtype} {shape}"
        expected = f"{' or '.join(dtypes)} values of shape "
        expected += f"({'N' if rows is None else rows}, {width or 'K'})"
        problem = f"expected {expected}, found {found}"
        raise Finding.of("shape", array.path, problem, found=found, expected=expected).error(
            REWRITE_CURE
        )
    return array
