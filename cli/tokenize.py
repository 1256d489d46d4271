"""`dprep tokenize`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dprep import preprocess
from dprep.cli import options
from dprep.cli.output import Console, describe_disk, describe_remaining, share_of, stage_rows, table
from dprep.formats.corpus.records import InputFormat, TextUnit
from dprep.formats.units import count_of, format_size
from dprep.preprocess.choices import Dtype, RunFlags, SpecialTokens, TokenFormat

if TYPE_CHECKING:
    from dprep.preprocess.tokenizing.report import Preview, TokenizeReport


@options.with_run_flags
def command(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="Where the shards go.")],
    tokenizer: Annotated[
        str,
        Option(
            metavar="NAME",
            help="A hub name, a folder, a tokenizer.json, VOCAB.json,MERGES.txt, "
            "a SentencePiece model, or `bytes`.",
        ),
    ],
    text_key: Annotated[
        str, Option(metavar="KEY", help="The key or column of the text, such as meta.body.")
    ] = "text",
    input_format: Annotated[
        InputFormat | None, Option(help="Read every input as this.", show_default="by content")
    ] = None,
    text_unit: Annotated[TextUnit, Option(help="What a document is in plain text.")] = "line",
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Read only the first N records.")
    ] = None,
    max_record_size: Annotated[
        str, Option(metavar="SIZE", help="Refuse larger records.")
    ] = "128MiB",
    bos: Annotated[
        bool | None,
        Option(
            "--bos/--no-bos",
            help="Start each document with BOS.",
            show_default="as the tokenizer does",
        ),
    ] = None,
    eos: Annotated[
        bool | None,
        Option("--eos/--no-eos", help="End each document with EOS.", show_default="unless --chat"),
    ] = None,
    eos_token: Annotated[
        str | None, Option(metavar="TOKEN", help="The EOS.", show_default="from its config")
    ] = None,
    special_tokens: Annotated[
        SpecialTokens | None,
        Option(
            help="Whether a special token's text inside a document becomes that token.",
            show_default="parse, but text for a SentencePiece model",
        ),
    ] = None,
    chat: Annotated[
        bool,
        Option("--chat", help="Read conversations, and store a mask of the assistant's tokens."),
    ] = False,
    chat_template: Annotated[
        str | None,
        Option(metavar="FILE", help="A Jinja template for --chat.", show_default="the tokenizer's"),
    ] = None,
    chat_date: Annotated[
        str | None,
        Option(
            metavar="YYYY-MM-DD", help="For a template that asks the date.", show_default="today"
        ),
    ] = None,
    fast: Annotated[
        bool, Option("--fast/--no-fast", help="Use a fast engine where it is known to be exact.")
    ] = True,
    format: Annotated[TokenFormat, Option(help="The format of the shards.")] = "megatron",
    dtype: Annotated[
        Dtype | None, Option(help="The type of the ids.", show_default="the narrowest that fits")
    ] = None,
    shard_size: Annotated[str, Option(metavar="SIZE", help="Input for each shard.")] = "4GB",
    on_error: options.OnErrorFlag = "fail",
    max_errors: options.MaxErrors = None,
    *,
    run: RunFlags,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Tokenize a corpus into shards for Megatron, nanotron or Fengshen.

    Run the same command again to resume it.

    \b
      dprep tokenize corpus/ -o tokens --tokenizer openai-community/gpt2
      dprep tokenize 'web/*.parquet' -o tokens --tokenizer ./llama --text-key content
      dprep tokenize chats.jsonl -o sft --tokenizer ./llama-instruct --chat
    """
    console = Console(json, quiet)
    report = preprocess.tokenize(
        inputs,
        output,
        tokenizer=tokenizer,
        text_key=text_key,
        input_format=input_format,
        text_unit=text_unit,
        limit=limit,
        max_record_size=max_record_size,
        bos=bos,
        eos=eos,
        eos_token=eos_token,
        special_tokens=special_tokens,
        chat=chat,
        chat_template=chat_template,
        chat_date=chat_date,
        fast=fast,
        format=format,
        dtype=dtype,
        shard_size=shard_size,
        on_error=on_error,
        max_errors=max_errors,
        dry_run=dry_run,
        **run | {"progress": console.progress()},
    )
    console.result(report, describe(report), report.warnings)


def describe(report: "TokenizeReport") -> str:
    if report.remaining:
        return describe_remaining(report.path, report.remaining)
    added = [
        f"{n} {i}" for n, i in (("BOS", report.bos_id), ("EOS", report.eos_id)) if i is not None
    ]
    shared = [
        ("input", f"{count_of(report.files, 'file')}, {format_size(report.input_bytes)}"),
        ("tokenizer", f"{report.tokenizer}, adding {' and '.join(added) or 'no BOS or EOS'}"),
        ("engine", report.engine + (f", since {report.engine_note}" if report.engine_note else "")),
    ]
    if report.plan:
        return f"Would write {report.path}\n{table([*shared, *_plan_rows(report, report.plan)])}"
    records = f"{report.read:,} read, {report.empty:,} empty, {report.rejected:,} rejected"
    rows = [
        *shared,
        ("records", records),
        ("documents", report.documents),
        ("tokens", f"{report.tokens:,} ({report.dtype})"),
        ("trained", share_of(report.trained_tokens, report.tokens)),
        ("output", f"{count_of(report.shards, 'shard')}, {format_size(report.output_bytes)}"),
    ]
    return f"{'Wrote' if report.built else 'Already finished:'} {report.path}\n{table(rows)}"


def _plan_rows(report: "TokenizeReport", plan: "Preview") -> list[tuple[str, object]]:
    largest = format_size(max(plan.shard_input_bytes))
    return [
        ("formats", "; ".join(f"{name} ({count:,})" for name, count in plan.formats.items())),
        ("output", f"{count_of(report.shards, 'shard')}, from tasks of up to {largest} of input"),
        *stage_rows(plan.stages),
        ("tokens", f"about {plan.estimated_tokens:,} ({report.dtype})"),
        ("disk", describe_disk(plan.disk_needed, plan.disk_free)),
    ]
