"""Between the dataset and the model: a collator must not change what is trained."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dprep.formats.errors import UsageError
from dprep.formats.tokens.store import NO_LOSS
from dprep.loaders.blend import Item


class Samples(Sequence[Item]):
    """A list of items that is still one batch."""

    def __init__(self, batch: Item) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch["input_ids"])

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(self)[at]
        return {key: tensor[at] for key, tensor in self.batch.items()}


class CheckedCollator:
    def __init__(self, collate: Callable[[list[Item]], Any], *, stock: bool, apart: bool) -> None:
        """A `stock` one only stacks items, less the keys that the model does not take."""
        self._collate, self._stock, self._apart = collate, stock, apart
        self._keys: list[str] = []

    def __call__(self, samples: Samples) -> Item:
        given = samples.batch
        if self._keys:
            return {key: given[key] for key in self._keys}
        batch = dict(self._collate(list(samples)))
        mask = batch.get("attention_mask")
        # With any mask, transformers passes over the positions when it decides what attends.
        if self._stock or (self._apart and mask is not None and mask.ndim == 2 and mask.all()):
            batch.pop("attention_mask", None)
        if "labels" not in batch or not _trained(batch).equal(_trained(given)):
            raise UsageError(
                "the data collator changes the blend's labels, or the model takes none",
                "Leave out `data_collator`, and train a causal language model.",
            )
        positions = batch.get("position_ids", torch.empty(0, dtype=torch.int64)).flatten()
        lost = "attention_mask" in batch or not positions.equal(given["position_ids"].flatten())
        if self._apart and lost:
            raise UsageError(
                "documents would attend to one another, since the model takes no `position_ids` "
                "or the data collator changes them",
                "Leave out `data_collator`, or use a blend that is not packed.",
            )
        self._keys = [key for key in given if key in batch and self._stock]
        return batch


def _trained(batch: Item) -> torch.Tensor:
    labels = batch["labels"][..., 1:]
    return labels[labels != NO_LOSS]
