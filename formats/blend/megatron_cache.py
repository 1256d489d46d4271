"""A folder of Megatron's index cache, whether Megatron or dprep wrote it.

Each dataset is `{md5}-{class}-{split}-description.txt` and a few arrays with the same start.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from dprep.formats import storage
from dprep.formats.base.units import MIB, format_size
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS
from dprep.formats.blend.config import SPLITS, Split
from dprep.formats.findings import Finding
from dprep.formats.manifest import MEGATRON_CACHE_JOB, Output
from dprep.formats.storage import npy
from dprep.formats.tokens import megatron

GPT, BLENDED = "GPTDataset", "BlendedDataset"
JOB = MEGATRON_CACHE_JOB
DESCRIPTION = "description.txt"
STEERED_MARK = "dprep-steered.txt"
"""Marks a cache whose training arrays hold another order than Megatron would build."""
REBUILD = "Delete that dataset's files, and let Megatron or dprep build them again."

_FILE = re.compile(
    r"(?P<key>[0-9a-f]{32})-(?P<kind>\w+)-(?P<split>train|valid|test)-(description\.txt|\w+\.npy)"
)
_MAX_DESCRIPTION = 64 * MIB  # a blend of 32,766 shards takes about half
_Share = Annotated[float, Meta(ge=0, le=1.001)]

Description = TypeVar("Description")


class GptDescription(Struct, frozen=True):
    dataset_path: Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4096)]
    """A shard's prefix, as it was typed."""
    num_samples: int | None
    index_split: Split
    random_seed: int
    sequence_length: Annotated[int, Meta(ge=1, lt=1 << 31)]
    split: str | None = None
    split_matrix: tuple[tuple[_Share, _Share] | None, ...] | None = None
    tokenizer: dict[str, Any] | None = None

    def sequences(self, count: int) -> range:
        """Which of a shard's `count` sequences belong to this split."""
        spans = dict(zip(SPLITS, self.split_matrix or (), strict=False))
        low, high = spans.get(self.index_split) or (0, 1)
        return range(round(low * float(count)), min(count, round(high * float(count))))


class BlendDescription(Struct, frozen=True):
    datasets: list[dict[str, Any]]
    """The description of each, which `CachedDataset.children` finds the files of."""
    weights: list[float]
    size: int | None = None


@dataclass(frozen=True)
class CachedDataset:
    """Named by its files. Each method reads what it needs, and raises if that is damaged."""

    folder: str
    key: str
    kind: str
    """Megatron's class."""
    split: Split

    @property
    def files(self) -> str:
        """What the names of its files start with."""
        return f"{self.key}-{self.kind}-{self.split}-"

    @property
    def arrays(self) -> tuple[str, ...]:
        return {GPT: STREAM_ARRAYS, BLENDED: BLEND_ARRAYS}.get(self.kind, ("sample_index.npy",))

    @property
    def steered(self) -> bool:
        """Whether its order is dprep's: of a blend with `phases`, `exclude` or `continue`."""
        mark = os.path.join(self.folder, STEERED_MARK)
        return self.split == "train" and storage.stat(mark) is not None

    def path(self, name: str) -> str:
        return os.path.join(self.folder, self.files + name)

    def array(self, name: str) -> npy.Array:
        """Of whole numbers, in the shape that this array must have."""
        width = {GPT: (2,)}.get(self.kind) if name == "sample_index.npy" else ()
        return npy.Array.of_integers(self.path(name), width)

    def samples(self) -> int:
        return self.array(self.arrays[-1]).rows

    def description(self) -> bytes:
        path = self.path(DESCRIPTION)
        if (size := storage.file_size(path)) is None:
            raise Finding.of("missing", path, "it is missing").error(REBUILD)
        if size > _MAX_DESCRIPTION:
            problem = f"it is larger than the limit of {format_size(_MAX_DESCRIPTION)}"
            raise Finding.of("description", path, problem).error(REBUILD)
        return storage.read(path)

    def gpt(self) -> GptDescription:
        return self._decoded(GptDescription)

    def blend(self) -> BlendDescription:
        return self._decoded(BlendDescription)

    def children(self) -> list["CachedDataset"]:
        """A blend's datasets, as `dataset_index` numbers them. Their files may be missing."""
        return [
            CachedDataset(self.folder, key_of(_dumped(child)), str(child.get("class")), self.split)
            for child in self.blend().datasets
        ]

    def shard(self) -> str | None:
        """A GPTDataset's prefix, if the shard can be found.

        A relative one is tried from here, then from the cache's folder and each folder above it.
        """
        typed = self.gpt().dataset_path
        candidates = [storage.absolute(typed)]
        if not (os.path.isabs(typed) or "://" in typed):
            candidates += [storage.absolute(os.path.join(f, typed)) for f in _above(self.folder)]
        # Without --data-cache-path, the cache lies under the prefix, and moves with it.
        if (beside := self.folder.removesuffix(f"/cache/{GPT}_indices")) != self.folder:
            candidates.insert(0, beside)
        return next(filter(megatron.FORMAT.owns, candidates), None)

    def _decoded(self, kind: type[Description]) -> Description:
        try:
            return msgspec.json.decode(self.description(), type=kind)
        except (ValueError, RecursionError) as error:
            problem = f"it does not describe a {self.kind}: {error}"
            finding = Finding.of("description", self.path(DESCRIPTION), problem)
            raise finding.error(REBUILD) from error


def cache_output(folder: str) -> Output:
    """Where `prepare-cache` keeps its records: apart from any other job's in the same folder.

    Records that lie directly in `.dprep` stay there, so that their files need no rebuilding.
    """
    state = ".dprep" if Output(folder).job() == JOB else ".dprep/megatron"
    return Output(folder, state, f"{state}/manifest.json")


def is_cache_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


def cached_datasets(place: str) -> list[CachedDataset]:
    """Those that have any file in a folder, or the one that a file belongs to, by split."""
    folder, names = place, storage.list_folder(place)
    if not names and storage.file_size(place) is not None:
        folder, *names = os.path.split(place)
    found = {
        CachedDataset(folder, match["key"], match["kind"], split)
        for match in filter(None, map(_FILE.fullmatch, names))
        for split in SPLITS
        if split == match["split"]
    }
    return sorted(found, key=lambda each: (SPLITS.index(each.split), each.kind, each.key))


def key_of(description: bytes) -> str:
    return hashlib.md5(description, usedforsecurity=False).hexdigest()


def _dumped(description: dict[str, Any]) -> bytes:
    return json.dumps(description, indent=4).encode()


def _above(folder: str) -> Iterator[str]:
    yield folder
    while (parent := os.path.dirname(folder)) != folder and not parent.endswith(":"):
        yield (folder := parent)
