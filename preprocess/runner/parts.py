"""`--part`: which tasks are whose, and what is left when one part is done."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from dprep.formats.errors import UsageError, excerpt


class JobPart(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "JobPart":
        if text == "auto":
            return cls._of_slurm_array(os.environ)
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(
                f"--part {excerpt(text)}: expected I/N with I from 0 to N - 1, or auto",
                "Three parts are 0/3, 1/3 and 2/3.",
            )
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def _of_slurm_array(cls, variables: Mapping[str, str]) -> "JobPart":
        def read(name: str, default: int | None = None) -> int:
            text = variables.get(f"SLURM_ARRAY_TASK_{name}", str(default))
            if not re.fullmatch("[0-9]{1,9}", text):
                raise UsageError(
                    f"--part auto needs a Slurm array, and SLURM_ARRAY_TASK_{name} holds no number",
                    "Submit with `sbatch --array=0-99`, or pass --part I/N.",
                )
            return int(text)

        own, total, first, step = read("ID"), read("COUNT"), read("MIN", 0), read("STEP", 1) or 1
        elements = range(first, read("MAX", max(0, first + (total - 1) * step)) + 1, step)
        if len(elements) != total or own not in elements:
            raise UsageError(
                f"--part auto cannot tell the place of element {own} in an array of {total} "
                "that are not evenly spaced",
                "To run chosen parts again, pass --part $SLURM_ARRAY_TASK_ID/N.",
            )
        return cls(elements.index(own), total)

    def owner(self, task: int) -> int:
        """Tasks are dealt in turn, so a stretch of slow inputs is spread over the parts."""
        return task % self.total

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


WHOLE = JobPart(0, 1)


class Remaining(Struct, frozen=True, kw_only=True):
    """What a job lacks after one part has done all that it could."""

    part: str
    tasks_run: int
    stage: str
    """The first that is unfinished."""
    tasks: int
    """How many of that stage's are not done."""
    parts: list[int]
    """Whose they are."""
    rounds: int
    """Running every part this many more times finishes the job."""


def rounds_needed(tasks: Sequence[int]) -> int:
    """For stages of so many tasks. A lone task is run by whoever finishes the stage before it."""
    return sum(count > 1 or at == 0 for at, count in enumerate(tasks))
