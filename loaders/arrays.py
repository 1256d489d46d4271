"""A built blend as NumPy arrays. It imports no torch."""

import os
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any, Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.blend.built import StoredBlend, find_blend
from dprep.formats.blend.config import Split
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.steps import Steps
from dprep.formats.errors import DamagedError, DprepError, UsageError

Array = npt.NDArray[Any]
Value = TypeVar("Value")


class Blend(Generic[Value]):
    """The samples of a blend, from its config or its built folder. See docs/loaders.md.

    An item has Megatron's keys, and the options have Megatron's meanings. Indexing by a list
    gives a whole batch at once.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: Split = "train",
        *,
        source: str | None = None,
        eod_mask_loss: bool = False,
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        create_attention_mask: bool | None = None,
        eod_id: int | None = None,
        pad_id: int | None = None,
        mmap: bool = True,
    ) -> None:
        self.path = storage.absolute(path)
        self.split = split
        self.source = source
        self.eod_mask_loss = eod_mask_loss
        self.reset_position_ids = reset_position_ids
        self.reset_attention_mask = reset_attention_mask
        self.create_attention_mask = (
            reset_attention_mask if create_attention_mask is None else create_attention_mask
        )
        self.eod_id = eod_id
        self.pad_id = pad_id
        self.mmap = mmap
        self._opened: tuple[SampleIndex, npt.NDArray[np.int64]] | None = None
        self._folder = ""
        self.key: str | None = None
        self._length = len(self._open()[0])

    @property
    def index(self) -> SampleIndex:
        return self._open()[0]

    @property
    def steps(self) -> Steps | None:
        """Each step's global batch size, unless the config has none."""
        return self.index.catalog.steps

    def refuse_ramp(self, trainer: str, consumed_samples: int = 0) -> None:
        """For a trainer whose steps have one size from there on."""
        if not (steps := self.steps):
            return
        for step, size in steps.sizes[1:]:
            if steps.consumed_by(step - 1) > consumed_samples:
                raise UsageError(
                    f"the blend's global_batch_size becomes {size:,} at step {step:,}, "
                    f"and {trainer} keeps one size",
                    "Give the blend one size, or train in a loop of your own that follows `steps`.",
                )

    @property
    def order_key(self) -> str | None:
        """What a checkpoint records. One source's samples are another order than the blend's."""
        return self.key if self.source is None else f"{self.key}/{self.source}"

    def by_source(self) -> dict[str, Self]:
        """Each source's samples in this split, by name."""
        names = self.index.catalog.sources_in(self.split)
        return {name: self.with_split(self.split, name) for name in names}

    def refuse_pairs(self, trainer: str) -> None:
        """For a trainer that would take a rejected answer for an example."""
        if self.index.catalog.pairs:
            raise UsageError(
                f"{self.path} is a blend of preference pairs, which {trainer} cannot train on",
                "Use BlendDataset, or export it for TRL's DPOTrainer.",
            )

    def with_split(self, split: Split, source: str | None = None) -> Self:
        """Another split of the very same blend, with the same options."""
        other = copy(self)
        other.split, other.source = split, source
        other._length = len(other.index)
        return other

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, sample: int | Sequence[int]) -> dict[str, Value]:
        if isinstance(sample, int) or not np.ndim(sample):
            return self._convert(self._arrays([int(sample)], 0))  # type: ignore[arg-type]
        return self._convert(self._arrays(sample, slice(None)))

    def __getitems__(self, samples: Sequence[int]) -> list[dict[str, Value]]:
        batch: dict[str, Any] = self[list(samples)]
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def __repr__(self) -> str:
        """Grain keeps it in a checkpoint, and refuses to resume on a source with another."""
        source = "" if self.source is None else f" of {self.source}"
        return f"<{type(self).__name__} {self.key} {self.split}{source}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _convert(self, arrays: dict[str, Any]) -> dict[str, Value]:
        return arrays

    def _arrays(self, samples: Sequence[int], rows: int | slice) -> dict[str, Array]:
        """For one sample, or for a batch along the first axis."""
        if not (index := self.index).catalog.pairs:
            return self._arrays_of(index, samples, rows)
        sides = [self._arrays_of(index.side(number), samples, rows) for number in (0, 1)]
        return {"dataset_id": sides[0]["dataset_id"]} | {
            f"{name}_{key}": array
            for name, side in zip(("chosen", "rejected"), sides, strict=True)
            for key, array in side.items()
            if key != "dataset_id"
        }

    def _arrays_of(
        self, index: SampleIndex, samples: Sequence[int], rows: int | slice
    ) -> dict[str, Array]:
        batch = None
        if index.all_trained:
            windows, numbers = index.read(samples)
        else:
            windows, numbers, _, _ = batch = index.read_with_masks(samples)
        windows, streams = windows[rows], np.array(numbers[rows], np.int64)
        tokens, labels = windows[..., :-1].astype(np.int64), windows[..., 1:].astype(np.int64)
        ones, steps = _default_mask_and_positions(tokens.shape)
        loss_mask, positions = ones.copy(), steps.copy()
        arrays: dict[str, Array] = {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": loss_mask,
            "position_ids": positions,
            "dataset_id": streams,
        }
        if self.create_attention_mask:
            arrays["attention_mask"] = steps[..., None, None, :] > steps[..., None, :, None]
        if batch and batch.trained is not None:
            loss_mask *= batch.trained[rows, 1:]
        if self._needs_eod(index):
            ends = tokens == self._open()[1][streams][..., None]
            if self.eod_mask_loss:
                loss_mask[ends] = 0
            if not index.packed:
                self._reset_after_eod(ends, arrays)
        if batch and index.packed:
            positions[:] = batch.positions[rows, :-1]
            arrays["cu_seqlens"] = _cu_seqlens(batch.positions[:, :-1], index.most_documents)[rows]
            if self.create_attention_mask:
                arrays["attention_mask"] |= (
                    steps[..., None, None, :] < (steps - positions)[..., None, :, None]
                )
        if self.pad_id is not None:
            loss_mask[labels == self.pad_id] = 0
            tokens[tokens == self.pad_id] = labels[labels == self.pad_id] = 0
        return arrays

    def _reset_after_eod(self, ends: Array, arrays: dict[str, Array]) -> None:
        if self.reset_position_ids or self.reset_attention_mask:
            steps, starts = np.arange(ends.shape[-1]), np.zeros(ends.shape, np.int64)
            np.maximum.accumulate(ends[..., :-1] * steps[1:], axis=-1, out=starts[..., 1:])
            if self.reset_position_ids:
                arrays["position_ids"] -= starts
            if self.reset_attention_mask and self.create_attention_mask:
                arrays["attention_mask"] |= steps < starts[..., None, :, None]

    def _needs_eod(self, index: SampleIndex) -> bool:
        resets = self.reset_position_ids or self.reset_attention_mask
        return self.eod_mask_loss or (resets and not index.packed)

    def _open(self) -> tuple[SampleIndex, npt.NDArray[np.int64]]:
        """The index, and each stream's EOD. A copy in another process opens them anew."""
        if self._opened is None:
            blend, sources = self._find()
            index = SampleIndex(blend, sources, self.split, source=self.source, use_mmap=self.mmap)
            self._opened = (
                index,
                np.array(self._eod_ids(index) if self._needs_eod(index) else [], np.int64),
            )
        return self._opened

    def _find(self) -> tuple[StoredBlend, list[BlendSource]]:
        """Always the blend that was found first, whatever has become of the config since."""
        if self._folder:
            with suppress(DprepError):  # only the config knows where moved sources are
                blend, _ = find_blend(self._folder)
                return blend, blend.current_sources()
        blend, sources = find_blend(self.path)
        if self.key not in (None, blend.catalog.key):
            raise DamagedError(f"{self.path} or its data changed while it was in use")
        self.key, self._folder = blend.catalog.key, blend.output.folder
        return blend, sources or blend.current_sources()

    def _eod_ids(self, index: SampleIndex) -> list[int]:
        found = []
        for stream in index.streams:
            source = index.catalog.sources[stream.source]
            if (eod_id := source.eod_id if self.eod_id is None else self.eod_id) is None:
                raise UsageError(
                    f"the EOD of source {source.name} is not known",
                    "Pass eod_id, or state the source's eod_id in the config.",
                )
            found.append(eod_id)
        return found


def open_blend(
    path: str | os.PathLike[str], split: Split = "train", **options: Any
) -> Blend[Array]:
    """The items of `BlendDataset`, which has the same options, as NumPy arrays."""
    return Blend(path, split, **options)


def _cu_seqlens(positions: Array, most_documents: int) -> Array:
    """Where each document starts, and the padding. The rest is S, so that all rows are as long."""
    boundaries = np.full((len(positions), most_documents + 2), positions.shape[1], np.int32)
    rows, starts = np.nonzero(positions == 0)
    boundaries[rows, np.arange(len(rows)) - np.searchsorted(rows, rows)] = starts
    return boundaries


@lru_cache(maxsize=8)
def _default_mask_and_positions(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The loss mask and the positions, before any option changes them."""
    return np.ones(shape, np.float32), np.tile(
        np.arange(shape[-1], dtype=np.int64), (*shape[:-1], 1)
    )
