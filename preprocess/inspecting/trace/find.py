"""From a line of an input file to the steps that train on it."""

import os
import re
from collections.abc import Iterator
from itertools import accumulate, compress

from msgspec import Struct
from msgspec.structs import asdict

from dprep.formats import storage
from dprep.formats.blend.input_lines import InputLines, LineRange
from dprep.formats.blend.search import DocumentSearch
from dprep.formats.errors import InputError, UsageError, excerpt
from dprep.preprocess.inspecting.trace.run import Batching, TrainingRun
from dprep.preprocess.inspecting.trace.samples import NamedDocument, name_documents

_LINES_BACK = 1000

DocumentAddress = tuple[int, int, int]
"""The numbers of a source, of a shard in it, and of a document in that shard."""


class Occurrence(Struct, frozen=True, kw_only=True):
    step: int
    sample: int
    rank: int | None
    offset: int
    length: int
    """The sample holds this many of the document's tokens, from `offset` on."""


class FoundDocument(NamedDocument, frozen=True, kw_only=True):
    tokens: int
    samples: list[Occurrence]
    note: str | None
    """Why it has no samples, or no more."""


class FindReport(Struct, frozen=True, kw_only=True):
    kind: str
    path: str
    steps: list[int]
    documents: list[FoundDocument]
    """Usually one. A line may have given several, or be in several sources."""
    warnings: list[str]


def find_document(batching: Batching, place: str) -> FindReport:
    if not (match := re.fullmatch(r"(.+):([0-9]{1,18})", place, re.DOTALL)):
        raise UsageError(
            f"--find {excerpt(place)}: expected FILE:LINE, such as web.jsonl:1207",
            "For shards that dprep did not tokenize, write SHARD:DOCUMENT or SOURCE:DOCUMENT.",
        )
    run = batching.run
    documents = [_describe(batching, each) for each in _locate(run, match[1], int(match[2]))]
    return FindReport(
        kind=run.kind,
        path=run.blend.output.folder,
        steps=sorted({each.step for document in documents for each in document.samples}),
        documents=documents,
        warnings=batching.warnings
        + [f"source {s.name} is gone, and was not searched" for s in run.sources if s.is_gone],
    )


def _describe(batching: Batching, address: DocumentAddress) -> FoundDocument:
    run, (source, shard, within) = batching.run, address
    entry = run.blend.catalog.sources[source]
    number = sum(entry.shard_documents[:shard]) + within
    start, end = run.sources[source].shards[shard].open().offsets(within, within + 1)
    spans = list(DocumentSearch(run.blend, run.sources, "train").spans(*address))
    samples = [
        Occurrence(
            step=batching.step_of(sample),
            sample=sample,
            rank=batching.rank_of(sample),
            offset=span.offset,
            length=span.length,
        )
        for sample, span in spans
        if batching.takes(sample)
    ]
    note = None
    if any(low <= number < high for low, high in entry.excluded):
        note = "it is excluded from any later step" if samples else "it is excluded"
    elif not samples and batching.rank is not None and any(n < run.samples for n, _ in spans):
        note = f"rank {batching.rank} does not get it"
    elif not samples:
        note = next(_held_out(run, address), "the run does not draw it")
    [named] = name_documents(run, {(source, number)}).values()
    return FoundDocument(**asdict(named), tokens=int(end - start), samples=samples, note=note)


def _held_out(run: TrainingRun, address: DocumentAddress) -> Iterator[str]:
    for split in run.blend.catalog.splits:
        if split != "train" and any(DocumentSearch(run.blend, run.sources, split).spans(*address)):
            yield f"it is in the {split} split"


def _locate(run: TrainingRun, name: str, number: int) -> list[DocumentAddress]:
    """The name is of an input file, or else of a shard, or else of a source."""
    inputs = InputLines((s.prefix, s.provenance) for source in run.sources for s in source.shards)
    try:
        file = inputs.file(name, os.getcwd())
    except InputError as error:
        if found := _in_shard(run, name, number) or _in_source(run, name, number):
            return found
        if any(shard.provenance for source in run.sources for shard in source.shards):
            raise
        example = next((s.prefix for source in run.sources for s in source.shards), "SHARD")
        raise InputError(
            f"{name} is none of the shards, and their input files are not known",
            f"Name a shard and a document, counted from 0, as in {example}:0",
        ) from error
    by_prefix, _ = inputs.documents([LineRange(file, number, number + 1)])
    if not by_prefix:
        raise _no_document(inputs, file, number)
    return [
        (source, shard, document)
        for source, shard, prefix in _shards(run)
        for low, high in by_prefix.get(prefix, ())
        for document in range(low, high)
    ]


def _no_document(inputs: InputLines, file: str, line: int) -> InputError:
    earlier = sorted({1, *range(max(1, line - _LINES_BACK), line)})
    _, matched = inputs.documents([LineRange(file, each, each + 1) for each in earlier])
    starts = list(compress(earlier, matched))
    cure = "It may be blank, rejected, past the end, or inside a record that starts earlier."
    if starts:
        cure += f" One starts at line {starts[-1]}."
    return InputError(f"no document of these sources starts at line {line} of {file}", cure)


def _in_shard(run: TrainingRun, name: str, document: int) -> list[DocumentAddress]:
    """`name` is a shard's prefix, data file or index, or the end of such a path."""
    whole, tail = storage.absolute(name), os.sep + os.path.normpath(name)
    paths = [
        ((source, shard, prefix), prefix + suffix)
        for source, shard, prefix in _shards(run)
        for suffix in {"", *run.sources[source].shards[shard].format.suffixes}
    ]
    found = [each for each, path in paths if path == whole]
    found = found or [each for each, path in paths if path.endswith(tail)]
    if len(prefixes := sorted({prefix for _, _, prefix in found})) > 1:
        raise InputError(f"{name} could be {' or '.join(prefixes[:5])}", "Give more of its path.")
    for source, shard, prefix in found:
        _require_below(document, run.blend.catalog.sources[source].shard_documents[shard], prefix)
    return [(source, shard, document) for source, shard, _ in found]


def _in_source(run: TrainingRun, name: str, document: int) -> list[DocumentAddress]:
    for source, entry in enumerate(run.blend.catalog.sources):
        if entry.name == name and run.sources[source].shards:
            firsts = [0, *accumulate(entry.shard_documents)]
            _require_below(document, firsts[-1], f"source {name}")
            shard = sum(first <= document for first in firsts) - 1
            return [(source, shard, document - firsts[shard])]
    return []


def _shards(run: TrainingRun) -> Iterator[tuple[int, int, str]]:
    for number, source in enumerate(run.sources):
        yield from ((number, at, shard.prefix) for at, shard in enumerate(source.shards))


def _require_below(document: int, count: int, place: str) -> None:
    if document >= count:
        raise InputError(f"{place} has no document {document}: it has {count:,}, counted from 0")
