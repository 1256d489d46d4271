"""Describe or verify a folder of converted Criteo days."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats.criteo.catalog import FIRST_KEPT_ID, RARE_ID
from dprep.formats.criteo.choices import Dense, Ids
from dprep.formats.criteo.columns import DENSE, DENSE_NAMES, NO_LABEL, SPARSE, SPARSE_NAMES
from dprep.formats.criteo.folder import Array, CriteoFolder, StoredDay, open_folder
from dprep.formats.errors import DamagedError, InputError
from dprep.preprocess.inspecting.reports import Verdict
from dprep.preprocess.inspecting.verify import check_file
from dprep.preprocess.progress import Progress

_BLOCK_VALUES = 1 << 20
_BLOCK_ROWS = 1 << 14
_SAMPLE_ROWS = 2_000_000

Values = npt.NDArray[Any]


class DayReport(Struct, frozen=True):
    name: str
    rows: int
    clicks: int | None
    """None for a day without labels."""
    click_rate: float | None


class DenseColumn(Struct, frozen=True):
    """Of its finite values."""

    name: str
    min: float | None
    mean: float | None
    max: float | None
    std: float | None


class SparseColumn(Struct, frozen=True):
    name: str
    min: int
    max: int
    distinct: int | None
    """The values in its vocabulary."""
    rare_share: float | None
    """How many of its contiguous ids are the one for rare and unseen values."""


class CriteoReport(Struct, frozen=True, kw_only=True):
    kind: str = "criteo"
    path: str
    rows: int
    click_rate: float | None
    days: list[DayReport]
    ids: Ids | None
    """None, like `dense`, if dprep did not write the folder."""
    dense: Dense | None
    dense_minimum: int | None
    table_sizes: list[int] | None
    multi_hot_sizes: list[int] | None
    rows_examined: int
    """How many rows the columns' statistics cover."""
    dense_columns: list[DenseColumn]
    sparse_columns: list[SparseColumn]
    warnings: list[str]
    verify: Verdict | None = None


def inspect_criteo(
    path: str | os.PathLike[str], *, verify: bool = False, progress: Progress | None = None
) -> CriteoReport:
    """Count rows and clicks, and describe the columns: from a sample, unless `verify` is set."""
    folder, progress = open_folder(path), progress or Progress()
    survey, days = _Survey(folder, progress), []
    for day in folder.days:
        try:
            days.append(_Arrays.of(day, folder))
        except (DamagedError, InputError) as error:
            if not verify:
                raise
            survey.findings.append(error.message)
    rows = sum(day.dense.rows for day in days)
    every = 1 if verify else max(1, -(-rows // _SAMPLE_ROWS))
    progress.start("verify" if verify else "inspect", sum(d.size(verify) for d in days), 0)
    try:
        reports = [survey.add(day, every, with_multi_hot=verify) for day in days]
    finally:
        progress.finish()
    catalog = folder.catalog
    labelled = [(day.clicks, day.rows) for day in reports if day.clicks is not None]
    return CriteoReport(
        path=os.fspath(path),
        rows=rows,
        click_rate=_ratio(sum(clicks for clicks, _ in labelled), sum(n for _, n in labelled)),
        days=reports,
        ids=catalog.ids if catalog else None,
        dense=catalog.dense if catalog else None,
        dense_minimum=catalog.dense_minimum if catalog else None,
        table_sizes=catalog.table_sizes if catalog else None,
        multi_hot_sizes=next(([a.width for a in d.multi_hot] for d in days if d.multi_hot), None),
        rows_examined=survey.rows,
        dense_columns=list(survey.dense_columns()),
        sparse_columns=list(survey.sparse_columns()),
        warnings=[] if verify else survey.findings,
        verify=_verdict(folder, survey.findings) if verify else None,
    )


def _verdict(folder: CriteoFolder, findings: list[str]) -> Verdict:
    checked = ["shapes", "labels", "finite values"]
    checked += ["id ranges", "checksums"] if folder.catalog else ["no negative ids"]
    for file in folder.files:
        findings = [*findings, *check_file(os.path.join(folder.path, file.name), file)]
    return Verdict(not findings, checked, findings)


class _Arrays(Struct, frozen=True):
    name: str
    labelled: bool
    labels: Array
    dense: Array
    sparse: Array | None
    """dlrm's own multi-hot folders have none."""
    multi_hot: list[Array]

    @classmethod
    def of(cls, day: StoredDay, folder: CriteoFolder) -> "_Arrays":
        catalog = folder.catalog
        expanded = bool(catalog.multi_hot) if catalog else day.holds(day.files.multi_hot)
        only_expanded = expanded and not catalog and not day.holds(day.files.sparse)
        sparse = None if only_expanded else day.sparse()
        multi_hot = day.multi_hot() if expanded else []
        return cls(day.name, day.is_labelled(), day.labels(), day.dense(), sparse, multi_hot)

    def size(self, with_multi_hot: bool) -> int:
        arrays = [self.labels, self.dense, self.sparse, *self.multi_hot * with_multi_hot]
        return sum(array.layout.end - array.layout.offset for array in arrays if array)


class _Survey:
    """Reads the days' values once, for their statistics and for the rules that they break."""

    def __init__(self, folder: CriteoFolder, progress: Progress) -> None:
        self.findings: list[str] = []
        self.rows = 0
        self._catalog = folder.catalog
        self._progress = progress
        self._dense, self._sparse = _Extremes(DENSE), _Extremes(SPARSE)
        self._finite, self._sums, self._squares = np.zeros((3, DENSE))
        self._rare = np.zeros(SPARSE, np.int64)

    def add(self, day: _Arrays, every: int, *, with_multi_hot: bool) -> DayReport:
        clicks = self._add_labels(day)
        self._add_dense(day.dense, every)
        if day.sparse:
            self._add_sparse(day.sparse, every)
        for feature, array in enumerate(day.multi_hot if with_multi_hot else ()):
            sizes = self._catalog and self._catalog.table_sizes
            limit = sizes[feature] if sizes else np.inf
            with _Rule(self, array, f"ids outside the table of {SPARSE_NAMES[feature]}") as rule:
                for start, block in self._blocks(array, max(1, _BLOCK_VALUES // array.width)):
                    rule.check(start, block, (block >= 0) & (block < limit))
        rows = day.labels.rows
        if not day.labelled:
            return DayReport(day.name, rows, None, None)
        return DayReport(day.name, rows, clicks, _ratio(clicks, rows))

    def dense_columns(self) -> Iterator[DenseColumn]:
        for at, name in enumerate(DENSE_NAMES):
            if count := float(self._finite[at]):
                mean = float(self._sums[at]) / count
                std = max(0.0, float(self._squares[at]) / count - mean**2) ** 0.5
                low, high = map(float, self._dense.of(at))
                yield DenseColumn(name, low, mean, high, std)
            else:
                yield DenseColumn(name, None, None, None, None)

    def sparse_columns(self) -> Iterator[SparseColumn]:
        sizes = self._catalog and self._catalog.vocabulary_sizes
        for at, name in enumerate(SPARSE_NAMES):
            low, high = self._sparse.of(at)
            if low <= high:
                distinct = sizes[at] - FIRST_KEPT_ID if sizes else None
                rare = _ratio(int(self._rare[at]), self.rows) if sizes else None
                yield SparseColumn(name, int(low), int(high), distinct, rare)

    def _add_labels(self, day: _Arrays) -> int:
        clicks = 0
        low, high = (0, 1) if day.labelled else (NO_LABEL, NO_LABEL)
        broken = "labels other than 0 and 1" if day.labelled else "labels in an unlabelled day"
        with _Rule(self, day.labels, broken) as rule:
            for start, block in self._blocks(day.labels, _BLOCK_VALUES):
                rule.check(start, block, (low <= block) & (block <= high))
                clicks += int(np.count_nonzero(block == 1))
        return clicks

    def _add_dense(self, array: Array, every: int) -> None:
        with _Rule(self, array, "values that are not finite") as rule:
            for start, block in self._blocks(array, _BLOCK_ROWS, every):
                rule.check(start, block, finite := np.isfinite(block))
                values = np.where(finite, block, 0).astype(np.float64)
                self._dense.add(block, finite)
                self._finite += finite.sum(0)
                self._sums += values.sum(0)
                self._squares += np.square(values).sum(0)
                self.rows += len(block)

    def _add_sparse(self, array: Array, every: int) -> None:
        low: int = 0
        limits: Any = np.inf
        if self._catalog:
            sizes = self._catalog.vocabulary_sizes
            low, limits = (RARE_ID, np.array(sizes)) if sizes else (0, 1 << 32)
        with _Rule(self, array, "ids outside their column's range") as rule:
            for start, block in self._blocks(array, _BLOCK_ROWS, every):
                rule.check(start, block, (low <= block) & (block < limits))
                self._sparse.add(block)
                self._rare += (block == RARE_ID).sum(0)

    def _blocks(self, array: Array, rows: int, every: int = 1) -> Iterator[tuple[int, Values]]:
        row_bytes = array.width * array.layout.dtype.itemsize
        for start in range(0, array.rows, rows * every):
            yield start, array.read(start, start + rows)
            self._progress.advance(min(rows * every, array.rows - start) * row_bytes)


class _Extremes:
    def __init__(self, columns: int) -> None:
        self._lows, self._highs = np.full(columns, np.inf), np.full(columns, -np.inf)

    def add(self, block: Values, counted: Values | None = None) -> None:
        if counted is not None and not counted.all():
            block = np.where(counted, block, np.nan)
        self._lows = np.fmin(self._lows, np.fmin.reduce(block))
        self._highs = np.fmax(self._highs, np.fmax.reduce(block))

    def of(self, column: int) -> tuple[float, float]:
        return self._lows[column], self._highs[column]


class _Rule:
    """Counts the values of an array that break a rule, and reports them as one finding."""

    def __init__(self, survey: _Survey, array: Array, broken: str) -> None:
        self._findings = survey.findings
        self._subject = f"{array.path}: {broken}"
        self._count, self._first = 0, ""

    def __enter__(self) -> "_Rule":
        return self

    def check(self, start: int, block: Values, sound: Values) -> None:
        if not sound.all():
            row, column = np.argwhere(~sound)[0]
            self._count += int(np.count_nonzero(~sound))
            self._first = self._first or f"{block[row, column]}, at [{start + row}, {column}]"

    def __exit__(self, *failure: object) -> None:
        if self._count:
            self._findings.append(f"{self._subject}: {self._count:,}. The first is {self._first}")


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
