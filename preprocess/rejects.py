"""Records that were left out, and the limit on how many may be."""

from typing import NoReturn

from msgspec import Struct

from dprep.formats.corpus.records import Reject
from dprep.formats.errors import InputError, UsageError
from dprep.preprocess.choices import OnError

FILE_NAME = "rejects.jsonl"


class RejectPolicy(Struct, frozen=True):
    """Not part of a job's recipe: it decides whether a shard is finished, never its bytes."""

    on_error: OnError = "fail"
    max_errors: int | None = None

    def __post_init__(self) -> None:
        if self.max_errors is not None and (self.max_errors < 0 or self.on_error == "fail"):
            raise UsageError("--max-errors takes a count from 0, and needs --on-error skip")

    def allows(self, rejected: int) -> bool:
        if self.on_error == "fail":
            return rejected == 0
        return self.max_errors is None or rejected <= self.max_errors

    def refuse(self, rejected: int, place: str, reject: Reject) -> NoReturn:
        """For the reject that is one more than `allows` does."""
        if self.on_error == "skip":
            self.check_total(rejected, f"{place}: {reject.reason}")
        skip = "the rest of the file" if reject.ends_file else "such records"
        raise InputError(
            f"{place}: {reject.reason}",
            f"{reject.cure} To leave out {skip}, pass --on-error skip.".lstrip(),
        )

    def check_total(self, rejected: int, latest: str = "") -> None:
        if not self.allows(rejected):
            limit = (
                "--on-error fail" if self.max_errors is None else f"--max-errors {self.max_errors}"
            )
            raise InputError(
                f"this job has rejected more records than {limit} allows ({rejected:,} so far)"
                + (f". The latest:\n{latest}" if latest else ""),
                "To accept that, run it with --on-error skip, and a higher --max-errors or none.",
            )


def cut_short_warning(files: str) -> str:
    # A gzip checksum comes last, so its failure cannot say where the damage began.
    return (
        f"not read to the end, so records are lost: {files}. If the data is corrupt rather than "
        "truncated, some that were kept may be wrong too"
    )


class PendingReject(Struct):
    """As a shard task saves it. The line counts from the start of the task's piece."""

    input: int
    line: int
    reason: str
    record: str


class SavedReject(Struct):
    file: str
    line: int
    reason: str
    record: str
    format_version: int = 1
