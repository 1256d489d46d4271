"""A blend's samples as a causal language model of transformers takes them."""

import inspect
import os
from collections.abc import Sequence

import numpy as np

from dprep.formats.blend.config import Split
from dprep.formats.errors import extra_needed
from dprep.formats.tokens.store import NO_LOSS
from dprep.loaders.arrays import Array

with extra_needed("huggingface"):
    import torch
    from transformers import Trainer

    from dprep.loaders.blend import BlendDataset, Item
    from dprep.loaders.huggingface.batches import Samples
    from dprep.loaders.huggingface.guard import TrainerGuard


class HFBlendDataset(BlendDataset):
    """Items have `input_ids`, `position_ids`, and `labels` that the model is to shift."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: Split = "train",
        *,
        source: str | None = None,
        eod_mask_loss: bool = False,
        reset_position_ids: bool = False,
        eod_id: int | None = None,
        mmap: bool = True,
    ) -> None:
        super().__init__(
            path,
            split,
            source=source,
            eod_mask_loss=eod_mask_loss,
            reset_position_ids=reset_position_ids,
            eod_id=eod_id,
            mmap=mmap,
        )
        self.refuse_pairs("Trainer")

    def __len__(self) -> int:
        """A `Trainer` shuffles whatever it can index, and tells a dataset nothing of its settings.

        It does ask for the length before it reads, so that is when it gets its guard.
        """
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            ours = frame.f_globals.get("__name__") == Trainer.__module__
            if ours and isinstance(trainer := frame.f_locals.get("self"), Trainer):
                TrainerGuard.attach(trainer, HFBlendDataset, frame.f_locals.get("dataloader"))
                break
        return super().__len__()

    def __getitems__(self, samples: Sequence[int]) -> Samples:  # type: ignore[override]
        return Samples(self[samples])

    def _arrays(self, samples: Sequence[int], rows: int | slice) -> dict[str, Array]:
        if self.eod_mask_loss or self.reset_position_ids or not self.index.all_trained:
            return super()._arrays(samples, rows)
        tokens = self.index.read(samples)[0][rows, :-1].astype(np.int64)
        positions = np.empty_like(tokens)
        positions[:] = np.arange(tokens.shape[-1])
        return {"tokens": tokens, "position_ids": positions}

    def _convert(self, arrays: dict[str, Array]) -> Item:
        tokens = arrays["tokens"]
        labels = tokens.copy()
        labels[..., 0] = NO_LOSS
        if "loss_mask" in arrays:
            np.copyto(labels[..., 1:], NO_LOSS, where=arrays["loss_mask"][..., :-1] == 0)
        item = {"input_ids": tokens, "labels": labels, "position_ids": arrays["position_ids"]}
        return {key: torch.from_numpy(array) for key, array in item.items()}
