"""`dprep inspect`: describe or verify whatever is at a path, or trace its steps."""

import os
from contextlib import nullcontext

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import parse_size
from dprep.formats.errors import UsageError, rewording
from dprep.formats.findings import Verdict
from dprep.preprocess.inspecting.files import is_speech
from dprep.preprocess.inspecting.inspection import DEFAULT_MEMORY, Inspection
from dprep.preprocess.inspecting.recognise import Report, examine
from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport, inspect_speech_steps
from dprep.preprocess.inspecting.tokens.duplicates import (
    DEEP_CHECKS,
    find_duplicates,
    splits_by_name,
)
from dprep.preprocess.inspecting.trace.find import FindReport, find_document
from dprep.preprocess.inspecting.trace.run import Batching
from dprep.preprocess.inspecting.trace.samples import StepsReport, trace_steps
from dprep.preprocess.runner.choices import PathLike
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.tokenizer import load


@rewording(dict.fromkeys(["--input-format", "--text-key", "--max-record-size"]))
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


def inspect_steps(
    path: PathLike,
    first: int,
    last: int | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    micro_batch_size: int | None = None,
    global_batch_size: int | None = None,
    tokenizer: PathLike | None = None,
) -> StepsReport | SpeechStepsReport:
    """What the training steps `first` to `last` hold. They count from 1, and include `last`."""
    if (last := first if last is None else last) < first:
        raise UsageError(f"--step {first}:{last}: the last step comes before the first")
    if is_speech(place := storage.absolute(path)):
        if micro_batch_size or global_batch_size:
            raise UsageError("a speech plan fixes its own batches", "Leave out the batch size.")
        return inspect_speech_steps(place, first, last, rank, world_size)
    batching = Batching.at(place, global_batch_size, rank, world_size, micro_batch_size)
    return trace_steps(batching, first, last, tokenizer)


def find_steps(
    path: PathLike,
    document: str,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    micro_batch_size: int | None = None,
    global_batch_size: int | None = None,
) -> FindReport:
    """The steps that train on a document: `FILE:LINE`, `SHARD:NUMBER` or `SOURCE:NUMBER`."""
    if is_speech(place := storage.absolute(path)):
        raise UsageError("--find searches blends of tokens, and this is a speech plan")
    batching = Batching.at(place, global_batch_size, rank, world_size, micro_batch_size)
    return find_document(batching, document)
