"""A built blend for a Lightning Trainer, which resumes it from a checkpoint."""

import os
from typing import Any

from dprep.formats.blend.config import Split
from dprep.formats.errors import UsageError, extra_needed

with extra_needed("lightning"):
    from lightning.pytorch import LightningDataModule
    from torch.utils.data import DataLoader

from dprep.loaders.blend import BlendDataset, Item
from dprep.loaders.resuming import (
    ResumableDataModule,
    ResumingSampler,
    check_continues,
    last_batch_ends_epoch,
)
from dprep.loaders.sampler import RankSampler

Evaluation = DataLoader[Item] | list[DataLoader[Item]] | dict[str, DataLoader[Item]]


class BlendDataModule(ResumableDataModule, LightningDataModule):
    """One epoch is the whole blend. `dataset_options` go to `BlendDataset`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        micro_batch_size: int,
        *,
        num_workers: int = 0,
        pin_memory: bool = False,
        evaluate_by_source: bool = False,
        **dataset_options: Any,
    ) -> None:
        super().__init__()
        self.train_data = BlendDataset(path, "train", **dataset_options)
        self.micro_batch_size = micro_batch_size
        self.evaluate_by_source = evaluate_by_source
        self.consumed_samples = 0
        self._epoch = self._batches_in_epoch = 0
        self._round_sizes: set[int] = set()
        self._loader_options: dict[str, Any] = {
            "num_workers": num_workers,
            "pin_memory": pin_memory,
        }

    def train_dataloader(self) -> DataLoader[Item]:
        self._round_sizes.add(self.micro_batch_size * self._rank_and_size()[1])
        return self._loader(
            self.train_data, ResumingSampler(self._rest_of_training, self._epoch_length)
        )

    def val_dataloader(self) -> Evaluation:
        return self._evaluation("valid")

    def test_dataloader(self) -> Evaluation:
        return self._evaluation("test")

    def state_dict(self) -> dict[str, Any]:
        return {
            "key": self.train_data.order_key,
            "consumed_samples": self.consumed_samples,
            "round_sizes": sorted(self._round_sizes),
            "epoch": self._epoch,
            "batches_in_epoch": self._batches_in_epoch,
            "used_up": not len(self._sampler(self.train_data, self.consumed_samples)),
        }

    def _reset(self) -> None:
        self.consumed_samples = self._epoch = self._batches_in_epoch = 0
        self._round_sizes.clear()

    def _count_batch(self) -> None:
        self.consumed_samples += self.micro_batch_size * self._rank_and_size()[1]
        self._batches_in_epoch += 1
        self._epoch = self.trainer.current_epoch

    def _resume(self, state_dict: dict[str, Any]) -> None:
        if state_dict["key"] != self.train_data.order_key:
            check_continues(self.train_data, state_dict["key"], state_dict["consumed_samples"])
            epochs = state_dict["epoch"] + 2
            over = state_dict.get("used_up") and last_batch_ends_epoch(self.trainer)
            if over and self.trainer and self.trainer.max_epochs == epochs - 1:
                raise UsageError(
                    "the checkpoint is from the end of its blend, which Lightning counts as the "
                    "end of the last epoch, so it would train no further",
                    f"Set max_epochs={epochs}: that epoch is the rest of this blend.",
                )
        self.consumed_samples = state_dict["consumed_samples"]
        self._round_sizes = set(state_dict["round_sizes"])
        self._epoch, self._batches_in_epoch = state_dict["epoch"], state_dict["batches_in_epoch"]

    def _sampler(self, data: BlendDataset, consumed: int = 0) -> RankSampler:
        return RankSampler(len(data), self.micro_batch_size, *self._rank_and_size(), consumed)

    def _position(self) -> tuple[int, int]:
        """The samples consumed, and the batches that Lightning counts in the present epoch."""
        same_epoch = self.trainer is None or self.trainer.current_epoch == self._epoch
        if len(self._sampler(self.train_data, self.consumed_samples)):
            return self.consumed_samples, self._batches_in_epoch if same_epoch else 0
        if (
            len(self._round_sizes) > 1
            and self.trainer
            and self.trainer.max_epochs != self._epoch + 1
        ):
            raise UsageError(
                "the blend is used up, and after a change of batch size or world size "
                "Lightning would cut a further epoch short",
                "Set max_epochs=1, and build a longer blend to train for longer.",
            )
        if self.trainer and same_epoch and not last_batch_ends_epoch(self.trainer):
            return self.consumed_samples, self._batches_in_epoch
        return 0, 0

    def _rest_of_training(self) -> RankSampler:
        self.consumed_samples, self._batches_in_epoch = self._position()
        self.train_data.refuse_ramp("Lightning", self.consumed_samples)
        return self._sampler(self.train_data, self.consumed_samples)

    def _epoch_length(self) -> int:
        """Lightning carries on counting from a checkpoint, so the batches behind it count too."""
        consumed, batches = self._position()
        return batches + len(self._sampler(self.train_data, consumed))

    def _evaluation(self, split: Split) -> Evaluation:
        if split not in self.train_data.index.catalog.splits:
            return []
        data = self.train_data.with_split(split)
        if self.evaluate_by_source:
            return {name: self._whole(own) for name, own in data.by_source().items()}
        return self._whole(data)

    def _whole(self, data: BlendDataset) -> DataLoader[Item]:
        sampler = self._sampler(data)
        return self._loader(data, ResumingSampler(lambda: sampler, sampler.__len__))

    def _loader(self, data: BlendDataset, batches: ResumingSampler[list[int]]) -> DataLoader[Item]:
        return DataLoader(data, batch_size=None, sampler=batches, **self._loader_options)
