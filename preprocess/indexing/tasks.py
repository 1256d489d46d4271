"""Megatron's blend index, and what the tasks of every order share."""

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.indexing.interleave import interleave
from dprep.preprocess.indexing.order_writer import OrderWriter
from dprep.preprocess.runner.task import Task, TaskContext


def require_sound_index(store: TokenStore) -> None:
    for finding in store.check_index():
        raise DamagedError(finding, "Copy the shard again, or tokenize it again.")


class InterleaveTask(Task[list[int]], frozen=True):
    """Returns how many samples each dataset gives."""

    weights: list[float]
    samples: int
    quotas: list[int] | None
    available: tuple[tuple[str, int], ...] = ()
    """For Megatron's order, which may overdraw: each dataset's name and samples."""
    description: str | None = None

    def run(self, context: TaskContext) -> list[int]:
        names = self.outputs[:-1] if self.description else self.outputs
        writer = OrderWriter(context, names, self.samples, len(self.weights))
        for block in context.threads.ahead(interleave(self.weights, self.samples, self.quotas)):
            writer.append(*block)
        drawn = writer.drawn
        for (name, available), wanted in zip(self.available, drawn, strict=False):
            if wanted > available:
                raise ConfigError(
                    f"Megatron's blend would draw {wanted:,} samples from {name}, "
                    f"which has {available:,}, and Megatron would refuse it too",
                    "Give weights, or raise --mid-level-dataset-surplus.",
                )
        if self.description:
            context.create(self.outputs[-1]).write(self.description.encode())
        return [int(count) for count in drawn]


class TextTask(Task[None], frozen=True):
    text: str

    @classmethod
    def of(cls, name: str, text: str) -> "TextTask":
        checksum = storage.checksum_of(text.encode())
        return cls(name=checksum, outputs=(name,), fingerprint=checksum, text=text)

    def run(self, context: TaskContext) -> None:
        context.create(self.outputs[0]).write(self.text.encode())


class DatasetSlice(Struct, frozen=True):
    """Documents `first` up to `last` of a shard."""

    prefix: str
    shard: int
    first: int
    last: int
    tokens: int


def index_type(highest: int) -> str:
    return "<i4" if highest < 2**31 else "<i8"
