"""`dprep criteo convert`, and how `dprep inspect` shows what it writes."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import options, summaries
from dprep.cli.drawing import Fact, columns, table
from dprep.cli.parsing import OUTPUT, RUNNING, App, count, flag
from dprep.formats.base.units import count_of, format_size
from dprep.formats.criteo.choices import Dense, Distribution, Ids
from dprep.preprocess.runner.choices import CriteoPreset

if TYPE_CHECKING:
    from dprep.preprocess.criteo.convert import CriteoConversionReport
    from dprep.preprocess.criteo.needs import CriteoPreview
    from dprep.preprocess.inspecting.criteo.describe import CriteoReport

app = App("Convert Criteo's click logs for torchrec and dlrm.")
VALUES = "Ids and dense values"


@app.command()
@options.with_job_flags
def convert(
    context: Context,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Day files, folders or globs, in order.")
    ],
    output: options.Output,
    ids: Annotated[
        Ids | None,
        flag(VALUES, "Number the ids from 2, or keep their hashes.", default="contiguous"),
    ] = None,
    min_count: Annotated[
        int | None, count(VALUES, "Values seen fewer times share the id 1.", least=0)
    ] = None,
    vocab_from: Annotated[
        str | None, flag(VALUES, "Use an earlier output's ids and dense scale.", takes="DIR")
    ] = None,
    dense: Annotated[
        Dense | None,
        flag(VALUES, "ln(x - m + 2), or ln(1 + x) with negatives as 0.", default="log"),
    ] = None,
    table_sizes: Annotated[
        str | None,
        flag(VALUES, "The 26 embedding tables' rows.", takes="N,...", default="as needed"),
    ] = None,
    multi_hot_sizes: Annotated[
        str | None, flag(VALUES, "Also write this many ids for each feature.", takes="K,...")
    ] = None,
    multi_hot_distribution: Annotated[
        Distribution | None, flag(VALUES, "How the added ids are drawn.", default="uniform")
    ] = None,
    shuffle: Annotated[
        bool | None, flag(OUTPUT, "Shuffle all labelled days but the last together.")
    ] = None,
    seed: options.Seed = None,
    preset: Annotated[
        CriteoPreset | None, flag(OUTPUT, "The settings of MLPerf DLRM-DCNv2. Flags override them.")
    ] = None,
    on_error: options.OnErrorFlag = "fail",
    max_errors: options.MaxErrors = None,
    memory: options.SpillMemory = "4GB",
    ignore_space: Annotated[
        bool, flag(RUNNING, "Start although the disk or memory looks too small.", "--ignore-space")
    ] = False,
    **job_flags: Any,
) -> None:
    """Write the .npy files that torchrec and dlrm read.

    Run the same command again to resume it.

    \b
    Examples:
      dprep criteo convert train.txt test.txt -o kaggle
      dprep criteo convert days/ -o terabyte --shuffle --min-count 2
    """
    options.run_job(preprocess.convert_criteo, context.params, _describe)


def _describe(report: "CriteoConversionReport") -> str:
    if report.remaining:
        return summaries.describe_remaining(report.path, report.remaining)
    days = report.days
    names = days[0].name if len(days) == 1 else f"{days[0].name} to {days[-1].name}"
    shuffled = sum(day.shuffled for day in days)
    shared = [
        summaries.input_row(report.files, report.input_bytes),
        ("days", f"{len(days):,} ({names})" + (f", {shuffled:,} shuffled" if shuffled else "")),
        ("unlabelled", ", ".join(day.name for day in days if not day.labelled) or None),
        ("ids", report.ids + (f", {report.unseen:,} unseen" if report.unseen else "")),
        ("dense", _formula(report.dense, report.dense_minimum)),
        ("multi-hot", report.multi_hot and f"{sum(report.multi_hot.sizes):,} ids a row"),
    ]
    if report.plan:
        return f"Would write {report.path}\n{table([*shared, *_plan_rows(report.plan)])}"
    rows = [
        *shared,
        ("rows", f"{report.rows:,} written, {report.rejected:,} rejected"),
        ("output", format_size(report.output_bytes)),
    ]
    title = summaries.output_title(report.path, built=report.built)
    return "\n".join([title, table(rows), *_trainer_flag(report.table_sizes)])


def _plan_rows(plan: "CriteoPreview") -> list[Fact]:
    memory = plan.permutation_bytes
    return [
        ("rows", f"about {plan.estimated_rows:,}"),
        *summaries.stage_rows(plan.stages),
        ("with --part", f"up to {count_of(plan.rounds, 'round')}" if plan.rounds else None),
        ("output", f"about {format_size(plan.output_bytes)}"),
        summaries.disk_row(plan.disk_needed, plan.disk_free),
        ("permutation", f"about {format_size(memory)} of memory" if memory else None),
    ]


def describe_inspection(report: "CriteoReport") -> str:
    sampled = report.rows_examined < report.rows
    rows = [
        ("rows", report.rows),
        ("click rate", _percent(report.click_rate)),
        ("ids", report.ids),
        ("dense", report.dense and _formula(report.dense, report.dense_minimum)),
        ("multi-hot", report.multi_hot_sizes and ",".join(map(str, report.multi_hot_sizes))),
        ("statistics", f"from a sample of {report.rows_examined:,} rows" if sampled else None),
        summaries.verified_row(report.verify),
    ]
    days = ((d.name, f"{d.rows:,}", _percent(d.click_rate) or "no labels") for d in report.days)
    dense = (
        (c.name, *("-" if v is None else f"{v:.3f}" for v in (c.min, c.mean, c.max, c.std)))
        for c in report.dense_columns
    )
    sparse = (
        (
            c.name,
            *("-" if v is None else f"{v:,}" for v in (c.min, c.max, c.distinct)),
            _percent(c.rare_share) or "-",
        )
        for c in report.sparse_columns
    )
    return "\n".join(
        [
            f"{report.path} ({report.kind})",
            table(rows),
            *("", columns([("day", "rows", "click rate"), *days])),
            *("", columns([("dense", "min", "mean", "max", "std"), *dense])),
            *("", columns([("sparse", "min", "max", "distinct", "rare"), *sparse])),
            *_trainer_flag(report.table_sizes),
        ]
    )


def _formula(dense: Dense, minimum: int | None) -> str:
    if dense == "log1p":
        return "ln(1 + max(x, 0))"
    return "ln(x - m + 2)" if minimum is None else f"ln(x + {2 - minimum})"


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.2%}"


def _trainer_flag(sizes: list[int] | None) -> list[str]:
    return ["", f"--num_embeddings_per_feature {','.join(map(str, sizes))}"] if sizes else []
