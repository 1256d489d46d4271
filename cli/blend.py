"""`dprep blend`."""

import math
import shlex
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import export, options, summaries
from dprep.cli.drawing import Row, columns, table, tree
from dprep.cli.output import Printer
from dprep.cli.parsing import RUNNING, App, flag
from dprep.formats.base.units import count_of, format_size

if TYPE_CHECKING:
    from dprep.preprocess.blending.diff import BlendDiff
    from dprep.preprocess.blending.report import BlendReport

app = App("Precompute the order of samples in a blend of sources.")
Config = Annotated[str, Argument(metavar="CONFIG", help="The blend's YAML.")]


@app.command()
def build(
    context: Context,
    config: Config,
    workers: options.Workers = None,
    memory: options.Memory = None,
    overwrite: Annotated[
        bool,
        flag(
            RUNNING,
            "Build it again, and replace tokens that the config would change.",
            "--overwrite",
        ),
    ] = False,
    ignore_mtime: options.IgnoreMtime = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Make any sources, and write the indices under cache_dir/<md5>/.

    \b
    Example:
      dprep blend build blend.yaml
    """
    options.run_job(preprocess.build_blend, context.params, partial(_summary, overwrite=overwrite))


def _summary(report: "BlendReport", *, overwrite: bool = False) -> str:
    kept = report.complete and not overwrite
    title = summaries.cache_title(report.path, built=report.built, kept=kept)
    if report.estimated:
        title = "Estimated from samples of the files that are still to be tokenized"
    return describe(title, report)


@app.command()
def plan(
    config: Config,
    ignore_mtime: options.IgnoreMtime = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Show what it would draw from each source, and build nothing.

    \b
    Example:
      dprep blend plan blend.yaml
    """
    report = preprocess.plan_blend(config, ignore_mtime=ignore_mtime)
    Printer(json, quiet).result(report, _summary, report.warnings)


app.command("export")(export.command)


@app.command()
def diff(
    first: Annotated[str, Argument(metavar="A", help="A built blend's config or folder.")],
    second: Annotated[str, Argument(metavar="B", help="Another.")],
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Show how two built blends differ, and from which step.

    \b
    Example:
      dprep blend build new.yaml
      dprep blend diff blend.yaml new.yaml
    """
    printer = Printer(json, quiet)
    report = preprocess.diff_blends(first, second, progress=printer.progress())
    printer.result(report, _describe_diff)


def _describe_diff(report: "BlendDiff") -> str:
    lines = [f"From {report.keys[0]} to {report.keys[1]}:"]
    lines += [f"  {line}" for line in report.differences or ["the configs mean the same"]]
    if (sample := report.first_sample) is None:
        lines.append("The training samples are the same.")
    else:
        place = f"sample {sample:,}"
        place = f"step {report.first_step:,} ({place})" if report.first_step else place
        ended = ", which only one of them has" if sample == min(report.samples) else ""
        lines.append(f"The training samples first differ at {place}{ended}.")
    return "\n".join(lines)


def describe(title: str, report: "BlendReport", *, guides: bool = False) -> str:
    facts = [
        ("sequence length", report.sequence_length),
        ("steps", report.steps),
        ("batch size", _batch_sizes(report) or None),
        ("index size", format_size(report.index_bytes)),
        ("indices reused", report.reused or None),
        summaries.verified_row(report.verify),
        *(
            (
                "continues" if number == 0 else "which continued",
                f"{old.key} after step {old.after_step:,}"
                + (f", skipping its steps {old.skip_steps}" if old.skip_steps else ""),
            )
            for number, old in enumerate(report.continues)
        ),
        *(
            (
                f"until step {phase.until_step:,}",
                ", ".join(f"{name} {weight:.2%}" for name, weight in phase.weights.items()),
            )
            for phase in report.phases
            if len(report.phases) > 1
        ),
    ]
    lines = [
        title,
        table(facts),
        "",
        *_tokenized(report),
        _sources(report, guides),
        *_epoch_note(report),
        *_left_out(report),
        *_packing(report),
    ]
    if report.megatron_flags:
        flags = shlex.join(report.megatron_flags).replace(" --", " \\\n  --")
        lines += ["", "Train Megatron with:", f"  {flags}"]
    return "\n".join(lines)


def _batch_sizes(report: "BlendReport") -> str:
    return ", ".join(
        f"{each.global_batch_size:,}" + f" from step {each.from_step:,}" * (each.from_step > 1)
        for each in report.batch_sizes
    )


def _tokenized(report: "BlendReport") -> list[str]:
    rows: list[Row] = [
        [
            *(each.source, each.documents, each.tokens),
            "to do" if each.estimated else "just now" if each.built else "earlier",
        ]
        for each in report.tokenized
    ]
    return [columns([["source", "documents", "tokens", "tokenized"], *rows]), ""] if rows else []


def _sources(report: "BlendReport", guides: bool) -> str:
    rows: list[Row] = [
        ["source", "shards", "tokens available", "tokens drawn", "samples", "share", "epochs"]
    ]
    for name, split in report.splits.items():
        drawn = sum(use.tokens_drawn for use in split.sources)
        total = [name, "", "", drawn, split.samples, "", ""]
        uses = [
            [
                *(use.name if guides else f"  {use.name}", use.shards, use.tokens_available),
                *(use.tokens_drawn, use.samples, f"{use.share:.2%}", f"{use.epochs:,.2f}"),
            ]
            for use in split.sources
            if use.shards or use.tokens_available
        ]
        rows += tree(total, [[use] for use in uses]) if guides else [total, *uses]
    return columns(rows)


def _epoch_note(report: "BlendReport") -> list[str]:
    """For when padding or an epoch's incomplete last sample makes the columns seem to disagree."""
    for use in report.splits["train"].sources:
        if not math.isclose(use.epochs * use.tokens_available, use.tokens_drawn, rel_tol=0.02):
            samples = count_of(use.samples_per_epoch, "training sample")
            return [f"  An epoch counts whole samples, not tokens: {use.name} has {samples}."]
    return []


def _left_out(report: "BlendReport") -> list[str]:
    rows = [
        [use.name, use.excluded_documents, use.samples_left_out]
        for use in report.splits["train"].sources
        if use.excluded_documents or use.samples_left_out
    ]
    header = ["source", "documents excluded", "samples left out"]
    return ["", columns([header, *rows])] if rows else []


def _packing(report: "BlendReport") -> list[str]:
    packings = (use.packing for use in report.splits["train"].sources if use.packing)
    truncates = any(packing.lost_trained_tokens is not None for packing in packings)
    rows = [
        [
            *(f"{name} {use.name}", f"{use.padding:.3%}", packing.split_documents),
            *(packing.dropped_documents, packing.lost_tokens),
            *[packing.truncated_documents, packing.lost_trained_tokens or 0] * truncates,
        ]
        for name, split in report.splits.items()
        for use in split.sources
        if (packing := use.packing)
    ]
    header = ["in an epoch", "padding", "documents split", "documents dropped", "tokens lost"]
    header += ["documents truncated", "trained tokens lost"] * truncates
    return ["", columns([header, *rows])] if rows else []
