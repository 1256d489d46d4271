"""`dprep blend diff`: how two built blends differ."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import npy, storage
from dprep.formats.blend.built import find_blend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, WINDOW_ARRAYS
from dprep.formats.blend.differences import differences
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.blend.streams import SourceGoneError

Array = npt.NDArray[Any]

_BLOCK = 1 << 18
_READ_TOGETHER = 64


class BlendDiff(Struct, frozen=True, kw_only=True):
    keys: tuple[str, str]
    samples: tuple[int, int]
    """Of training."""
    differences: list[str]
    """Between the configs."""
    first_sample: int | None
    """The first training sample that differs, or that only one blend has. None if none does."""
    first_step: int | None
    """Its step, if the blends have one global_batch_size."""


def diff_blends(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> BlendDiff:
    """Each is a built blend's config or folder."""
    old, new = _Side(first), _Side(second)
    sample = next((n for block in _suspects(old, new) for n in _differing(old, new, block)), None)
    if sample is None and old.samples != new.samples:
        sample = min(old.samples, new.samples)
    batch, other_batch = (side.catalog.config["global_batch_size"] for side in (old, new))
    return BlendDiff(
        keys=(old.catalog.key, new.catalog.key),
        samples=(old.samples, new.samples),
        differences=list(differences(old.catalog.config, new.catalog.config)),
        first_sample=sample,
        first_step=None
        if sample is None or not batch or batch != other_batch
        else sample // batch + 1,
    )


class _Side:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._blend, sources = find_blend(path)
        self.catalog, self.split = self._blend.catalog, self._blend.catalog.splits["train"]
        sources = sources or self._blend.current_sources(needed=False)
        self.index = SampleIndex(self._blend, sources, "train")
        self.samples: int = self.catalog.config["samples"]  # Megatron stores a few more

    def array(self, name: str) -> Array:
        layout = npy.read_layout(path := self._blend.output.path(name))
        return storage.map_bytes(path)[layout.offset :].view(layout.dtype)

    def order(self, start: int, end: int) -> list[Array]:
        places = np.arange(start, end) % (self.split.period or self.samples)
        return [self.array(self.split.files + name)[places] for name in BLEND_ARRAYS]

    def data_of(self, stream: int) -> tuple[object, ...]:
        entry = self.split.streams[stream]
        cut = self.catalog.cut, self.catalog.sequence_length
        return self.catalog.sources[entry.source].fingerprint, entry.shard, cut

    def cuts(self, stream: int) -> list[Array]:
        """The arrays that say what each row of a stream holds."""
        names = WINDOW_ARRAYS if self.catalog.cut == "windows" else STREAM_ARRAYS[:2]
        return [self.array(self.split.streams[stream].files + name) for name in names]

    def rows(self, stream: int, numbers: Array) -> Array:
        if self.catalog.cut == "windows":
            return numbers
        rows: Array = self.array(self.split.streams[stream].files + STREAM_ARRAYS[2])[numbers]
        return rows


def _suspects(old: _Side, new: _Side) -> Iterator[list[int]]:
    """The samples that the indices alone do not show to be the same, in order."""
    cut_alike: dict[int, bool] = {}
    for start in range(0, common := min(old.samples, new.samples), _BLOCK):
        end = min(start + _BLOCK, common)
        (streams, numbers), (new_streams, new_numbers) = (
            old.order(start, end),
            new.order(start, end),
        )
        pairs = streams.astype(np.int64) << 16 | new_streams
        by_pair, same = np.argsort(pairs, kind="stable"), np.zeros(end - start, bool)
        for places in np.split(by_pair, np.flatnonzero(np.diff(pairs[by_pair])) + 1):
            left, right = divmod(pair := int(pairs[places[0]]), 1 << 16)
            if pair not in cut_alike:
                cut_alike[pair] = old.data_of(left) == new.data_of(right) and all(
                    map(_one_starts_the_other, old.cuts(left), new.cuts(right))
                )
            if cut_alike[pair]:
                same[places] = old.rows(left, numbers[places]) == new.rows(
                    right, new_numbers[places]
                )
        suspects = (start + np.flatnonzero(~same)).tolist()
        yield from (
            suspects[at : at + _READ_TOGETHER] for at in range(0, len(suspects), _READ_TOGETHER)
        )


def _one_starts_the_other(left: Array, right: Array) -> bool:
    common = min(len(left), len(right))
    blocks = (slice(start, min(start + _BLOCK, common)) for start in range(0, common, _BLOCK))
    return all(np.array_equal(left[block], right[block]) for block in blocks)


def _differing(old: _Side, new: _Side, samples: list[int]) -> list[int]:
    """By what they train on, which may lie in other shards or another format."""
    if old.catalog.sequence_length != new.catalog.sequence_length:
        return samples
    try:
        left, right = (side.index.read_with_masks(samples) for side in (old, new))
    except SourceGoneError:  # then the indices have the last word
        return (
            samples
            if len(samples) == 1
            else [n for s in samples for n in _differing(old, new, [s])]
        )
    masks = [True if batch.trained is None else batch.trained[:, 1:] for batch in (left, right)]
    differs = (left.tokens != right.tokens).any(1) | np.any(np.atleast_2d(masks[0] != masks[1]), 1)
    return [sample for sample, found in zip(samples, differs, strict=True) if found]
