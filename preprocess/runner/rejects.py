"""Records that were left out, and the limit on how many may be."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.text import whole_lines
from dprep.formats.base.units import MIB, UNLIMITED
from dprep.formats.corpus.records import Reject
from dprep.formats.errors import InputError, UsageError
from dprep.preprocess.runner.choices import OnError
from dprep.preprocess.runner.task import TaskContext

FILE_NAME = "rejects.jsonl"

Result = TypeVar("Result")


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

    def admit(
        self,
        context: TaskContext,
        rejected: int,
        place: Callable[[], str],
        reject: Reject,
        noun: str = "record",
    ) -> None:
        """Raise if a task's latest reject is one too many. Finding its place may be slow."""
        if not context.first_reject:
            context.first_reject = lambda: InputError(
                f"every {noun} read was rejected. The first:\n{_placed(place(), reject.reason)}",
                reject.cure,
            )
        if self.allows(rejected):
            return
        problem = _placed(place(), reject.reason)
        if self.on_error == "skip":
            self.check_total(rejected, problem)
        skip = "the rest of the file" if reject.ends_file else f"such {noun}s"
        cure = f"{reject.cure} To leave out {skip}, pass --on-error skip."
        raise InputError(problem, cure.lstrip())

    def watch(self, count: Callable[[Result], int]) -> Callable[[Result], None]:
        """For a stage, whose tasks each know only their own rejects."""
        rejected = 0

        def add(result: Result) -> None:
            nonlocal rejected
            self.check_total(rejected := rejected + count(result))

        return add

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

    def nothing_left(self, every: str, numbering: str, cure: str) -> InputError:
        """For the first reject of an input that holds nothing else."""
        first = _placed(f"{self.file}, {numbering} {self.line}", self.reason)
        return InputError(f"every {every} was rejected. The first:\n{first}", cure)


def save(context: TaskContext, name: str, reject: PendingReject | SavedReject) -> None:
    """The file is made by its first reject."""
    file = context.files.get(name) or context.create(name)
    file.write(msgspec.json.encode(reject) + b"\n")


def read_pending(
    path: str, inputs: Sequence[str] | Mapping[int, str], lines_before: Mapping[int, int]
) -> Iterator[tuple[int, SavedReject]]:
    """A task's rejects, each with its input's number, and with its line in the whole input."""
    decoder = msgspec.json.Decoder(PendingReject)
    for block in whole_lines(storage.read_blocks(path, MIB), limit=UNLIMITED):
        assert isinstance(block, bytes)
        for each in decoder.decode_lines(block):
            line = lines_before[each.input] + each.line
            yield each.input, SavedReject(inputs[each.input], line, each.reason, each.record)


def _placed(place: str, reason: str) -> str:
    """Such as `day_0, line 7, column 3 (I2): expected an integer`."""
    return f"{place}{',' if reason.startswith('column ') else ':'} {reason}"
