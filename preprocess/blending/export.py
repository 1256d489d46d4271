"""`dprep blend export`: a split's samples as files, in their order."""

import os
from contextlib import suppress
from itertools import pairwise
from typing import Any, Unpack

import numpy as np
from msgspec.structs import asdict

from dprep.formats import storage
from dprep.formats.base.units import parse_size
from dprep.formats.blend.built import find_blend
from dprep.formats.blend.config import Split
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import InputError, UsageError, rewording
from dprep.formats.manifest import Output, Recipe
from dprep.formats.storage.inputs import identify
from dprep.formats.tokens import npy
from dprep.formats.tokens.catalog import EXPORT_JOB, PARQUET_JOB
from dprep.formats.tokens.collection import StoredShard
from dprep.formats.tokens.format import ShardLayout
from dprep.preprocess.runner.choices import Dtype, ExportFormat, PathLike, RunFlags, check_choices
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.report import JobPlan, JobPreview, JobReport, run_plan
from dprep.preprocess.runner.task import Task
from dprep.preprocess.shards.blend_feed import BlendFeed
from dprep.preprocess.shards.convert import summary_of
from dprep.preprocess.shards.identity import ShardsTokenizer, identify_tokenizer
from dprep.preprocess.shards.pairs_target import PairsTarget, texts_give_the_ids
from dprep.preprocess.shards.parquet_target import ParquetTarget
from dprep.preprocess.shards.record_feed import shard_name
from dprep.preprocess.shards.rows import IdRange
from dprep.preprocess.shards.targets import ShardTarget
from dprep.preprocess.shards.tasks import ShardTask, TextSummary
from dprep.preprocess.tokenizer.load import from_record

ALGORITHM = 1
"""Raise it with any change that alters the bytes written for the same blend and options."""
_PAIRS_TRIED = 100


class ExportReport(JobReport, frozen=True, kw_only=True):
    key: str
    split: Split
    format: ExportFormat
    dtype: str
    masked: bool
    sequence_length: int
    samples: int
    tokens: int
    shards: int
    plan: JobPreview | None


class ExportTask(ShardTask, frozen=True):
    """Its own types, so that the other jobs need not import blends."""

    feed: BlendFeed  # type: ignore[assignment]
    target: ShardTarget | ParquetTarget | PairsTarget  # type: ignore[assignment]


@rewording({"--blend": "the blend"})
def export_blend(
    config: PathLike,
    output: PathLike,
    *,
    format: ExportFormat = "parquet",
    split: Split = "train",
    source: str | None = None,
    dtype: Dtype | None = None,
    shard_size: int | str = "500MB",
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> ExportReport:
    """Write a built blend for a trainer that has no loader here. See docs/export.md."""
    check_choices(export_blend, locals())
    path, folder = storage.absolute(config), storage.absolute(output)
    size_limit, run = parse_size(shard_size, "--shard-size"), RunOptions.of(run_flags)
    blend, sources = find_blend(path)
    sources = sources or blend.current_sources()
    index, catalog = SampleIndex(blend, sources, split, source=source), blend.catalog
    shards = {shard.prefix: shard for each in sources for shard in each.all_shards}
    if folder in {blend.output.folder, *map(os.path.dirname, shards)}:
        raise InputError(f"{folder} holds the blend, or a source of it", "Choose another output.")
    tokenizer = ShardsTokenizer()
    with suppress(InputError):  # the blend's config may have stated that two names mean one
        tokenizer = identify_tokenizer(shards, None, [])
    stored = _dtype(format, dtype, tokenizer.vocab_size, list(shards.values()))
    highest, masked = np.iinfo(stored).max, not index.all_trained
    why = f"{stored} ids run from 0 to {highest:,}"
    ids = IdRange(0, highest, why, "Choose a wider --dtype." if dtype else "Check the sources.")
    layout = ShardLayout("npy", stored, masked, tokenizer.name)
    target = ShardTarget(layout) if format == "npy" else ParquetTarget()
    warnings: list[str] = []
    if catalog.pairs:
        target = _pairs_target(format, index, tokenizer, warnings)

    width = np.dtype(stored).itemsize + (masked if format == "npy" else 4)
    sample_bytes = catalog.sample_length * width
    count = -(-len(index) // max(1, size_limit // sample_bytes))
    bounds = [len(index) * number // max(1, count) for number in range(count + 1)]
    tasks = []
    for number, (first, last) in enumerate(pairwise(bounds)):
        size, name = (last - first) * sample_bytes, shard_name(number, count)
        feed = BlendFeed(path, catalog.key, split, first, last, size, ids, format == "npy", source)
        tasks.append(ExportTask.of(name, feed, target, name, None))  # type: ignore[arg-type]
    # Reading holds Python's lock, so a task takes a second core only if no other task would.
    stages: list[Stage[Any]] = [Stage("export", tasks, 2 if 2 * count <= run.cores() else 1)]
    summary: Task[Any] = TextSummary(tasks, name="summary", outputs=())
    if isinstance(target, ShardTarget):
        summary = summary_of(stages, target, tokenizer, [])

    recipe = Recipe(
        job=EXPORT_JOB if format == "npy" else PARQUET_JOB,
        algorithm=ALGORITHM,
        options={"blend": catalog.key, "split": split, "dtype": stored, "shard_size": size_limit}
        | ({} if source is None else {"source": source}),
        inputs=[identify(file) for shard in shards.values() for file in shard.stats],
    )
    if split == "train" and catalog.steps and catalog.steps.ramps:
        sizes = ", ".join(f"{size:,} from step {step:,}" for step, size in catalog.steps.sizes)
        warnings.append(f"the files hold no steps, so give the trainer these batch sizes: {sizes}")
    plan = JobPlan(
        job=Job(recipe, Output(folder), stages, summary),
        path=folder,
        input_bytes=sum(file.size for file in recipe.inputs),
        warnings=warnings,
        stage_bytes=lambda: len(index) * sample_bytes,
        surely_fits=len(index) * sample_bytes,
    )
    result = run_plan(plan, run, dry_run=dry_run)
    return ExportReport(
        **asdict(result.report),
        key=catalog.key,
        split=split,
        format=format,
        dtype=stored,
        masked=masked,
        sequence_length=catalog.sequence_length,
        samples=len(index),
        tokens=result.contents.tokens if result.contents else 0,
        shards=count,
        plan=result.preview,
    )


def _pairs_target(
    format: ExportFormat, index: SampleIndex, tokenizer: ShardsTokenizer, warnings: list[str]
) -> PairsTarget:
    if format != "parquet":
        raise InputError(f"{format} has no place for preference pairs", "Pass --format parquet.")
    if (info := tokenizer.info) and info.kind == "huggingface":
        model = from_record(info, tokenizer.content)
        tried = index.read_inputs(range(min(len(index), _PAIRS_TRIED)), padded=False)
        if texts_give_the_ids(tried, model):
            return PairsTarget(model)
    warnings.append(
        "only the ids are written, since their text would not give the same ids again. "
        "DPOTrainer then needs a subclass whose _prepare_dataset returns its dataset unchanged"
    )
    return PairsTarget(None)


def _dtype(
    format: ExportFormat,
    wanted: Dtype | None,
    vocab_size: int | None,
    shards: list[StoredShard],
) -> str:
    if format == "parquet":
        if wanted:
            raise UsageError("--dtype does not apply to Parquet", "Leave it out.")
        return "int32"
    if vocab_size:
        return npy.FORMAT.choose_dtype(vocab_size - 1, wanted)
    return npy.FORMAT.choose_dtype(max(np.iinfo(s.store.dtype).max for s in shards), wanted)
