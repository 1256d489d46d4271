"""An engine only delivers tasks. All that they read and leave is in the output folder."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from dprep.preprocess.runner.folder import JobFolder
from dprep.preprocess.runner.job import RunOptions, Stage
from dprep.preprocess.runner.local import LocalEngine
from dprep.preprocess.runner.task import Task


class TaskEngine(Protocol):
    def run(
        self,
        stage: Stage[Any],
        tasks: Sequence[Task[Any]],
        folder: JobFolder,
        advance: Callable[[int], None],
    ) -> Generator[Task[Any], None, None]:
        """Yield each task once its receipt is written. The first failure stops them all."""

    def close(self) -> None: ...


def start_engine(options: RunOptions) -> TaskEngine:
    if options.engine == "local":
        return LocalEngine(options)
    from dprep.preprocess.runner.ray_engine import RayEngine

    return RayEngine(options)
