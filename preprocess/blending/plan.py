"""The tasks that build a blend in dprep's own order."""

import json
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend.catalog import STREAM_ARRAYS, Cut, SplitIndex, Stream
from dprep.formats.blend.config import KEY_VERSION, SPLITS, Split
from dprep.formats.errors import ConfigError
from dprep.formats.manifest import OutputFile
from dprep.preprocess.blending.epochs import PackedEpochs
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.schedule import (
    StreamPlan,
    schedule,
    schedule_training,
    training_stream,
)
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
    config, cached = opened.config, _cached_streams(opened)
    plan = BlendPlan(cut="packed" if config.long_documents else "concat")
    for split in SPLITS:
        if split == "train":
            streams = _training_streams(opened)
            order = schedule_training(opened, streams)
        else:
            streams = _evaluation_streams(opened, split, plan.warnings)
            if not any(quotas := [stream.per_epoch for stream in streams]):
                continue
            if config.eval_samples:
                quotas = apportion(config.eval_samples, _evaluation_weights(opened, quotas))
            order = schedule(opened, split, streams, [quotas])
        entries = []
        for stream in streams:
            entry, task = _entry_and_task(opened, split, stream)
            entries.append(entry)
            if task:
                plan.tasks.append(replace(task, cached=cached.get(task.outputs[0])))
        plan.splits[split] = SplitIndex(samples=order.stored, files=f"{split}-", streams=entries)
        plan.tasks.append(order)
    return plan


def _training_streams(opened: OpenedSources) -> list[StreamPlan]:
    for number in (number for number, weight in enumerate(opened.weights) if weight):
        require_samples(opened, number)
    return [training_stream(opened, n, drawn_from=bool(w)) for n, w in enumerate(opened.weights)]


def require_samples(opened: OpenedSources, number: int) -> None:
    if not (epochs := opened.epochs(number, "train")).samples:
        key = "holdout" if epochs.documents.hashes else "split"
        raise ConfigError(
            f"the train split of source {opened.sources[number].name} is empty: {_lack(epochs)}",
            f"Change `{key}`{', `exclude`' * bool(opened.excluded(number))} or `sequence_length`, "
            "or leave the source out.",
        )


def _evaluation_streams(
    opened: OpenedSources, split: Split, warnings: list[str]
) -> list[StreamPlan]:
    streams = []
    for number, source in enumerate(opened.sources):
        held_out = opened.weights[number] and opened.split_rules[number].has(split)
        has_own = source.data_for(split) is not source
        epochs = opened.epochs(number, split) if held_out or has_own else None
        if epochs and not epochs.samples:
            warnings.append(
                f"source {source.name} is left out of the {split} split: {_lack(epochs)}"
            )
            epochs = None
        streams.append(StreamPlan(Stream(files="", source=number), epochs))
    return streams


def _evaluation_weights(opened: OpenedSources, available: list[int]) -> list[Fraction]:
    """A source that is not trained on counts as much as the average one that is."""
    trained = [w for w, samples in zip(opened.weights, available, strict=True) if w and samples]
    average = sum(trained, Fraction(0)) / len(trained) if trained else Fraction(1)
    return [(w or average) * bool(n) for w, n in zip(opened.weights, available, strict=True)]


def _lack(epochs: Epochs) -> str:
    if isinstance(epochs, PackedEpochs):
        return f"it has no document of 1 to {epochs.sequence_length:,} tokens"
    return (
        f"its {epochs.entries:,} documents hold {epochs.tokens:,} tokens, "
        f"and a sample takes {epochs.sequence_length + 1:,}"
    )


def _entry_and_task(
    opened: OpenedSources, split: Split, stream: StreamPlan
) -> tuple[Stream, StreamTask | None]:
    """Files are named by all that decides their bytes, so that blends can share them."""
    grown = stream.epochs > len(stream.inherited_ends)
    regular = stream.entry.epoch_ends is None and not (len(stream.left_out) or stream.addition)
    regular &= not (stream.new_epochs and stream.new_epochs.documents.excluded)
    if not stream.epochs:
        return stream.final_entry("", regular=True), None
    if grown or len(stream.left_out) or stream.addition:
        if regular:  # then it is the stream that a longer run has, which the cache may hold
            stream.inherited, stream.inherited_ends = [], []
        parts = _identity(opened, split, stream)
        name = f"{split}-{storage.checksum_of(json.dumps(parts).encode(), stream.left_out)}"
    else:
        name = stream.entry.files.removesuffix("-")
    task = stream.task(name, tuple(f"{name}-{array}" for array in STREAM_ARRAYS))
    return stream.final_entry(f"{name}-", regular=regular), task


def _identity(opened: OpenedSources, split: Split, stream: StreamPlan) -> list[object]:
    number = stream.entry.source
    parts: list[object] = [KEY_VERSION, opened.sources[number].data_for(split).fingerprint]
    if addition := stream.addition:
        parts += [addition.start, addition.end, addition.epoch.seed, opened.excluded(number)]
    if new := stream.new_epochs:
        documents = new.documents
        span = documents.first, documents.end - documents.first
        parts += [span, new.sequence_length, new.seed, stream.epochs, *documents.excluded]
        if isinstance(new, PackedEpochs):
            parts += filter(None, (new.long_documents, new.per_sample))
        parts += [documents.hashes, opened.split_rules[number].hashed] if documents.hashes else []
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
