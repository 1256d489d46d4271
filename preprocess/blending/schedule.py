"""How many samples each stream must give through a split, and so how many epochs it needs."""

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
from dprep.preprocess.blending.history import History
from dprep.preprocess.blending.inventory import OpenedSources
from dprep.preprocess.blending.packing import PackedEpochs
from dprep.preprocess.blending.schedule_task import ScheduleTask, ShardQuotas
from dprep.preprocess.blending.stream_task import Epochs, StoredArray, StreamTask
from dprep.preprocess.indexing.order_writer import order_names
from dprep.preprocess.indexing.shares import apportion

MAX_EPOCHS = 100_000


@dataclass
class StreamPlan:
    """A stream that is being planned."""

    stream: Stream
    fresh: Epochs | None
    base: list[StoredArray] = field(default_factory=list)
    left_out: Counts = field(default_factory=lambda: np.empty(0, np.int64))
    tainted: bool = False
    ends: list[int] = field(default_factory=list)
    """Where each of the base's epochs ends, without what is left out."""
    epochs: int = 0
    drawn: int = 0

    @property
    def per_epoch(self) -> int:
        return self.fresh.samples if self.fresh else 0

    def end_of(self, epochs: int) -> int:
        """The samples in that many epochs."""
        old = min(epochs, len(self.ends))
        return (self.ends[old - 1] if old else 0) + (epochs - old) * self.per_epoch

    def inherit(self, history: History | None, number: int, excluded: Ranges) -> None:
        """Start from the continued blend's stream of this number, if there is one."""
        if not history or number >= len(history.streams):
            return
        self.stream = old = history.streams[number]
        self.base = [StoredArray.of(history.blend.output, file) for file in history.files(old)]
        tainted = history.tainted_samples(number, self.base, excluded)
        self.tainted = bool(len(tainted))
        self.left_out = np.union1d(tainted, history.skipped_samples(number))
        if self.base:
            ends = np.array(history.epoch_ends(old, self.base[2].shape[0]), np.int64)
            self.ends = (ends - np.searchsorted(self.left_out, ends)).tolist()

    def task(
        self, name: str, outputs: tuple[str, ...], description: str | None = None
    ) -> StreamTask:
        return StreamTask(
            name=name,
            outputs=outputs,
            base=self.base,
            left_out=self.left_out.tobytes(),
            fresh=self.fresh if self.per_epoch else None,
            epochs=(len(self.ends), self.epochs),
            description=description,
        ).with_size()

    def planned(self, files: str, *, regular: bool = False) -> Stream:
        """`regular` says that every epoch has `samples_per_epoch`."""
        stream = replace(
            self.stream,
            files=files,
            drawn=self.drawn,
            left_out=self.stream.left_out + len(self.left_out),
            epoch_ends=None if regular else [self.end_of(n + 1) for n in range(self.epochs)],
        )
        if not (fresh := self.fresh):
            return stream
        packing = fresh.packing if isinstance(fresh, PackedEpochs) else None
        if packing and stream.packing:
            most = max(packing.most_documents, stream.packing.most_documents)
            packing = replace(packing, most_documents=most)
        return replace(
            stream, tokens=fresh.tokens, samples_per_epoch=fresh.samples, packing=packing
        )


def future_phases(inventory: OpenedSources) -> list[PhaseEntry]:
    return [
        PhaseEntry(phase.end, {name: float(weight) for name, weight in phase.weights.items()})
        for phase in inventory.phases
    ]


def schedule_training(inventory: OpenedSources, supplies: list[StreamPlan]) -> ScheduleTask:
    history, kept = inventory.history, []
    if history:
        # Shards that have lost samples must be dealt anew, to end their epochs together.
        uneven = any(supply.tainted and supply.stream.shard is not None for supply in supplies)
        kept = history.agreeing([] if uneven else future_phases(inventory))
        for supply, drawn in zip(supplies, history.drawn_in(kept), strict=False):
            supply.drawn = int(drawn)
    quotas, start = [], count(kept)
    for phase in (phase for phase in inventory.phases if phase.end > start):
        weights = [phase.weights.get(source.name, Fraction(0)) for source in inventory.sources]
        quotas.append(apportion(phase.end - start, weights))
        start = phase.end
    task = schedule(inventory, "train", supplies, quotas)
    return replace(task, earlier=history.order if history else None, kept=kept)


def schedule(
    inventory: OpenedSources, split: Split, supplies: list[StreamPlan], quotas: list[list[int]]
) -> ScheduleTask:
    """Draws the quotas of each phase from the supplies, after what they have given already."""
    owned: list[list[int]] = [[] for _ in inventory.sources]
    for number, supply in enumerate(supplies):
        owned[supply.stream.source].append(number)
    deals = []
    for source, streams in enumerate(owned):
        own, wanted = [supplies[number] for number in streams], sum(q[source] for q in quotas)
        epochs = _epochs_needed(inventory.sources[source].name, split, own, wanted)
        for supply in own:
            supply.epochs = epochs
        deals.append(ShardQuotas(streams, _draw(own, wanted)))
    return ScheduleTask(
        name=split,
        outputs=order_names(split),
        streams=len(supplies),
        quotas=quotas,
        deals=deals if any(supply.stream.shard is not None for supply in supplies) else None,
        stored=sum(supply.drawn for supply in supplies),
    ).with_size()


def _epochs_needed(name: str, split: Split, supplies: Sequence[StreamPlan], wanted: int) -> int:
    epochs = max((len(supply.ends) for supply in supplies), default=0)
    if (short := wanted + sum(s.drawn - s.end_of(epochs) for s in supplies)) <= 0:
        return epochs
    if not (per_epoch := sum(supply.per_epoch for supply in supplies)):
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


def _draw(supplies: Sequence[StreamPlan], wanted: int) -> list[list[int]]:
    """What each of a source's streams gives in each epoch, until they have given `wanted`."""
    rounds, epoch = [], 0
    while wanted:
        epoch += 1
        left = [max(0, supply.end_of(epoch) - supply.drawn) for supply in supplies]
        if sum(left) > wanted:
            left = apportion(wanted, list(map(Fraction, left)))
        for supply, given in zip(supplies, left, strict=True):
            supply.drawn += given
        rounds.append(left)
        wanted -= sum(left)
    return rounds
