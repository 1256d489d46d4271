"""`dprep speech`."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dprep import preprocess
from dprep.cli import options
from dprep.cli.output import Console, cache_title, columns, describe_remaining, table
from dprep.cli.parsing import OUTPUT, App, count
from dprep.formats.base.units import count_of
from dprep.preprocess.runner.choices import RunFlags

if TYPE_CHECKING:
    from dprep.formats.speech.catalog import BatchSchedule
    from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport
    from dprep.preprocess.speech.report import SpeechReport

app = App("Precompute the batches of a NeMo or Lhotse speech run.")


@app.command()
@options.with_run_flags
def build(
    config: Annotated[str, Argument(metavar="CONFIG", help="NeMo's YAML, with train_ds in it.")],
    world_size: Annotated[int, count(OUTPUT, "The number of data-parallel ranks.", least=1)],
    *,
    run: RunFlags,
    overwrite: options.Rebuild = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Write the plan under cache_dir/<md5>/, unless it is there.

    After changing audio files in place, pass --overwrite.

    \b
    Example:
      dprep speech build speech.yaml --world-size 8
    """
    console = Console(json, quiet)
    report = preprocess.build_speech(
        config, world_size, dry_run=dry_run, **run | {"progress": console.progress()}
    )
    title = cache_title(report.path, built=report.built, kept=report.complete and not overwrite)
    console.result(report, describe(title, report), report.warnings)


def describe(title: str, report: "SpeechReport") -> str:
    if report.remaining:
        return describe_remaining(report.path, report.remaining)
    facts = [
        ("world size", report.world_size),
        ("verified", ", ".join(report.verify.checked) if report.verify else None),
    ]
    sets = (_describe_set(name, schedule) for name, schedule in report.sets.items())
    return "\n\n".join([f"{title}\n{table(facts)}", *sets])


def _describe_set(name: str, schedule: "BatchSchedule") -> str:
    facts = [
        count_of(schedule.steps, "step"),
        count_of(len(schedule.epoch_ends), "epoch"),
        f"{schedule.padding:.1%} padding",
        *([f"{count_of(schedule.splits, 'split')} to even out the ranks"] * bool(schedule.splits)),
        *([f"{count_of(schedule.deferred, 'cut')} deferred"] * bool(schedule.deferred)),
    ]
    rows: list[list[object]] = [["source", "cuts", "hours", "dropped", "drawn", "share", "repeats"]]
    drops = []
    for use in schedule.sources:
        kept = use.name, use.cuts, f"{use.hours:,.2f}", sum(use.dropped.values())
        rows.append([*kept, use.drawn, f"{use.share:.2%}", f"{use.repeats:,.2f}"])
        if why := ", ".join(f"{reason} {cuts:,}" for reason, cuts in use.dropped.items()):
            drops.append(f"  dropped from {use.name}, {use.dropped_hours:,.2f} hours: {why}")
    lines = [f"{name}: {', '.join(facts)}", columns(rows), *drops]
    if schedule.bucket_duration_bins:
        lines.append(f"  bucket_duration_bins: {schedule.bucket_duration_bins}")
    return "\n".join(lines)


def describe_steps(report: "SpeechStepsReport") -> str:
    lines = []
    for (step, rank), group in groupby(report.samples, lambda cut: (cut.step, cut.rank)):
        cuts = list(group)
        seconds = sum(cut.duration for cut in cuts)
        lines.append(f"Step {step}, rank {rank}: {count_of(len(cuts), 'cut')}, {seconds:,.2f} s")
        for cut in cuts:
            (origin,), text = cut.documents, " ".join((cut.text or "").split())
            lines.append(f"  {cut.duration:6.2f} s  {origin.file}:{origin.line}  {text}".rstrip())
    return "\n".join(lines)
