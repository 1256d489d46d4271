"""Sharing out `--memory` among a stage's processes, and a task's size among its steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dprep.preprocess.runner.job import PROCESS_BYTES, RunOptions, Stage
from dprep.preprocess.runner.local import share_cores


def working_memory(shape: Stage[Any], options: RunOptions) -> int:
    """What each task of a stage like `shape` may hold. A cap too small to keep still spills."""
    memory = options.memory_bytes()
    assert memory is not None
    if options.engine == "ray":  # where it is each task's, and Ray does the sharing
        return max(memory - PROCESS_BYTES, memory // 4)
    workers = len(share_cores(shape, len(shape.tasks), options))
    processes = workers + (workers > 1)
    return max(memory - processes * PROCESS_BYTES, memory // 4) // workers


@dataclass
class Share:
    """Reports a task's size, which was only estimated, as its true work gets done."""

    report: Callable[[int], None]
    size: int
    done: int = 0

    def advance(self, amount: int, total: int) -> None:
        before, self.done = self.done, self.done + amount
        self.report(self.size * self.done // total - self.size * before // total)
