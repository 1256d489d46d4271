"""Sharing out `--memory` among a stage's processes, and a task's size among its steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dprep.formats.units import MIB
from dprep.preprocess.runner.job import RunOptions, Stage
from dprep.preprocess.runner.local import share_cores

PROCESS_BYTES = 375_000_000
"""What Python, numba and the fixed buffers take in each process."""

_LARGEST_BLOCK_LEARNT = 31 * MIB


def working_memory(shape: Stage[Any], options: RunOptions) -> int:
    """What each task of a stage like `shape` may hold. A cap too small to keep still spills."""
    memory = options.memory_bytes()
    assert memory is not None
    workers = len(share_cores(shape, len(shape.tasks), options))
    processes = workers + (workers > 1)
    return max(memory - processes * PROCESS_BYTES, memory // 4) // workers


def reuse_freed_memory() -> None:
    """Saves a fifth of parsing's time, which would go on page faults.

    glibc returns large blocks to the system at once, until it has freed one that was larger.
    """
    bytes(_LARGEST_BLOCK_LEARNT)


@dataclass
class Share:
    """Reports a task's size, which was only estimated, as its true work gets done."""

    report: Callable[[int], None]
    size: int
    done: int = 0

    def advance(self, amount: int, total: int) -> None:
        before, self.done = self.done, self.done + amount
        self.report(self.size * self.done // total - self.size * before // total)
