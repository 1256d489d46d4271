"""`dprep convert`: one stage that writes, after one that sorts if it shuffles."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB, parse_size
from dprep.formats.errors import InputError, UsageError, rewording
from dprep.formats.manifest import Output, Recipe
from dprep.formats.tokens import origins
from dprep.formats.tokens.catalog import TEXT_JOB, OriginFile, TokenCatalog
from dprep.formats.tokens.collection import hold_pairs
from dprep.formats.tokens.format import ShardLayout
from dprep.formats.tokens.registry import FORMATS
from dprep.preprocess.runner.choices import (
    ConvertFormat,
    Dtype,
    OnError,
    PathLike,
    RunFlags,
    as_paths,
    check_choices,
)
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.report import JobPlan, run_plan
from dprep.preprocess.runner.task import Task
from dprep.preprocess.shards.convert_plan import Conversion, ConvertRequest, plan_conversion
from dprep.preprocess.shards.identity import ShardsTokenizer
from dprep.preprocess.shards.record_feed import shard_name
from dprep.preprocess.shards.report import ConversionReport, conversion_report
from dprep.preprocess.shards.shuffle import ShuffledFeed, SortedFeed
from dprep.preprocess.shards.targets import ShardTarget, TextTarget, check_output
from dprep.preprocess.shards.tasks import Feed, ShardSummary, ShardTask, Target, TextSummary
from dprep.preprocess.tokenizer.load import from_record, load_tokenizer

ALGORITHM = 1
"""Raise it with any change that alters the bytes written for the same inputs and options."""

_PROCESS_BYTES = 256 * MIB
_COPIES = 4
"""A sort buffer holds its documents twice as it grows, besides the process and its blocks."""


@rewording({"--text-key": "--tensor", "--input-format": None})
def convert(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    format: ConvertFormat = "megatron",
    tensors: Sequence[str] = (),
    dtype: Dtype | None = None,
    tokenizer: PathLike | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    shard_size: int | str = "4GB",
    max_record_size: int | str = "128MiB",
    on_error: OnError = "fail",
    max_errors: int | None = None,
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> ConversionReport:
    """Write shards or tokenized records in any format, or as text. See docs/convert.md."""
    check_choices(convert, locals())
    if seed is not None and (seed < 0 or not shuffle):
        raise UsageError("--seed takes a number from 0, and needs --shuffle")
    if dtype and format == "jsonl":
        raise UsageError("--dtype does not apply to text", "Leave it out.")
    run = RunOptions.of(run_flags, memory="4GB")
    if not (places := [storage.absolute(path) for path in as_paths(inputs)]):
        raise UsageError("there are no inputs", "Name a folder, a prefix or a file.")
    request = ConvertRequest(
        places,
        Output(storage.absolute(output)),
        None if format == "jsonl" else FORMATS[format],
        [tensors] if isinstance(tensors, str) else tensors,
        dtype,
        load_tokenizer(tokenizer) if tokenizer else None,
        parse_size(shard_size, "--shard-size"),
        parse_size(max_record_size, "--max-record-size"),
        RejectPolicy(on_error, max_errors),
    )
    work = plan_conversion(request)
    job = build_job(request, work, (seed or 0) if shuffle else None, run)
    # Text takes about twice the room of its ids.
    size = work.output_bytes * (1 if request.format else 2)
    plan = JobPlan(
        job=job,
        path=request.output.folder,
        input_bytes=sum(file.size for file in work.files),
        warnings=[*work.warnings, *check_output(request.output, work.target)],
        policy=request.policy if request.format else None,
        stage_bytes=lambda: size,
        surely_fits=size * len(job.stages),
    )
    return conversion_report(run_plan(plan, run, dry_run=dry_run), work.target, format)


def build_job(
    request: ConvertRequest, work: Conversion, seed: int | None, run: RunOptions
) -> Job[Any]:
    feeds: dict[str, Feed] = {shard_name(n, len(work.feeds)): f for n, f in enumerate(work.feeds)}
    stages: list[Stage[Any]] = []
    memory, pairs = _PROCESS_BYTES, hold_pairs(work.shards.values())
    # A copy keeps a reader and a writer busy. The rest holds Python's lock, as a shuffle partly
    # does, so that takes a second core only if no other task would.
    copies = work.shards and request.format
    threads = 2 if copies and (seed is None or 2 * len(feeds) <= run.cores()) else 1

    def add_stage(name: str, tasks: list[ShardTask]) -> None:
        stages.append(
            Stage(name, tasks, threads, memory, request.policy.watch(lambda r: r.rejected))
        )

    if seed is not None:
        allowed = run.memory_allowed()
        # On Ray it is each task's, and Ray does the sharing.
        sharing = 1 if run.engine == "ray" else run.cores()
        memory = allowed // max(1, min(sharing, allowed // _PROCESS_BYTES))
        scratch, room, sorters = _scratch(work), max(MIB, memory // _COPIES), []
        for number, (name, feed) in enumerate(zip(feeds, work.feeds, strict=True)):
            # Runs depend on memory, and one name must always get the same bytes.
            stem = f"{request.output.scratch}/{name}-{room}"
            narrow = replace(feed, dtype=scratch.layout.dtype) if work.shards else feed
            runs = SortedFeed(narrow, scratch, stem, (seed, number), room, pairs)
            sorters.append(ShardTask.of(f"sort-{name}", runs, scratch, stem, None))
        add_stage("sort", sorters)
        names = [task.name for task in sorters]
        size = sum(task.size for task in sorters) // max(1, len(sorters))
        feeds = {name: ShuffledFeed(n, names, scratch, room, size) for n, name in enumerate(feeds)}

    target: Target = work.target if request.format else _text_target(request, work)
    traced = request.format and work.origin_files
    writers = [
        ShardTask.of(name, feed, target, name, name + origins.SUFFIX if traced else None)
        for name, feed in feeds.items()
    ]
    add_stage("convert", writers)
    summary: Task[Any] = TextSummary(writers, name="summary", outputs=())
    if request.format:
        summary = summary_of(stages, work.target, work.identity, work.origin_files, pairs=pairs)
    recipe, tokenizer = _recipe(request, work, target, seed), request.tokenizer
    return Job(recipe, request.output, stages, summary, [tokenizer.name] if tokenizer else ())


def _scratch(work: Conversion) -> ShardTarget:
    """Ids are sorted as narrow as they came, in the first format that holds them."""
    target, dtype = work.target, work.target.layout.dtype
    if len(target.tensors) > 1:
        return target
    if target.format.has_tensors and work.shards:
        dtype = np.result_type(*(shard.store.dtype for shard in work.shards.values())).name
    format = next(name for name, format in FORMATS.items() if dtype in format.dtypes)
    return replace(target, layout=ShardLayout(format, dtype, target.layout.masked))


def summary_of(
    stages: list[Stage[Any]],
    target: ShardTarget,
    tokenizer: ShardsTokenizer,
    origin_files: list[OriginFile],
    folder: str = "",
    *,
    pairs: bool = False,
) -> ShardSummary:
    catalog = TokenCatalog.planned(
        target.layout,
        tokenizer=tokenizer.info,
        tokenizer_name=tokenizer.name,
        tensors=target.tensors,
        origin_files=origin_files,
        pairs=pairs,
    )
    return ShardSummary.of(stages, catalog, tokenizer.content, folder)


def _recipe(request: ConvertRequest, work: Conversion, target: Target, seed: int | None) -> Recipe:
    layout, info = work.target.layout, work.identity.info
    options = {
        "format": request.format.name if request.format else "jsonl",
        "dtype": layout.dtype,
        "tensor": work.target.names,
        "tokenizer": [work.identity.name, info and info.checksum],
        "shuffle": seed is not None,
        "seed": seed,
        "shard_size": request.shard_size,
        "max_record_size": request.max_record_size,
    }
    if isinstance(target, TextTarget):
        options["tokenizer"] = [target.tokenizer.checksum, target.bos_ids, target.eos_ids]
    job = "convert" if request.format else TEXT_JOB
    return Recipe(job=job, algorithm=ALGORITHM, options=options, inputs=work.files)


def _text_target(request: ConvertRequest, work: Conversion) -> TextTarget:
    identity = work.identity
    if request.tokenizer:
        model = request.tokenizer
    elif identity.info:
        model = from_record(identity.info, identity.content)
    elif identity.name:
        model = load_tokenizer(identity.name)
    else:
        raise InputError("the shards do not all say how to decode them", "Pass --tokenizer.")
    infos = [shard.tokenizer or model.usual_info() for shard in work.shards.values()]
    bos_ids = sorted({info.bos_id for info in infos if info.bos_id is not None})
    eos_ids = sorted({info.eos_id for info in infos if info.eos_id is not None})
    return TextTarget(model, tuple(bos_ids), tuple(eos_ids))
