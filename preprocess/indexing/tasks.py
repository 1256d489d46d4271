"""The tasks and the one stage that `blend build` and `prepare-cache` both run."""

from collections.abc import Iterable
from typing import Any

from dprep.formats import storage
from dprep.formats.base.units import MIB, format_size
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.manifest import Output
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts, OrderWriter, order_layouts
from dprep.preprocess.indexing.interleave import interleave
from dprep.preprocess.runner.job import RunOptions, Stage
from dprep.preprocess.runner.report import disk_warnings
from dprep.preprocess.runner.task import Task, TaskContext

_BASE_MEMORY = 256 * MIB
_THREADS_PER_TASK = 2
ONE_PROCESS_BYTES = 256 * MIB
"""For indices up to this size, starting more processes takes longer than the work."""


def require_valid_index(store: TokenStore) -> None:
    for finding in store.check_index():
        raise DamagedError(finding, "Copy the shard again, or tokenize it again.")


class InterleaveTask(ArrayTask[list[int]], frozen=True):
    """Returns how many samples each dataset gives."""

    weights: list[float]
    samples: int
    quotas: list[int] | None
    available: tuple[tuple[str, int], ...] = ()
    """For Megatron's order, which may overdraw: each dataset's name and samples."""

    def layouts(self) -> Layouts:
        return order_layouts(self.samples, len(self.weights))

    def run(self, context: TaskContext) -> list[int]:
        writer = OrderWriter(self.create_arrays(context), len(self.weights))
        for block in context.threads.ahead(interleave(self.weights, self.samples, self.quotas)):
            writer.append(*block)
        for (name, available), wanted in zip(self.available, writer.drawn, strict=False):
            if wanted > available:
                raise ConfigError(
                    f"Megatron's blend would draw {wanted:,} samples from {name}, "
                    f"which has {available:,}, and Megatron would refuse it too",
                    "Give weights, or raise --mid-level-dataset-surplus.",
                )
        return [int(count) for count in writer.drawn]


class TextTask(Task[None], frozen=True):
    text: str

    @classmethod
    def of(cls, name: str, text: str) -> "TextTask":
        checksum = storage.checksum_of(text.encode())
        return cls(name=checksum, outputs=(name,), fingerprint=checksum, text=text)

    def run(self, context: TaskContext) -> None:
        context.create(self.outputs[0]).write(self.text.encode())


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
