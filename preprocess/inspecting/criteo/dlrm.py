"""Describe or verify the original trainer's files, whether dprep or its own code wrote them."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.criteo import dlrm
from dprep.formats.criteo.choices import CriteoFormat
from dprep.formats.criteo.folder import CriteoFolder
from dprep.formats.findings import Finding
from dprep.formats.storage.inputs import natural_key
from dprep.preprocess.inspecting.criteo.describe import CriteoReport, report_on
from dprep.preprocess.inspecting.criteo.scan import DayArrays
from dprep.preprocess.inspecting.inspection import Inspection

_FORMS = "days", "whole", "binaries"
"""Each holds every row. The first that is there is described, and all are verified."""


def inspect_dlrm(
    path: str, folder: CriteoFolder, inspection: Inspection, only: str | None = None
) -> CriteoReport:
    """A whole folder, or `only` one of its files."""
    listed = [file.name for file in folder.files] or storage.list_folder(folder.path)
    names = [only] if only else sorted(listed, key=natural_key)
    found: list[Finding] = []

    def paths(kind: str) -> list[str]:
        return [os.path.join(folder.path, name) for name in names if dlrm.kind_of(name) == kind]

    def numbers(files: list[str], member: str) -> dict[str, list[int]]:
        read = {}
        for file in files:
            with inspection.collect_errors(found, file):
                read[file] = dlrm.read_numbers(file, member)
        return read

    def days_in(files: list[str]) -> Iterator[DayArrays]:
        for file in files:
            with inspection.collect_errors(found, file):
                arrays = dlrm.read_rows(file)
                yield DayArrays(os.path.basename(file), arrays[0].rows, True, *arrays, [])

    counts = numbers(paths("counts") + paths("whole"), dlrm.COUNTS)
    day_rows, sizes = numbers(paths("day_rows"), dlrm.DAY_ROWS), next(iter(counts.values()), None)
    forms = {form: list(days_in(paths(form))) for form in _FORMS if paths(form)}
    for file in (file for file, own in counts.items() if own != sizes):
        found.append(
            Finding.of("counts", file, f"its counts are not those of {next(iter(counts))}")
        )
    for file, rows in day_rows.items():
        found += _check_rows(file, rows, forms)
    if not (only or paths("day_rows") or list(forms) == ["binaries"]):
        found.append(Finding.of("missing", folder.path, "the trainer needs a _day_count.npz"))
    if not (only or paths("counts") or list(forms) == ["whole"]):
        found.append(Finding.of("missing", folder.path, "the trainer needs a _fea_count.npz"))
    described, *others = forms.values()
    copies = [day for days in others for day in days]
    report = report_on(path, described, folder, found, inspection, sizes or [], copies)
    limit = folder.catalog.max_ind_range if folder.catalog else None
    flags = None if only else dlrm.trainer_flags(folder.path, names, limit)
    format: CriteoFormat = "dlrm-bin" if list(forms) == ["binaries"] else "dlrm"
    return replace(report, format=format, dense="raw", table_sizes=sizes, trainer_flags=flags)


def _check_rows(file: str, rows: list[int], forms: dict[str, list[DayArrays]]) -> Iterator[Finding]:
    last = sum(rows[-1:])
    # In the order of their names: test, train, val.
    expected = {
        "days": rows,
        "whole": [sum(rows)],
        "binaries": [(last + 1) // 2, sum(rows) - last, last // 2],
    }
    for form, days in forms.items():
        if (held := [day.rows for day in days]) != expected[form]:
            problem = (
                f"it makes the trainer expect {expected[form]} rows, but the files hold {held}"
            )
            yield Finding.of("counts", file, problem)
