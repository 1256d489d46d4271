"""What a conversion's manifest says, and the names of its files."""

from msgspec import Struct

from dprep.formats.criteo.choices import CriteoFormat, Dense, Distribution, Ids

JOB = "criteo convert"

RARE_ID, FIRST_KEPT_ID = 1, 2


class DayFiles(Struct, frozen=True):
    name: str

    @property
    def dense(self) -> str:
        return f"{self.name}_dense.npy"

    @property
    def sparse(self) -> str:
        return f"{self.name}_sparse.npy"

    @property
    def labels(self) -> str:
        return f"{self.name}_labels.npy"

    @property
    def multi_hot(self) -> str:
        return f"{self.name}_sparse_multi_hot.npz"


class Day(Struct, frozen=True):
    name: str
    rows: int
    labelled: bool
    shuffled: bool


class MultiHot(Struct, frozen=True):
    sizes: list[int]
    distribution: Distribution


class CriteoCatalog(Struct, frozen=True, kw_only=True, omit_defaults=True):
    days: list[Day]
    ids: Ids
    dense: Dense
    dense_minimum: int
    """The m of ln(x - m + 2)."""
    vocabulary_sizes: list[int] | None
    """Every contiguous id is below its column's size."""
    table_sizes: list[int] | None
    """`--table-sizes`, or else `vocabulary_sizes`."""
    multi_hot: MultiHot | None
    rejected: int
    rejects_file: str | None
    cut_short: list[str]
    padded: int
    clamped: int
    unseen: int
    format: CriteoFormat = "torchrec"
    split: bool = False
    """Whether `--split` cut the days, after any shuffle."""
    max_ind_range: int | None = None
    dropped: int = 0
    """The unclicked rows that `--sub-sample` left out."""
    days_before: int = 0
    """How many days the outputs that it extends have."""
    extends: list[str] = []
    """The checksums of the vocabularies whose ids it keeps."""

    @property
    def folds_ids(self) -> bool:
        """Whether a loader has to take the ids modulo the table sizes."""
        return self.table_sizes != self.vocabulary_sizes


def vocabulary_file(column: int) -> str:
    """A column's kept hashes as uint32, in the order of their ids."""
    return f"vocabulary/cat_{column}.npy"
