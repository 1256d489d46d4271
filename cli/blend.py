"""`dprep blend`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dprep import preprocess
from dprep.cli import options
from dprep.cli.output import Console, columns, table
from dprep.formats.units import format_size

if TYPE_CHECKING:
    from dprep.preprocess.blending.report import BlendReport

app = typer.Typer(
    help="Precompute the order of samples in a blend of sources.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Config = Annotated[str, Argument(metavar="CONFIG", help="The blend's YAML.")]


@app.command(no_args_is_help=True)
def build(
    config: Config,
    workers: options.Workers = None,
    memory: options.Memory = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Build it even if it is cached.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="The same as `blend plan`.")] = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a blend's indices under cache_dir/<md5>/, unless they are there.

    \b
      dprep blend build blend.yaml
    """
    if dry_run:
        plan(config, json, quiet)
        return
    console = Console(json, quiet)
    report = preprocess.build_blend(
        config, workers=workers, memory=memory, overwrite=overwrite, progress=console.progress()
    )
    title = f"{'Built' if report.built else 'Cached:'} {report.path}"
    console.result(report, describe(title, report), report.warnings)


@app.command(no_args_is_help=True)
def plan(config: Config, json: options.Json = False, quiet: options.Quiet = False) -> None:
    """Show what a blend would draw from each source, without building it."""
    report = preprocess.plan_blend(config)
    title = f"{'Cached:' if report.complete else 'Would build'} {report.path}"
    Console(json, quiet).result(report, describe(title, report), report.warnings)


def describe(title: str, report: "BlendReport") -> str:
    facts = [
        ("sequence length", report.sequence_length),
        ("index size", format_size(report.index_bytes)),
        ("indices reused", report.reused or None),
        ("verified", ", ".join(report.verify.checked) if report.verify else None),
    ]
    rows: list[list[object]] = [
        ["source", "shards", "tokens available", "tokens drawn", "samples", "share", "epochs"]
    ]
    for name, split in report.splits.items():
        drawn = split.samples * report.sequence_length
        rows.append([name, "", "", drawn, split.samples, "", ""])
        rows += [
            [
                *(f"  {use.name}", use.shards, use.tokens_available, use.tokens_drawn),
                *(use.samples, f"{use.share:.2%}", f"{use.epochs:,.2f}"),
            ]
            for use in split.sources
        ]
    lines = [title, table(facts), "", columns(rows)]
    if report.megatron_flags:
        flags = shlex.join(report.megatron_flags).replace(" --", " \\\n  --")
        lines += ["", "Train Megatron with:", f"  {flags}"]
    return "\n".join(lines)
