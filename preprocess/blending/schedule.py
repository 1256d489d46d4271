"""How many samples each stream must give through a split, and so how many epochs it needs."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from msgspec.structs import replace

from dprep.formats.blend.catalog import PhaseEntry, Stream
from dprep.formats.blend.config import Split
from dprep.formats.blend.ranges import Ranges, count
from dprep.formats.errors import ConfigError
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.continued import ContinuedBlend
from dprep.preprocess.blending.epochs import PackedEpochs
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.order_task import OrderTask, ShardQuotas
from dprep.preprocess.blending.stream_task import Addition, Epochs, StoredArray, StreamTask
from dprep.preprocess.indexing.arrays import order_names
from dprep.preprocess.indexing.interleave import apportion

MAX_EPOCHS = 100_000


@dataclass
class StreamPlan:
    """What a stream takes over from the continued blend, and how many epochs it needs in all."""

    entry: Stream
    new_epochs: Epochs | None
    inherited: list[StoredArray] = field(default_factory=list)
    left_out: Counts = field(default_factory=lambda: np.empty(0, np.int64))
    lost_to_exclude: bool = False
    inherited_ends: list[int] = field(default_factory=list)
    """Where each inherited epoch ends, without what is left out."""
    addition: Addition | None = None
    epochs: int = 0
    drawn: int = 0

    @property
    def per_epoch(self) -> int:
        return self.new_epochs.samples if self.new_epochs else 0

    def end_of(self, epochs: int) -> int:
        """The samples in that many epochs."""
        old = min(epochs, len(self.inherited_ends))
        return (self.inherited_ends[old - 1] if old else 0) + (epochs - old) * self.per_epoch

    def inherit(self, continued: ContinuedBlend | None, number: int, excluded: Ranges) -> None:
        """Start from the continued blend's stream of this number, if there is one."""
        if not continued or number >= len(continued.streams):
            return
        self.entry = old = continued.streams[number]
        self.inherited = continued.arrays(old)
        dropped = continued.samples_to_exclude(number, excluded)
        self.lost_to_exclude = bool(len(dropped))
        self.left_out = np.union1d(dropped, continued.skipped_samples(number))
        if self.inherited:
            ends = np.array(continued.epoch_ends(old, self.inherited[2].shape[0]), np.int64)
            self.inherited_ends = (ends - np.searchsorted(self.left_out, ends)).tolist()

    def grow(self, added: Epochs, drawn: int) -> None:
        """Mix a source's new documents into what is left of the epoch that it has reached."""
        epoch = bisect_left(self.inherited_ends, drawn)
        self.addition = Addition(added, drawn, end := self.inherited_ends[epoch])
        self.inherited_ends[epoch:] = [end + added.samples]

    def task(
        self, name: str, outputs: tuple[str, ...], description: str | None = None
    ) -> StreamTask:
        return StreamTask(
            name=name,
            outputs=outputs,
            inherited=self.inherited,
            left_out=self.left_out.tobytes(),
            new_epochs=self.new_epochs if self.per_epoch else None,
            addition=self.addition,
            epoch_range=(len(self.inherited_ends), self.epochs),
            description=description,
        ).with_size()

    def final_entry(self, files: str, *, regular: bool = False) -> Stream:
        """`regular` says that every epoch has `samples_per_epoch`."""
        entry = replace(
            self.entry,
            files=files,
            drawn=self.drawn,
            left_out=self.entry.left_out + len(self.left_out),
            epoch_ends=None if regular else [self.end_of(n + 1) for n in range(self.epochs)],
        )
        if self.addition and entry.packing and isinstance(self.addition.epoch, PackedEpochs):
            most = max(entry.packing.most_documents, self.addition.epoch.packing.most_documents)
            entry = replace(entry, packing=replace(entry.packing, most_documents=most))
        if not (new := self.new_epochs):
            return entry
        packing = new.packing if isinstance(new, PackedEpochs) else None
        if packing and entry.packing:
            most = max(packing.most_documents, entry.packing.most_documents)
            packing = replace(packing, most_documents=most)
        return replace(entry, tokens=new.tokens, samples_per_epoch=new.samples, packing=packing)


def training_stream(opened: OpenedSources, number: int, *, drawn_from: bool = True) -> StreamPlan:
    new_epochs = opened.epochs(number, "train") if drawn_from else None
    stream = StreamPlan(Stream(files="", source=number), new_epochs)
    stream.inherit(opened.continued, number, opened.excluded(number))
    if opened.continued and stream.inherited_ends and opened.earlier_documents(number):
        added = opened.epochs(number, "train", added=True)
        stream.grow(added, opened.continued.drawn_in_past[number])
    return stream


def future_phases(opened: OpenedSources) -> list[PhaseEntry]:
    return [
        PhaseEntry(phase.end, {name: float(weight) for name, weight in phase.weights.items()})
        for phase in opened.phases
    ]


def schedule_training(opened: OpenedSources, streams: list[StreamPlan]) -> OrderTask:
    continued, kept = opened.continued, []
    if continued:
        # Shards that have lost samples or gained company need a new order, to end epochs together.
        uneven = any(s.lost_to_exclude and s.entry.shard is not None for s in streams)
        uneven |= any(s.shard is not None for s in continued.streams) and any(
            map(opened.earlier_documents, range(len(opened.sources)))
        )
        kept = continued.reusable_order([] if uneven else future_phases(opened))
        for stream, drawn in zip(streams, continued.drawn_in(kept), strict=False):
            stream.drawn = int(drawn)
    quotas, start = [], count(kept)
    for phase in (phase for phase in opened.phases if phase.end > start):
        weights = [phase.weights.get(source.name, Fraction(0)) for source in opened.sources]
        quotas.append(apportion(phase.end - start, weights))
        start = phase.end
    task = schedule(opened, "train", streams, quotas)
    return replace(task, earlier=continued.order if continued else None, kept=kept)


def schedule(
    opened: OpenedSources, split: Split, streams: list[StreamPlan], quotas: list[list[int]]
) -> OrderTask:
    """Draws the quotas of each phase from the streams, after what they have given already."""
    owned: list[list[int]] = [[] for _ in opened.sources]
    for number, stream in enumerate(streams):
        owned[stream.entry.source].append(number)
    shard_quotas = []
    for source, numbers in enumerate(owned):
        own, wanted = [streams[number] for number in numbers], sum(q[source] for q in quotas)
        epochs = _epochs_needed(opened.sources[source].name, split, own, wanted)
        for stream in own:
            stream.epochs = epochs
        shard_quotas.append(ShardQuotas(numbers, _draw(own, wanted)))
    return OrderTask(
        name=split,
        outputs=order_names(split),
        streams=len(streams),
        quotas=quotas,
        shard_quotas=shard_quotas if any(s.entry.shard is not None for s in streams) else None,
        stored=sum(stream.drawn for stream in streams),
    ).with_size()


def _epochs_needed(name: str, split: Split, streams: Sequence[StreamPlan], wanted: int) -> int:
    epochs = max((len(stream.inherited_ends) for stream in streams), default=0)
    if (short := wanted + sum(s.drawn - s.end_of(epochs) for s in streams)) <= 0:
        return epochs
    if not (per_epoch := sum(stream.per_epoch for stream in streams)):
        raise ConfigError(
            f"the {split} split of source {name} is empty: it has too few tokens for a sample",
            "Change `split` or `exclude`, or leave the source out.",
        )
    if (epochs := epochs - (-short // per_epoch)) > MAX_EPOCHS:
        raise ConfigError(
            f"the {split} split would repeat source {name} {epochs:,} times, "
            f"and the limit is {MAX_EPOCHS:,}",
            "Lower its weight.",
        )
    return epochs


def _draw(streams: Sequence[StreamPlan], wanted: int) -> list[list[int]]:
    """What each of a source's streams gives in each epoch, until they have given `wanted`."""
    by_epoch, epoch = [], 0
    while wanted:
        epoch += 1
        left = [max(0, stream.end_of(epoch) - stream.drawn) for stream in streams]
        if sum(left) > wanted:
            left = apportion(wanted, list(map(Fraction, left)))
        for stream, given in zip(streams, left, strict=True):
            stream.drawn += given
        by_epoch.append(left)
        wanted -= sum(left)
    return by_epoch
