"""What came of a conversion. The fields are the keys of `--json`."""

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats.criteo.catalog import CriteoCatalog, Day, MultiHot
from dprep.formats.criteo.choices import Dense, Ids
from dprep.formats.manifest import Output
from dprep.formats.units import count_of
from dprep.preprocess.criteo.needs import Needs
from dprep.preprocess.rejects import cut_short_warning
from dprep.preprocess.runner.parts import Remaining
from dprep.preprocess.runner.run import Outcome


class ConvertReport(Struct, frozen=True, kw_only=True):
    path: str
    complete: bool = False
    """False after a dry run, which leaves the counts at 0, estimates `days` and fills `plan`."""
    built: bool = False
    """False if the output was already finished."""
    tasks_run: int = 0
    files: int
    input_bytes: int
    rows: int = 0
    rejected: int = 0
    padded: int = 0
    """Rows that lacked their last fields, which were taken as missing."""
    clamped: int = 0
    """Integers below a saved m."""
    unseen: int = 0
    """Values that a saved vocabulary did not hold."""
    days: list[Day]
    ids: Ids
    dense: Dense
    dense_minimum: int | None = None
    table_sizes: list[int] | None
    multi_hot: MultiHot | None
    output_bytes: int = 0
    rejects_file: str | None = None
    warnings: list[str]
    plan: Needs | None = None
    remaining: Remaining | None = None
    """Set, with the counts left at 0, if a part is done and the job is not."""

    def finished(self, outcome: Outcome[CriteoCatalog], output: Output) -> "ConvertReport":
        catalog = outcome.contents
        rejects_file = catalog.rejects_file and output.path(catalog.rejects_file)
        return replace(
            self,
            complete=True,
            built=outcome.built,
            tasks_run=outcome.tasks_run,
            rows=sum(day.rows for day in catalog.days),
            rejected=catalog.rejected,
            padded=catalog.padded,
            clamped=catalog.clamped,
            unseen=catalog.unseen,
            days=catalog.days,
            dense_minimum=catalog.dense_minimum,
            table_sizes=catalog.table_sizes,
            output_bytes=sum(file.size for file in outcome.files),
            rejects_file=rejects_file,
            warnings=self.warnings + _warnings(catalog, rejects_file),
        )


def _warnings(catalog: CriteoCatalog, rejects_file: str | None) -> list[str]:
    warnings = [cut_short_warning(path) for path in catalog.cut_short]
    if catalog.rejected:
        warnings.append(f"{count_of(catalog.rejected, 'row')} rejected: see {rejects_file}")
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
