"""Fengshen's data module, for `pytorch_lightning`, which takes no class of `lightning`'s."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import UsageError, extra_needed
from dprep.formats.tokens.store import TOKENS

with extra_needed("fengshen"):
    from pytorch_lightning import LightningDataModule
    from torch.utils.data import DataLoader

from dprep.loaders.fengshen.dataset import MMapIndexDataset, Row
from dprep.loaders.resuming import ResumableDataModule, ResumingSampler

_DEFAULTS: dict[str, Any] = {
    "num_workers": 8,
    "train_batchsize": 32,
    "eval_batchsize": 32,
    "test_batchsize": 32,
    "train_datas": ["./train_datas"],
    "valid_datas": ["./valid_datas"],
    "test_datas": ["./test_datas"],
    "input_tensor_name": [TOKENS],
}


class MMapDataModule(ResumableDataModule, LightningDataModule):
    """Only training is shuffled, and a checkpoint resumes it. A split may be left out."""

    @staticmethod
    def add_data_specific_args(parent_args: ArgumentParser) -> ArgumentParser:
        group = parent_args.add_argument_group("MMAP DataModule")
        for name, default in _DEFAULTS.items():
            kind: dict[str, Any] = {"nargs": "+"} if isinstance(default, list) else {"type": int}
            group.add_argument(f"--{name}", default=default, **kind)
        return parent_args

    def __init__(
        self, collate_fn: Callable[[list[Row]], Any] | None, args: Namespace, **kwargs: Any
    ) -> None:
        super().__init__()
        self.collate_fn = collate_fn
        self.save_hyperparameters(args)
        self.train_dataset = self._open("train_datas")
        self.valid_dataset = self._open("valid_datas")
        self.test_dataset = self._open("test_datas")
        self._seed: int | None = None
        self._epoch = self._consumed = 0

    def train_dataloader(self) -> DataLoader[Row]:
        if self.train_dataset is None:
            raise UsageError("there is no training data", "Name it with --train_datas.")
        rows = ResumingSampler(self._rest_of_epoch, self._epoch_length, shuffle=True)
        return self._loader(self.train_dataset, "train_batchsize", rows)

    def val_dataloader(self) -> DataLoader[Row] | list[DataLoader[Row]]:
        data = self.valid_dataset
        return [] if data is None else self._loader(data, "eval_batchsize")

    def test_dataloader(self) -> DataLoader[Row] | list[DataLoader[Row]]:
        data = self.test_dataset
        return [] if data is None else self._loader(data, "test_batchsize")

    def state_dict(self) -> dict[str, Any]:
        position = {"seed": self._seed, "epoch": self._epoch, "consumed": self._consumed}
        return position | {"rows": self._rows}

    def _reset(self) -> None:
        self._epoch = self._consumed = 0

    def _count_batch(self) -> None:
        self._advance(self._setting("train_batchsize") * self._rank_and_size()[1])

    def _resume(self, state_dict: dict[str, Any]) -> None:
        if state_dict["consumed"] and state_dict["rows"] != self._rows:
            raise UsageError(
                f"the checkpoint stopped part of the way through {state_dict['rows']:,} rows, "
                f"and --train_datas has {self._rows:,}",
                "Resume with the same data, or load only the model's weights.",
            )
        self._seed, self._epoch = state_dict["seed"], state_dict["epoch"]
        self._consumed = state_dict["consumed"]

    @property
    def _rows(self) -> int:
        return len(self.train_dataset or ())

    def _setting(self, name: str) -> Any:
        return self.hparams.get(name, _DEFAULTS[name])

    def _open(self, name: str) -> MMapIndexDataset | None:
        paths = self._setting(name)
        unset = paths == _DEFAULTS[name] and not storage.glob(f"{storage.absolute(paths[0])}*")
        if not paths or unset:
            return None
        return MMapIndexDataset(paths, self._setting("input_tensor_name"))

    def _advance(self, rows: int) -> None:
        self._consumed += rows
        if self._consumed >= self._rows:
            self._epoch, self._consumed = self._epoch + 1, 0

    def _epoch_length(self) -> int:
        return -(-self._rows // self._rank_and_size()[1])

    def _rest_of_epoch(self) -> Iterator[int]:
        """The ranks take rows in turn. As in torch, the first rows even out the last round."""
        if self._seed is None:
            self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        order = np.random.RandomState([self._seed, self._epoch]).permutation(self._rows)
        rank, ranks = self._rank_and_size()
        rounds = -(-(self._rows - self._consumed) // ranks)
        positions = range(self._consumed + rank, self._consumed + rounds * ranks, ranks)
        if self.trainer is None:
            self._advance(self._rows)
        return (int(order[position % len(order)]) for position in positions)

    def _loader(
        self, data: MMapIndexDataset, batch_size: str, rows: ResumingSampler[int] | None = None
    ) -> DataLoader[Row]:
        return DataLoader(
            data,
            batch_size=self._setting(batch_size),
            sampler=rows,
            num_workers=self._setting("num_workers"),
            collate_fn=self.collate_fn,
        )
