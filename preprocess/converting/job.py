"""A conversion's stages: one that writes, after one that sorts if it shuffles."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from dprep.formats.errors import InputError
from dprep.formats.manifest import Recipe
from dprep.formats.tokens.catalog import TEXT_JOB
from dprep.formats.tokens.choices import TokenFormat
from dprep.formats.tokens.registry import Layout
from dprep.formats.units import MIB
from dprep.preprocess import rejects
from dprep.preprocess.converting.plan import Conversion, Request
from dprep.preprocess.converting.records import RecordFeed
from dprep.preprocess.converting.shards import ShardFeed
from dprep.preprocess.converting.shuffle import Runs, ShuffledFeed, SortTask, keys_file
from dprep.preprocess.converting.target import ShardTarget, TextTarget
from dprep.preprocess.converting.tasks import SummaryTask, TextSummaryTask, WriteTask, Written
from dprep.preprocess.runner.job import Job, RunOptions, Stage, Task
from dprep.preprocess.tokenizer.load import from_record, load_tokenizer
from dprep.preprocess.tokenizing.shard import shard_name

ALGORITHM = 1
"""Raise it with any change that alters the bytes written for the same inputs and options."""

_PROCESS_BYTES = 256 * MIB
_COPIES = 4
"""A pile holds its documents twice as it grows, besides the process and its blocks."""


def build_job(request: Request, work: Conversion, seed: int | None, run: RunOptions) -> Job[Any]:
    names = [shard_name(number, len(work.feeds)) for number in range(len(work.feeds))]
    target: ShardTarget | TextTarget = (
        work.target if request.format else _text_target(request, work)
    )
    feeds: list[ShardFeed | RecordFeed | ShuffledFeed] = list(work.feeds)
    stages: list[Stage[Any]] = []
    memory = _PROCESS_BYTES
    # A copy keeps a reader and a writer busy. The rest holds Python's lock, as a shuffle partly
    # does, so that takes a second core only if no other task would.
    copies = work.shards and request.format
    threads = 2 if copies and (seed is None or 2 * len(names) <= run.cores()) else 1
    if seed is not None:
        allowed = run.memory_allowed()
        # On Ray it is each task's, and Ray does the sharing.
        sharing = 1 if run.engine == "ray" else run.cores()
        memory = allowed // max(1, min(sharing, allowed // _PROCESS_BYTES))
        sorters = _sorters(request, work, names, seed, room=max(MIB, memory // _COPIES))
        stages.append(Stage("sort", sorters, threads, memory, request.policy.watch(_rejected)))
        sorted_by, size = [task.name for task in sorters], sum(task.size for task in sorters)
        feeds = [
            ShuffledFeed(number, sorted_by, task.scratch, task.room, size // len(sorters))
            for number, task in enumerate(sorters)
        ]
    writers = [
        WriteTask(
            name=name,
            outputs=(*target.files(name), *_rejects_files(feed)),
            size=feed.size,
            stem=name,
            feed=feed,
            target=target,
        )
        for name, feed in zip(names, feeds, strict=True)
    ]
    stages.append(Stage("convert", writers, threads, memory, request.policy.watch(_rejected)))
    summary = _summary(request, work, names, [t.name for s in stages[:-1] for t in s.tasks])
    recipe, tokenizer = _recipe(request, work, target, seed), request.tokenizer
    return Job(recipe, request.output, stages, summary, [tokenizer.name] if tokenizer else ())


def _sorters(
    request: Request, work: Conversion, names: list[str], seed: int, room: int
) -> list[SortTask]:
    scratch, tasks = _scratch(work), []
    for number, (name, wide) in enumerate(zip(names, work.feeds, strict=True)):
        feed = replace(wide, dtype=scratch.layout.dtype)
        # The runs follow the machine, and a task that runs twice must not change a file's bytes.
        stem = f"{request.output.scratch}/{name}-{room}"
        tasks.append(
            SortTask(
                name=f"sort-{name}",
                outputs=(keys_file(stem), *scratch.files(stem), *_rejects_files(feed)),
                size=feed.size,
                feed=feed,
                scratch=scratch,
                stem=stem,
                seed=(seed, number),
                room=room,
            )
        )
    return tasks


def _scratch(work: Conversion) -> ShardTarget:
    """Ids are sorted as narrow as they came, and widened only as they are written."""
    layout, dtypes = work.target.layout, {shard.store.dtype for shard in work.shards.values()}
    if dtypes and len(work.target.tensors) == 1:
        narrow = np.result_type(*dtypes)
        if layout.format == "fengshen" and narrow != layout.dtype:
            format: TokenFormat = "nanotron" if narrow == np.uint32 else "megatron"
            layout = Layout(format, narrow.name, layout.masked)
    return replace(work.target, layout=layout, origins_in=None)


def _summary(request: Request, work: Conversion, names: list[str], sorters: list[str]) -> Task[Any]:
    if request.format is None:
        return TextSummaryTask(name="summary", outputs=(), writers=names)
    info = work.identity.info
    return SummaryTask(
        name="summary",
        outputs=(rejects.FILE_NAME, *([info.file] if info and info.file else [])),
        writers=names,
        sorters=tuple(sorters),
        rejects_files=tuple(name for feed in work.feeds for name in _rejects_files(feed)),
        target=work.target,
        identity=work.identity,
        origin_files=work.origin_files,
    )


def _recipe(
    request: Request, work: Conversion, target: ShardTarget | TextTarget, seed: int | None
) -> Recipe:
    layout, info = work.target.layout, work.identity.info
    options = {
        "format": request.format or "jsonl",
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


def _text_target(request: Request, work: Conversion) -> TextTarget:
    identity = work.identity
    if request.tokenizer:
        model = request.tokenizer
    elif identity.info:
        model = from_record(identity.info, identity.content)
    elif identity.name:
        model = load_tokenizer(identity.name)
    else:
        raise InputError("the shards do not all say how to decode them", "Pass --tokenizer.")
    infos = [shard.info or model.usual_info() for shard in work.shards.values()]
    bos_ids = sorted({info.bos_id for info in infos if info.bos_id is not None})
    eos_ids = sorted({info.eos_id for info in infos if info.eos_id is not None})
    return TextTarget(model, tuple(bos_ids), tuple(eos_ids))


def _rejects_files(feed: ShardFeed | RecordFeed | ShuffledFeed) -> list[str]:
    return [feed.rejects_file] if isinstance(feed, RecordFeed) else []


def _rejected(result: Runs | Written) -> int:
    return result.tally.rejected
