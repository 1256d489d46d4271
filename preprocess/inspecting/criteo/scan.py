"""One pass over Criteo days' values: their statistics, checksums, and the rules that they break."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from isal.isal_zlib import crc32

from dprep.formats import storage
from dprep.formats.criteo import npz
from dprep.formats.criteo.catalog import RARE_ID, CriteoCatalog
from dprep.formats.criteo.columns import DENSE, NO_LABEL, SPARSE, SPARSE_NAMES
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.npy import Array
from dprep.preprocess.inspecting.inspection import Inspection

_BLOCK_VALUES = 1 << 18
_FOLD = 64
_WRAPPED_SHARE = 0.1

Values = npt.NDArray[Any]


class DayArrays(NamedTuple):
    """A day's arrays. One that could not be opened is None."""

    name: str
    rows: int
    labelled: bool
    labels: Array | None
    dense: Array | None
    sparse: Array | None
    multi_hot: list[Array]

    def size(self, with_multi_hot: bool) -> int:
        arrays = [self.labels, self.dense, self.sparse, *self.multi_hot * with_multi_hot]
        return sum(array.layout.end - array.layout.offset for array in arrays if array)


class ColumnRanges:
    def __init__(self, columns: int) -> None:
        self.rows = 0
        self._lows, self._highs = np.full(columns, np.inf), np.full(columns, -np.inf)

    def add(self, rows: int, lows: Values, highs: Values) -> None:
        self.rows += rows
        self._lows, self._highs = np.fmin(self._lows, lows), np.fmax(self._highs, highs)

    def of(self, column: int) -> tuple[float, float]:
        return float(self._lows[column]), float(self._highs[column])


class CriteoScan:
    """The columns' statistics cover one block of `block_rows` in `every`.

    `counts` is None for torchrec's arrays. For the original trainer's, it is empty if unknown.
    """

    def __init__(
        self,
        catalog: CriteoCatalog | None,
        counts: list[int] | None,
        inspection: Inspection,
        block_rows: int,
        every: int,
    ) -> None:
        self.of_dlrm = counts is not None
        self.sizes = catalog.vocabulary_sizes if catalog and counts is None else counts
        self.findings: list[Finding] = []
        self.checksums: dict[str, str] = {}
        self.dense, self.sparse = ColumnRanges(DENSE), ColumnRanges(SPARSE)
        self.finite, self.sums, self.squares = np.zeros((3, DENSE))
        self.rare = np.zeros(SPARSE, np.int64)
        self._catalog, self._inspection = None if self.of_dlrm else catalog, inspection
        self._block_rows, self._every = block_rows, every

    def add(self, day: DayArrays) -> int:
        """Scan a day, and return its number of clicks."""
        clicks = self._add_labels(day.labels, day.labelled) if day.labels else 0
        if day.dense:
            self._add_dense(day.dense)
        if day.sparse:
            self._add_sparse(day.sparse)
        if day.multi_hot and self._inspection.verify:
            self._add_multi_hot(day.multi_hot)
        return clicks

    def _add_labels(self, array: Array, labelled: bool) -> int:
        low, high = (0, 1) if labelled else (NO_LABEL, NO_LABEL)
        what = "labels other than 0 and 1" if labelled else "labels in an unlabelled day"
        wrong, clicks = _breaches("labels", what, array), 0
        for start, block in self._blocks(array, _BLOCK_VALUES, 1):
            wrong.check((block != low) & (block != high), start, block)
            clicks += int(np.count_nonzero(block == 1))
        self.findings += wrong
        return clicks

    def _add_dense(self, array: Array) -> None:
        wrong = _breaches("not-finite", "values that are not finite", array)
        negative = _breaches("negative", "integers below 0, which have no logarithm", array)
        for start, block in self._blocks(array, self._block_rows, self._every):
            lows, highs = _by_column(np.minimum, block), _by_column(np.maximum, block)
            self.finite += len(block)
            if not np.isfinite([lows, highs]).all():
                wrong.check(odd := ~np.isfinite(block), start, block)
                self.finite -= odd.sum(0)
                lows, highs = (f.reduce(np.where(odd, np.nan, block)) for f in (np.fmin, np.fmax))
                block = np.where(odd, 0, block)
            if self.of_dlrm and lows.min() < 0:
                negative.check(block < 0, start, block)
            self.dense.add(len(block), lows, highs)
            self.sums += _by_column(np.add, wide := block.astype(np.float64))
            self.squares += _by_column(np.add, np.square(wide, out=wide))
        self.findings += [*wrong, *negative]

    def _add_sparse(self, array: Array) -> None:
        sizes = self.sizes
        low: int = RARE_ID if sizes and not self.of_dlrm else 0
        limits = np.array(sizes or (1 << 32 if self._catalog else np.inf))
        wrong = _breaches("id-range", "ids outside their column's range", array)
        for start, block in self._blocks(array, self._block_rows, self._every):
            if (
                block.dtype.kind == "f"
                and (odd := ~np.isfinite(block) | (block != block.round())).any()
            ):
                wrong.check(odd, start, block)
                block = np.where(odd, 0, block)
            lows, highs = _by_column(np.minimum, block), _by_column(np.maximum, block)
            if lows.min() < low or (highs >= limits).any():
                wrong.check((block < low) | (block >= limits), start, block)
            self.sparse.add(len(block), lows, highs)
            if low and lows.min() <= RARE_ID:
                self.rare += _by_column(np.add, (block == RARE_ID).astype(np.int32))
        hashes = not (self._catalog or self.of_dlrm) and array.layout.dtype.itemsize == 4
        if hashes and wrong.count * self._every > max(SPARSE, _WRAPPED_SHARE * array.rows * SPARSE):
            problem = "its ids are raw hashes that wrapped at 32 bits, as torchrec's did before 1.1"
            self.findings.append(Finding.of("wrapped-ids", array.path, problem, severity="warning"))
        else:
            self.findings += wrong

    def _add_multi_hot(self, arrays: list[Array]) -> None:
        """The archive has its own checksums, whoever wrote it."""
        path, sizes = arrays[0].path, self._catalog and self._catalog.table_sizes
        for feature, member in enumerate(npz.read_members(path, npz.MULTI_HOT_MEMBERS)):
            array, limit = arrays[feature], sizes[feature] if sizes else 1 << 31
            wrong = _breaches(
                "id-range", f"ids outside the table of {SPARSE_NAMES[feature]}", array
            )
            checksum = crc32(storage.read(path, member.start, array.layout.offset - member.start))
            for start, block in array.numbered_blocks(max(1, _BLOCK_VALUES // array.width)):
                if block.min() < 0 or int(block.max()) >= limit:
                    wrong.check((block < 0) | (block >= np.int64(limit)), start, block)
                checksum = crc32(block.data, checksum)
                self._inspection.progress.advance(block.nbytes)
            self.findings += wrong
            if checksum != member.crc32:
                found, expected = f"{checksum:08x}", f"{member.crc32:08x}"
                problem = (
                    f"the checksum of {feature}.npy is {found}, but the archive gives {expected}"
                )
                facts = {"position": feature, "found": found, "expected": expected}
                self.findings.append(Finding.of("checksum", path, problem, unit="member", **facts))

    def _blocks(self, array: Array, rows: int, every: int) -> Iterator[tuple[int, Values]]:
        row_bytes = array.width * array.layout.dtype.itemsize
        checksum = storage.Checksum() if self._inspection.verify and self._catalog else None
        if checksum:
            checksum.update(storage.read(array.path, 0, array.layout.offset))
        for start in range(0, array.rows, rows * every):
            block = array.read(start, start + rows)
            if checksum:
                checksum.update(block)
            yield start, block
            self._inspection.progress.advance(min(rows * every, array.rows - start) * row_bytes)
        if checksum:
            self.checksums[array.path] = str(checksum)


def _breaches(name: str, what: str, array: Array) -> Violations:
    wording = f"{what}: {{count:,}}. The first is {{found}}, at [{{position}}, {{column}}]"
    return Violations(Rule(name, "row", wording), array.path)


def _by_column(function: np.ufunc, block: Values) -> Values:
    """Reduce each column. NumPy is slow with narrow rows, so 64 are first laid side by side."""
    if len(block) % _FOLD == 0:
        block = function.reduce(block.reshape(-1, _FOLD * block.shape[1])).reshape(_FOLD, -1)
    reduced: Values = function.reduce(block)
    return reduced
