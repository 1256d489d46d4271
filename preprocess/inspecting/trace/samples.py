"""From training steps to their samples, and to the lines that those came from."""

import heapq
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from dprep.formats.blend.samples import Span
from dprep.formats.blend.streams import SourceGoneError
from dprep.formats.corpus.source import Numbering
from dprep.formats.errors import TokenizerError, UsageError
from dprep.formats.tokens.collection import Origin
from dprep.formats.tokens.store import Tokens
from dprep.preprocess.inspecting.inspection import require_steps
from dprep.preprocess.inspecting.tokens.decoding import (
    recorded_tokenizer,
    split_by_marks,
    trained_spans,
)
from dprep.preprocess.inspecting.trace.run import Batching, TrainingRun
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.model import TokenizerModel

MAX_TOKENS = 1 << 27
"""The most tokens in one report, which is kept in memory."""

_NGRAM = 8
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class NamedDocument(Struct, frozen=True, kw_only=True):
    source: str
    document: int
    """Numbered across the source's shards, as in `exclude`."""
    shard: str
    document_in_shard: int
    file: str | None
    """None, like the next two, unless dprep tokenized it."""
    line: int | None
    numbering: Numbering | None

    def place(self, folder: str = "") -> str:
        """As `--find` takes it. A path inside `folder` is given from there."""
        path, number = (self.file, self.line) if self.file else (self.shard, self.document_in_shard)
        path = path.removeprefix(os.path.join(folder, ""))
        unit = "document" if self.file is None else self.numbering
        return f"{path}:{number}" + ("" if unit == "line" else f" ({unit})")


class DocumentPart(NamedDocument, frozen=True, kw_only=True):
    offset: int
    length: int
    """The sample holds this many of the document's tokens, from `offset` on."""
    position: int
    """Where the first of those tokens is in the sample."""
    repetition: float
    text_span: tuple[int, int] | None
    """Where it starts and ends in the sample's text."""

    def extent(self) -> str:
        return f"tokens {self.offset:,} to {self.offset + self.length - 1:,}"


class TracedSample(Struct, frozen=True, kw_only=True):
    step: int
    sample: int
    rank: int | None
    source: str
    text: str | None = None
    """The text of its inputs and its last label. None if the tokenizer is not known."""
    ids: list[int] | None = None
    """In place of the text."""
    repetition: float | None = None
    """None, with no documents, if its source is gone."""
    trained_tokens: int | None = None
    """How many labels count towards the loss, after masking and packing."""
    trained_spans: list[tuple[int, int]] | None = None
    """With a loss mask: where those labels start and end in the text."""
    padding: int = 0
    documents: list[DocumentPart] = []

    def runs(self, part: DocumentPart) -> Iterator[tuple[str, bool]]:
        """A document's text, as `split_by_marks` cuts it, or else its ids."""
        if self.ids is None:
            return split_by_marks(
                self.text or "", part.text_span or (0, 0), self.trained_spans or ()
            )
        own = self.ids[part.position : part.position + part.length]
        return iter([(" ".join(map(str, own)), False)])

    def most_repetitive(self) -> DocumentPart:
        """The document with the most repeated tokens."""
        return max(self.documents, key=lambda part: (part.repetition * part.length, part.length))


class StepsReport(Struct, frozen=True, kw_only=True):
    kind: str
    path: str
    sequence_length: int
    global_batch_size: int
    """Of the first step."""
    samples: list[TracedSample]
    warnings: list[str]

    def most_repetitive(self, count: int) -> list[TracedSample]:
        readable = (sample for sample in self.samples if sample.documents)
        return heapq.nlargest(count, readable, lambda sample: sample.repetition or 0)


def trace_steps(
    batching: Batching, first: int, last: int, tokenizer: str | os.PathLike[str] | None
) -> StepsReport:
    run, steps = batching.run, batching.steps
    require_steps(first, last, steps.count(run.samples))
    numbers = range(steps.consumed_by(first - 1), min(steps.consumed_by(last), run.samples))
    length = run.blend.catalog.sequence_length
    sharing = 1 if batching.rank is None else batching.world_size or 1
    if (tokens := len(numbers) * length // sharing) > MAX_TOKENS:
        raise UsageError(
            f"these steps hold {tokens:,} tokens, and the limit is {MAX_TOKENS:,}",
            "Ask for fewer steps, or for one --rank.",
        )
    tracer = _Tracer(batching, load.load_tokenizer(tokenizer) if tokenizer else None)
    samples = tracer.samples(list(filter(batching.takes, numbers)))
    return StepsReport(
        kind=run.kind,
        path=run.blend.output.folder,
        sequence_length=length,
        global_batch_size=steps.size_of(first),
        samples=samples,
        warnings=list(dict.fromkeys([*batching.warnings, *tracer.warnings])),
    )


def repetition(tokens: Tokens) -> float:
    """The share of 8-grams that repeat an earlier one. Under 32 tokens, n-grams are shorter."""
    size = max(1, min(_NGRAM, len(tokens) // 4))
    if (count := len(tokens) - size + 1) < 1:
        return 0.0
    wide, hashes = tokens.astype(np.int64).view(np.uint64), np.zeros(count, np.uint64)
    for at in range(size):
        hashes = hashes * _HASH_MULTIPLIER + wide[at : at + count]
    hashes.sort()
    return round(int(np.count_nonzero(hashes[1:] == hashes[:-1])) / count, 4)


def name_documents(
    run: TrainingRun, documents: set[tuple[int, int]]
) -> dict[tuple[int, int], NamedDocument]:
    """`documents` are pairs of a source and a document, numbered across its shards."""
    entries, by_shard = run.blend.catalog.sources, defaultdict(list)
    firsts = {s: [0, *accumulate(entries[s].shard_documents)] for s in {s for s, _ in documents}}
    for source, document in documents:
        shard = bisect_right(firsts[source], document) - 1
        by_shard[source, shard].append(document - firsts[source][shard])
    named = {}
    for (source, number), own in by_shard.items():
        stored = run.sources[source].shards[number]
        prefix, job = stored.prefix, stored.provenance
        found: dict[int, Origin | None] = job.origins_of(prefix, own) if job else dict.fromkeys(own)
        for within, origin in found.items():
            named[source, firsts[source][number] + within] = NamedDocument(
                source=entries[source].name,
                document=firsts[source][number] + within,
                shard=prefix,
                document_in_shard=within,
                file=origin.file if origin else None,
                line=origin.line if origin else None,
                numbering=origin.numbering if origin else None,
            )
    return named


class _Tracer:
    def __init__(self, batching: Batching, model: TokenizerModel | None) -> None:
        self.warnings: list[str] = []
        self._batching, self._run, self._given = batching, batching.run, model
        self._models: dict[int, TokenizerModel | None] = {}
        self._loaded: dict[str, TokenizerModel | None] = {}

    def samples(self, numbers: list[int]) -> list[TracedSample]:
        spans = {number: self._spans(number) for number in numbers}
        documents = {(span.source, span.document) for own in spans.values() for span in own}
        names = name_documents(self._run, documents)
        return [self._sample(number, own, names) for number, own in spans.items()]

    def _spans(self, sample: int) -> list[Span]:
        try:
            return self._run.index.spans(sample)
        except SourceGoneError:
            name = self._run.sources[self._source_of(sample)].name
            self.warnings.append(f"source {name} is gone or has changed, so it cannot be read")
            return []

    def _source_of(self, sample: int) -> int:
        return self._run.index.streams[self._run.index.stream_of(sample)].source

    def _sample(
        self, number: int, spans: list[Span], names: dict[tuple[int, int], NamedDocument]
    ) -> TracedSample:
        source, index = self._source_of(number), self._run.index
        sample = TracedSample(
            step=self._batching.step_of(number),
            sample=number,
            rank=self._batching.rank_of(number),
            source=self._run.sources[source].name,
        )
        if not spans:
            return sample
        batch, model = index.read_with_masks([number]), self._model(source)
        row = batch.tokens[0]
        trained = np.ones(len(row), np.bool_) if batch.trained is None else batch.trained[0]
        trained[0] = False  # it is only an input
        text, end, parts, marked = "", 0, [], []
        for span in spans:
            own = slice(end, end := end + span.length)
            start = len(text)
            if model:
                text += model.decode(ids := row[own].tolist())
                if index.catalog.masked:
                    found = trained_spans(model, ids, trained[own])
                    marked += [(start + low, start + high) for low, high in found]
            parts.append(
                DocumentPart(
                    **asdict(names[span.source, span.document]),
                    offset=span.offset,
                    length=span.length,
                    position=own.start,
                    repetition=repetition(row[own]),
                    text_span=(start, len(text)) if model else None,
                )
            )
        return replace(
            sample,
            text=text if model else None,
            ids=None if model else row[:end].tolist(),
            repetition=repetition(row[:end]),
            trained_tokens=int(trained.sum()),
            trained_spans=marked if model and index.catalog.masked else None,
            padding=max(0, len(row) - 1 - end),
            documents=parts,
        )

    def _model(self, source: int) -> TokenizerModel | None:
        if source not in self._models:
            self._models[source] = self._given or self._recorded_model(source)
            if not self._models[source]:
                self.warnings.append("the tokenizer is not known: pass --tokenizer to see the text")
        return self._models[source]

    def _recorded_model(self, number: int) -> TokenizerModel | None:
        """The tokenizer beside the source's shards, or else the one that the config names."""
        source = self._run.sources[number]
        for shard in source.shards:
            if shard.provenance and (info := shard.tokenizer):
                if info.checksum not in self._loaded:
                    self._loaded[info.checksum] = recorded_tokenizer(shard.provenance)
                return self._loaded[info.checksum]
        config = self._run.blend.catalog.config
        if not (name := config.get("sources", {}).get(source.name, {}).get("tokenizer")):
            return None
        if name not in self._loaded:
            try:
                self._loaded[name] = load.load_tokenizer(self._run.locate(name))
            except TokenizerError as error:
                self._loaded[name] = None
                self.warnings.append(error.message)
        return self._loaded[name]
