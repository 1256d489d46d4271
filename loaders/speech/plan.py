"""A built plan's batches, for any training loop."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dprep.formats.errors import UsageError
from dprep.formats.speech.batches import Batches
from dprep.formats.speech.built import open_folder
from dprep.formats.speech.catalog import TRAIN
from dprep.loaders.speech.cuts import CutSets

if TYPE_CHECKING:
    from lhotse import CutSet


class SpeechPlan:
    """The folder that `dprep speech build` wrote.

    `name` picks a set other than training, such as `test_ds` or `validation_ds.clean`. With a
    `tokenizer`, supervisions get their `tokens`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], name: str = TRAIN, *, tokenizer: Any = None
    ) -> None:
        plan = open_folder(folder)
        self._cut_sets = CutSets(Batches(plan, name), tokenizer)
        self.key = plan.catalog.key
        self.world_size = plan.catalog.world_size
        self.epoch_ends = self._cut_sets.batches.set.schedule.epoch_ends
        """How many steps are done at the end of each epoch."""
        self.first_step = self._cut_sets.batches.first_step
        """How many steps belong to an earlier plan, which this one continues."""

    def __len__(self) -> int:
        """The number of steps."""
        return self.epoch_ends[-1]

    def batches(self, rank: int, start_step: int = 0) -> Iterator["CutSet"]:
        """A CutSet for each of the rank's steps, but for the `start_step` that are done.

        A continued plan counts the earlier plan's steps, and 0 stands for all of those.
        """
        steps = self._cut_sets.batches.steps_of(rank)
        if not (first := self.first_step) <= (start_step := start_step or first) <= len(self):
            raise UsageError(f"start_step {start_step}: expected {first:,} to {len(self):,}")
        return (self._cut_sets.at(step, rank) for step in range(start_step, steps))
