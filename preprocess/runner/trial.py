"""Try a job on its first records, for a dry run or before an earlier output is removed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from dprep.formats.base.units import MIB
from dprep.preprocess.runner.job import Job
from dprep.preprocess.runner.task import JobFolder, Task, TaskContext
from dprep.preprocess.runner.threads import Threads

Item = TypeVar("Item")

_SPREAD = 6
_ENOUGH_BYTES = MIB
_HOPELESS_BYTES = 64 * MIB
"""With this much rejected and nothing kept, the options are taken to be wrong."""


class _Tried(Exception):
    pass


def try_first_records(job: Job[Any]) -> None:
    """Raise what the job's own tasks would. Their files are thrown away."""
    stage = next((stage for stage in job.stages if not stage.only_checks), job.stages[0])
    contexts: list[TaskContext] = []
    read = 0

    def only_rejects() -> bool:
        return any(c.first_reject for c in contexts) and not any(c.records_kept for c in contexts)

    def advance(amount: int) -> None:
        nonlocal read
        if (read := read + amount) >= (_HOPELESS_BYTES if only_rejects() else _ENOUGH_BYTES):
            raise _Tried

    def attempt(task: Task[Any], advance: Callable[[int], None]) -> None:
        with closing(Threads(1)) as threads, ExitStack() as cleanup:
            folder = JobFolder(job.output, stamp="trial")
            contexts.append(TaskContext(task, folder, threads, advance, cleanup, {}, None))
            task.run(contexts[-1])

    try:
        for task in stage.tasks:
            attempt(task, advance)
    except _Tried:
        # A later file may have other keys than the first.
        for heads in filter(None, (task.heads() for task in spread(stage.tasks))):
            attempt(heads, lambda amount: None)
    if only_rejects():
        raise next(c.first_reject() for c in contexts if c.first_reject)


def spread(items: Sequence[Item]) -> list[Item]:
    """A few, with the first and the last."""
    chosen = {(len(items) - 1) * step // (_SPREAD - 1) for step in range(_SPREAD)}
    return [item for number, item in enumerate(items) if number in chosen]
