"""Running or previewing a conversion, and saying what came of it."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.inputs import InputFile
from dprep.formats.manifest import Output
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.formats.units import count_of, format_size
from dprep.preprocess.converting.identity import Identity
from dprep.preprocess.converting.target import ShardTarget
from dprep.preprocess.rejects import RejectPolicy, cut_short_warning
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.parts import Remaining
from dprep.preprocess.runner.run import StagePreview, preview_job, run_share
from dprep.preprocess.tokenizing.plan import name_files


class ConversionPreview(Struct, frozen=True):
    stages: list[StagePreview]
    disk_needed: int
    disk_free: int


class ConversionReport(Struct, frozen=True, kw_only=True):
    path: str
    complete: bool = False
    """False after a dry run or a part, which leave the counts at 0."""
    built: bool = False
    tasks_run: int = 0
    format: str
    dtype: str | None
    tensors: list[str]
    tokenizer: str | None
    files: int
    input_bytes: int
    documents: int = 0
    rejected: int = 0
    tokens: int = 0
    shards: int = 0
    output_bytes: int = 0
    rejects_file: str | None = None
    warnings: list[str]
    plan: ConversionPreview | None = None
    remaining: Remaining | None = None

    @classmethod
    def planned(
        cls,
        path: str,
        format: str,
        target: ShardTarget,
        identity: Identity,
        files: list[InputFile],
        warnings: list[str],
    ) -> "ConversionReport":
        return cls(
            path=path,
            format=format,
            dtype=None if format == "jsonl" else target.layout.dtype,
            tensors=target.names,
            tokenizer=identity.name,
            files=len(files),
            input_bytes=sum(file.size for file in files),
            warnings=warnings,
        )


def carry_out(
    job: Job[Any],
    run: RunOptions,
    report: ConversionReport,
    output_bytes: int,
    *,
    dry_run: bool,
    policy: RejectPolicy | None = None,
) -> ConversionReport:
    free = storage.free_bytes(job.output.folder)
    if dry_run or output_bytes * len(job.stages) > free:
        stages = preview_job(job, run)
        needed = sum(output_bytes * (s.tasks - s.done) // max(1, s.tasks) for s in stages)
        if dry_run:
            plan = ConversionPreview(stages, needed, free)
            return replace(report, shards=stages[-1].tasks, plan=plan)
        if needed > free:
            run.progress.note(
                f"the output may not fit: it needs about {format_size(needed)} more, "
                f"and {format_size(free)} is free"
            )
    for warning in report.warnings:
        run.progress.warn(warning)
    if isinstance(outcome := run_share(job, run), Remaining):
        return replace(report, tasks_run=outcome.tasks_run, remaining=outcome)
    made = outcome.contents
    report = replace(
        report,
        complete=True,
        built=outcome.built,
        tasks_run=outcome.tasks_run,
        documents=made.documents,
        tokens=made.tokens,
        shards=len(made.shards),
        output_bytes=sum(file.size for file in outcome.files),
        warnings=report.warnings + ["the input holds no documents"] * (not made.documents),
    )
    if not (policy and isinstance(made, TokenCatalog)):
        return report
    policy.check_total(made.rejected)
    return _with_losses(report, made, job.output)


def _with_losses(report: ConversionReport, made: TokenCatalog, output: Output) -> ConversionReport:
    warnings, rejects_file = (
        list(report.warnings),
        made.rejects_file and output.path(made.rejects_file),
    )
    if made.rejected:
        warnings.append(f"{count_of(made.rejected, 'record')} rejected: see {rejects_file}")
    if made.cut_short:
        warnings.append(cut_short_warning(name_files(made.cut_short)))
    if made.keys_left_out:
        warnings.append(f"left out, as not lists of integers: {', '.join(made.keys_left_out)}")
    return replace(report, rejected=made.rejected, rejects_file=rejects_file, warnings=warnings)
