"""The parts that `tokenize` and Megatron's `preprocess-data` plan their jobs from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from dprep.formats.base.units import KIB, MIB
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.source import CorpusFile, Piece
from dprep.formats.manifest import Output, Recipe
from dprep.formats.tokens import origins
from dprep.formats.tokens.catalog import ChatInfo, TokenCatalog
from dprep.formats.tokens.format import ShardLayout
from dprep.preprocess.runner.choices import PathLike
from dprep.preprocess.runner.job import Job, Stage
from dprep.preprocess.runner.report import JobPlan, JobResult
from dprep.preprocess.shards.corpus import find_sources, plan_shards, refuse_unreadable
from dprep.preprocess.shards.record_feed import (
    Block,
    RecordFeed,
    RecordStep,
    encoder_for,
    shard_name,
)
from dprep.preprocess.shards.report import (
    TokenizePreview,
    TokenizeReport,
    shards_fields,
    with_counts,
)
from dprep.preprocess.shards.rows import ShardResult
from dprep.preprocess.shards.shaping import ShapeRecords
from dprep.preprocess.shards.targets import INDEX_BYTES, ShardTarget
from dprep.preprocess.shards.tasks import ShardSummary, ShardTask
from dprep.preprocess.shards.text_encoder import EncodeOptions, Framing
from dprep.preprocess.tokenizer.model import FILE_NAMES

ALGORITHM = 2
"""Raise it with any change that alters the bytes written for the same inputs and options."""

# A thread holds Python's lock for up to a sixth of the time, so more would start to queue for it.
_THREADS_PER_TASK = 4
_ALL_CORES = 1 << 20
_MEMORY_PER_TASK = 800 * MIB
_MEMORY_PER_TOKEN = 1500  # most of it is the reference's
_MOST_GROWTH = 32
"""From the bytes of an input to those of its shards."""
_SAMPLES, _SAMPLE_BYTES = 8, 1024 * KIB


class _Estimate(NamedTuple):
    tokens: int
    bytes: int
    sequences: int


class Tokenization:
    """Which input goes to which shard. Each shard's feed is `feed`, with its own pieces."""

    def __init__(
        self,
        command: str,
        inputs: Iterable[PathLike] | None,
        output: Output,
        feed: RecordFeed,
        target: ShardTarget,
        shard_size: int,
        limit: int | None = None,
    ) -> None:
        assert isinstance(feed.encoding, EncodeOptions)
        self.command, self.output, self.target = command, output, target
        self.encoding, kind = feed.encoding, feed.encoding.tokenizer.kind
        packed = (
            self.encoding.fast and kind in FILE_NAMES and not (self.encoding.chat or feed.steps)
        )
        self.feed = replace(feed, reading=replace(feed.reading, packed=packed))
        self._shard_size, self._limit = shard_size, limit
        sources, self.warnings = list[CorpusFile](), list[str]()
        if inputs is not None:
            sources, self.warnings = find_sources(inputs, feed.reading, output, command)
        self._lay_out(sources, 0)

    def over(
        self, sources: list[CorpusFile], first: int = 0, output: Output | None = None
    ) -> "Tokenization":
        """The same work on some of its files, with shards that are numbered from `first`."""
        part = copy(self)
        part.output = output or self.output
        part._lay_out(sources, first)
        return part

    def _lay_out(self, sources: list[CorpusFile], first: int) -> None:
        feed = self.feed
        shards = plan_shards(sources, feed.reading, self._shard_size, self._limit)
        self.sources = sources[: shards[-1][-1].input + 1] if shards else []
        if feed.policy.on_error == "fail":
            refuse_unreadable(self.sources)
        self.feeds: dict[str, RecordFeed] = {}
        for number, pieces in enumerate(shards, first):
            name = shard_name(*(position := (number, first + len(shards))))
            rejects = f"{self.output.scratch}/{name}.rejects"
            self.feeds[name] = replace(feed, pieces=pieces, rejects_file=rejects, position=position)
        self.size = sum(feed.size for feed in self.feeds.values())

    def tasks(self, folder: str = "") -> list[ShardTask]:
        """They write numbered shards in a folder of the output."""
        return [
            ShardTask.of(name, feed, self.target, folder + name, folder + name + origins.SUFFIX)
            for name, feed in self.feeds.items()
        ]

    def stage(self, tasks: Sequence[ShardTask]) -> Stage[ShardResult]:
        # Where one thread does most of a task's work, only more tasks can use more cores.
        slow = sum(s.file.size for s in self.sources if s.compression in ("bzip2", "xz"))
        model = self.encoding.tokenizer
        serial = self.feed.steps or model.kind == "numbers" or 2 * slow > self.size
        threads = 1 if serial else _THREADS_PER_TASK
        functions = (step.function for step in self.feed.steps if isinstance(step, ShapeRecords))
        if any(function and not function.travels for function in functions):
            threads = _ALL_CORES  # so that the tasks stay in this process
        memory = _MEMORY_PER_TASK + _MEMORY_PER_TOKEN * model.vocab_size
        return Stage(
            "tokenize", tasks, threads, memory, self.feed.policy.watch(lambda r: r.rejected)
        )

    def plan(
        self,
        path: str,
        stages: Sequence[Stage[Any]],
        own_options: Mapping[str, object],
        *,
        hidden: bool = False,
        hints: Mapping[str, str] = {},
    ) -> JobPlan[TokenCatalog]:
        """Options are named as their flags. With `hidden`, only the shards lie in the open."""
        encoding, model = self.encoding, self.encoding.tokenizer
        options = {
            "tokenizer": model.checksum,
            "special_tokens": "parse" if encoding.parse_special else "text",
            "fast": encoding.fast,
            "dtype": encoding.dtype,
            "max_record_size": self.feed.reading.max_record_size,
            **own_options,
        }
        options |= {"where": self.feed.reading.where} if self.feed.reading.where else {}
        step: RecordStep
        for step in self.feed.steps:
            options |= step.options()
        inputs = [source.file for source in self.sources]
        recipe = Recipe(job=self.command, algorithm=ALGORITHM, options=options, inputs=inputs)
        framing = encoding.framing
        catalog = TokenCatalog.planned(
            self.target.layout,
            tokenizer=model.info(framing.bos_id, framing.eos_id, FILE_NAMES.get(model.kind)),
            chat=ChatInfo(0, {}) if encoding.chat else None,
            pairs=bool(encoding.chat and encoding.chat.pairs),
            special_tokens_parsed=encoding.parse_special,
        )
        summary = ShardSummary.of(stages, catalog, model.content, f"{self.output.state}/" * hidden)
        return JobPlan(
            job=Job(recipe, self.output, stages, summary, [model.name], hints),
            path=path,
            input_bytes=self.size,
            warnings=self.warnings,
            policy=self.feed.policy,
            stage_bytes=lambda: self._estimate.bytes,
            surely_fits=self.size * _MOST_GROWTH,
        )

    @cached_property
    def _estimate(self) -> _Estimate:
        """Large files are cut, so that more than their starts is sampled."""
        size = min(self._shard_size, max(self.size // _SAMPLES, _SAMPLE_BYTES // _SAMPLES))
        shards = plan_shards(self.sources, self.feed.reading, size, self._limit)
        pieces = [piece for shard in shards for piece in shard]
        return _estimate_output(pieces, self.feed, self.target.layout)

    def report(self, result: JobResult[TokenCatalog]) -> TokenizeReport:
        framing, chat = self.encoding.framing, self.encoding.chat
        if chat and chat.plain and not chat.template:
            framing = Framing(chat.plain.before, end=chat.plain.eos)
        report = TokenizeReport(
            **shards_fields(result, self.target),
            dtype=self.encoding.dtype,
            tokenizer=self.encoding.tokenizer.name,
            bos_id=framing.bos_id,
            eos_id=framing.eos_id,
        )
        if not result.preview:
            return with_counts(report, result.contents) if result.contents else report
        preview = TokenizePreview(
            **asdict(result.preview),
            formats=dict(Counter(map(str, self.sources))),
            shard_input_bytes=[feed.size for feed in self.feeds.values()],
            estimated_tokens=self._estimate.tokens,
            estimated_documents=self._estimate.sequences,
        )
        engine = encoder_for(self.encoding).engine
        return replace(report, engine=engine.name, engine_note=engine.note, plan=preview)


def _estimate_output(pieces: list[Piece], feed: RecordFeed, layout: ShardLayout) -> _Estimate:
    """A piece's chance of being sampled follows its size."""
    ends = np.cumsum([piece.size for piece in pieces])
    marks = (np.arange(_SAMPLES) + 0.5) * ends[-1] / _SAMPLES
    numbers, hits = np.unique(np.searchsorted(ends, marks), return_counts=True)
    rates = [_per_stored_byte(pieces[number], feed) for number in numbers]
    tokens, sequences = np.average(rates, axis=0, weights=hits) * ends[-1]
    token_bytes = tokens * (np.dtype(layout.dtype).itemsize + layout.masked)
    return _Estimate(int(tokens), int(token_bytes + sequences * INDEX_BYTES), round(sequences))


def _per_stored_byte(piece: Piece, feed: RecordFeed) -> tuple[float, float]:
    """Tokens and sequences, from the start of a piece."""
    reader = PieceReader(piece, feed.reading, 32 * KIB)
    tokens = sequences = size = 0
    stored = piece.size
    with closing(iter(reader)) as chunks:
        for chunk in chunks:
            documents = feed.encode(Block([chunk]))[1].tensors[0]
            tokens += len(documents.tokens)
            sequences += len(documents.sequence_lengths)
            if (size := size + chunk.size) >= _SAMPLE_BYTES:
                stored = reader.consumed
                break
    return tokens / max(1, stored), sequences / max(1, stored)
