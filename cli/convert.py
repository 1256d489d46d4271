"""`dprep convert`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dprep import preprocess
from dprep.cli import options
from dprep.cli.output import (
    Console,
    describe_disk,
    describe_remaining,
    nanotron_row,
    stage_rows,
    table,
)
from dprep.cli.parsing import INPUT, OUTPUT, flag
from dprep.formats.base.units import count_of, format_size
from dprep.preprocess.runner.choices import ConvertFormat, RunFlags

if TYPE_CHECKING:
    from dprep.preprocess.shards.report import ConversionReport


@options.with_run_flags
def command(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Shards of any format, or JSON Lines of ids, in order."),
    ],
    output: options.Output,
    format: Annotated[ConvertFormat, flag(OUTPUT, "What to write. jsonl is text.")] = "megatron",
    tensor: Annotated[
        list[str] | None,
        flag(
            INPUT,
            "A tensor to keep, the tokens first. Repeat it for more.",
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
    *,
    run: RunFlags,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Convert, merge, shuffle, import or decode token shards.

    Run the same command again to resume it.

    \b
    Examples:
      dprep convert tokens/web tokens/code -o mixed --format nanotron --shuffle
      dprep convert ids.jsonl -o tensors --format fengshen
      dprep convert tokens/web -o text --format jsonl
    """
    console = Console(json, quiet)
    report = preprocess.convert(
        inputs,
        output,
        format=format,
        tensors=tensor or (),
        dtype=dtype,
        tokenizer=tokenizer,
        shuffle=shuffle,
        seed=seed,
        shard_size=shard_size,
        max_record_size=max_record_size,
        on_error=on_error,
        max_errors=max_errors,
        dry_run=dry_run,
        **run | {"progress": console.progress()},
    )
    console.result(report, describe(report), report.warnings)


def describe(report: "ConversionReport") -> str:
    if report.remaining:
        return describe_remaining(report.path, report.remaining)
    rows: list[tuple[str, object]] = [
        ("input", f"{count_of(report.files, 'file')}, {format_size(report.input_bytes)}"),
        ("tokenizer", report.tokenizer),
        nanotron_row(report.tokenizer_name_or_path),
        ("format", ", ".join(filter(None, (report.format, report.dtype)))),
        ("tensors", ", ".join(report.tensors) if report.tensors != ["input_ids"] else None),
    ]
    shards = count_of(report.shards, "shard")
    if plan := report.plan:
        rows += [("output", shards), *stage_rows(plan.stages)]
        rows += [("disk", describe_disk(plan.disk_needed, plan.disk_free))]
        return f"Would write {report.path}\n{table(rows)}"
    rows += [
        ("documents", report.documents),
        ("rejected", report.rejected or None),
        ("tokens", report.tokens),
        ("output", f"{shards}, {format_size(report.output_bytes)}"),
    ]
    return f"{'Wrote' if report.built else 'Already finished:'} {report.path}\n{table(rows)}"
