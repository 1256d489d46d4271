"""Try a job on its first records, for a dry run or before an earlier output is removed."""

from contextlib import ExitStack, closing, suppress
from typing import Any

from dprep.formats.base.units import MIB
from dprep.preprocess.runner.folder import JobFolder
from dprep.preprocess.runner.job import Job
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.runner.threads import Threads

_ENOUGH_BYTES = MIB
_HOPELESS_BYTES = 64 * MIB
"""With this much rejected and nothing kept, the options are taken to be wrong."""


class _Tried(Exception):
    pass


def try_first_records(job: Job[Any]) -> None:
    """Raise what the job's own tasks would. Their files are thrown away."""
    stage, folder = job.stages[0], JobFolder(job.output, stamp="trial")
    contexts: list[TaskContext] = []
    read = 0

    def only_rejects() -> bool:
        return any(c.first_reject for c in contexts) and not any(c.records_kept for c in contexts)

    def advance(amount: int) -> None:
        nonlocal read
        if (read := read + amount) >= (_HOPELESS_BYTES if only_rejects() else _ENOUGH_BYTES):
            raise _Tried

    with closing(Threads(1)) as threads, suppress(_Tried):
        for task in stage.tasks:
            with ExitStack() as cleanup:
                contexts.append(TaskContext(task, folder, threads, advance, cleanup, {}, None))
                stage.watch(task.run(contexts[-1]))
    if only_rejects():
        raise next(c.first_reject() for c in contexts if c.first_reject)
