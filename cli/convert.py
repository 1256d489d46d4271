"""`dprep convert`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import options, summaries
from dprep.cli.drawing import Fact
from dprep.cli.parsing import INPUT, OUTPUT, flag
from dprep.preprocess.runner.choices import ConvertFormat

if TYPE_CHECKING:
    from dprep.preprocess.shards.report import ConversionReport


@options.with_job_flags
def command(
    context: Context,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Shards of any format, or JSON Lines of ids, in order."),
    ],
    output: options.Output,
    format: Annotated[ConvertFormat, flag(OUTPUT, "What to write. jsonl is text.")] = "megatron",
    tensors: Annotated[
        list[str] | None,
        flag(
            INPUT,
            "A tensor to keep, the tokens first. Repeat it for more.",
            "--tensor",
            takes="NAME",
            default="all",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, flag(INPUT, "The tokenizer, for inputs that do not say.", takes="NAME")
    ] = None,
    dtype: options.DtypeFlag = None,
    shard_size: options.ShardSize = "4GB",
    shuffle: Annotated[
        bool, flag(OUTPUT, "Reorder the documents across all shards.", "--shuffle/--no-shuffle")
    ] = False,
    seed: options.Seed = None,
    max_record_size: options.MaxRecordSize = "128MiB",
    on_error: options.OnErrorFlag = "fail",
    max_errors: options.MaxErrors = None,
    memory: options.SpillMemory = "4GB",
    **job_flags: Any,
) -> None:
    """Convert, merge, shuffle, import or decode token shards.

    Run the same command again to resume it.

    \b
    Examples:
      dprep convert tokens/web tokens/code -o mixed --format nanotron --shuffle
      dprep convert ids.jsonl -o tensors --format fengshen
      dprep convert tokens/web -o text --format jsonl
    """
    options.run_job(preprocess.convert, context.params | {"tensors": tensors or ()}, describe)


def describe(report: "ConversionReport") -> str:
    rows: list[Fact] = [
        summaries.input_row(report.files, report.input_bytes),
        ("tokenizer", report.tokenizer),
        summaries.trainer_row(report.tokenizer_name_or_path),
        ("format", ", ".join(filter(None, (report.format, report.dtype)))),
        ("tensors", ", ".join(report.tensors) if report.tensors != ["input_ids"] else None),
    ]
    if report.plan:
        rows += summaries.plan_rows(report.plan, report.shards)
    else:
        rows += [
            ("documents", report.documents),
            ("rejected", report.rejected or None),
            ("tokens", report.tokens),
            summaries.output_row(report.shards, report.output_bytes),
        ]
    return summaries.describe_job(report, rows)
