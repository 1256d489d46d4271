"""Describe or verify whatever is at a path."""

import os
from contextlib import nullcontext

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import parse_size
from dprep.formats.errors import respelt
from dprep.formats.findings import Verdict
from dprep.preprocess.inspecting.inspection import DEFAULT_MEMORY, Inspection
from dprep.preprocess.inspecting.recognise import Report, examine
from dprep.preprocess.inspecting.tokens.duplicates import (
    DEEP_CHECKS,
    find_duplicates,
    splits_by_name,
)
from dprep.preprocess.runner.choices import PathLike
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.tokenizer import load


@respelt(dict.fromkeys(["--input-format", "--text-key", "--max-record-size"]))
def inspect(
    path: PathLike,
    *,
    verify: bool = False,
    deep: bool = False,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Count what is at `path`. With `verify`, damage is listed in the report, not raised.

    `deep` verifies, and also compares documents. An unfinished job raises `UnfinishedError`.
    """
    inspection = Inspection(
        verify=verify or deep,
        deep=deep,
        tokenizer=load.load_tokenizer(tokenizer) if tokenizer else None,
        vocab_size=vocab_size,
        memory=DEFAULT_MEMORY if memory is None else parse_size(memory, "--memory"),
        progress=progress or Progress(),
    )
    # Fetching ahead suits a pass over every byte, and not the scattered reads of --deep.
    with storage.cached_reads() if verify and not deep else nullcontext():
        report = examine(os.fspath(path), inspection)
    if not (deep and report.verify):
        return report
    if not inspection.standalone_shards:
        compared = DEEP_CHECKS[0] in report.verify.checked or not report.verify.ok
        note = f"--deep compares documents of tokens, and {report.path} has none"
        return report if compared else replace(report, warnings=[*report.warnings, note])
    found = find_duplicates(splits_by_name(inspection.standalone_shards), inspection)
    verdict = Verdict.of([*report.verify.checked, *DEEP_CHECKS], [*report.verify.details, *found])
    return replace(report, verify=verdict, warnings=report.warnings + [f.message for f in found])
