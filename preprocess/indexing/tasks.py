"""The tasks that `blend build` and `prepare-cache` both run."""

from dprep.formats import storage
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts
from dprep.preprocess.indexing.interleave import interleave
from dprep.preprocess.indexing.order_writer import OrderWriter, order_layouts
from dprep.preprocess.runner.task import Task, TaskContext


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
