"""A training run on tokens: its samples, and how they fall into steps and ranks."""

import os
from dataclasses import dataclass
from functools import cached_property

from dprep.formats import storage
from dprep.formats.blend import megatron_cache
from dprep.formats.blend.built import StoredBlend, find_blend
from dprep.formats.blend.megatron_run import read_megatron_cache
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.steps import Steps
from dprep.formats.errors import InputError, UsageError
from dprep.preprocess.inspecting.files import is_blend


@dataclass(frozen=True)
class TrainingRun:
    kind: str
    blend: StoredBlend
    sources: list[BlendSource]
    place: str

    @classmethod
    def at(cls, place: str) -> "TrainingRun":
        """From a blend's config or folder, or a Megatron cache."""
        if is_blend(place):
            blend, sources = find_blend(place)
            return cls("blend", blend, sources or blend.current_sources(), place)
        if megatron_cache.cached_datasets(place):
            return cls("megatron-cache", *read_megatron_cache(place), place)
        raise InputError(
            f"{place} has no steps to show" if storage.stat(place) else f"{place} does not exist",
            "Give the config or folder of a blend or a speech plan, or Megatron's cache folder.",
        )

    def locate(self, name: str) -> str:
        """Resolve a path from the config, which is usually two levels above a built folder."""
        config = os.path.dirname(self.place) if storage.is_folder(self.place) else self.place
        path = os.path.join(os.path.dirname(config), os.path.expanduser(name))
        return path if storage.stat(path) else name

    @cached_property
    def index(self) -> SampleIndex:
        # A step reads a few scattered bytes, and each fault in a mapping would read many more.
        return SampleIndex(self.blend, self.sources, "train", use_mmap=False)

    @property
    def samples(self) -> int:
        """Megatron stores a few more than are trained on."""
        return min(len(self.index), self.blend.catalog.samples)

    def steps(self, size: int | None = None) -> Steps | None:
        """The blend's own, unless a global batch size is given."""
        return Steps.of(size) if size else self.blend.catalog.steps

    @property
    def warnings(self) -> list[str]:
        """A blend's own warnings were shown when it was built."""
        return [] if self.kind == "blend" else self.blend.catalog.warnings


@dataclass(frozen=True)
class Batching:
    """Contiguous micro-batches, dealt to the ranks in turn, as by Megatron and `RankSampler`."""

    run: TrainingRun
    steps: Steps
    rank: int | None
    world_size: int | None
    micro_batch_size: int

    @classmethod
    def at(
        cls, place: str, size: int | None, rank: int | None, ranks: int | None, micro: int | None
    ) -> "Batching":
        run = TrainingRun.at(place)
        flags = {"--global-batch-size": size, "--world-size": ranks, "--micro-batch-size": micro}
        for flag, value in flags.items():
            if value is not None and value < 1:
                raise UsageError(f"{flag} {value}: expected 1 or more")
        if not (steps := run.steps(size)):
            raise UsageError(
                f"{run.blend.output.folder} does not record how many samples make a step",
                "Pass the --global-batch-size that you train with.",
            )
        if (rank, ranks, micro) == (None, None, None):
            return cls(run, steps, None, None, 1)
        if ranks is None or micro is None:
            raise UsageError(
                "a sample's rank depends on both --world-size and --micro-batch-size",
                "Pass both. The world size is the number of data-parallel ranks.",
            )
        if rank is not None and not 0 <= rank < ranks:
            raise UsageError(f"--rank {rank}: expected 0 to {ranks - 1}, below --world-size")
        for size in (size for _, size in steps.sizes if size % (ranks * micro)):
            raise UsageError(
                f"a step of {size:,} samples does not divide into micro-batches of {micro:,} "
                f"on {ranks:,} ranks",
                "Count only the data-parallel ranks in --world-size.",
            )
        return cls(run, steps, rank, ranks, micro)

    def step_of(self, sample: int) -> int:
        return self.steps.step_of(sample)

    def rank_of(self, sample: int) -> int | None:
        return sample // self.micro_batch_size % self.world_size if self.world_size else None

    def takes(self, sample: int) -> bool:
        """Whether the chosen rank trains on it. Ranks drop a last round that is incomplete."""
        total, round = self.run.samples, self.micro_batch_size * (self.world_size or 1)
        return sample < total - total % round and self.rank in (None, self.rank_of(sample))

    @property
    def warnings(self) -> list[str]:
        found = list(self.run.warnings)
        if (own := self.run.steps()) and own.sizes != self.steps.sizes:
            size, sizes = self.steps.size_of(1), " and then ".join(f"{n:,}" for _, n in own.sizes)
            found.append(f"these steps have {size:,} samples, and the config's have {sizes}")
        if self.run.blend.catalog.cut == "windows" and self.micro_batch_size > 1:
            found.append(
                "nanotron's ranks take single samples in turn: for its loader, "
                "pass --micro-batch-size 1 whatever you train with"
            )
        return found
