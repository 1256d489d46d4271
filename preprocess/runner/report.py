"""Running or previewing a job that turns inputs into an output, and what all such jobs report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import count_of, format_size, name_files
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.parts import Remaining
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.run import StagePreview, preview_job, run_part
from dprep.preprocess.runner.trial import try_first_records

Contents = TypeVar("Contents")


class JobPreview(Struct, frozen=True, kw_only=True):
    stages: list[StagePreview]
    disk_needed: int
    """At the peak, which includes scratch files, less what an earlier run has written."""
    disk_free: int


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


@dataclass(frozen=True, kw_only=True)
class JobPlan(Generic[Contents]):
    job: Job[Contents]
    path: str
    input_bytes: int
    warnings: list[str]
    policy: RejectPolicy | None = None
    """For a job whose catalog has `rejected`, `rejects_file` and `cut_short`."""
    noun: str = "record"
    stage_bytes: Callable[[], int] | None = None
    """Estimates what each stage writes, for a job that does not check the disk itself."""
    surely_fits: int = 0
    """With this much free disk, only a dry run stops to estimate."""


class JobResult(NamedTuple, Generic[Contents]):
    report: JobReport
    preview: JobPreview | None = None
    """After a dry run."""
    contents: Contents | None = None
    """Once the output is complete."""


def run_plan(plan: JobPlan[Contents], options: RunOptions, *, dry_run: bool) -> JobResult[Contents]:
    job, warnings, preview = plan.job, list(plan.warnings), None
    report = JobReport(
        path=plan.path,
        files=len(job.recipe.inputs),
        input_bytes=plan.input_bytes,
        warnings=warnings,
    )
    if dry_run:
        try_first_records(job)
    if plan.stage_bytes and (dry_run or plan.surely_fits > storage.free_bytes(job.output.folder)):
        preview = _preview(job, options, plan.stage_bytes())
        warnings += disk_warnings(preview.disk_needed, preview.disk_free)
    if dry_run:
        return JobResult(report, preview)

    for warning in warnings:
        options.progress.warn(warning)
    if isinstance(outcome := run_part(job, options), Remaining):
        return JobResult(replace(report, tasks_run=outcome.tasks_run, remaining=outcome))
    size = sum(file.size for file in outcome.files)
    report = replace(
        report, complete=True, built=outcome.built, tasks_run=outcome.tasks_run, output_bytes=size
    )
    return JobResult(_with_losses(report, plan, outcome.contents), None, outcome.contents)


def _preview(job: Job[Any], options: RunOptions, stage_bytes: int) -> JobPreview:
    stages = preview_job(job, options)
    needed = sum(stage_bytes * (s.tasks - s.done) // max(1, s.tasks) for s in stages)
    free = storage.free_bytes(job.output.folder)
    return JobPreview(stages=stages, disk_needed=needed, disk_free=free)


def _with_losses(report: JobReport, plan: JobPlan[Any], catalog: Any) -> JobReport:
    """A job that was finished under a laxer policy is held to this one."""
    if not plan.policy:
        return report
    plan.policy.check_total(catalog.rejected)
    file = catalog.rejects_file and plan.job.output.path(catalog.rejects_file)
    if catalog.cut_short:
        # A gzip checksum comes last, so its failure cannot say where the damage began.
        report.warnings.append(
            f"not read to the end, so records are lost: {name_files(catalog.cut_short)}. If the "
            "data is corrupt rather than truncated, some that were kept may be wrong too"
        )
    if catalog.rejected:
        report.warnings.append(f"{count_of(catalog.rejected, plan.noun)} rejected: see {file}")
    return replace(report, rejected=catalog.rejected, rejects_file=file)


def disk_warnings(needed: int, free: int) -> list[str]:
    room = f"it needs about {format_size(needed)} more, and {format_size(free)} is free"
    return [f"the output may not fit: {room}"] if needed > free else []
