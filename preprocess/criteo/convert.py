"""`dprep criteo convert`."""

from collections.abc import Iterable
from typing import Unpack

from msgspec.structs import asdict, replace

from dprep.formats import storage
from dprep.formats.base.units import count_of, format_size
from dprep.formats.criteo.catalog import CriteoCatalog, Day, MultiHot
from dprep.formats.criteo.choices import CriteoFormat, Dense, Distribution, FitOn, Ids
from dprep.formats.criteo.dlrm import trainer_flags
from dprep.formats.criteo.stages import DayStage, stages_of
from dprep.formats.errors import UsageError, rewording
from dprep.formats.manifest import Output
from dprep.preprocess.criteo import needs
from dprep.preprocess.criteo.days import select_days
from dprep.preprocess.criteo.job import CriteoConversion
from dprep.preprocess.criteo.needs import CriteoPreview
from dprep.preprocess.criteo.plan import find_days
from dprep.preprocess.criteo.settings import CriteoFlags, CriteoSettings, Shares, Sizes, resolve
from dprep.preprocess.runner.choices import (
    CriteoPreset,
    OnError,
    PathLike,
    RunFlags,
    as_paths,
    check_choices,
)
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.report import JobPlan, JobReport, run_plan

LARGE_PERMUTATION_BYTES = 100_000_000
"""A permutation that takes this much memory is announced before the job starts."""


class CriteoConversionReport(JobReport, frozen=True, kw_only=True):
    rows: int = 0
    padded: int = 0
    """Rows that lacked their last fields, which were taken as missing."""
    clamped: int = 0
    """Integers below the minimum that `--vocab-from` gave."""
    unseen: int = 0
    """Values that were not in a saved vocabulary, or in one fitted on train."""
    dropped: int = 0
    """Unclicked rows that `--sub-sample` left out."""
    format: CriteoFormat = "torchrec"
    days: list[Day]
    """Their rows are estimates until the job is complete."""
    stages: dict[str, DayStage]
    """By day."""
    ids: Ids
    dense: Dense
    dense_minimum: int | None = None
    table_sizes: list[int] | None
    new_ids: list[int] | None = None
    """How many `--extend-vocab` added to each table."""
    multi_hot: MultiHot | None
    trainer_flags: str | None = None
    """For `dlrm_s_pytorch.py`."""
    plan: CriteoPreview | None = None


def with_counts(
    report: CriteoConversionReport,
    catalog: CriteoCatalog,
    settings: CriteoSettings,
    *,
    preset: bool,
) -> CriteoConversionReport:
    """Fill in what only a finished job knows."""
    warnings = list(report.warnings)
    if catalog.padded:
        warnings.append(
            f"{count_of(catalog.padded, 'row')} ended early, as if trailing tabs were stripped: "
            "the absent ids were taken as missing"
        )
    if catalog.clamped:
        warnings.append(
            f"{count_of(catalog.clamped, 'integer')} below the saved minimum "
            f"of {catalog.dense_minimum}: clamped to it"
        )
    if preset and report.dense == "log" and catalog.dense_minimum != -1:
        warnings.append(
            f"the lowest integer is {catalog.dense_minimum}, so the dense values are not "
            "MLPerf's ln(x + 3): these are not the Terabyte logs"
        )
    copied = "padded", "clamped", "unseen", "dropped", "days", "dense_minimum", "table_sizes"
    counts = {name: getattr(catalog, name) for name in copied}
    if settings.extended and (before := settings.extended.catalog.vocabulary_sizes):
        sizes = zip(before, catalog.vocabulary_sizes or (), strict=True)
        counts["new_ids"] = [new - old for old, new in sizes]
    return replace(report, **counts, rows=sum(day.rows for day in catalog.days), warnings=warnings)


@rewording(dict.fromkeys(["--input-format", "--text-key", "--max-record-size"]))
def convert_criteo(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    ids: Ids | None = None,
    min_count: int | None = None,
    vocab_from: PathLike | None = None,
    dense: Dense | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    table_sizes: Sizes | None = None,
    multi_hot_sizes: Sizes | None = None,
    multi_hot_distribution: Distribution | None = None,
    preset: CriteoPreset | None = None,
    split: Shares | None = None,
    fit_on: FitOn | None = None,
    extend_vocab: PathLike | None = None,
    format: CriteoFormat = "torchrec",
    memory_map: bool = False,
    max_ind_range: int | None = None,
    sub_sample: float | None = None,
    on_error: OnError = "fail",
    max_errors: int | None = None,
    ignore_space: bool = False,
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> CriteoConversionReport:
    """Convert click logs into a trainer's arrays in `output`, or resume doing so.

    The arguments are the flags of `dprep criteo convert`; see docs/criteo.md. One that is None
    follows `preset`, then a saved vocabulary, then its default.
    """
    check_choices(convert_criteo, arguments := dict(locals()))
    run = RunOptions.of(run_flags, memory="4GB")
    policy = RejectPolicy(on_error, max_errors)
    settings = resolve(CriteoFlags(**{name: arguments[name] for name in CriteoFlags._fields}))
    saved, target = settings.saved, Output(storage.absolute(output))
    if saved and storage.real_path(saved.folder) == storage.real_path(target.folder):
        raise UsageError(f"{saved.flag} names the output itself", "Choose another output.")

    found, warnings = find_days(as_paths(inputs), target, settings.first_day)
    days, doubts = select_days(found, settings)
    warnings += doubts
    conversion = CriteoConversion(days, settings, policy, run)
    job = conversion.job(target)
    needed = needs.estimate(conversion, job)
    if dry_run:
        warnings += map(str, needed.shortfalls(run))
    elif not ignore_space and (shortfall := next(needed.shortfalls(run), None)):
        raise shortfall
    elif needed.permutation_bytes >= LARGE_PERMUTATION_BYTES:
        size = format_size(needed.permutation_bytes)
        run.progress.note(f"the permutation will take about {size} of memory beyond --memory")
    plan = JobPlan(
        job=job,
        path=target.folder,
        input_bytes=sum(file.size for file in job.recipe.inputs),
        warnings=warnings,
        policy=policy,
        noun="row",
    )

    result = run_plan(plan, run, dry_run=dry_run)
    names = [day.name for day in conversion.days]
    flags = trainer_flags(target.folder, job.outputs, max_ind_range) if settings.for_dlrm else None
    report = CriteoConversionReport(
        **asdict(result.report),
        format=format,
        days=conversion.days,
        stages=dict(zip(names, stages_of(conversion.days), strict=True)),
        ids=settings.ids,
        dense=settings.dense,
        table_sizes=settings.table_sizes,
        multi_hot=settings.multi_hot,
        trainer_flags=flags,
        plan=needed if dry_run else None,
    )
    if not result.contents:
        return report
    return with_counts(report, result.contents, settings, preset=bool(preset))
