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
from dprep.preprocess.blending.documents import StreamDocuments
from dprep.preprocess.blending.epochs import ConcatEpochs, PackedEpochs
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.schedule import StreamPlan, schedule, schedule_training
from dprep.preprocess.blending.stream_task import Epochs, StreamTask
from dprep.preprocess.indexing.interleave import apportion
from dprep.preprocess.runner.task import Task


@dataclass
class BlendPlan:
    splits: dict[Split, SplitIndex] = field(default_factory=dict)
    tasks: list[Task[Any]] = field(default_factory=list)
    megatron_flags: list[str] | None = None
    order_tasks: dict[Split, Task[list[int]]] = field(default_factory=dict)
    """For the splits where only building the order tells how many samples each stream gives."""
    eod_id: int | None = None
    """If the trainer's tokenizer decides it."""
    cut: Cut = "concat"
    warnings: list[str] = field(default_factory=list)


def plan_own_order(opened: OpenedSources) -> BlendPlan:
    config, cached = opened.request.config, _cached_streams(opened)
    plan = BlendPlan(cut="packed" if config.long_documents else "concat")
    for split, low, high in opened.splits():
        streams = [
            StreamPlan(
                Stream(files="", source=number),
                _epochs(opened, number, split, low, high) if weight else None,
            )
            for number, weight in enumerate(opened.weights)
        ]
        if split == "train":
            for number, stream in enumerate(streams):
                stream.inherit(opened.continued, number, opened.excluded(number))
            order = schedule_training(opened, streams)
        elif config.eval_samples:
            quotas = apportion(config.eval_samples, opened.weights)
            order = schedule(opened, split, streams, [quotas])
        else:
            order = schedule(opened, split, streams, [[s.per_epoch for s in streams]])
        entries = []
        for stream in streams:
            entry, task = _entry_and_task(opened, split, stream)
            entries.append(entry)
            if task:
                plan.tasks.append(replace(task, cached=cached.get(task.outputs[0])))
        plan.splits[split] = SplitIndex(samples=order.stored, files=f"{split}-", streams=entries)
        plan.tasks.append(order)
    return plan


def _epochs(
    opened: OpenedSources, number: int, split: Split, low: Fraction, high: Fraction
) -> Epochs:
    config, name = opened.request.config, opened.sources[number].name
    first = round(low * sum(store.documents for store in opened.stores[number]))
    excluded = opened.excluded(number) if split == "train" else []
    documents = StreamDocuments(opened.slices(number, low, high), first, excluded)
    length, seed = config.sequence_length, opened.seed(number, split)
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


def _entry_and_task(
    opened: OpenedSources, split: Split, stream: StreamPlan
) -> tuple[Stream, StreamTask | None]:
    """Files are named by all that decides their bytes, so that blends can share them."""
    grown = stream.epochs > len(stream.inherited_ends)
    regular = stream.entry.epoch_ends is None and not len(stream.left_out)
    regular &= not (stream.new_epochs and stream.new_epochs.documents.excluded)
    if not stream.epochs:
        return stream.final_entry("", regular=True), None
    if grown or len(stream.left_out):
        if regular:  # then it is the stream that a longer run has, which the cache may hold
            stream.inherited, stream.inherited_ends = [], []
        parts = _identity(opened, stream)
        name = f"{split}-{storage.checksum_of(json.dumps(parts).encode(), stream.left_out)}"
    else:
        name = stream.entry.files.removesuffix("-")
    task = stream.task(name, tuple(f"{name}-{array}" for array in STREAM_ARRAYS))
    return stream.final_entry(f"{name}-", regular=regular), task


def _identity(opened: OpenedSources, stream: StreamPlan) -> list[object]:
    parts: list[object] = [KEY_VERSION, opened.sources[stream.entry.source].fingerprint]
    if new := stream.new_epochs:
        documents = new.documents
        span = documents.first, documents.end - documents.first
        parts += [span, new.sequence_length, new.seed, stream.epochs, *documents.excluded]
        parts += [new.long_documents] if isinstance(new, PackedEpochs) else []
    return parts + [array.checksum for array in stream.inherited] + stream.inherited_ends


def _cached_streams(opened: OpenedSources) -> dict[str, tuple[str, list[OutputFile]]]:
    """The folder and files of other blends' streams, by the name of their first array."""
    found = {}
    for blend in (b for b in opened.cached if b.output.folder != opened.request.folder):
        files = {file.name: file for file in blend.files}
        for stream in (s for split in blend.catalog.splits.values() for s in split.streams):
            names = [stream.files + name for name in STREAM_ARRAYS]
            if all(name in files for name in names):
                found[names[0]] = blend.output.folder, [files[name] for name in names]
    return found
