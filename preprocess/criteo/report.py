"""A conversion's report. The fields are the keys of `--json`."""

from msgspec.structs import replace

from dprep.formats.base.units import count_of
from dprep.formats.criteo.catalog import CriteoCatalog, Day, MultiHot
from dprep.formats.criteo.choices import Dense, Ids
from dprep.preprocess.criteo.needs import Needs
from dprep.preprocess.runner.report import JobReport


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
    plan: Needs | None = None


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
