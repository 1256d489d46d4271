"""`dprep blend`."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dprep import preprocess
from dprep.cli import options
from dprep.cli.drawing import branches
from dprep.cli.output import Console, cache_title, columns, table
from dprep.cli.parsing import App
from dprep.formats.base.units import format_size

if TYPE_CHECKING:
    from dprep.preprocess.blending.report import BlendReport

app = App("Precompute the order of samples in a blend of sources.")
Config = Annotated[str, Argument(metavar="CONFIG", help="The blend's YAML.")]


@app.command()
def build(
    config: Config,
    workers: options.Workers = None,
    memory: options.Memory = None,
    overwrite: options.Rebuild = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Write the indices under cache_dir/<md5>/, unless they are there.

    \b
    Example:
      dprep blend build blend.yaml
    """
    console = Console(json, quiet)
    if dry_run:
        report = preprocess.plan_blend(config)
    else:
        report = preprocess.build_blend(
            config, workers=workers, memory=memory, overwrite=overwrite, progress=console.progress()
        )
    title = cache_title(report.path, built=report.built, kept=report.complete and not overwrite)
    console.result(report, describe(title, report), report.warnings)


@app.command()
def plan(config: Config, json: options.Json = False, quiet: options.Quiet = False) -> None:
    """Show what it would draw from each source, and build nothing.

    \b
    Example:
      dprep blend plan blend.yaml
    """
    build(config, dry_run=True, json=json, quiet=quiet)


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
    console = Console(json, quiet)
    report = preprocess.diff_blends(first, second, progress=console.progress())
    lines = [f"From {report.keys[0]} to {report.keys[1]}:"]
    lines += [f"  {line}" for line in report.differences or ["the configs mean the same"]]
    if (sample := report.first_sample) is None:
        lines.append("The training samples are the same.")
    else:
        place = f"sample {sample:,}"
        place = f"step {report.first_step:,} ({place})" if report.first_step else place
        ended = ", which only one of them has" if sample == min(report.samples) else ""
        lines.append(f"The training samples first differ at {place}{ended}.")
    console.result(report, "\n".join(lines))


def describe(title: str, report: "BlendReport", *, tree: bool = False) -> str:
    facts = [
        ("sequence length", report.sequence_length),
        ("index size", format_size(report.index_bytes)),
        ("indices reused", report.reused or None),
        ("verified", ", ".join(report.verify.checked) if report.verify else None),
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
    rows: list[list[object]] = [
        ["source", "shards", "tokens available", "tokens drawn", "samples", "share", "epochs"]
    ]
    for name, split in report.splits.items():
        drawn = split.samples * report.sequence_length
        rows.append([name, "", "", drawn, split.samples, "", ""])
        rows += [
            [
                *(
                    (branch if tree else "  ") + use.name,
                    use.shards,
                    use.tokens_available,
                    use.tokens_drawn,
                ),
                *(use.samples, f"{use.share:.2%}", f"{use.epochs:,.2f}"),
            ]
            for use, (branch, _) in zip(split.sources, branches(len(split.sources)), strict=True)
        ]
    lines = [title, table(facts), "", columns(rows), *_left_out(report), *_packing(report)]
    if report.megatron_flags:
        flags = shlex.join(report.megatron_flags).replace(" --", " \\\n  --")
        lines += ["", "Train Megatron with:", f"  {flags}"]
    return "\n".join(lines)


def _left_out(report: "BlendReport") -> list[str]:
    rows = [
        [use.name, use.excluded_documents, use.samples_left_out]
        for use in report.splits["train"].sources
        if use.excluded_documents or use.samples_left_out
    ]
    header = ["source", "documents excluded", "samples left out"]
    return ["", columns([header, *rows])] if rows else []


def _packing(report: "BlendReport") -> list[str]:
    rows = [
        [
            *(f"{name} {use.name}", f"{use.padding:.3%}", packing.split_documents),
            *(packing.dropped_documents, packing.lost_tokens),
        ]
        for name, split in report.splits.items()
        for use in split.sources
        if (packing := use.packing)
    ]
    header = ["in an epoch", "padding", "documents split", "documents dropped", "tokens lost"]
    return ["", columns([header, *rows])] if rows else []
