"""Describe or verify whatever is at a path, or show one document."""

import os

from msgspec.structs import replace

from dprep.formats.errors import InputError
from dprep.formats.tokens.collection import Collection
from dprep.formats.units import parse_size
from dprep.preprocess.inspecting.decoding import own_tokenizer, trained_spans
from dprep.preprocess.inspecting.duplicates import DEEP_CHECKS, find_duplicates, parts_by_name
from dprep.preprocess.inspecting.inspection import DEFAULT_MEMORY, Inspection
from dprep.preprocess.inspecting.recognise import Report, examine
from dprep.preprocess.inspecting.reports import DocumentReport, Verdict
from dprep.preprocess.inspecting.verify import open_shard
from dprep.preprocess.progress import Progress
from dprep.preprocess.tokenizer import load

PathLike = str | os.PathLike[str]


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
    report = examine(os.fspath(path), inspection)
    if not (deep and report.verify):
        return report
    if not inspection.loose:
        compared = DEEP_CHECKS[0] in report.verify.checked or not report.verify.ok
        note = f"--deep compares documents of tokens, and {report.path} has none"
        return report if compared else replace(report, warnings=[*report.warnings, note])
    found = find_duplicates(parts_by_name(inspection.loose), inspection)
    verdict = Verdict.of([*report.verify.checked, *DEEP_CHECKS], [*report.verify.details, *found])
    return replace(report, verify=verdict, warnings=report.warnings + [f.message for f in found])


def inspect_document(
    path: PathLike, number: int, *, tokenizer: PathLike | None = None
) -> DocumentReport:
    """Document `number`, counting from 0 through the shards in order."""
    collection = Collection.at(path)
    prefix, within = _locate(collection, number)
    stored = open_shard(collection, prefix).store.read(within, within + 1)
    ids, mask = stored.tokens, stored.loss_mask
    if ids.dtype.kind == "f":
        raise InputError(f"{prefix} holds {ids.dtype.name} values, not token ids")
    job = collection.shards[prefix]
    model = load.load_tokenizer(tokenizer) if tokenizer else own_tokenizer(job) if job else None
    origin = job.origin(prefix, within) if job else None
    return DocumentReport(
        document=number,
        shard=prefix,
        document_in_shard=within,
        ids=ids.tolist(),
        text=model.decode(ids.tolist()) if model else None,
        file=origin.file if origin else None,
        line=origin.line if origin else None,
        numbering=origin.numbering if origin else None,
        loss_mask=None if mask is None else mask.astype(int).tolist(),
        trained_spans=trained_spans(model, ids.tolist(), mask)
        if model and mask is not None
        else None,
    )


def _locate(collection: Collection, number: int) -> tuple[str, int]:
    first = 0
    for prefix, job in collection.shards.items():
        count = (job.shards[prefix] if job else open_shard(collection, prefix).store).documents
        if 0 <= number - first < count:
            return prefix, number - first
        first += count
    raise InputError(f"there is no document {number}: there are {first:,}, counted from 0")
