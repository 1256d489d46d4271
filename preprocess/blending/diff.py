"""`dprep blend diff`: how two built blends differ."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.blend.built import find_blend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, WINDOW_ARRAYS
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.blend.streams import SourceGoneError
from dprep.formats.config.cache import differences
from dprep.formats.storage import npy
from dprep.preprocess.runner.progress import Progress

Array = npt.NDArray[Any]

BLOCK_ROWS = 1 << 18
"""How much of an index is compared at a time."""
_READ_BATCH = 64


class BlendDiff(Struct, frozen=True, kw_only=True):
    keys: tuple[str, str]
    samples: tuple[int, int]
    """Of training."""
    differences: list[str]
    """Between the configs."""
    first_sample: int | None
    """The first training sample that differs, or that only one blend has. None if none does."""
    first_step: int | None
    """Its step, unless the blends' batch sizes put it in different ones, or they state none."""


def diff_blends(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
) -> BlendDiff:
    """Each is a built blend's config or folder."""
    old, new = _ComparedBlend(first), _ComparedBlend(second)
    sample = _first_difference(old, new, progress or Progress())
    stated = filter(None, (side.catalog.steps for side in (old, new)))
    steps = set() if sample is None else {each.step_of(sample) for each in stated}
    return BlendDiff(
        keys=(old.catalog.key, new.catalog.key),
        samples=(old.samples, new.samples),
        differences=list(differences(old.catalog.config, new.catalog.config)),
        first_sample=sample,
        first_step=steps.pop() if len(steps) == 1 else None,
    )


class _ComparedBlend:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._blend, sources = find_blend(path)
        self.catalog, self.split = self._blend.catalog, self._blend.catalog.splits["train"]
        sources = sources or self._blend.current_sources(needed=False)
        self.index = SampleIndex(self._blend, sources, "train")
        self.samples = self.catalog.samples

    def array(self, name: str) -> Array:
        path = self._blend.output.path(name)
        return npy.Array(path, npy.read_layout(path)).within(storage.map_bytes(path))

    def order(self, start: int, end: int) -> list[Array]:
        places = np.arange(start, end) % (self.split.period or self.samples)
        return [self.array(self.split.files + name)[places] for name in BLEND_ARRAYS]

    def read(self, samples: list[int]) -> tuple[Array, Array]:
        """The tokens, and which labels count."""
        if self.index.all_trained:
            return self.index.read(samples)[0], np.ones((1, 1), bool)
        batch = self.index.read_with_masks(samples)
        assert batch.trained is not None
        return batch.tokens, batch.trained[:, 1:]

    def data_of(self, stream: int) -> tuple[object, ...]:
        entry = self.split.streams[stream]
        cut = self.catalog.cut, self.catalog.sequence_length
        return self.catalog.sources[entry.source].fingerprint, entry.shard, cut

    def row_arrays(self, stream: int) -> list[Array]:
        """The arrays that say what each row of a stream holds."""
        names = WINDOW_ARRAYS if self.catalog.cut == "windows" else STREAM_ARRAYS[:2]
        return [self.array(self.split.streams[stream].files + name) for name in names]

    def rows(self, stream: int, numbers: Array) -> Array:
        if self.catalog.cut == "windows":
            return numbers
        rows: Array = self.array(self.split.streams[stream].files + STREAM_ARRAYS[2])[numbers]
        return rows


def _first_difference(old: _ComparedBlend, new: _ComparedBlend, progress: Progress) -> int | None:
    common, done = min(old.samples, new.samples), 0
    size = old.catalog.sequence_length * np.dtype(old.catalog.dtype or "i8").itemsize
    progress.start("compare", common * size, 0)
    try:
        for samples in _maybe_different(old, new):
            if found := _differing(old, new, samples):
                return found[0]
            progress.advance((samples[-1] - done) * size)
            done = samples[-1]
        progress.advance((common - done) * size)
    finally:
        progress.finish()
    return None if old.samples == new.samples else common


def _maybe_different(old: _ComparedBlend, new: _ComparedBlend) -> Iterator[list[int]]:
    """The samples that the indices alone do not show to be the same, in order."""
    alike: dict[int, int] = {}
    for start in range(0, common := min(old.samples, new.samples), BLOCK_ROWS):
        end = min(start + BLOCK_ROWS, common)
        streams, numbers = old.order(start, end)
        new_streams, new_numbers = new.order(start, end)
        pairs = streams.astype(np.int64) << 16 | new_streams
        by_pair, same = np.argsort(pairs, kind="stable"), np.zeros(end - start, bool)
        for places in np.split(by_pair, np.flatnonzero(np.diff(pairs[by_pair])) + 1):
            left, right = divmod(pair := int(pairs[places[0]]), 1 << 16)
            if pair not in alike:
                alike[pair] = _rows_alike(old, left, new, right)
            rows = old.rows(left, numbers[places])
            same[places] = (rows < alike[pair]) & (rows == new.rows(right, new_numbers[places]))
        samples = (start + np.flatnonzero(~same)).tolist()
        yield from (samples[at : at + _READ_BATCH] for at in range(0, len(samples), _READ_BATCH))


def _rows_alike(old: _ComparedBlend, left: int, new: _ComparedBlend, right: int) -> int:
    """How many first rows two streams cut alike. Related blends differ only in later epochs."""
    if old.data_of(left) != new.data_of(right):
        return 0
    row_arrays = old.row_arrays(left)
    shared = list(map(_common_prefix, row_arrays, new.row_arrays(right)))
    if old.catalog.cut == "windows":
        return shared[0]
    # A row ends where the next starts: a packed one before that document, and any other in it.
    (entries, count), rows = shared, row_arrays[1]
    starts, last = (rows, entries) if old.index.packed else (rows[:, 0], entries - 1)
    return bisect_right(starts, last, 0, count) - 1


def _common_prefix(left: Array, right: Array) -> int:
    common = min(len(left), len(right))
    for start in range(0, common, BLOCK_ROWS):
        block = slice(start, min(start + BLOCK_ROWS, common))
        if (differs := left[block] != right[block]).any():
            return start + int(np.nonzero(differs)[0][0])
    return common


def _differing(old: _ComparedBlend, new: _ComparedBlend, samples: list[int]) -> list[int]:
    """By what they train on, which may lie in other shards or another format."""
    if old.catalog.sequence_length != new.catalog.sequence_length:
        return samples
    try:
        (tokens, trained), (new_tokens, new_trained) = old.read(samples), new.read(samples)
    except SourceGoneError:  # with no tokens to compare, different indices are a difference
        if len(samples) == 1:
            return samples
        return [found for sample in samples for found in _differing(old, new, [sample])]
    differs = (tokens != new_tokens).any(1) | (trained != new_trained).any(1)
    return [sample for sample, found in zip(samples, differs, strict=True) if found]
