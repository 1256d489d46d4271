"""`dprep speech`."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import options, summaries
from dprep.cli.drawing import Row, columns, table
from dprep.cli.parsing import OUTPUT, App, count
from dprep.formats.base.units import count_of

if TYPE_CHECKING:
    from dprep.formats.speech.catalog import BatchSchedule
    from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport
    from dprep.preprocess.speech.report import SpeechReport

app = App("Precompute the batches of a NeMo or Lhotse speech run.")


@app.command()
@options.with_job_flags
def build(
    context: Context,
    config: Annotated[str, Argument(metavar="CONFIG", help="NeMo's YAML, with train_ds in it.")],
    world_size: Annotated[int, count(OUTPUT, "The number of data-parallel ranks.", least=1)],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE...]", help="Hydra's overrides, as the trainer gets them."),
    ] = None,
    on_error: options.OnErrorFlag = "fail",
    max_errors: options.MaxErrors = None,
    overwrite: options.Rebuild = False,
    **job_flags: Any,
) -> None:
    """Write the plan under cache_dir/<md5>/, unless it is there.

    After changing audio files in place, pass --overwrite.

    \b
    Examples:
      dprep speech build speech.yaml --world-size 8
      dprep speech build speech.yaml --world-size 2 data.train_ds.batch_size=4
    """

    def summary(report: "SpeechReport") -> str:
        kept = report.complete and not overwrite
        return describe(summaries.cache_title(report.path, built=report.built, kept=kept), report)

    options.run_job(preprocess.build_speech, context.params, summary)


def describe(title: str, report: "SpeechReport") -> str:
    facts = [("world size", report.world_size), summaries.verified_row(report.verify)]
    facts += [("continues", report.continues)] if report.continues else []
    sets = (_describe_set(name, schedule) for name, schedule in report.sets.items())
    return "\n\n".join([f"{title}\n{table(facts)}", *sets])


def _describe_set(name: str, schedule: "BatchSchedule") -> str:
    facts = [
        count_of(schedule.steps, "step"),
        *([f"its own after step {schedule.after_step:,}"] * bool(schedule.after_step)),
        count_of(len(schedule.epoch_ends), "epoch"),
        f"{schedule.padding:.1%} padding",
        *([f"{count_of(schedule.splits, 'split')} to even out the ranks"] * bool(schedule.splits)),
        *([f"{count_of(schedule.deferred, 'cut')} deferred"] * bool(schedule.deferred)),
    ]
    rows: list[Row] = [["source", "cuts", "hours", "dropped", "drawn", "share", "repeats"]]
    drops = []
    for use in schedule.sources:
        kept = use.name, use.cuts, f"{use.hours:,.2f}", sum(use.dropped.values())
        rows.append([*kept, use.drawn, f"{use.share:.2%}", f"{use.repeats:,.2f}"])
        if why := ", ".join(f"{reason} {cuts:,}" for reason, cuts in use.dropped.items()):
            drops.append(f"  dropped from {use.name}, {use.dropped_hours:,.2f} hours: {why}")
    lines = [f"{name}: {', '.join(facts)}", columns(rows), *drops]
    if schedule.bucket_duration_bins:
        lines.append(f"  bucket_duration_bins: {schedule.bucket_duration_bins}")
    if schedule.drawn_seed:
        lines.append(f"  seed: {schedule.drawn_seed}")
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
