"""A job is a list of stages, each a list of serialisable tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, Unpack, get_args

from dprep.formats.base.units import parse_size
from dprep.formats.errors import UsageError
from dprep.formats.manifest import Output, Recipe
from dprep.preprocess.runner.choices import EngineName, RunFlags
from dprep.preprocess.runner.machine import available_cores, machine_memory
from dprep.preprocess.runner.parts import JobPart
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.task import Task

Result = TypeVar("Result")

PROCESS_BYTES = 375_000_000
"""What Python, numba and the fixed buffers take in each process."""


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
