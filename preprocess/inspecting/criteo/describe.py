"""Describe or verify a folder of converted Criteo days."""

import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from dprep.formats.criteo.catalog import FIRST_KEPT_ID, CriteoCatalog
from dprep.formats.criteo.choices import CriteoFormat, Dense, Ids
from dprep.formats.criteo.columns import DENSE_NAMES, NO_LABEL, SPARSE_NAMES
from dprep.formats.criteo.folder import CriteoFolder, Role, StoredDay
from dprep.formats.criteo.stages import mixed_days
from dprep.formats.findings import Finding, Verdict
from dprep.formats.storage.npy import Array
from dprep.preprocess.inspecting.checksums import check_files, file_findings
from dprep.preprocess.inspecting.criteo.scan import CriteoScan, DayArrays
from dprep.preprocess.inspecting.inspection import Inspection

SAMPLE_ROWS = 2_000_000
"""About how many rows the columns' statistics cover without `--verify`."""
BLOCK_ROWS = 1 << 13
"""How many neighbouring rows are read at a time."""


class DayReport(Struct, frozen=True):
    name: str
    rows: int
    clicks: int | None
    """None for a day without labels."""
    click_rate: float | None


class DenseColumn(Struct, frozen=True):
    """Statistics of the column's finite values."""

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
    """How many values its vocabulary has."""
    rare_share: float | None
    """With contiguous ids: the share of rows that have the id for rare and unseen values."""


class CriteoReport(Struct, frozen=True, kw_only=True):
    kind: str = "criteo"
    path: str
    format: CriteoFormat = "torchrec"
    rows: int
    click_rate: float | None
    days: list[DayReport]
    ids: Ids | None
    """None, like `dense`, if dprep did not write the folder."""
    dense: Dense | None
    dense_minimum: int | None
    table_sizes: list[int] | None
    multi_hot_sizes: list[int] | None
    trainer_flags: str | None = None
    """For `dlrm_s_pytorch.py`."""
    rows_examined: int
    """How many rows the columns' statistics cover."""
    dense_columns: list[DenseColumn]
    sparse_columns: list[SparseColumn]
    warnings: list[str]
    verify: Verdict | None = None


def inspect_criteo(path: str, folder: CriteoFolder, inspection: Inspection) -> CriteoReport:
    """Count rows and clicks, and describe the columns: from a sample, unless it is verified."""
    days = []
    found = list(mixed_days(folder.path, folder.catalog))
    for day in folder.days:
        with inspection.collect_errors(found, os.path.join(folder.path, day.files.dense)):
            days.append(_arrays_of(day, folder.catalog, inspection, found))
    return report_on(path, days, folder, found, inspection)


def inspect_criteo_array(
    path: str, role: Role, arrays: list[Array], inspection: Inspection
) -> CriteoReport:
    """One file of a day, on its own."""
    first = arrays[0]
    day = DayArrays(
        name=os.path.basename(first.path),
        rows=first.rows,
        labelled=role == "labels" and NO_LABEL not in first.read(0, 1),
        labels=first if role == "labels" else None,
        dense=first if role == "dense" else None,
        sparse=first if role == "sparse" else None,
        multi_hot=arrays if role == "multi_hot" else [],
    )
    return report_on(path, [day], CriteoFolder("", [], None, []), [], inspection)


def _arrays_of(
    day: StoredDay, catalog: CriteoCatalog | None, inspection: Inspection, found: list[Finding]
) -> DayArrays:
    dense, labels, sparse, multi_hot, labelled = day.dense(), None, None, [], False
    expanded = bool(catalog.multi_hot) if catalog else day.holds(day.files.multi_hot)
    with inspection.collect_errors(found, os.path.join(day.folder, day.files.labels)):
        labels, labelled = day.labels(), day.is_labelled()
    with inspection.collect_errors(found, os.path.join(day.folder, day.files.sparse)):
        # dlrm's own multi-hot folders have no such file.
        sparse = day.sparse() if catalog or not expanded or day.holds(day.files.sparse) else None
    with inspection.collect_errors(found, os.path.join(day.folder, day.files.multi_hot)):
        multi_hot = day.multi_hot() if expanded else []
    return DayArrays(day.name, dense.rows, labelled, labels, dense, sparse, multi_hot)


def report_on(
    path: str,
    days: list[DayArrays],
    folder: CriteoFolder,
    found: list[Finding],
    inspection: Inspection,
    counts: list[int] | None = None,
    copies: Sequence[DayArrays] = (),
) -> CriteoReport:
    """`counts` are the original trainer's, and `copies` its other files of the same rows."""
    files = {os.path.join(folder.path, file.name): file for file in folder.files}
    catalog, verify, rows = folder.catalog, inspection.verify, sum(day.rows for day in days)
    every = 1 if verify else max(1, -(-rows // SAMPLE_ROWS))
    scan, unreported = (
        CriteoScan(catalog, counts, inspection, BLOCK_ROWS, every) for _ in range(2)
    )
    copies, counted = copies if verify else (), []
    size = sum(day.size(verify) for day in (*days, *copies))
    with inspection.stage("verify" if verify else "inspect", size):
        for day in days:
            with inspection.collect_errors(found, os.path.join(folder.path, day.name)):
                counted.append((day, scan.add(day)))
        for day in copies:
            with inspection.collect_errors(found, os.path.join(folder.path, day.name)):
                unreported.add(day)
    found = [*found, *scan.findings, *unreported.findings]
    verdict = None
    if verify:
        for file, checksum in scan.checksums.items():
            found += file_findings(file, files.pop(file), checksum) if file in files else ()
        checked = ["shapes", "labels", "finite values"]
        checked += ["id ranges"] if catalog or counts else ["no negative ids"]
        checked += ["checksums"] if catalog else []
        verdict = Verdict.of(checked, [*found, *check_files(files, inspection)])
    labelled = [(clicks, day.rows) for day, clicks in counted if day.labelled]
    return CriteoReport(
        path=path,
        rows=rows,
        click_rate=_ratio(sum(clicks for clicks, _ in labelled), sum(n for _, n in labelled)),
        days=[
            DayReport(day.name, day.rows, clicks, _ratio(clicks, day.rows))
            if day.labelled
            else DayReport(day.name, day.rows, None, None)
            for day, clicks in counted
        ],
        ids=catalog.ids if catalog else None,
        dense=catalog.dense if catalog else None,
        dense_minimum=catalog.dense_minimum if catalog else None,
        table_sizes=catalog.table_sizes if catalog else None,
        multi_hot_sizes=next(([a.width for a in d.multi_hot] for d in days if d.multi_hot), None),
        rows_examined=max(scan.dense.rows, scan.sparse.rows),
        dense_columns=list(_dense_columns(scan)),
        sparse_columns=list(_sparse_columns(scan)),
        warnings=verdict.warnings if verdict else [finding.message for finding in found],
        verify=verdict,
    )


def _dense_columns(scan: CriteoScan) -> Iterator[DenseColumn]:
    for at, name in enumerate(DENSE_NAMES):
        if count := float(scan.finite[at]):
            mean = float(scan.sums[at]) / count
            std = max(0.0, float(scan.squares[at]) / count - mean**2) ** 0.5
            low, high = scan.dense.of(at)
            yield DenseColumn(name, low, mean, high, std)
        else:
            yield DenseColumn(name, None, None, None, None)


def _sparse_columns(scan: CriteoScan) -> Iterator[SparseColumn]:
    sizes, reserved = scan.sizes, 0 if scan.of_dlrm else FIRST_KEPT_ID
    for at, name in enumerate(SPARSE_NAMES if scan.sparse.rows else ()):
        distinct = sizes[at] - reserved if sizes else None
        rare = _ratio(int(scan.rare[at]), scan.sparse.rows) if sizes and reserved else None
        low, high = scan.sparse.of(at)
        yield SparseColumn(name, int(low), int(high), distinct, rare)


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
