"""What a manifest says about a built blend. docs/formats.md describes its arrays."""

from typing import Any, Literal

from msgspec import Struct

from dprep.formats.blend.config import Split
from dprep.formats.blend.ranges import Ranges

JOB = "blend build"
STREAM_ARRAYS = "document_index.npy", "sample_index.npy", "shuffle_index.npy"
BLEND_ARRAYS = "dataset_index.npy", "dataset_sample_index.npy"
WINDOW_ARRAYS = ("window_index.npy",)

Cut = Literal["concat", "packed", "windows"]
"""How a stream's documents are cut into samples."""


def tally_name(split: Split) -> str:
    return f"{split}-tally_index.npy"


def tally_stride(streams: int) -> int:
    """The samples from one row of tallies to the next."""
    return max(1 << 16, 64 * streams)


class SourceEntry(Struct, frozen=True, kw_only=True):
    name: str
    paths: list[str]
    relative_paths: list[str]
    """From the blend's folder, for when the whole tree has been moved."""
    fingerprint: str
    weight: float
    eod_id: int | None
    shard_documents: list[int]
    excluded: Ranges = []
    """The documents that training no longer gets."""
    retired: bool = False
    """Whether it is listed only for the samples that it gave to a blend that this continues."""


class Packing(Struct, frozen=True, kw_only=True):
    """Of one epoch."""

    padding_tokens: int
    split_documents: int
    dropped_documents: int
    lost_tokens: int
    most_documents: int
    """In one sample."""


class PhaseEntry(Struct, frozen=True):
    end: int
    """The samples from the start of the run to its end."""
    weights: dict[str, float]


class Ancestor(Struct, frozen=True):
    """A blend that was continued."""

    key: str
    after_step: int
    skip_steps: Ranges


class Stream(Struct, frozen=True, kw_only=True):
    """The shuffled samples of one source in one split, or of one shard in Megatron's order."""

    files: str
    """What the names of its arrays start with. Empty if nothing is drawn."""
    source: int
    shard: int | None = None
    """If set, `document_index` counts this shard's sequences, not the source's documents."""
    tokens: int = 0
    """In one epoch."""
    samples_per_epoch: int = 0
    drawn: int = 0
    epoch_ends: list[int] | None = None
    """Where each epoch ends, for a stream whose epochs may differ in length."""
    left_out: int = 0
    """The samples that `skip_steps` and `exclude` took from epochs that were already cut."""
    packing: Packing | None = None


class SplitIndex(Struct, frozen=True, kw_only=True):
    samples: int
    files: str
    """What the names of its arrays start with. Empty for a lone stream, taken in its own order."""
    streams: list[Stream]
    period: int | None = None
    """If set, the arrays hold this many samples, and the order repeats them."""


class BlendCatalog(Struct, frozen=True, kw_only=True):
    key: str
    config: dict[str, Any]
    """The canonical config, whose MD5 is `key`."""
    sequence_length: int
    dtype: str | None
    """Of the tokens, if all shards agree."""
    sources: list[SourceEntry]
    splits: dict[Split, SplitIndex]
    index_bytes: int
    megatron_flags: list[str] | None
    warnings: list[str]
    cut: Cut = "concat"
    masked: bool = False
    """Whether any shard has a loss mask."""
    phases: list[PhaseEntry] = []
    """Of a steered run, from its first step."""
    lineage: list[Ancestor] = []
    """The blend that this continues, then the one that that continued, and so on."""

    def samples_shared_with(self, key: str) -> int | None:
        """How many first training samples are those of that blend, if this descends from it."""
        steps = []
        for ancestor in self.lineage:
            steps.append(ancestor.after_step)
            if ancestor.key == key:
                return min(steps) * int(self.config["global_batch_size"])
        return None
