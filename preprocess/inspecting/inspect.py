"""Describe the shards at a path, verify them, or show one document."""

import os
from collections.abc import Iterable

import numpy as np

from dprep.formats import storage
from dprep.formats.blend.built import is_blend
from dprep.formats.criteo.folder import holds_days
from dprep.formats.errors import InputError, UsageError
from dprep.formats.tokens.collection import Collection, Provenance
from dprep.formats.tokens.registry import format_of
from dprep.formats.tokens.store import Counts, Mask, TokenStore
from dprep.preprocess.blending.report import BlendReport
from dprep.preprocess.inspecting import speech
from dprep.preprocess.inspecting.blend import inspect_blend
from dprep.preprocess.inspecting.criteo import CriteoReport, inspect_criteo
from dprep.preprocess.inspecting.reports import DocumentReport, LengthBin, Lengths, TokensReport
from dprep.preprocess.inspecting.verify import verify_shards
from dprep.preprocess.progress import Progress
from dprep.preprocess.speech.report import SpeechReport
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.model import TokenizerModel

PathLike = str | os.PathLike[str]


def inspect(
    path: PathLike,
    *,
    verify: bool = False,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    progress: Progress | None = None,
) -> TokensReport | BlendReport | CriteoReport | SpeechReport:
    """Count what is at `path`. With `verify`, damage is listed in the report, not raised."""
    if speech.is_speech(place := storage.absolute(path)):
        return speech.inspect_speech(place, verify=verify, progress=progress or Progress())
    if is_blend(place):
        return inspect_blend(place, verify=verify, progress=progress or Progress())
    if holds_days(path):
        return inspect_criteo(path, verify=verify, progress=progress)
    collection = Collection.at(path)
    infos = [job.catalog.tokenizer for job in collection.jobs]
    agreed = all(collection.shards.values()) and len({i and i.vocabulary for i in infos}) == 1
    info = infos[0] if agreed else None
    known = load.load_tokenizer(tokenizer) if tokenizer else info
    vocab_size = vocab_size or (known.vocab_size if known else None)
    verdict = None
    if verify:
        verdict, stores = verify_shards(collection, vocab_size, progress or Progress())
    else:
        stores = [collection.open(prefix) for prefix in collection.shards]
    dtypes = {store.dtype.name for store in stores} | {job.catalog.dtype for job in collection.jobs}
    kinds = {format_of(p) for p in collection.shards} | {j.catalog.format for j in collection.jobs}
    names = {store.tokenizer_name for store in stores}
    return TokensReport(
        kind="+".join(sorted(kinds)),
        path=os.fspath(path),
        shards=len(collection.shards),
        documents=sum(store.documents for store in stores),
        sequences=sum(store.sequences for store in stores),
        tokens=sum(store.tokens for store in stores),
        dtype="+".join(sorted(dtypes)),
        lengths=_lengths(block for store in stores for block in store.document_lengths()),
        tokenizer=known.name if known else names.pop() if len(names) == 1 else None,
        vocab_size=vocab_size,
        warnings=_warnings(collection, stores),
        verify=verdict,
    )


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
    stored = collection.open(prefix).read(within, within + 1)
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
        count = (job.shards[prefix] if job else collection.open(prefix)).documents
        if 0 <= number - first < count:
            return prefix, number - first
        first += count
    raise InputError(f"there is no document {number}: there are {first:,}, counted from 0")


def _own_tokenizer(job: Provenance) -> TokenizerModel | None:
    info = job.catalog.tokenizer
    return load.from_record(info, job.tokenizer_content()) if info else None


def _lengths(blocks: Iterable[Counts]) -> Lengths:
    by_bits = np.zeros(65, np.int64)
    extremes: list[int] = []
    tokens = 0
    for lengths in blocks:
        by_bits += np.bincount(np.frexp(lengths)[1], minlength=len(by_bits))
        extremes = [min([int(lengths.min()), *extremes]), max([int(lengths.max()), *extremes])]
        tokens += int(lengths.sum())
    if not extremes:
        return Lengths(0, 0.0, 0, [])
    shortest, longest = extremes
    histogram = [
        LengthBin((1 << bits) // 2, (1 << bits) - 1, int(by_bits[bits]))
        for bits in range(shortest.bit_length(), longest.bit_length() + 1)
    ]
    return Lengths(shortest, tokens / int(by_bits.sum()), longest, histogram)


def _warnings(collection: Collection, stores: list[TokenStore]) -> list[str]:
    warnings = [
        f"{s.data_path} is empty, so {s.kind.title()} cannot open it"
        for s in stores
        if not s.tokens and s.kind != "nanotron"
    ]
    if len({store.dtype for store in stores}) > 1:
        warnings.append("the shards differ in dtype, so they may come from different tokenizers")
    warnings += [f"{path} is not in the manifest, and was left out" for path in collection.strays]
    return warnings
