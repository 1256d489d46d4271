"""Describe or verify whatever is at a path, or show one document."""

import os

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.errors import InputError, UsageError
from dprep.formats.tokens.collection import Collection, Provenance
from dprep.formats.tokens.store import Mask
from dprep.formats.units import parse_size
from dprep.preprocess.inspecting import speech
from dprep.preprocess.inspecting.duplicates import DEEP_CHECKS, find_duplicates, parts_by_name
from dprep.preprocess.inspecting.inspection import DEFAULT_MEMORY, Inspection
from dprep.preprocess.inspecting.recognise import Report, examine
from dprep.preprocess.inspecting.reports import DocumentReport, Verdict
from dprep.preprocess.inspecting.verify import open_shard
from dprep.preprocess.progress import Progress
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.model import TokenizerModel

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
    if not (deep and inspection.loose and report.verify):
        return report
    found = find_duplicates(parts_by_name(inspection.loose), inspection)
    verdict = Verdict.of([*report.verify.checked, *DEEP_CHECKS], [*report.verify.details, *found])
    return replace(report, verify=verdict, warnings=report.warnings + [f.message for f in found])


def inspect_steps(path: PathLike, first: int, last: int | None = None) -> speech.SpeechStepsReport:
    """What the training steps from `first` to `last` hold. They count from 1, and both count."""
    if (last := first if last is None else last) < first:
        raise UsageError(f"--step {first}:{last}: the last step comes before the first")
    if not speech.is_speech(place := storage.absolute(path)):
        raise InputError(f"{place} has no steps to show", "Give a speech plan's config or folder.")
    return speech.inspect_speech_steps(place, first, last)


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
    model = load.load_tokenizer(tokenizer) if tokenizer else _own_tokenizer(job) if job else None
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
        trained_spans=_trained_spans(model, ids.tolist(), mask)
        if model and mask is not None
        else None,
    )


def _trained_spans(model: TokenizerModel, ids: list[int], mask: Mask) -> list[tuple[int, int]]:
    cuts = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    positions, position = [], 0
    for before, start, end in zip([0, 0, *cuts], [0, *cuts], cuts, strict=False):
        # Each run is decoded after the one before, as a decoder may drop a text's first space.
        position += len(model.decode(ids[before:end])) - len(model.decode(ids[before:start]))
        positions.append(position)
    return list(zip(positions[::2], positions[1::2], strict=True))


def _locate(collection: Collection, number: int) -> tuple[str, int]:
    first = 0
    for prefix, job in collection.shards.items():
        count = (job.shards[prefix] if job else open_shard(collection, prefix).store).documents
        if 0 <= number - first < count:
            return prefix, number - first
        first += count
    raise InputError(f"there is no document {number}: there are {first:,}, counted from 0")


def _own_tokenizer(job: Provenance) -> TokenizerModel | None:
    info = job.catalog.tokenizer
    return load.from_record(info, job.tokenizer_content()) if info else None
