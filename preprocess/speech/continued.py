"""Going on with an earlier plan after one of its steps, at any world size."""

from bisect import bisect_left
from typing import Any

import numpy as np
from msgspec import Struct

from dprep.formats.config.cache import differences
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.speech.batches import read_array
from dprep.formats.speech.built import StoredPlan
from dprep.formats.speech.catalog import (
    TRAIN,
    ManifestIndex,
    PlannedSet,
    SpeechSourceUse,
    given_file,
    schedule_files,
)
from dprep.formats.storage import checksum_file
from dprep.formats.storage.npy import Array
from dprep.preprocess.speech.lengths import Ints

_MAY_CHANGE = {
    *("batch_size", "batch_duration", "quadratic_duration", "batch_tokens", "quadratic_factor"),
    *("num_buckets", "bucket_duration_bins", "token_bins", "bucket_batch_size", "drop_last"),
}
_SAME_DATA = "Keep its data, weights, seed and filters. Only the limits on batches may change."


class EarlierSteps(Struct, frozen=True):
    output: Output
    files: list[OutputFile]
    """Those of its schedule."""
    train: PlannedSet
    world_size: int
    after_step: int

    @classmethod
    def of(cls, plan: StoredPlan, after_step: int, canonical: dict[str, Any]) -> "EarlierSteps":
        """For the plan with that canonical config."""
        catalog, folder = plan.catalog, plan.output.folder
        if not (train := catalog.train) or TRAIN not in canonical:
            raise ConfigError(f"continue: both {folder} and this config need a {TRAIN}")
        old, new = (
            {key: value for key, value in config[TRAIN].items() if key not in _MAY_CHANGE}
            for config in (catalog.config, canonical)
        )
        if changes := [*differences(old, new, TRAIN)]:
            lines = [f"continue: {folder} draws other cuts than this config:", *changes]
            raise ConfigError("\n  ".join(lines), _SAME_DATA)
        first, last = train.schedule.after_step, train.schedule.steps
        if not first <= after_step <= last:
            raise ConfigError(
                f"continue: after_step is {after_step:,}, and {folder} has the steps "
                f"{first + 1:,} to {last:,}",
                "Give the number of training batches that a rank had taken at the checkpoint."
                + " If that is past the plan's end, continue one with more steps."
                * (first < after_step),
            )
        names = *schedule_files(train.stem), given_file(train.stem)
        files = [file for file in plan.files if file.name in names]
        return cls(plan.output, files, train, catalog.world_size, after_step)

    @property
    def epoch_ends(self) -> list[int]:
        """Of the epochs before the one that holds the last step taken."""
        ends = self.train.schedule.epoch_ends
        return ends[: bisect_left(ends, self.after_step)]

    @property
    def carried(self) -> dict[int, list[int]]:
        """Only what this epoch took over: the rest of it is planned anew."""
        epoch, carried = len(self.epoch_ends), self.train.schedule.carried
        return {epoch: carried[epoch]} if epoch in carried else {}

    def given(self) -> Ints:
        """The cuts that this epoch has given so far, under any plan."""
        for file in self.files:
            if checksum_file(path := self.output.path(file.name)) != file.xxh3_128:
                raise DamagedError(f"{path} does not have the checksum that its manifest records")
        stem, own_from = self.train.stem, self.train.schedule.after_step
        cuts, bounds = (Array.of_integers(self.output.path(n)) for n in schedule_files(stem))
        began = max(self.epoch_ends, default=0)
        batches = ((max(0, step - own_from)) * self.world_size for step in (began, self.after_step))
        given = cuts.read(*(int(bounds.read(at, at + 1)[0]) for at in batches)).astype(np.int64)
        if began < own_from:
            given = np.concatenate([read_array(self.output, given_file(stem)), given])
        return given

    def require_same_cuts(self, parts: list[ManifestIndex], uses: list[SpeechSourceUse]) -> None:
        then, now = (
            (
                [(part.manifest_checksum, part.rejects_checksum) for part in own_parts],
                [(use.cuts, use.hours) for use in own_uses],
            )
            for own_parts, own_uses in (
                (self.train.parts, self.train.schedule.sources),
                (parts, uses),
            )
        )
        if then != now:
            raise ConfigError(
                f"continue: {self.output.folder} was built from other cuts: a manifest or its "
                "audio has changed, or the limits on batches drop other cuts",
                _SAME_DATA,
            )


def not_given(draws: Ints, given: Ints) -> Ints:
    """An epoch's draws in their order, less the first few of each cut that has been given."""
    order = np.argsort(draws, kind="stable")
    ranked = draws[order]
    repeat = np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
    left = repeat >= np.bincount(given, minlength=ranked[-1] + 1)[ranked]
    return draws[np.sort(order[left])]
