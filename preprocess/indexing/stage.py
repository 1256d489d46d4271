"""The one stage of a job that builds indices, checked against the memory and the disk."""

from collections.abc import Iterable
from typing import Any

from dprep.formats import storage
from dprep.formats.base.units import MIB, format_size
from dprep.formats.errors import ConfigError
from dprep.formats.manifest import Output
from dprep.preprocess.runner.job import RunOptions, Stage
from dprep.preprocess.runner.report import disk_warnings
from dprep.preprocess.runner.task import Task

_BASE_MEMORY = 256 * MIB
_THREADS_PER_TASK = 2
ONE_PROCESS_BYTES = 256 * MIB
"""For indices up to this size, starting more processes takes longer than the work."""


def index_stage(tasks: Iterable[Task[Any]], output: Output, options: RunOptions) -> Stage[Any]:
    unique = sorted({task.name: task for task in tasks}.values(), key=lambda task: -task.size)
    size = sum(task.size for task in unique)
    needed = _BASE_MEMORY + max(task.memory for task in unique)
    allowed = options.memory_allowed()
    if needed > max(allowed, 2 * _BASE_MEMORY):
        raise ConfigError(
            f"this order needs {format_size(needed)} of memory for its largest shuffle, "
            f"and {format_size(allowed)} is allowed",
            "Allow more, or use dprep's own order, whose memory is flat. "
            "For Megatron's order, smaller shards also help.",
        )
    if size > (free := storage.free_bytes(output.folder)):
        present = storage.stats(output.path(name) for task in unique for name in task.outputs)
        for warning in disk_warnings(size - sum(file.size for file in present.values()), free):
            options.progress.warn(warning)
    threads = _THREADS_PER_TASK if size > ONE_PROCESS_BYTES else options.cores()
    return Stage("index", unique, threads, needed)
