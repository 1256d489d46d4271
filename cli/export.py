"""`dprep blend export`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import options, summaries
from dprep.cli.drawing import Fact
from dprep.cli.parsing import INPUT, OUTPUT, flag
from dprep.preprocess.runner.choices import ExportFormat

if TYPE_CHECKING:
    from dprep.preprocess.blending.export import ExportReport


@options.with_job_flags
def command(
    context: Context,
    config: Annotated[str, Argument(metavar="CONFIG", help="A built blend's config or folder.")],
    output: options.Output,
    split: Annotated[Literal["train", "valid", "test"], flag(INPUT, "Which samples.")] = "train",
    source: Annotated[str | None, flag(INPUT, "Only those of this source.", takes="NAME")] = None,
    format: Annotated[
        ExportFormat, flag(OUTPUT, "parquet for Hugging Face, npy for OLMo-core and nanoGPT.")
    ] = "parquet",
    dtype: options.DtypeFlag = None,
    shard_size: Annotated[str, flag(OUTPUT, "Output in each shard.", takes="SIZE")] = "500MB",
    **job_flags: Any,
) -> None:
    """Write a blend's samples to files, in their order.

    Run the same command again to resume it.

    \b
    Examples:
      dprep blend export blend.yaml -o exported
      dprep blend export blend.yaml -o held-out --split valid --format npy
    """
    options.run_job(preprocess.export_blend, context.params, describe)


def describe(report: "ExportReport") -> str:
    rows: list[Fact] = [
        ("blend", f"{report.key}, {report.split}"),
        ("format", f"{report.format}, {report.dtype}" + ", with loss masks" * report.masked),
        ("sequence length", report.sequence_length),
        ("samples", report.samples),
    ]
    if report.plan:
        rows += summaries.plan_rows(report.plan, report.shards)
    else:
        rows += ("tokens", report.tokens), summaries.output_row(report.shards, report.output_bytes)
    return summaries.describe_job(report, rows)
