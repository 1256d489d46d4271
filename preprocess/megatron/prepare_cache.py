"""`dprep megatron prepare-cache`: fill --data-cache-path, so that Megatron builds nothing."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.blend.config import Split
from dprep.formats.blend.megatron_cache import JOB, STEERED_MARK, cache_output
from dprep.formats.errors import OutputError
from dprep.formats.manifest import Recipe
from dprep.formats.tokens.megatron import MegatronStore
from dprep.preprocess.indexing.tasks import TextTask, index_stage, require_valid_index
from dprep.preprocess.megatron.cache_plan import CachePlanner, PlannedSplit
from dprep.preprocess.megatron.training_flags import parse_training_flags
from dprep.preprocess.megatron.versions import minor_version
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.run import preview_job, run_job
from dprep.preprocess.runner.task import Task, TaskContext

ALGORITHM = 1


class CachedSplit(Struct, frozen=True):
    split: Split
    asked: int | None
    samples: int
    datasets: int
    name: str
    """The hash, class and split that its files start with."""


class PrepareCacheReport(Struct, frozen=True, kw_only=True):
    path: str
    complete: bool
    built: bool
    """False if every file was already there, and fitted the data."""
    tasks_run: int
    megatron_version: str
    splits: list[CachedSplit]
    index_bytes: int
    memory_needed: int
    """By the largest task."""
    flags: list[str]
    """To train with, in place of those given."""
    warnings: list[str]


class _CacheSummaryTask(Task[list[CachedSplit]], frozen=True):
    splits: list[CachedSplit]

    def run(self, context: TaskContext) -> list[CachedSplit]:
        return self.splits


def prepare_cache(
    flags: Sequence[str | int | os.PathLike[str]],
    *,
    megatron_version: str | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> PrepareCacheReport:
    """Build the indices for a pretrain_gpt.py command line, given as its words."""
    run = RunOptions(workers, memory, overwrite, progress=progress or Progress())
    data = parse_training_flags([str(flag) for flag in flags], minor_version(megatron_version))
    output = cache_output(storage.absolute(data.cache))
    if storage.stat(output.path(STEERED_MARK)):
        raise OutputError(
            f"{output.folder} holds a steered blend's order, which this would replace with "
            "Megatron's own",
            "Train with it as it is. To change it, edit its config and run `dprep blend build`.",
        )
    planned = CachePlanner(data).splits()
    tasks: list[Task[Any]] = [task for split in planned for task in split.tasks]
    warnings, new_flags = [*data.warnings, *_size_warnings(planned)], []
    if data.list_copy:
        name = f"data-args-{storage.checksum_of(data.list_copy.encode())[:16]}.txt"
        _refuse_edited_copy(output.path(name), data.list_copy)
        tasks.append(TextTask.of(name, data.list_copy))
        new_flags = ["--data-args-path", output.path(name)]
        warnings.append(f"Megatron cannot read your list. Train with: {' '.join(new_flags)}")
    stage = index_stage(tasks, output, run)
    splits = [
        CachedSplit(
            split.split, split.asked, split.samples, len(split.datasets), split.tasks[-1].name
        )
        for split in planned
    ]
    options = {task.name: task.fingerprint for task in stage.tasks}
    recipe = Recipe(job=JOB, algorithm=ALGORITHM, options=options, inputs=[])
    summary = _CacheSummaryTask(name="summary", outputs=(), splits=splits)
    job = Job(recipe, output, [stage], summary, in_cache=True)
    if dry_run:
        _check_dry_run(job, run, planned)
    tasks_run = 0 if dry_run else run_job(job, run).tasks_run
    return PrepareCacheReport(
        path=output.folder,
        complete=not dry_run,
        built=tasks_run > 0,
        tasks_run=tasks_run,
        megatron_version=f"0.{data.version}",
        splits=splits,
        index_bytes=sum(task.size for task in stage.tasks),
        memory_needed=stage.memory_per_task,
        flags=new_flags,
        warnings=warnings,
    )


def _refuse_edited_copy(path: str, text: str) -> None:
    """The user is told to train with this file, so may well edit it, and a run would undo that."""
    written = text.encode()
    if storage.read_if_present(path, len(written) + 1) not in (None, written):
        raise OutputError(
            f"{path} has been edited since dprep copied your list there",
            "To train with the edited list, move it out of that folder and give it as "
            "--data-args-path. Otherwise delete it.",
        )


def _check_dry_run(job: Job[Any], run: RunOptions, planned: list[PlannedSplit]) -> None:
    """Raise what the run would raise before it writes its first array."""
    if all(stage.done == stage.tasks for stage in preview_job(job, run)):
        return
    for prefix in dict.fromkeys(task.prefix for split in planned for task in split.datasets):
        require_valid_index(MegatronStore(prefix))


def _size_warnings(planned: list[PlannedSplit]) -> list[str]:
    return [
        f"{split.split} has {split.samples:,} samples, fewer than the {split.asked:,} asked for: "
        "without weights, Megatron makes one pass"
        for split in planned
        if split.asked and split.samples < split.asked
    ]
