"""A job is a list of stages, each a list of serialisable tasks."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, Unpack, get_args

from msgspec import Struct

from dprep.formats.base.units import parse_size
from dprep.formats.errors import UsageError, excerpt
from dprep.formats.manifest import Output, Recipe
from dprep.preprocess.runner.choices import EngineName, RunFlags
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.task import Task
from dprep.preprocess.runner.threads import available_cores

Result = TypeVar("Result")

PROCESS_BYTES = 375_000_000
"""What Python, numba and the fixed buffers take in each process."""

_GROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


@dataclass(frozen=True)
class Stage(Generic[Result]):
    """Tasks that may run side by side, once every earlier stage is done."""

    name: str
    tasks: Sequence[Task[Result]]
    threads_per_task: int = 1
    """How many cores one task can keep busy. Further cores take on further tasks."""
    memory_per_task: int = 0
    watch: Callable[[Result], None] = lambda result: None
    """Sees every result, old or new, and may stop the job by raising."""
    only_checks: bool = False
    tasks_at_once: int = 1
    """On a thread each, if one process runs them. They must release the GIL and report often."""


@dataclass(frozen=True)
class Job(Generic[Result]):
    recipe: Recipe
    output: Output
    stages: Sequence[Stage[Any]]
    summary: Task[Result]
    """Runs last. Its result becomes the manifest's contents."""
    also_reads: Sequence[str] = ()
    """Files besides its inputs, such as a tokenizer, which `overwrite` must leave."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """By option, what to add when it differs from an earlier job's."""
    in_cache: bool = False
    """Whether its folder is a cache: other jobs' files stay, and stale ones are replaced."""
    is_current: Callable[[Result], bool] = lambda contents: True
    """False has a finished job's manifest written anew."""

    @property
    def tasks(self) -> list[Task[Any]]:
        return [task for stage in self.stages for task in stage.tasks]

    @property
    def outputs(self) -> list[str]:
        return [name for task in (*self.tasks, self.summary) for name in task.outputs]


@dataclass(frozen=True)
class RunOptions:
    """How a job is run. None of this can change its bytes."""

    workers: int | None = None
    memory: int | str | None = None
    overwrite: bool = False
    ignore_mtime: bool = False
    progress: Progress = field(default_factory=Progress)
    part: JobPart | None = None
    engine: EngineName = "local"
    ray_address: str | None = None

    @classmethod
    def of(cls, flags: RunFlags, **defaults: Unpack[RunFlags]) -> "RunOptions":
        given: dict[str, Any] = dict(defaults)
        given |= {name: flag for name, flag in flags.items() if flag is not None}
        if "part" in given:
            given["part"] = JobPart.parse(str(given["part"]))
        return cls(**given)

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"--workers {self.workers}: expected 1 or more")
        if self.engine not in (engines := get_args(EngineName)):
            raise UsageError(f"engine={self.engine!r}: expected one of {list(engines)}")
        if self.ray_address and self.engine != "ray":
            raise UsageError("--ray-address needs --engine ray")
        self.memory_bytes()

    def cores(self) -> int:
        return self.workers or available_cores()

    def memory_allowed(self) -> int:
        return self.memory_bytes() or machine_memory()

    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory, "--memory")


def machine_memory() -> int:
    """All of it, or the limit of this process's container or Slurm job."""
    memory, group = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), Path()
    with suppress(OSError):
        group = Path(_OWN_GROUP.read_text().partition("0::/")[2].strip())
    for level in (group, *group.parents):
        with suppress(OSError, ValueError):  # a level without a limit says "max"
            memory = min(memory, int((_GROUPS / level / "memory.max").read_text()))
    return memory
