"""`dprep criteo convert`."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from msgspec.structs import asdict, replace

from dprep.formats import storage
from dprep.formats.base.units import count_of, format_size
from dprep.formats.criteo.catalog import CriteoCatalog, Day, MultiHot
from dprep.formats.criteo.choices import Dense, Distribution, Ids
from dprep.formats.errors import UsageError, rewording
from dprep.formats.manifest import Output
from dprep.preprocess.criteo import needs
from dprep.preprocess.criteo.job import CriteoConversion
from dprep.preprocess.criteo.needs import CriteoPreview
from dprep.preprocess.criteo.plan import find_days
from dprep.preprocess.criteo.settings import CriteoFlags, resolve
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
    """Values that a saved vocabulary did not hold."""
    days: list[Day]
    """Their rows are estimates until the job is complete."""
    ids: Ids
    dense: Dense
    dense_minimum: int | None = None
    table_sizes: list[int] | None
    multi_hot: MultiHot | None
    plan: CriteoPreview | None = None


def with_counts(
    report: CriteoConversionReport, catalog: CriteoCatalog, *, preset: bool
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
    copied = "padded", "clamped", "unseen", "days", "dense_minimum", "table_sizes"
    counts = {name: getattr(catalog, name) for name in copied}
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
    table_sizes: str | Sequence[int] | None = None,
    multi_hot_sizes: str | Sequence[int] | None = None,
    multi_hot_distribution: Distribution | None = None,
    preset: CriteoPreset | None = None,
    on_error: OnError = "fail",
    max_errors: int | None = None,
    ignore_space: bool = False,
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> CriteoConversionReport:
    """Convert click logs into torchrec's arrays in `output`, or resume doing so.

    The arguments are the flags of `dprep criteo convert`; see docs/criteo.md. One that is None
    follows `preset`, then `vocab_from`, then its default.
    """
    check_choices(convert_criteo, locals())
    run = RunOptions.of(run_flags, memory="4GB")
    policy = RejectPolicy(on_error, max_errors)
    flags = CriteoFlags(
        ids=ids,
        min_count=min_count,
        dense=dense,
        shuffle=shuffle,
        seed=seed,
        table_sizes=table_sizes,
        multi_hot_sizes=multi_hot_sizes,
        multi_hot_distribution=multi_hot_distribution,
    )
    settings, target = resolve(flags, preset, vocab_from), Output(storage.absolute(output))
    saved = settings.saved
    if saved and storage.real_path(saved.folder) == storage.real_path(target.folder):
        raise UsageError("--vocab-from names the output itself", "Choose another output.")

    days, warnings = find_days(as_paths(inputs), target)
    conversion = CriteoConversion(days, settings, policy, run)
    if settings.seed is not None and not conversion.shuffled_days:
        warnings.append("no input has labels, so --shuffle leaves every row in place")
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
    report = CriteoConversionReport(
        **asdict(result.report),
        days=conversion.estimated_days,
        ids=settings.ids,
        dense=settings.dense,
        table_sizes=settings.table_sizes,
        multi_hot=settings.multi_hot,
        plan=needed if dry_run else None,
    )
    return with_counts(report, result.contents, preset=bool(preset)) if result.contents else report
