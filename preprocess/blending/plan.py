"""What a config asks of its sources, and the tasks that build it in dprep's own order."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend.built import BlendRequest, cached_blends
from dprep.formats.blend.catalog import STREAM_ARRAYS, Cut, SplitIndex, Stream
from dprep.formats.blend.config import KEY_VERSION, SPLITS, Split
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.manifest import OutputFile
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.blending.order_writer import array_bytes, order_arrays, order_names
from dprep.preprocess.blending.shares import apportion
from dprep.preprocess.blending.tasks import EpochsTask, InterleaveTask, Slice
from dprep.preprocess.runner.job import Task

MAX_EPOCHS = 100_000


@dataclass
class BlendPlan:
    splits: dict[Split, SplitIndex] = field(default_factory=dict)
    tasks: list[Task[Any]] = field(default_factory=list)
    megatron_flags: list[str] | None = None
    blends: dict[Split, Task[list[int]]] = field(default_factory=dict)
    """The tasks that alone know exactly how many samples each stream gives."""
    eod_id: int | None = None
    """If the trainer's tokenizer decides it."""
    cut: Cut = "concat"
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Inventory:
    """A request's sources, opened."""

    request: BlendRequest
    stores: list[list[TokenStore]]

    @classmethod
    def of(cls, request: BlendRequest) -> "Inventory":
        stores = []
        for source in request.sources:
            try:
                stores.append([shard.open() for shard in source.shards])
            except DamagedError as error:
                raise DamagedError(f"source {source.name}: {error.message}", error.cure) from error
            if stores[-1][0].dtype.kind == "f" or not any(store.tokens for store in stores[-1]):
                raise ConfigError(f"source {source.name} is empty: it holds no token ids")
        return cls(request, stores)

    @cached_property
    def weights(self) -> list[Fraction]:
        sizes = [sum(store.tokens for store in stores) for stores in self.stores]
        total = sum(sizes)
        return [
            Fraction(size, total) if source.weight is None else source.weight
            for source, size in zip(self.request.config.sources, sizes, strict=True)
        ]

    def splits(self) -> Iterator[tuple[Split, Fraction, Fraction]]:
        """Each split that has a share, with where that starts and ends."""
        edges = [Fraction(0), *accumulate(self.request.config.split)]
        for split, low, high in zip(SPLITS, edges, edges[1:], strict=False):
            if high > low:
                yield split, low, high

    def slices(self, number: int, low: Fraction, high: Fraction) -> list[Slice]:
        """The part of a source's documents from share `low` to share `high`."""
        stores, shards = self.stores[number], self.request.sources[number].shards
        documents = sum(store.documents for store in stores)
        first, last = round(low * documents), round(high * documents)
        slices, before = [], 0
        for shard, store in enumerate(stores):
            start, end = max(0, first - before), min(store.documents, last - before)
            if start < end:
                tokens = store.tokens_before(end) - store.tokens_before(start)
                slices.append(Slice(shards[shard].prefix, shard, start, end, tokens))
            before += store.documents
        return slices


def plan_own_order(inventory: Inventory) -> BlendPlan:
    config, plan = inventory.request.config, BlendPlan()
    used = [number for number, weight in enumerate(inventory.weights) if weight]
    donors = _donors(inventory.request)
    for split, low, high in inventory.splits():
        passes = {number: _one_epoch(inventory, number, split, low, high) for number in used}
        quotas = [0] * len(config.sources)
        if size := config.samples if split == "train" else config.eval_samples:
            quotas = apportion(size, inventory.weights)
        streams = []
        for number in range(len(config.sources)):
            if (task := passes.get(number)) is None:
                streams.append(Stream(files="", source=number))
                continue
            quotas[number] = quotas[number] if size else task.samples_per_epoch
            stream, task = _repeated(inventory, number, split, task, quotas[number])
            streams.append(stream)
            if quotas[number]:
                plan.tasks.append(replace(task, donor=donors.get(task.outputs[0])))
        samples = sum(quotas)
        plan.splits[split] = SplitIndex(samples=samples, files=f"{split}-", streams=streams)
        plan.tasks.append(
            InterleaveTask(
                name=split,
                outputs=order_names(split),
                size=array_bytes(order_arrays(samples, len(quotas))),
                weights=[quota / samples for quota in quotas],
                samples=samples,
                quotas=quotas,
            )
        )
    return plan


def _one_epoch(
    inventory: Inventory, number: int, split: Split, low: Fraction, high: Fraction
) -> EpochsTask:
    config, source = inventory.request.config, inventory.request.sources[number]
    documents = sum(store.documents for store in inventory.stores[number])
    first, last = round(low * documents), round(high * documents)
    slices = inventory.slices(number, low, high)
    tokens = sum(part.tokens for part in slices)
    if tokens <= config.sequence_length:
        raise ConfigError(
            f"the {split} split of source {source.name} is empty: its {last - first:,} documents "
            f"hold {tokens:,} tokens, and a sample takes {config.sequence_length + 1:,}",
            "Change `split`, shorten `sequence_length`, or leave the source out.",
        )
    digest = hashlib.sha256(json.dumps([config.seed, source.name, split]).encode()).digest()
    return EpochsTask(
        name="",
        outputs=(),
        slices=slices,
        first_document=first,
        tokens=tokens,
        sequence_length=config.sequence_length,
        epochs=1,
        seed=[int.from_bytes(digest[at : at + 4], "little") for at in range(0, len(digest), 4)],
    )


def _repeated(
    inventory: Inventory, number: int, split: Split, task: EpochsTask, drawn: int
) -> tuple[Stream, EpochsTask]:
    """The task for as many epochs as `drawn` needs, named by all that decides its bytes."""
    source = inventory.request.sources[number]
    if (epochs := -(-drawn // task.samples_per_epoch)) > MAX_EPOCHS:
        raise ConfigError(
            f"the {split} split would repeat source {source.name} {epochs:,} times, "
            f"and the limit is {MAX_EPOCHS:,}",
            "Lower its weight.",
        )
    documents = task.first_document, task.documents
    parts = KEY_VERSION, source.fingerprint, documents, task.sequence_length, task.seed, epochs
    key = storage.checksum_of(json.dumps(parts).encode())
    name = f"{split}-{key}"
    task = replace(
        task, name=name, outputs=tuple(f"{name}-{a}" for a in STREAM_ARRAYS), epochs=epochs
    )
    stream = Stream(
        files=f"{name}-" if drawn else "",
        source=number,
        tokens=task.tokens,
        samples_per_epoch=task.samples_per_epoch,
        drawn=drawn,
    )
    return stream, replace(task, size=array_bytes(task.arrays()))


def _donors(request: BlendRequest) -> dict[str, tuple[str, list[OutputFile]]]:
    """Other blends' streams, by the name of their first array."""
    donors = {}
    for blend in cached_blends(request.config.cache_dir):
        files = {file.name: file for file in blend.files}
        for split in blend.catalog.splits.values() if blend.output.folder != request.folder else ():
            for stream in split.streams:
                if all(own := [files.get(stream.files + name) for name in STREAM_ARRAYS]):
                    donors[stream.files + STREAM_ARRAYS[0]] = (
                        blend.output.folder,
                        list(filter(None, own)),
                    )
    return donors
