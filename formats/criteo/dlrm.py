"""The files of the original trainer, `dlrm_s_pytorch.py`: their names, and its flags for them."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.criteo import npz
from dprep.formats.criteo.columns import DENSE, FIRST_ID, LABEL, SLOTS, SPARSE
from dprep.formats.findings import Finding
from dprep.formats.storage.npy import REWRITE_CURE, Array, NpyLayout

KAGGLE_DAYS, TERABYTE_DAYS = 7, 24
BINARY_SPLITS = "train", "test", "val"
BINARY_ROW_BYTES = 4 * SLOTS
LABELS, INTEGERS, IDS, COUNTS, DAY_ROWS = "y", "X_int", "X_cat", "counts", "total_per_file"

_FILES = {
    "days": r"[^.].*_[0-9]+_reordered\.npz",
    "whole": r"(kaggleAdDisplayChallenge|terabyte)_processed\.npz",
    "binaries": r"terabyte_processed_(train|test|val)\.bin",
    "counts": r"[^.].*_fea_count\.npz",
    "day_rows": r"[^.].*_day_count\.npz",
}


@dataclass(frozen=True)
class DlrmNames:
    """The trainer derives most names from its `--raw-data-file`, which need not exist."""

    kaggle: bool

    @property
    def stem(self) -> str:
        return "train" if self.kaggle else "day"

    @property
    def whole(self) -> str:
        return f"{'kaggleAdDisplayChallenge' if self.kaggle else 'terabyte'}_processed.npz"

    @property
    def counts(self) -> str:
        return f"{self.stem}_fea_count.npz"

    @property
    def day_rows(self) -> str:
        return f"{self.stem}_day_count.npz"

    def day(self, number: int) -> str:
        return f"{'train_' * self.kaggle}day_{number}_reordered.npz"

    @staticmethod
    def binary(split: str) -> str:
        return f"terabyte_processed_{split}.bin"


def kind_of(name: str) -> str | None:
    """Which of the trainer's files has this name, if any."""
    return next((kind for kind, pattern in _FILES.items() if re.fullmatch(pattern, name)), None)


def holds_rows(name: str) -> bool:
    return kind_of(name) in ("days", "whole", "binaries")


def trainer_flags(folder: str, names: Iterable[str], max_ind_range: int | None) -> str:
    """With which `dlrm_s_pytorch.py` loads these files and preprocesses nothing."""
    kinds = {kind_of(name): name for name in names}
    layout = DlrmNames(kaggle=kinds.get("counts") == DlrmNames(kaggle=True).counts)
    flags = [
        "--data-generation=dataset",
        f"--data-set={'kaggle' if layout.kaggle else 'terabyte'}",
        f"--raw-data-file={os.path.join(folder, layout.stem + '.txt' * layout.kaggle)}",
        f"--processed-data-file={os.path.join(folder, layout.whole)}",
    ]
    if "binaries" in kinds:
        flags += ["--memory-map", "--mlperf-logging", "--mlperf-bin-loader"]
    elif "whole" not in kinds:
        flags += ["--memory-map"]
    return shlex.join([*flags, *([f"--max-ind-range={max_ind_range}"] if max_ind_range else [])])


def read_rows(path: str) -> tuple[Array, Array, Array]:
    """The labels, integers and ids of an archive or a binary, each with two dimensions."""
    if kind_of(os.path.basename(path)) == "binaries":
        rows, left = divmod(size := _size_of(path), BINARY_ROW_BYTES)
        if left:
            claim = f"it should hold rows of {BINARY_ROW_BYTES}"
            raise Finding.of_size(path, size, size - left, claim).error(REWRITE_CURE)
        whole = Array(path, NpyLayout(np.dtype(np.int32), (rows, SLOTS), 0))
        parts = [(whole, LABEL, 1), (whole, LABEL + 1, DENSE), (whole, FIRST_ID, SPARSE)]
    else:
        labels, integers, ids = npz.read_arrays(path, [LABELS, INTEGERS, IDS])
        rows = next(iter(labels.layout.shape), 0)
        _require_shape(labels, LABELS, (rows,))
        _require_shape(integers, INTEGERS, (rows, DENSE))
        _require_shape(ids, IDS, (rows, SPARSE))
        parts = [(array, 0, array.width) for array in (labels, integers, ids)]
    labels, integers, ids = (
        _Columns(path, array.layout._replace(shape=(rows, width)), array, first)
        for array, first, width in parts
    )
    return labels, integers, ids


def read_numbers(path: str, member: str) -> list[int]:
    """The size of each table, or the rows of each day."""
    [array] = npz.read_arrays(path, [member])
    days = min(next(iter(array.layout.shape), 0), 1 << 20)
    _require_shape(array, member, (SPARSE if member == COUNTS else days,))
    return list(map(int, np.nan_to_num(array.read(0, array.rows))))


def _size_of(path: str) -> int:
    if (size := storage.file_size(path)) is None:
        raise Finding.of("missing", path, "it is missing").error(REWRITE_CURE)
    return size


def _require_shape(array: Array, member: str, shape: tuple[int, ...]) -> None:
    if array.layout.shape != shape:
        problem = f"expected {member} of shape {shape}, found {array.layout.shape}"
        raise Finding.of("shape", array.path, problem).error(REWRITE_CURE)


@dataclass(frozen=True)
class _Columns(Array):
    source: Array = field(compare=False)
    first: int

    def read(self, start: int, stop: int) -> npt.NDArray[Any]:
        rows = self.source.read(start, stop).reshape(-1, self.source.width)
        return rows[:, self.first : self.first + self.width]
