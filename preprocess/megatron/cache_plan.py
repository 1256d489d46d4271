"""The datasets that Megatron would build for a run, each under the hash that it would look for."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, tally_name
from dprep.formats.blend.config import SPLITS, Split, normalized
from dprep.formats.blend.megatron_cache import DESCRIPTION, key_of
from dprep.formats.blend.source_config import MAX_SOURCES
from dprep.formats.blend.sources import SourceShard
from dprep.formats.errors import ConfigError, UsageError
from dprep.formats.tokens import megatron
from dprep.formats.tokens.collection import ShardFinder
from dprep.formats.tokens.megatron import MegatronStore
from dprep.formats.tokens.registry import format_of
from dprep.preprocess.indexing.tasks import InterleaveTask
from dprep.preprocess.megatron.data_lists import DataList
from dprep.preprocess.megatron.gpt_index import GptIndexTask
from dprep.preprocess.megatron.identifiers import identifiers
from dprep.preprocess.megatron.training_flags import TrainingData

_Span = tuple[float, float]
_Key = dict[str, Any]


@dataclass(frozen=True)
class PlannedSplit:
    split: Split
    asked: int | None
    datasets: list[GptIndexTask]
    blend: InterleaveTask | None

    @property
    def samples(self) -> int:
        return self.blend.samples if self.blend else self.datasets[0].samples

    @property
    def files(self) -> str:
        """What the names of the blend's files start with."""
        assert self.blend
        return self.blend.outputs[0].removesuffix(BLEND_ARRAYS[0])

    @property
    def tasks(self) -> list[GptIndexTask | InterleaveTask]:
        return [*self.datasets, *([self.blend] if self.blend else [])]

    def blend_with_tallies(self) -> InterleaveTask:
        """dprep's loaders also read the tallies, which Megatron's own cache lacks."""
        assert self.blend
        *arrays, description = self.blend.outputs
        outputs = *arrays, tally_name(self.split), description
        return replace(self.blend, outputs=outputs).with_size()


class CachePlanner:
    """Files are named under `folder`, which is empty or ends in a slash."""

    def __init__(self, data: TrainingData, folder: str = "") -> None:
        self._data = data
        self._folder = folder
        self._tokenizer = identifiers(data.tokenizer, data.version)
        self._matrix = None if data.split is None else _split_matrix(data.split)
        self._finder = ShardFinder()
        self._shards: dict[str, tuple[MegatronStore, str]] = {}

    def splits(self) -> list[PlannedSplit]:
        data, planned = self._data, []
        for sizes in data.sizes:
            spans = self._matrix or [(0.0, 1.0)] * len(SPLITS)
            for split, size, span, listed in zip(SPLITS, sizes, spans, data.lists, strict=True):
                if span is None or listed is None:
                    continue
                separate = data.separate_validation and split == "valid" and not self._matrix
                # Only a lone prefix under --split keeps its weight, and so is a blend of one.
                if separate or (
                    len(listed.prefixes) == 1 and not (listed.weights and self._matrix)
                ):
                    alone = (self._dataset(prefix, split, span, size) for prefix in listed.prefixes)
                    planned += [PlannedSplit(split, size, [task], None) for task, _ in alone]
                else:
                    planned.append(self._blend(listed, split, span, size))
        return planned

    def _blend(self, listed: DataList, split: Split, span: _Span, size: int | None) -> PlannedSplit:
        if len(listed.prefixes) > MAX_SOURCES:
            raise ConfigError(f"Megatron blends up to {MAX_SOURCES:,} shards", "Use larger shards.")
        wanted: Sequence[int | None] = [None] * len(listed.prefixes)
        if listed.weights:
            if size is None:
                raise UsageError(f"Megatron cannot weight {split} data under --full-validation")
            targets = [math.ceil(size * weight) for weight in normalized(listed.weights)]
            wanted = [math.ceil(target * (1 + self._data.surplus)) for target in targets]
        children = [
            self._dataset(p, split, span, n) for p, n in zip(listed.prefixes, wanted, strict=True)
        ]
        lengths = [task.samples for task, _ in children]
        if listed.weights:
            # Megatron normalizes twice, and the second time can change the last bit.
            weights, samples = normalized(normalized(listed.weights)), sum(targets)
        elif 0 in lengths:
            raise self._too_small(listed.prefixes[lengths.index(0)], split)
        else:
            weights = normalized(lengths)
            samples = sum(lengths) if size is None else min(size, sum(lengths))
        exhaustive = size is None
        name, description = _name_and_description(
            {
                "class": "BlendedDataset",
                "datasets": [key for _, key in children],
                "split": split,
                "weights": lengths if exhaustive else weights,
                "size": None if exhaustive else samples,
            },
            split,
        )
        blend = InterleaveTask(
            name=name,
            outputs=self._outputs(name, BLEND_ARRAYS),
            fingerprint=storage.checksum_of(np.array(lengths)),
            weights=weights,
            samples=samples,
            quotas=lengths if exhaustive else None,
            available=tuple(zip(listed.prefixes, lengths, strict=True)),
            description=description,
        )
        return PlannedSplit(split, size, [task for task, _ in children], blend.with_size())

    def _dataset(
        self, prefix: str, split: Split, span: _Span, asked: int | None
    ) -> tuple[GptIndexTask, _Key]:
        data = self._data
        store, fingerprint = self._shard(prefix)
        first, last = (round(edge * float(store.sequences)) for edge in span)
        tokens, checksum = 0, storage.Checksum()
        for block in store.sequence_lengths(first, last):
            tokens += int(block.sum(dtype=np.int64))
            checksum.update(block)
        if tokens < 2:
            raise self._too_small(prefix, split)
        key = {
            "class": "GPTDataset",
            "dataset_path": prefix,
            "num_samples": asked,
            "index_split": split,
            "random_seed": data.seed,
            "sequence_length": data.sequence_length,
            "split": data.split,
            "split_matrix": self._matrix,
            "tokenizer": self._tokenizer,
        }
        name, description = _name_and_description(key, split)
        task = GptIndexTask(
            name=name,
            outputs=self._outputs(name, STREAM_ARRAYS),
            fingerprint=f"{fingerprint}-{checksum}",
            prefix=storage.absolute(prefix),
            first=first,
            last=last,
            tokens=tokens,
            asked=asked,
            sequence_length=data.sequence_length,
            seed=data.seed,
            description=description,
        )
        return task.with_size(), key

    def _shard(self, prefix: str) -> tuple[MegatronStore, str]:
        if prefix not in self._shards:
            place = storage.absolute(prefix)
            taken_for_prefix = storage.stat(place) and format_of(place).read_by_megatron
            if taken_for_prefix and not megatron.FORMAT.owns(place):
                raise ConfigError(
                    f"Megatron needs each shard's prefix, and {prefix} is a folder or a file",
                    "Name each shard less its suffix, or use `dprep blend build` with `megatron:`.",
                )
            shard = SourceShard(place, self._finder)
            if not shard.format.read_by_megatron:
                raise ConfigError(
                    f"{prefix} is in {shard.format.name}'s format, which Megatron cannot read",
                    f"Write a copy with `dprep convert --format {megatron.FORMAT.name}`.",
                )
            store = MegatronStore(shard.prefix)
            if store.sequences >= 2**31:
                raise ConfigError(f"{prefix} has 2^31 sequences or more, too many for Megatron")
            self._shards[prefix] = store, shard.fingerprint
        return self._shards[prefix]

    def _too_small(self, prefix: str, split: Split) -> ConfigError:
        cure = f"Give {split} a larger share of the split, or 0"
        cure = cure if self._matrix else f"Take it off the {split} list"
        return ConfigError(
            f"the {split} split of {prefix} is empty: it has too few tokens for a sample",
            f"{cure}, and train with the same.",
        )

    def _outputs(self, name: str, arrays: Sequence[str]) -> tuple[str, ...]:
        # The description goes last, since Megatron takes a set of files that exist for a hit.
        return tuple(f"{self._folder}{name}-{file}" for file in (*arrays, DESCRIPTION))


def _name_and_description(key: _Key, split: Split) -> tuple[str, str]:
    description = json.dumps(key, indent=4)
    digest = key_of(description.encode())
    return f"{digest}-{key['class']}-{split}", description


def _split_matrix(split: str) -> list[_Span | None]:
    try:
        shares = [float(number) for number in re.findall(r"[.0-9]+", split)]
    except ValueError:
        shares = []
    if len(shares) > len(SPLITS) or not any(shares):
        raise UsageError(f"--split {split}: expected the shares of train, valid and test")
    # The first edge is the integer 0, and is hashed as one.
    edges = accumulate(normalized([*shares, 0.0, 0.0][: len(SPLITS)]), initial=0)
    return [(low, high) if high > low else None for low, high in pairwise(edges)]
