"""Sharing out `--memory` among a stage's processes."""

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
