"""What came of a job that writes shards. The fields are the keys of `--json`."""

from typing import Any

from msgspec import field
from msgspec.structs import asdict, replace

from dprep.formats.base.units import count_of
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.preprocess.runner.report import JobPreview, JobReport, JobResult
from dprep.preprocess.shards.targets import ShardTarget
from dprep.preprocess.tokenizer.chat.settings import CAUTIONS


class ShardsReport(JobReport, frozen=True, kw_only=True):
    documents: int = 0
    tokens: int = 0
    shards: int = 0
    tokenizer_name_or_path: str | None = None
    """What the trainer's config must say, where the shards name their tokenizer."""


class TokenizePreview(JobPreview, frozen=True, kw_only=True):
    formats: dict[str, int]
    """How many files are read in each way."""
    shard_input_bytes: list[int]
    estimated_tokens: int
    estimated_documents: int


class TokenizeReport(ShardsReport, frozen=True, kw_only=True):
    read: int = 0
    empty: int = 0
    filtered: int = 0
    appended: int = 0
    """How many files this run added to a finished output. The other counts are of all of it."""
    trained_tokens: int | None = None
    """For chat, how many of the tokens the loss mask covers."""
    left_out: dict[str, int] = field(default_factory=dict)
    cautions: dict[str, int] = field(default_factory=dict)
    """How many conversations have each of the `CAUTIONS`, such as `empty_answers`."""
    dtype: str
    tokenizer: str
    bos_id: int | None
    eos_id: int | None
    engine: str = ""
    engine_note: str = ""
    special_tokens: dict[str, int] = field(default_factory=dict)
    plan: TokenizePreview | None = None


class ConversionReport(ShardsReport, frozen=True, kw_only=True):
    format: str
    dtype: str | None
    tensors: list[str]
    tokenizer: str | None
    plan: JobPreview | None = None


def shards_fields(result: JobResult[Any], target: ShardTarget) -> dict[str, Any]:
    """Those of a `ShardsReport`."""
    named = target.layout.tokenizer if target.format.names_tokenizer else None
    report = ShardsReport(**asdict(result.report), tokenizer_name_or_path=named)
    if result.preview:
        report = replace(report, shards=result.preview.stages[-1].tasks)
    elif made := result.contents:
        report = replace(
            report, documents=made.documents, tokens=made.tokens, shards=len(made.shards)
        )
    return asdict(report)


def conversion_report(result: JobResult[Any], target: ShardTarget, format: str) -> ConversionReport:
    made, warnings = result.contents, result.report.warnings
    if made and not made.documents:
        warnings.append("the input holds no documents")
    if isinstance(made, TokenCatalog) and made.keys_left_out:
        warnings.append(f"left out, as not lists of integers: {', '.join(made.keys_left_out)}")
    return ConversionReport(
        **shards_fields(result, target),
        format=format,
        dtype=target.layout.dtype if format == target.layout.format else None,
        tensors=target.names,
        tokenizer=target.layout.tokenizer,
        plan=result.preview,
    )


def with_counts(report: TokenizeReport, catalog: TokenCatalog) -> TokenizeReport:
    same = "read", "empty", "filtered", "engine", "engine_note", "special_tokens"
    left_out = dict(catalog.chat.left_out) if catalog.chat else {}
    cautions = {name: left_out.pop(name) for name in CAUTIONS if name in left_out}
    return replace(
        report,
        **{name: getattr(catalog, name) for name in same},
        trained_tokens=catalog.chat.trained_tokens if catalog.chat else None,
        left_out=left_out,
        cautions=cautions,
        warnings=report.warnings + _warnings(catalog, left_out, cautions),
    )


def _warnings(
    catalog: TokenCatalog, left_out: dict[str, int], cautions: dict[str, int]
) -> list[str]:
    warnings = [CAUTIONS[name].format(count_of(n, "conversation")) for name, n in cautions.items()]
    if catalog.filtered and not catalog.tokens:
        warnings.append("no record with text passed the filter, so there is nothing to train on")
    elif not catalog.tokens:
        warnings.append("the input holds no text, so there is nothing to train on")
    if counts := left_out.items():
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
            f"Remove it there or, if every document has it, pass --no-{token.lower()}."
        )
    return warnings
