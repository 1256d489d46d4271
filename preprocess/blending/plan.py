"""The tasks that build a blend in dprep's own order."""

import json
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend.catalog import STREAM_ARRAYS, Cut, SplitIndex, Stream
from dprep.formats.blend.config import KEY_VERSION, Split
from dprep.formats.errors import ConfigError
from dprep.formats.manifest import OutputFile
from dprep.preprocess.blending.documents import Documents
from dprep.preprocess.blending.epochs import ConcatEpochs
from dprep.preprocess.blending.inventory import OpenedSources
from dprep.preprocess.blending.packing import PackedEpochs
from dprep.preprocess.blending.schedule import StreamPlan, schedule, schedule_training
from dprep.preprocess.blending.stream_task import Epochs, StreamTask
from dprep.preprocess.indexing.shares import apportion
from dprep.preprocess.runner.task import Task

_Donors = dict[str, tuple[str, list[OutputFile]]]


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


def plan_own_order(inventory: OpenedSources) -> BlendPlan:
    config, donors = inventory.request.config, _donors(inventory)
    plan = BlendPlan(cut="packed" if config.long_documents else "concat")
    for split, low, high in inventory.splits():
        supplies = [
            StreamPlan(
                Stream(files="", source=number),
                _epochs(inventory, number, split, low, high) if weight else None,
            )
            for number, weight in enumerate(inventory.weights)
        ]
        if split == "train":
            for number, supply in enumerate(supplies):
                supply.inherit(inventory.history, number, inventory.excluded(number))
            order = schedule_training(inventory, supplies)
        elif config.eval_samples:
            quotas = apportion(config.eval_samples, inventory.weights)
            order = schedule(inventory, split, supplies, [quotas])
        else:
            order = schedule(inventory, split, supplies, [[s.per_epoch for s in supplies]])
        streams = []
        for supply in supplies:
            stream, task = _stream(inventory, split, supply)
            streams.append(stream)
            if task:
                plan.tasks.append(replace(task, donor=donors.get(task.outputs[0])))
        plan.splits[split] = SplitIndex(samples=order.stored, files=f"{split}-", streams=streams)
        plan.tasks.append(order)
    return plan


def _epochs(
    inventory: OpenedSources, number: int, split: Split, low: Fraction, high: Fraction
) -> Epochs:
    config, name = inventory.request.config, inventory.sources[number].name
    first = round(low * sum(store.documents for store in inventory.stores[number]))
    excluded = inventory.excluded(number) if split == "train" else []
    documents = Documents(inventory.slices(number, low, high), first, excluded)
    length, seed = config.sequence_length, inventory.seed(number, split)
    epochs: Epochs
    if config.long_documents:
        epochs = PackedEpochs.plan(name, documents, length, config.long_documents, seed)
        reason = f"it has no document of 1 to {length:,} tokens"
    else:
        epochs = ConcatEpochs(documents, *documents.totals(), length, seed)
        reason = (
            f"its {epochs.entries:,} documents hold {epochs.tokens:,} tokens, "
            f"and a sample takes {length + 1:,}"
        )
    if not epochs.samples:
        raise ConfigError(
            f"the {split} split of source {name} is empty: {reason}",
            f"Change `split`{', `exclude`' * bool(excluded)} or `sequence_length`, "
            "or leave the source out.",
        )
    return epochs


def _stream(
    inventory: OpenedSources, split: Split, supply: StreamPlan
) -> tuple[Stream, StreamTask | None]:
    """The stream and its task, named by all that decides its bytes."""
    fresh, grown = supply.fresh, supply.epochs > len(supply.ends)
    regular = supply.stream.epoch_ends is None and not len(supply.left_out)
    regular &= not (fresh and fresh.documents.excluded)
    if not supply.epochs:
        return supply.planned("", regular=True), None
    if grown or len(supply.left_out):
        if regular:  # then it is the stream that a longer run has, which the cache may hold
            supply.base, supply.ends = [], []
        parts = _identity(inventory, supply)
        name = f"{split}-{storage.checksum_of(json.dumps(parts).encode(), supply.left_out)}"
    else:
        name = supply.stream.files.removesuffix("-")
    task = supply.task(name, tuple(f"{name}-{array}" for array in STREAM_ARRAYS))
    return supply.planned(f"{name}-", regular=regular), task


def _identity(inventory: OpenedSources, supply: StreamPlan) -> list[object]:
    parts: list[object] = [KEY_VERSION, inventory.sources[supply.stream.source].fingerprint]
    if fresh := supply.fresh:
        documents = fresh.documents
        span = documents.first, documents.end - documents.first
        parts += [span, fresh.sequence_length, fresh.seed, supply.epochs, *documents.excluded]
        parts += [fresh.long_documents] if isinstance(fresh, PackedEpochs) else []
    return parts + [array.checksum for array in supply.base] + supply.ends


def _donors(inventory: OpenedSources) -> _Donors:
    """Other blends' streams, by the name of their first array."""
    donors, request = {}, inventory.request
    for blend in inventory.cached:
        files = {file.name: file for file in blend.files}
        for split in blend.catalog.splits.values() if blend.output.folder != request.folder else ():
            for stream in split.streams:
                if all(own := [files.get(stream.files + name) for name in STREAM_ARRAYS]):
                    donors[stream.files + STREAM_ARRAYS[0]] = (
                        blend.output.folder,
                        list(filter(None, own)),
                    )
    return donors
