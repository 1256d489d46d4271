"""Run a job to its manifest, from wherever it had got to."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError, StorageError
from dprep.formats.manifest import FORMAT_VERSION, Manifest, OutputFile, Receipt
from dprep.preprocess.runner.claim import can_resume, claim
from dprep.preprocess.runner.context import Site, perform
from dprep.preprocess.runner.job import Job, RunOptions, Stage, Task
from dprep.preprocess.runner.local import run_tasks, share_cores
from dprep.preprocess.runner.threads import Threads

Result = TypeVar("Result")


class StagePreview(Struct, frozen=True):
    name: str
    tasks: int
    done: int
    processes: int
    threads: int


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    contents: Result
    files: list[OutputFile]
    tasks_run: int
    built: bool
    """False if the job was finished before this run."""


def run_job(job: Job[Result], options: RunOptions) -> Outcome[Result]:
    output = job.output
    site = Site(output, job.recipe.fingerprint())
    if outcome := _finished(job, site, options):
        return outcome
    storage.make_folder(output.path(output.state))
    waiting = f"waiting for another dprep that is writing to {output.folder}"
    with storage.locked(
        output.path(f"{output.state}/lock"), lambda: options.progress.note(waiting)
    ):
        if outcome := _finished(job, site, options):
            return outcome
        claim(job, options)
        try:
            return _run_stages(job, site, options)
        finally:
            with suppress(StorageError):  # a killed worker cannot tidy up after itself
                storage.remove_folder(output.staging_folder)


def preview_job(job: Job[Any], options: RunOptions) -> list[StagePreview]:
    """What `run_job` would do. It refuses what that would refuse, and writes nothing."""
    site = Site(job.output, job.recipe.fingerprint())
    finished, resuming = _finished(job, site, options), can_resume(job, options)
    previews = []
    for stage in job.stages:
        total = len(stage.tasks)
        done = sum(
            bool(finished or (resuming and site.receipt(t.name, t.fingerprint)))
            for t in stage.tasks
        )
        shares = share_cores(stage, total - done, options)
        previews.append(StagePreview(stage.name, total, done, len(shares), sum(shares)))
    return previews


def _finished(job: Job[Result], site: Site, options: RunOptions) -> Outcome[Result] | None:
    manifest = can_resume(job, options) and job.output.read_manifest()
    if not manifest or manifest.fingerprint != site.fingerprint or not site.holds(manifest.files):
        return None
    contents = job.output.read_contents(manifest, job.summary.result_type())
    if not job.is_current(contents):
        return None
    return Outcome(contents, manifest.files, tasks_run=0, built=False)


def _run_stages(job: Job[Result], site: Site, options: RunOptions) -> Outcome[Result]:
    output = job.output
    receipts: dict[str, Receipt] = {}
    tasks_run = sum(_run_stage(stage, site, options, receipts) for stage in job.stages)
    with closing(Threads(1)) as threads:
        summary = perform(job.summary, site, threads, lambda amount: None)
    for file in job.recipe.inputs:
        file.require_unchanged()
    files = [
        file
        for receipt in (*(receipts[task.name] for task in job.tasks), summary)
        for file in receipt.files
        if not file.name.startswith(f"{output.scratch}/")
    ]
    manifest = Manifest[Raw](
        format_version=FORMAT_VERSION,
        fingerprint=site.fingerprint,
        contents=summary.result,
        files=files,
        recipe=job.recipe,
    )
    output.write(output.path(output.manifest), manifest)
    storage.remove_folder(output.path(output.scratch))
    return Outcome(_result(job.summary, summary), files, tasks_run, built=True)


def _run_stage(
    stage: Stage[Any], site: Site, options: RunOptions, receipts: dict[str, Receipt]
) -> int:
    """Run the tasks that have no receipt, and return how many they were."""

    def accept(task: Task[Any]) -> bool:
        if receipt := site.receipt(task.name, task.fingerprint):
            receipts[task.name] = receipt
            stage.watch(_result(task, receipt))
        return receipt is not None

    pending = [task for task in stage.tasks if not accept(task)]
    if not pending:
        return 0
    for task in pending:
        site.retract(task)
    progress, total = options.progress, sum(task.size for task in stage.tasks)
    if done := len(stage.tasks) - len(pending):
        progress.note(f"resuming {stage.name}: {done:,} of {len(stage.tasks):,} tasks are done")
    progress.start(stage.name, total, total - sum(task.size for task in pending))
    shares = share_cores(stage, len(pending), options)
    try:
        with closing(run_tasks(pending, site, shares, progress.advance)) as finished:
            for task in finished:
                if not accept(task):
                    raise DamagedError(
                        f"the files of {task.name} vanished from {site.output.folder}",
                        "Run the same command again.",
                    )
    finally:
        progress.finish()
    return len(pending)


def _result(task: Task[Result], receipt: Receipt) -> Result:
    result: Result = msgspec.json.decode(receipt.result, type=task.result_type())
    return result
