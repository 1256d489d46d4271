"""What every job that turns inputs into an output says, before its work and after it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.manifest import Output
from dprep.formats.units import count_of, format_size
from dprep.preprocess.rejects import RejectPolicy
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.parts import Remaining
from dprep.preprocess.runner.run import StagePreview, preview_job, run_share

Contents = TypeVar("Contents")

_FILES_NAMED = 3


class Losses(Protocol):
    """What a catalog says of the input that did not reach the output."""

    @property
    def rejected(self) -> int: ...
    @property
    def rejects_file(self) -> str | None: ...
    @property
    def cut_short(self) -> list[str]: ...


class JobPreview(Struct, frozen=True, kw_only=True):
    stages: list[StagePreview]
    disk_needed: int
    """At the peak, which includes scratch files, less what an earlier run has written."""
    disk_free: int

    @classmethod
    def of(cls, job: Job[Any], options: RunOptions, stage_bytes: int, **own: Any) -> Self:
        """For a job whose every stage writes about `stage_bytes`."""
        stages = preview_job(job, options)
        needed = sum(stage_bytes * (s.tasks - s.done) // max(1, s.tasks) for s in stages)
        free = storage.free_bytes(job.output.folder)
        return cls(stages=stages, disk_needed=needed, disk_free=free, **own)

    def warnings(self) -> list[str]:
        return disk_warnings(self.disk_needed, self.disk_free)


class JobReport(Struct, frozen=True, kw_only=True):
    """The fields are the keys of `--json`."""

    path: str
    complete: bool = False
    """False after a dry run, which fills `plan`, or a part. Both leave the counts at 0."""
    built: bool = False
    """False if the output was already finished."""
    tasks_run: int = 0
    files: int
    input_bytes: int
    output_bytes: int = 0
    rejected: int = 0
    rejects_file: str | None = None
    warnings: list[str]
    remaining: Remaining | None = None
    """Set if a part is done and the job is not."""

    def warned(self, *warnings: str) -> Self:
        return replace(self, warnings=[*self.warnings, *warnings])

    def after_running(
        self, job: Job[Contents], options: RunOptions, counted: Callable[[Self, Contents], Self]
    ) -> Self:
        """Run the job, or a part of it. Once it is complete, `counted` adds its own figures."""
        for warning in self.warnings:
            options.progress.warn(warning)
        if isinstance(outcome := run_share(job, options), Remaining):
            return replace(self, tasks_run=outcome.tasks_run, remaining=outcome)
        finished = replace(
            self,
            complete=True,
            built=outcome.built,
            tasks_run=outcome.tasks_run,
            output_bytes=sum(file.size for file in outcome.files),
        )
        return counted(finished, outcome.contents)

    def with_losses(
        self, losses: Losses, policy: RejectPolicy, output: Output, noun: str = "record"
    ) -> Self:
        """A job that was finished under a laxer policy is held to this one."""
        policy.check_total(losses.rejected)
        file, warnings = losses.rejects_file and output.path(losses.rejects_file), []
        if losses.cut_short:
            # A gzip checksum comes last, so its failure cannot say where the damage began.
            warnings.append(
                f"not read to the end, so records are lost: {name_files(losses.cut_short)}. If the "
                "data is corrupt rather than truncated, some that were kept may be wrong too"
            )
        if losses.rejected:
            warnings.append(f"{count_of(losses.rejected, noun)} rejected: see {file}")
        return replace(self, rejected=losses.rejected, rejects_file=file).warned(*warnings)


def disk_warnings(needed: int, free: int) -> list[str]:
    room = f"it needs about {format_size(needed)} more, and {format_size(free)} is free"
    return [f"the output may not fit: {room}"] if needed > free else []


def name_files(paths: Sequence[str]) -> str:
    named, more = ", ".join(paths[:_FILES_NAMED]), len(paths) - _FILES_NAMED
    return f"{named} and {count_of(more, 'other file')}" if more > 0 else named
