"""Running or previewing a conversion, and saying what came of it."""

from typing import Any

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.inputs import InputFile
from dprep.formats.tokens.catalog import TextCatalog, TokenCatalog
from dprep.preprocess.converting.identity import Identity
from dprep.preprocess.converting.target import ShardTarget
from dprep.preprocess.rejects import RejectPolicy
from dprep.preprocess.report import JobPreview, JobReport
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.trial import try_first_records


class ConversionReport(JobReport, frozen=True, kw_only=True):
    format: str
    dtype: str | None
    tensors: list[str]
    tokenizer: str | None
    tokenizer_name_or_path: str | None = None
    """What nanotron's config must say, since it is compared with the shards' metadata."""
    documents: int = 0
    tokens: int = 0
    shards: int = 0
    plan: JobPreview | None = None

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
            tokenizer_name_or_path=identity.name if format == "nanotron" else None,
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
    if dry_run:
        try_first_records(job)
    if dry_run or output_bytes * len(job.stages) > storage.free_bytes(job.output.folder):
        plan = JobPreview.of(job, run, output_bytes)
        report = report.warned(*plan.warnings())
        if dry_run:
            return replace(report, shards=plan.stages[-1].tasks, plan=plan)

    def counted(report: ConversionReport, made: TokenCatalog | TextCatalog) -> ConversionReport:
        if not made.documents:
            report = report.warned("the input holds no documents")
        if policy and isinstance(made, TokenCatalog):
            report = report.with_losses(made, policy, job.output)
            if keys := ", ".join(made.keys_left_out):
                report = report.warned(f"left out, as not lists of integers: {keys}")
        return replace(
            report, documents=made.documents, tokens=made.tokens, shards=len(made.shards)
        )

    return report.after_running(job, run, counted)
