"""The parts that `tokenize` and Megatron's `preprocess-data` plan their jobs from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import asdict, replace

from dprep.formats.base.units import MIB
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.manifest import Output, Recipe
from dprep.formats.tokens import origins
from dprep.formats.tokens.catalog import ChatInfo, TokenCatalog
from dprep.preprocess.runner.choices import PathLike
from dprep.preprocess.runner.job import Job, Stage
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.report import JobPlan, JobResult
from dprep.preprocess.shards.corpus import find_sources, plan_shards, refuse_unreadable
from dprep.preprocess.shards.encoders import encoder_for
from dprep.preprocess.shards.estimate import estimate_output
from dprep.preprocess.shards.record_feed import RecordFeed, Steps, shard_name
from dprep.preprocess.shards.report import (
    TokenizePreview,
    TokenizeReport,
    shards_fields,
    with_counts,
)
from dprep.preprocess.shards.result import ShardResult
from dprep.preprocess.shards.steps import RecordStep
from dprep.preprocess.shards.summary import ShardSummary
from dprep.preprocess.shards.targets import ShardTarget
from dprep.preprocess.shards.tasks import ShardTask
from dprep.preprocess.shards.text_encoder import EncodeOptions
from dprep.preprocess.tokenizer.model import FILE_NAMES

ALGORITHM = 2
"""Raise it with any change that alters the bytes written for the same inputs and options."""

# Parsing holds Python's lock for a sixth of the time, so more threads would queue for it.
_THREADS_PER_TASK = 4
_MEMORY_PER_TASK = 600 * MIB
_MEMORY_PER_TOKEN = 1500  # XLM-R's 250,000 tokens bring a task to 940 MB
_MOST_GROWTH = 32
"""From the bytes of an input to those of its shards."""


@dataclass
class Tokenization:
    command: str
    output: Output
    reading: ReadOptions
    steps: Steps
    encoding: EncodeOptions
    target: ShardTarget
    policy: RejectPolicy
    inputs: InitVar[Iterable[PathLike]]
    shard_size: InitVar[int]
    limit: InitVar[int | None] = None

    def __post_init__(self, inputs: Iterable[PathLike], shard_size: int, limit: int | None) -> None:
        sources, self.warnings = find_sources(inputs, self.reading, self.output, self.command)
        shards = plan_shards(sources, self.reading, shard_size, limit)
        self.sources = sources[: shards[-1][-1].input + 1]
        if self.policy.on_error == "fail":
            refuse_unreadable(self.sources)
        self.feeds = {
            name: RecordFeed(
                *(pieces, self.reading, self.steps, self.encoding, self.policy),
                rejects_file=f"{self.output.scratch}/{name}.rejects",
                position=(number, len(shards)),
            )
            for number, pieces in enumerate(shards)
            for name in [shard_name(number, len(shards))]
        }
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
        model, in_python = self.encoding.tokenizer, self.steps or self.encoding.chat
        threads = (
            1 if in_python or model.kind == "numbers" or 2 * slow > self.size else _THREADS_PER_TASK
        )
        memory = _MEMORY_PER_TASK + _MEMORY_PER_TOKEN * model.vocab_size
        return Stage("tokenize", tasks, threads, memory, self.policy.watch(lambda r: r.rejected))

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
            "max_record_size": self.reading.max_record_size,
            **own_options,
        }
        step: RecordStep
        for step in self.steps:
            options |= step.options()
        inputs = [source.file for source in self.sources]
        recipe = Recipe(job=self.command, algorithm=ALGORITHM, options=options, inputs=inputs)
        framing = encoding.framing
        catalog = TokenCatalog.planned(
            self.target.layout,
            tokenizer=model.info(framing.bos_id, framing.eos_id, FILE_NAMES.get(model.kind)),
            chat=ChatInfo(0, {}) if encoding.chat else None,
            special_tokens_parsed=encoding.parse_special,
        )
        summary = ShardSummary.of(stages, catalog, model.content, f"{self.output.state}/" * hidden)
        return JobPlan(
            job=Job(recipe, self.output, stages, summary, [model.name], hints),
            path=path,
            input_bytes=self.size,
            warnings=self.warnings,
            policy=self.policy,
            stage_bytes=lambda: self._estimate[1],
            surely_fits=self.size * _MOST_GROWTH,
        )

    @cached_property
    def _estimate(self) -> tuple[int, int]:
        return estimate_output(list(self.feeds.values()), self.target.layout)

    def report(self, result: JobResult[TokenCatalog]) -> TokenizeReport:
        report = TokenizeReport(
            **shards_fields(result, self.target),
            dtype=self.encoding.dtype,
            tokenizer=self.encoding.tokenizer.name,
            bos_id=self.encoding.framing.bos_id,
            eos_id=self.encoding.framing.eos_id,
        )
        if not result.preview:
            return with_counts(report, result.contents) if result.contents else report
        preview = TokenizePreview(
            **asdict(result.preview),
            formats=dict(Counter(map(str, self.sources))),
            shard_input_bytes=[feed.size for feed in self.feeds.values()],
            estimated_tokens=self._estimate[0],
        )
        engine = encoder_for(self.encoding).engine
        return replace(report, engine=engine.name, engine_note=engine.note, plan=preview)
