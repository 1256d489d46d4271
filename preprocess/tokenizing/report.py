"""Running or previewing a tokenizing job, and saying what came of it."""

from collections import Counter

from msgspec import field
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.formats.units import count_of
from dprep.preprocess.report import JobPreview, JobReport
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.trial import try_first_records
from dprep.preprocess.tokenizing.encoder import encoder_for
from dprep.preprocess.tokenizing.estimate import estimate_output
from dprep.preprocess.tokenizing.job import Tokenization

# With this many times its input free on the disk, a real run does not stop to estimate.
_SURELY_FITS = 32


class Preview(JobPreview, frozen=True, kw_only=True):
    formats: dict[str, int]
    """How many files are read in each way."""
    shard_input_bytes: list[int]
    estimated_tokens: int


class TokenizeReport(JobReport, frozen=True, kw_only=True):
    read: int = 0
    documents: int = 0
    empty: int = 0
    tokens: int = 0
    trained_tokens: int | None = None
    """For chat, how many of the tokens the loss mask covers."""
    left_out: dict[str, int] = field(default_factory=dict)
    shards: int = 0
    dtype: str
    tokenizer: str
    tokenizer_name_or_path: str | None = None
    """What nanotron's config must say, since it is compared with the shards' metadata."""
    bos_id: int | None
    eos_id: int | None
    engine: str = ""
    engine_note: str = ""
    special_tokens: dict[str, int] = field(default_factory=dict)
    plan: Preview | None = None


def carry_out(
    work: Tokenization, job: Job[TokenCatalog], options: RunOptions, *, path: str, dry_run: bool
) -> TokenizeReport:
    encoding = work.encoding
    report = TokenizeReport(
        path=path,
        files=len(work.sources),
        input_bytes=work.size,
        dtype=encoding.dtype,
        tokenizer=encoding.tokenizer.name,
        tokenizer_name_or_path=encoding.layout.tokenizer if encoding.format == "nanotron" else None,
        bos_id=encoding.framing.bos_id,
        eos_id=encoding.framing.eos_id,
        warnings=work.warnings,
    )
    if dry_run:
        try_first_records(job)
    if dry_run or work.size * _SURELY_FITS > storage.free_bytes(job.output.folder):
        plan = _preview(work, job, options)
        report = report.warned(*plan.warnings())
        if dry_run:
            engine, shards = encoder_for(encoding).engine, len(job.stages[-1].tasks)
            return replace(
                report, shards=shards, engine=engine.name, engine_note=engine.note, plan=plan
            )

    def counted(report: TokenizeReport, catalog: TokenCatalog) -> TokenizeReport:
        return replace(
            report.with_losses(catalog, work.policy, job.output).warned(*_warnings(catalog)),
            read=catalog.read,
            documents=catalog.documents,
            empty=catalog.empty,
            tokens=catalog.tokens,
            trained_tokens=catalog.chat.trained_tokens if catalog.chat else None,
            left_out=catalog.chat.left_out if catalog.chat else {},
            shards=len(catalog.shards),
            engine=catalog.engine,
            engine_note=catalog.engine_note,
            special_tokens=catalog.special_tokens,
        )

    return report.after_running(job, options, counted)


def _preview(work: Tokenization, job: Job[TokenCatalog], options: RunOptions) -> Preview:
    tokens, size = estimate_output(work.pieces, work.reading, work.encoding)
    return Preview.of(
        job,
        options,
        size,
        formats=dict(Counter(map(str, work.sources))),
        shard_input_bytes=[sum(piece.size for piece in shard) for shard in work.shards],
        estimated_tokens=tokens,
    )


def _warnings(catalog: TokenCatalog) -> list[str]:
    warnings = []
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
    for token, count in catalog.doubled.items():
        warnings.append(
            f"{token} is doubled in {count_of(count, 'document')}, since the text already has it. "
            f"To keep only that one, pass --no-{token.lower()}."
        )
    return warnings
