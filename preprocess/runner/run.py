"""Run a job to its manifest, from wherever it had got to."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError, DprepError, InputError, StorageError
from dprep.formats.manifest import FORMAT_VERSION, Manifest, Output, OutputFile, Receipt
from dprep.formats.storage.inputs import InputFile
from dprep.preprocess.runner.claim import EarlierJob, ResumeDecision, assess, claim, replaceable
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.local import LocalEngine, share_cores
from dprep.preprocess.runner.parts import WHOLE, Remaining, rounds_needed
from dprep.preprocess.runner.task import JobFolder, Task, perform
from dprep.preprocess.runner.threads import Threads
from dprep.preprocess.runner.trial import try_first_records

Result = TypeVar("Result")


class TaskEngine(Protocol):
    def run(
        self,
        stage: Stage[Any],
        tasks: Sequence[Task[Any]],
        folder: JobFolder,
        advance: Callable[[int], None],
    ) -> Generator[Task[Any], None, None]:
        """Yield each task once its receipt is written. The first failure stops them all."""

    def close(self) -> None: ...


def start_engine(options: RunOptions) -> TaskEngine:
    if options.engine == "local":
        return LocalEngine(options)
    from dprep.preprocess.runner.ray_engine import RayEngine

    return RayEngine(options)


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
    """For a command that takes no `--part`."""
    outcome = run_part(job, options)
    assert isinstance(outcome, Outcome)
    return outcome


def run_part(job: Job[Result], options: RunOptions) -> Outcome[Result] | Remaining:
    """Run `options.part` of a job, or all of it, and publish it if no task is left."""
    output = job.output
    if outcome := _finished(job, decision := assess(job, options)):
        # Its publisher may have been killed while it removed terabytes of these.
        if storage.is_folder(output.path(output.scratch)):
            _tidy(output)
        return outcome
    if not decision.earlier.plan:  # a refusal then leaves nothing in a stranger's folder
        replaceable(job, decision)
    with locked(output, options):
        if outcome := _finished(job, decision := assess(job, options)):
            return outcome
        own = replaceable(job, decision)
        # All that can fail at once is tried before the claim, so that it costs no earlier output.
        if own and not decision.resuming:
            if not any(file.size for file in job.recipe.inputs):
                raise InputError(
                    f"the input is empty, so {output.folder} is kept", "Check the input."
                )
            try_first_records(job)
        with closing(start_engine(options)) as engine:
            return _Run(job, decision, options, engine).run(own)


def locked(output: Output, options: RunOptions) -> AbstractContextManager[None]:
    """Parts need no lock among themselves. It keeps them from a whole run, which tidies up."""
    storage.make_folder(output.path(output.state))
    waiting = f"waiting for another dprep that is writing to {output.folder}"
    return storage.locked(
        output.path(f"{output.state}/lock"),
        lambda: options.progress.note(waiting),
        shared=options.part is not None,
    )


def preview_job(job: Job[Any], options: RunOptions) -> list[StagePreview]:
    """What `run_job` would do. It refuses what that would refuse, and writes nothing."""
    decision = assess(job, options)
    if not (finished := _finished(job, decision)):
        storage.require_writable(job.output.folder)
        replaceable(job, decision)
    previews = []
    for stage in job.stages:
        total = len(stage.tasks)
        if finished:
            done = total
        else:
            done = len(_done(decision.folder, stage.tasks)) if decision.resuming else 0
        shares = share_cores(stage, total - done, options)
        previews.append(StagePreview(stage.name, total, done, len(shares), sum(shares)))
    return previews


def _finished(job: Job[Result], decision: ResumeDecision) -> Outcome[Result] | None:
    manifest = decision.earlier.manifest
    if not manifest or not decision.resuming or manifest.fingerprint != decision.fingerprint:
        return None
    if not decision.folder.holds(manifest.files):
        return None
    contents = job.output.read_contents(manifest, job.summary.result_type())
    if not job.is_current(contents):
        return None
    return Outcome(contents, manifest.files, tasks_run=0, built=False)


def _tidy(output: Output) -> None:
    with suppress(StorageError):  # a straggler that is still writing will tidy up
        if storage.stat(output.path(output.manifest)):  # or an `--overwrite` has just begun
            storage.remove_folder(output.path(output.scratch))
            output.clear_staging()


class _Run(Generic[Result]):
    def __init__(
        self, job: Job[Result], decision: ResumeDecision, options: RunOptions, engine: TaskEngine
    ) -> None:
        self._job, self._decision, self._options = job, decision, options
        self._folder, self._part = decision.folder, options.part or WHOLE
        self._receipts: dict[str, Receipt] = {}
        self._tasks_run = 0
        self._engine = engine

    def run(self, own: dict[str, OutputFile]) -> Outcome[Result] | Remaining:
        output = self._job.output
        try:
            outcome = self._work(own)
            if isinstance(outcome, Outcome):
                _tidy(output)
            return outcome
        except BaseException:
            if not self._options.part:
                with suppress(StorageError):  # a killed worker cannot tidy up after itself
                    output.clear_staging()
            raise

    def _work(self, own: dict[str, OutputFile]) -> Outcome[Result] | Remaining:
        """Whoever publishes removes the scratch files, from under any other run of the job."""
        try:
            claim(self._job, self._decision, own, self._options)
            if remaining := self._run_stages():
                return self._published_by_another() or remaining
            return self._publish()
        except DprepError:
            # A cache's stamp never changes, so there the manifest may be the one to overwrite.
            replacing = self._job.in_cache and not self._decision.resuming
            if not replacing and (outcome := self._published_by_another()):
                return outcome
            raise

    def _published_by_another(self) -> Outcome[Result] | None:
        output = self._job.output
        with suppress(DprepError):
            if storage.stat(output.path(output.manifest)) and output.is_planned(self._folder.stamp):
                decision = replace(self._decision, earlier=EarlierJob.at(output), resuming=True)
                if outcome := _finished(self._job, decision):
                    return replace(outcome, tasks_run=self._tasks_run)
        return None

    def _run_stages(self) -> Remaining | None:
        part, stages = self._part, self._job.stages
        ran: list[Task[Any]] = []
        for number, stage in enumerate(stages):
            pending = self._pending(stage, stage.tasks)
            # Whoever ends a stage also runs a lone task after it, which saves a round.
            lone = len(stage.tasks) == 1 and bool(ran)
            own = [t for at, t in enumerate(stage.tasks) if lone or part.owner(at) == part.number]
            if ran := [task for task in own if task.name not in self._receipts]:
                self._run_tasks(stage, own, ran)
            if left := self._pending(stage, [t for t in pending if t.name not in self._receipts]):
                undone = (at for at, t in enumerate(stage.tasks) if t.name not in self._receipts)
                return Remaining(
                    part=str(part),
                    tasks_run=self._tasks_run,
                    stage=stage.name,
                    tasks=len(left),
                    parts=sorted(set(map(part.owner, undone))),
                    rounds=rounds_needed([len(later.tasks) for later in stages[number:]]),
                )
        return None

    def _pending(self, stage: Stage[Any], tasks: Sequence[Task[Any]]) -> list[Task[Any]]:
        """Take in the receipts that there are, and return the tasks that have none."""
        found = _done(self._folder, tasks)
        self._receipts |= found
        for task in tasks:
            if task.name in found:
                stage.watch(_result(task, found[task.name]))
        return [task for task in tasks if task.name not in found]

    def _run_tasks(self, stage: Stage[Any], own: list[Task[Any]], pending: list[Task[Any]]) -> None:
        # Megatron looks in a cache for files, not for the manifest.
        if self._job.in_cache and not self._options.part:
            for task in pending:
                self._folder.retract(task.name, task.outputs)
        progress, total = self._options.progress, sum(task.size for task in own)
        if done := len(own) - len(pending):
            progress.note(f"resuming {stage.name}: {done:,} of {len(own):,} tasks are done")
        progress.start(stage.name, total, total - sum(task.size for task in pending))
        try:
            with closing(
                self._engine.run(stage, pending, self._folder, progress.advance)
            ) as finished:
                for task in finished:
                    self._tasks_run += 1
                    if self._pending(stage, [task]):
                        raise self._vanished(task.name)
        finally:
            progress.finish()

    def _publish(self) -> Outcome[Result]:
        job, output = self._job, self._job.output
        with closing(Threads(1)) as threads:
            summary = perform(
                job.summary, self._folder, threads, lambda amount: None, self._receipts
            )
        storage.each(InputFile.require_unchanged, job.recipe.inputs, lambda file: file.path)
        files = [
            file
            for receipt in (*(self._receipts[task.name] for task in job.tasks), summary)
            for file in receipt.files
            if not output.is_scratch(file.name)
        ]
        if not self._folder.holds(files):
            raise self._vanished("finished tasks")
        manifest = Manifest[Raw](
            format_version=FORMAT_VERSION,
            fingerprint=self._decision.fingerprint,
            contents=summary.result,
            files=files,
            recipe=job.recipe,
        )
        self._folder.require_open()
        output.write(output.path(output.manifest), manifest)
        return Outcome(_result(job.summary, summary), files, self._tasks_run, built=True)

    def _vanished(self, tasks: str) -> DamagedError:
        return DamagedError(
            f"the files of {tasks} vanished from {self._job.output.folder}",
            "Run the same command again.",
        )


def _done(folder: JobFolder, tasks: Sequence[Task[Any]]) -> dict[str, Receipt]:
    """By name. A task whose result an earlier release gave in another form is run again."""
    found = folder.receipts({task.name: task.fingerprint for task in tasks})
    for task in (task for task in tasks if task.name in found):
        try:
            _result(task, found[task.name])
        except msgspec.ValidationError:
            del found[task.name]
    return found


def _result(task: Task[Result], receipt: Receipt) -> Result:
    result: Result = msgspec.json.decode(receipt.result, type=task.result_type())
    return result
