"""A steered order, written under the hashes of the training data that Megatron would build.

A Megatron dataset is one shard, so each shard is a stream, and a source's shards use up each
epoch together.
"""

from bisect import bisect_left
from fractions import Fraction

from msgspec.structs import replace

from dprep.formats.blend.catalog import SplitIndex, Stream
from dprep.formats.blend.megatron_cache import STEERED_MARK
from dprep.formats.blend.ranges import Ranges, merged
from dprep.formats.errors import ConfigError
from dprep.formats.tokens.megatron import MegatronStore
from dprep.preprocess.blending.documents import DocumentSlice, StreamDocuments
from dprep.preprocess.blending.epochs import ConcatEpochs
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.plan import BlendPlan
from dprep.preprocess.blending.schedule import StreamPlan, schedule_training
from dprep.preprocess.indexing.tasks import TextTask
from dprep.preprocess.megatron.cache_plan import PlannedSplit

ShardWeights = dict[tuple[int, int], Fraction]
"""By source and shard."""

_LEAST_WEIGHT = Fraction(1, 10**9)  # Megatron refuses 0
_DEFER_MMAP_SINCE = 16


def with_earlier_shards(opened: OpenedSources, shards: ShardWeights) -> ShardWeights:
    """Those of the continued blend keep their numbers, whether or not they are still drawn."""
    earlier = opened.continued.streams if opened.continued else []
    listed = {(stream.source, stream.shard or 0): _LEAST_WEIGHT for stream in earlier} | shards
    prefixes: set[str] = set()
    for number, shard in listed:
        if not (source := opened.sources[number]).shards:
            raise ConfigError(
                f"Megatron opens every shard of the run, and those of source {source.name} "
                "are no longer where they were",
                "Restore them, or list the source with its new path and no share.",
            )
        if (prefix := source.shards[shard].prefix) in prefixes:
            raise ConfigError(f"{prefix} is listed twice, and Megatron would give both one order")
        prefixes.add(prefix)
    return listed


def steering_flags(version: int) -> list[str]:
    defer = ["--dataloader-defer-npy-index-mmap"] if version >= _DEFER_MMAP_SINCE else []
    return ["--dataloader-type", "single", *defer]


def add_steered_training(
    plan: BlendPlan,
    opened: OpenedSources,
    shards: ShardWeights,
    train: PlannedSplit,
    version: int,
) -> None:
    streams: list[StreamPlan] = []
    for (source, shard), dataset in zip(shards, train.datasets, strict=True):
        excluded = _excluded_sequences(opened, source, shard)
        part = DocumentSlice(dataset.prefix, shard, dataset.first, dataset.last, dataset.tokens)
        documents = StreamDocuments([part], dataset.first, excluded, by_sequence=True)
        seed = opened.seed(source, "train", shard)
        new_epochs = ConcatEpochs(documents, *documents.totals(), dataset.sequence_length, seed)
        stream = StreamPlan(Stream(files="", source=source, shard=shard), new_epochs)
        stream.inherit(opened.continued, len(streams), excluded)
        if not (new_epochs.samples or excluded):
            plan.warnings.append(f"{dataset.prefix} has too few tokens to give a training sample")
        streams.append(stream)
    _align_added_shards(opened, streams)
    order = schedule_training(opened, streams)
    entries = []
    for stream, dataset in zip(streams, train.datasets, strict=True):
        plan.tasks.append(stream.task(dataset.name, dataset.outputs, dataset.description))
        entries.append(stream.final_entry(dataset.files))
    blend = train.blend_with_tallies()
    order_task = replace(order, name=blend.name, outputs=blend.outputs, stored=train.samples)
    plan.tasks.append(replace(order_task, size=blend.size, description=blend.description))
    plan.splits["train"] = SplitIndex(samples=order.stored, files=train.files, streams=entries)
    folder, key = train.files.rpartition("/")[0], opened.request.key
    plan.tasks.append(TextTask.of(f"{folder}/{STEERED_MARK}", f"version 1\nblend {key}\n"))
    plan.warnings.append(_warning(version))


def _align_added_shards(opened: OpenedSources, streams: list[StreamPlan]) -> None:
    """A shard that a source has gained joins the epoch that the others have reached."""
    reached: dict[int, int] = {}
    drawn = opened.continued.drawn_in_past if opened.continued else []
    for stream, given in zip(streams, drawn, strict=False):
        epoch = bisect_left(stream.inherited_ends, given)
        reached[stream.entry.source] = max(epoch, reached.get(stream.entry.source, 0))
    for stream in streams[len(drawn) :]:
        stream.inherited_ends = [0] * reached.get(stream.entry.source, 0)


def _warning(version: int) -> str:
    warning = (
        "train with exactly the printed flags, and no --phase-transition-iterations. With others, "
        "even for one more step, Megatron misses this cache and silently trains on its own order"
    )
    if version < _DEFER_MMAP_SINCE:
        return warning
    return f"{warning}, unless --dataloader-defer-npy-index-mmap is kept, which makes it fail"


def _excluded_sequences(opened: OpenedSources, source: int, shard: int) -> Ranges:
    if not (excluded := opened.excluded(source)):
        return []
    stores = opened.stores[source]
    store, first = stores[shard], sum(before.documents for before in stores[:shard])
    assert isinstance(store, MegatronStore)
    own = merged((max(0, a - first), min(store.documents, b - first)) for a, b in excluded)
    return merged((store.sequences_before(a), store.sequences_before(b)) for a, b in own)
