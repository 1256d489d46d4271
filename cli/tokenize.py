"""`dprep tokenize`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import options, summaries
from dprep.cli.drawing import Fact
from dprep.cli.parsing import INPUT, OUTPUT, count, flag
from dprep.formats.base.units import count_of, format_size
from dprep.formats.corpus.records import InputFormat, TextUnit
from dprep.preprocess.runner.choices import ChatTokenizer, FormatName, RankKind, SpecialTokens

if TYPE_CHECKING:
    from dprep.preprocess.shards.report import TokenizePreview, TokenizeReport

TOKENS, CHAT = "Tokens", "Conversations"


@options.with_job_flags
def command(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs.")],
    tokenizer: Annotated[
        str,
        flag(
            TOKENS,
            "A hub name, a folder, a tokenizer.json, VOCAB.json,MERGES.txt, "
            "a SentencePiece model, tiktoken's ranks, a tekken.json, or `bytes`.",
            takes="NAME",
        ),
    ],
    output: options.Output,
    tokenizer_kind: Annotated[
        RankKind | None,
        flag(TOKENS, "The family of a file of tiktoken's ranks.", default="by its checksum"),
    ] = None,
    text_key: Annotated[
        str, flag(INPUT, "The key or column of the text, such as meta.body.", takes="KEY")
    ] = "text",
    input_format: Annotated[
        InputFormat | None, flag(INPUT, "Read every input as this.", default="by content")
    ] = None,
    text_unit: Annotated[TextUnit, flag(INPUT, "What a document is in plain text.")] = "line",
    where: Annotated[
        str | None,
        flag(INPUT, "Keep only such records, as in 'score >= 3 and lang == \"en\"'.", takes="TEST"),
    ] = None,
    text_template: Annotated[
        str | None, flag(INPUT, r"Join fields, as in '{title}\n\n{text}'.", takes="TEXT")
    ] = None,
    map: Annotated[
        str | None,
        flag(INPUT, "Run a function from a record to a record or None.", takes="FILE.py:FUNCTION"),
    ] = None,
    limit: Annotated[int | None, count(INPUT, "Read only the first N records.", least=1)] = None,
    max_record_size: options.MaxRecordSize = "128MiB",
    bos: Annotated[
        bool | None,
        flag(TOKENS, "Start each document with BOS.", default="as the tokenizer does"),
    ] = None,
    eos: Annotated[
        bool | None, flag(TOKENS, "End each document with EOS.", default="unless --chat")
    ] = None,
    eos_token: Annotated[
        str | None, flag(TOKENS, "The EOS.", takes="TOKEN", default="the tokenizer's")
    ] = None,
    special_tokens: Annotated[
        SpecialTokens | None,
        flag(
            TOKENS,
            "Whether a special token's text inside a document becomes that token.",
            default="parse, but text for SentencePiece and Tekken",
        ),
    ] = None,
    fast: Annotated[
        bool, flag(TOKENS, "Use the fast engine where it is known to be exact.")
    ] = True,
    chat: Annotated[
        bool,
        flag(CHAT, "Read conversations, and store a mask of the assistant's tokens.", "--chat"),
    ] = False,
    pairs: Annotated[
        bool, flag(CHAT, "Read preference pairs: two documents for each record.", "--pairs")
    ] = False,
    prompt_key: Annotated[
        str | None, flag(CHAT, "The key or column of the prompt.", takes="KEY")
    ] = None,
    answer_key: Annotated[
        str | None, flag(CHAT, "The key or column of the answer.", takes="KEY")
    ] = None,
    last_turn_only: Annotated[
        bool, flag(CHAT, "Train only on the assistant's last turn.", "--last-turn-only")
    ] = False,
    skip_empty_reasoning: Annotated[
        bool, flag(CHAT, "Do not train on an empty <think> block.", "--skip-empty-reasoning")
    ] = False,
    stop_token: Annotated[
        list[str] | None,
        flag(
            CHAT,
            "A token that ends a turn. Repeat it for several.",
            takes="TOKEN",
            default="those of generation_config.json",
        ),
    ] = None,
    chat_template: Annotated[
        str | None,
        flag(CHAT, "A Jinja template, or `none`.", takes="FILE", default="the tokenizer's"),
    ] = None,
    chat_arg: Annotated[
        list[str] | None,
        flag(CHAT, "A variable for the template. Repeat it for several.", takes="NAME=VALUE"),
    ] = None,
    chat_date: Annotated[
        str | None,
        flag(CHAT, "For a template that asks the date.", takes="YYYY-MM-DD", default="today"),
    ] = None,
    chat_tokenizer: Annotated[
        ChatTokenizer | None,
        flag(
            CHAT,
            "Whose ids to give, where transformers rebuilds a saved tokenizer.",
            default="transformers, if it is installed",
        ),
    ] = None,
    format: Annotated[FormatName, flag(OUTPUT, "The format of the shards.")] = "megatron",
    dtype: options.DtypeFlag = None,
    shard_size: options.ShardSize = "4GB",
    append: Annotated[
        bool, flag(OUTPUT, "Tokenize only the files that the output does not have yet.", "--append")
    ] = False,
    on_error: options.OnErrorFlag = "fail",
    max_errors: options.MaxErrors = None,
    **job_flags: Any,
) -> None:
    """Tokenize a corpus into shards that trainers read unchanged.

    Run the same command again to resume it.

    \b
    Examples:
      dprep tokenize corpus/ -o out --tokenizer openai-community/gpt2
      dprep tokenize 'wiki/*.parquet' -o w --tokenizer ./llama --text-key content
      dprep tokenize chats.jsonl -o sft --tokenizer ./llama --chat
    """
    options.run_job(preprocess.tokenize, context.params, describe)


def describe(report: "TokenizeReport") -> str:
    added = [
        f"{n} {i}" for n, i in (("BOS", report.bos_id), ("EOS", report.eos_id)) if i is not None
    ]
    shared = [
        summaries.input_row(report.files, report.input_bytes),
        ("appended", count_of(report.appended, "file") if report.appended else None),
        ("tokenizer", f"{report.tokenizer}, adding {' and '.join(added) or 'no BOS or EOS'}"),
        summaries.trainer_row(report.tokenizer_name_or_path),
        ("engine", report.engine + (f", since {report.engine_note}" if report.engine_note else "")),
    ]
    if report.plan:
        return summaries.describe_job(report, [*shared, *_plan_rows(report, report.plan)])
    records = f"{report.read:,} read, {report.empty:,} empty, {report.rejected:,} rejected"
    rows = [
        *shared,
        ("records", records + f", {report.filtered:,} filtered" * bool(report.filtered)),
        ("documents", report.documents),
        ("tokens", f"{report.tokens:,} ({report.dtype})"),
        ("trained", summaries.share_of(report.trained_tokens, report.tokens)),
        summaries.output_row(report.shards, report.output_bytes),
    ]
    return summaries.describe_job(report, rows)


def _plan_rows(report: "TokenizeReport", plan: "TokenizePreview") -> list[Fact]:
    largest = format_size(max(plan.shard_input_bytes))
    return [
        ("formats", "; ".join(f"{name} ({files:,})" for name, files in plan.formats.items())),
        ("output", f"{count_of(report.shards, 'shard')}, from tasks of up to {largest} of input"),
        *summaries.stage_rows(plan.stages),
        ("tokens", f"about {plan.estimated_tokens:,} ({report.dtype})"),
        summaries.disk_row(plan.disk_needed, plan.disk_free),
    ]
