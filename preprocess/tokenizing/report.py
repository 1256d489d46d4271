"""Running or previewing a tokenizing job, and saying what came of it."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.formats.units import count_of, format_size
from dprep.preprocess.rejects import cut_short_warning
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.parts import Remaining
from dprep.preprocess.runner.run import StagePreview, preview_job, run_share
from dprep.preprocess.tokenizing.encoder import encoder_for
from dprep.preprocess.tokenizing.estimate import estimate_output
from dprep.preprocess.tokenizing.job import Tokenization
from dprep.preprocess.tokenizing.plan import name_files

# With this many times its input free on the disk, a real run does not stop to estimate.
_SURELY_FITS = 32


class Preview(Struct, frozen=True, kw_only=True):
    stages: list[StagePreview]
    formats: dict[str, int]
    """How many files are read in each way."""
    shard_input_bytes: list[int]
    estimated_tokens: int
    disk_needed: int
    disk_free: int


class TokenizeReport(Struct, frozen=True, kw_only=True):
    path: str
    complete: bool
    """False after a dry run, which leaves the counts at 0 and fills `plan`."""
    built: bool = False
    """False if the output was already finished."""
    tasks_run: int = 0
    files: int
    input_bytes: int
    read: int = 0
    documents: int = 0
    empty: int = 0
    rejected: int = 0
    tokens: int = 0
    trained_tokens: int | None = None
    """For chat, how many of the tokens the loss mask covers."""
    left_out: dict[str, int] = {}
    shards: int = 0
    output_bytes: int = 0
    dtype: str
    tokenizer: str
    bos_id: int | None
    eos_id: int | None
    engine: str = ""
    engine_note: str = ""
    special_tokens: dict[str, int] = {}
    rejects_file: str | None = None
    warnings: list[str]
    plan: Preview | None = None
    remaining: Remaining | None = None
    """Set, with the counts left at 0, if a part is done and the job is not."""


def carry_out(
    work: Tokenization, job: Job[TokenCatalog], options: RunOptions, *, path: str, dry_run: bool
) -> TokenizeReport:
    encoding = work.encoding
    report = TokenizeReport(
        path=path,
        complete=False,
        files=len(work.sources),
        input_bytes=work.size,
        dtype=encoding.dtype,
        tokenizer=encoding.tokenizer.name,
        bos_id=encoding.framing.bos_id,
        eos_id=encoding.framing.eos_id,
        warnings=work.warnings,
    )
    if dry_run or work.size * _SURELY_FITS > storage.free_bytes(job.output.folder):
        plan = _preview(work, job, options)
        if plan.disk_needed > plan.disk_free:
            options.progress.note(
                f"the output may not fit: it needs about {format_size(plan.disk_needed)} "
                f"more, and {format_size(plan.disk_free)} is free"
            )
        if dry_run:
            engine, shards = encoder_for(encoding).engine, len(job.stages[-1].tasks)
            return replace(
                report, shards=shards, engine=engine.name, engine_note=engine.note, plan=plan
            )
    for warning in work.warnings:
        options.progress.warn(warning)
    if isinstance(outcome := run_share(job, options), Remaining):
        return replace(report, tasks_run=outcome.tasks_run, remaining=outcome)
    catalog = outcome.contents
    work.policy.check_total(catalog.rejected)
    rejects_file = catalog.rejects_file and job.output.path(catalog.rejects_file)
    return replace(
        report,
        complete=True,
        built=outcome.built,
        tasks_run=outcome.tasks_run,
        read=catalog.read,
        documents=catalog.documents,
        empty=catalog.empty,
        rejected=catalog.rejected,
        tokens=catalog.tokens,
        trained_tokens=catalog.chat.trained_tokens if catalog.chat else None,
        left_out=catalog.chat.left_out if catalog.chat else {},
        shards=len(catalog.shards),
        output_bytes=sum(file.size for file in outcome.files),
        engine=catalog.engine,
        engine_note=catalog.engine_note,
        special_tokens=catalog.special_tokens,
        rejects_file=rejects_file,
        warnings=work.warnings + _warnings(catalog, rejects_file),
    )


def _preview(work: Tokenization, job: Job[TokenCatalog], options: RunOptions) -> Preview:
    stages = preview_job(job, options)
    tokens, size = estimate_output(work.pieces, work.reading, work.encoding)
    return Preview(
        stages=stages,
        formats=dict(Counter(map(str, work.sources))),
        shard_input_bytes=[sum(piece.size for piece in shard) for shard in work.shards],
        estimated_tokens=tokens,
        # Each stage writes all the tokens once.
        disk_needed=sum(size * (stage.tasks - stage.done) // stage.tasks for stage in stages),
        disk_free=storage.free_bytes(job.output.folder),
    )


def _warnings(catalog: TokenCatalog, rejects_file: str | None) -> list[str]:
    warnings = []
    if catalog.rejected:
        warnings.append(f"{count_of(catalog.rejected, 'record')} rejected: see {rejects_file}")
    if catalog.cut_short:
        warnings.append(cut_short_warning(name_files(catalog.cut_short)))
    if not catalog.tokens:
        warnings.append("the input holds no text, so there is nothing to train on")
    if catalog.chat and catalog.chat.left_out:
        counts = catalog.chat.left_out.items()
        warnings.append(
            "the template or the mask has no place for: "
            + ", ".join(f"{what} (in {count_of(count, 'conversation')})" for what, count in counts)
        )
    if catalog.special_tokens:
        commonest = list(catalog.special_tokens.items())[:3]
        fate = "became those tokens" if catalog.special_tokens_parsed else "stayed text"
        warnings.append(
            f"special-token text inside documents {fate}: "
            + ", ".join(f"{token} ({count:,})" for token, count in commonest)
            + (", ..." if len(catalog.special_tokens) > len(commonest) else "")
        )
    return warnings
