"""What came of a conversion. The fields are the keys of `--json`."""

from msgspec.structs import replace

from dprep.formats.criteo.catalog import CriteoCatalog, Day, MultiHot
from dprep.formats.criteo.choices import Dense, Ids
from dprep.formats.units import count_of
from dprep.preprocess.criteo.needs import Needs
from dprep.preprocess.report import JobReport


class ConvertReport(JobReport, frozen=True, kw_only=True):
    rows: int = 0
    padded: int = 0
    """Rows that lacked their last fields, which were taken as missing."""
    clamped: int = 0
    """Integers below a saved m."""
    unseen: int = 0
    """Values that a saved vocabulary did not hold."""
    days: list[Day]
    """Estimated, until it is complete."""
    ids: Ids
    dense: Dense
    dense_minimum: int | None = None
    table_sizes: list[int] | None
    multi_hot: MultiHot | None
    plan: Needs | None = None

    def counted(self, catalog: CriteoCatalog) -> "ConvertReport":
        return replace(
            self.warned(*_warnings(catalog)),
            rows=sum(day.rows for day in catalog.days),
            padded=catalog.padded,
            clamped=catalog.clamped,
            unseen=catalog.unseen,
            days=catalog.days,
            dense_minimum=catalog.dense_minimum,
            table_sizes=catalog.table_sizes,
        )


def _warnings(catalog: CriteoCatalog) -> list[str]:
    warnings = []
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
    return warnings
