"""`dprep criteo convert`, and how `dprep inspect` shows what it writes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from dprep import preprocess
from dprep.cli import options, summaries
from dprep.cli.drawing import Fact, columns, table
from dprep.cli.parsing import OUTPUT, RUNNING, App, count, flag
from dprep.formats.base.units import count_of, format_size
from dprep.formats.criteo.choices import CriteoFormat, Dense, Distribution, FitOn, Ids
from dprep.preprocess.runner.choices import CriteoPreset

if TYPE_CHECKING:
    from dprep.preprocess.criteo.convert import CriteoConversionReport
    from dprep.preprocess.criteo.needs import CriteoPreview
    from dprep.preprocess.inspecting.criteo.describe import CriteoReport

app = App("Convert Criteo's click logs for torchrec and dlrm.")
VALUES, ROWS = "Ids and dense values", "Splitting and sampling"
_FORMULAS = {
    "log": "ln(x - m + 2)",
    "log1p": "ln(1 + max(x, 0))",
    "raw": "x",
    "log-square": "floor(ln(x)^2) above 2, else x",
}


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
    extend_vocab: Annotated[
        str | None, flag(VALUES, "The same, and number new values after its own.", takes="DIR")
    ] = None,
    fit_on: Annotated[
        FitOn | None,
        flag(VALUES, "The rows that make the vocabulary.", default="all; train with --split"),
    ] = None,
    max_ind_range: Annotated[
        int | None, count(VALUES, "Take each hash modulo this first.", least=1)
    ] = None,
    dense: Annotated[
        Dense | None,
        flag(VALUES, "ln(x - m + 2), ln(1 + x), x, or FuxiCTR's buckets.", default="log"),
    ] = None,
    table_sizes: Annotated[
        str | None,
        flag(VALUES, "The 26 tables' rows, or one for all.", takes="N,...", default="as needed"),
    ] = None,
    multi_hot_sizes: Annotated[
        str | None, flag(VALUES, "Also write this many ids for each feature.", takes="K,...")
    ] = None,
    multi_hot_distribution: Annotated[
        Distribution | None, flag(VALUES, "How the added ids are drawn.", default="uniform")
    ] = None,
    split: Annotated[
        str | None, flag(ROWS, "Cut the rows into train, valid and test.", takes="8,1,1")
    ] = None,
    shuffle: Annotated[
        bool | None, flag(ROWS, "Shuffle the training days together, or all rows before --split.")
    ] = None,
    sub_sample: Annotated[
        float | None, flag(ROWS, "Drop each unclicked row with this probability.", takes="P")
    ] = None,
    seed: Annotated[
        int | None, count(ROWS, "For shuffling and sampling.", least=0, default="0")
    ] = None,
    format: Annotated[
        CriteoFormat, flag(OUTPUT, "torchrec's .npy, or dlrm_s_pytorch.py's .npz or binaries.")
    ] = "torchrec",
    memory_map: Annotated[
        bool, flag(OUTPUT, "With --format dlrm, write only the days' files.", "--memory-map")
    ] = False,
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
    """Write the arrays that torchrec and dlrm read.

    Run the same command again to resume it.

    \b
    Examples:
      dprep criteo convert train.txt test.txt -o kaggle
      dprep criteo convert days/ -o terabyte --shuffle --min-count 2
      dprep criteo convert train.txt -o splits --split 8,1,1 --shuffle
      dprep criteo convert train.txt -o original --format dlrm
    """
    options.run_job(preprocess.convert_criteo, context.params, _describe)


def _describe(report: "CriteoConversionReport") -> str:
    days = report.days
    names = _span([day.name for day in days])
    shuffled = sum(day.shuffled for day in days)
    shared = [
        summaries.input_row(report.files, report.input_bytes),
        ("days", f"{len(days):,} ({names})" + (f", {shuffled:,} shuffled" if shuffled else "")),
        *_stage_rows(report),
        ("ids", report.ids + (f", {report.unseen:,} unseen" if report.unseen else "")),
        ("dense", _formula(report.dense, report.dense_minimum)),
        ("multi-hot", report.multi_hot and f"{sum(report.multi_hot.sizes):,} ids a row"),
    ]
    if report.plan:
        return summaries.describe_job(report, [*shared, *_plan_rows(report.plan)])
    rows = [
        *shared,
        ("rows", f"{report.rows:,} written, {report.rejected:,} rejected"),
        ("sampled out", count_of(report.dropped, "unclicked row") if report.dropped else None),
        ("new ids", report.new_ids and f"{sum(report.new_ids):,}"),
        ("output", format_size(report.output_bytes)),
    ]
    return "\n".join([summaries.describe_job(report, rows), *_trainer_flags(report)])


def _stage_rows(report: "CriteoConversionReport") -> Iterator[Fact]:
    for stage in dict.fromkeys(report.stages.values()):
        days = [day for day in report.days if report.stages[day.name] == stage]
        rows = count_of(sum(day.rows for day in days), "row")
        names = _span([day.name for day in days])
        label = "unlabelled" if stage == "predict" else stage
        yield label, f"{names}, {rows}" if report.complete else names


def _span(names: list[str]) -> str:
    return ", ".join(names) if len(names) < 4 else f"{names[0]} to {names[-1]}"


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
            *_trainer_flags(report),
        ]
    )


def _formula(dense: Dense, minimum: int | None) -> str:
    return f"ln(x + {2 - minimum})" if dense == "log" and minimum is not None else _FORMULAS[dense]


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.2%}"


def _trainer_flags(report: "CriteoConversionReport | CriteoReport") -> list[str]:
    if report.trainer_flags:
        return ["", report.trainer_flags]
    sizes = report.table_sizes
    return ["", f"--num_embeddings_per_feature {','.join(map(str, sizes))}"] if sizes else []
