"""What a conversion is asked for, once the preset, a saved vocabulary and defaults have spoken."""

import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.units import parse_count
from dprep.formats.criteo.catalog import MultiHot, vocabulary_file
from dprep.formats.criteo.choices import Dense, Distribution, Ids
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.folder import open_folder
from dprep.formats.errors import InputError, UsageError
from dprep.formats.manifest import OutputFile
from dprep.preprocess.runner.choices import CriteoPreset

Sizes = str | Sequence[int]

MAX_TABLE_SIZE = (1 << 31) - 1
_MAX_MULTI_HOT_SIZE = 10_000
_MAX_UINT32 = (1 << 32) - 1


class Saved(Struct, frozen=True):
    """An earlier conversion, whose ids and dense scale new files take."""

    folder: str
    ids: Ids
    dense: Dense
    dense_minimum: int
    vocabulary: list[OutputFile]

    def identity(self) -> str:
        parts = [str(self.dense_minimum), *(file.xxh3_128 for file in self.vocabulary)]
        return storage.checksum_of(" ".join(parts).encode())


class Settings(Struct, frozen=True, kw_only=True):
    ids: Ids
    min_count: int
    saved: Saved | None
    dense: Dense
    seed: int | None
    """None leaves the rows in order."""
    table_sizes: list[int] | None
    multi_hot: MultiHot | None

    def as_flags(self) -> dict[str, Any]:
        return {
            "ids": self.ids,
            "min_count": self.min_count,
            "vocab_from": self.saved and self.saved.identity(),
            "dense": self.dense,
            "shuffle": self.seed is not None,
            "seed": self.seed,
            "table_sizes": self.table_sizes,
            "multi_hot_sizes": self.multi_hot and self.multi_hot.sizes,
            "multi_hot_distribution": self.multi_hot and self.multi_hot.distribution,
        }


@dataclass(frozen=True, kw_only=True)
class Request:
    """The flags as they were given. None is a flag that was left out."""

    ids: Ids | None = None
    min_count: int | None = None
    dense: Dense | None = None
    shuffle: bool | None = None
    seed: int | None = None
    table_sizes: Sizes | None = None
    multi_hot_sizes: Sizes | None = None
    multi_hot_distribution: Distribution | None = None

    def over(self, defaults: "Request") -> "Request":
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(defaults, **{name: v for name, v in given.items() if v is not None})


PRESETS: dict[CriteoPreset, Request] = {
    "mlperf": Request(
        ids="contiguous",
        dense="log",
        shuffle=True,
        table_sizes="40000000,39060,17295,7424,20265,3,7122,1543,63,40000000,3067956,405282,10,"
        "2209,11938,155,4,976,14,40000000,40000000,40000000,590152,12973,108,36",
        multi_hot_sizes="3,2,1,2,6,1,1,1,1,7,3,8,1,6,9,5,1,1,1,12,100,27,10,3,1,1",
    )
}


def resolve(
    request: Request, preset: CriteoPreset | None, vocab_from: str | os.PathLike[str] | None
) -> Settings:
    request = request.over(PRESETS[preset]) if preset else request
    _refuse_idle_flags(request, vocab_from is not None)
    table_sizes = _sizes(request.table_sizes, "--table-sizes", MAX_TABLE_SIZE)
    sizes = _sizes(request.multi_hot_sizes, "--multi-hot-sizes", _MAX_MULTI_HOT_SIZE)
    for flag, value in (("--seed", request.seed), ("--min-count", request.min_count)):
        if value is not None and not 0 <= value <= _MAX_UINT32:
            raise UsageError(f"{flag} {value}: expected 0 to {_MAX_UINT32}")
    saved = None if vocab_from is None else _saved(vocab_from, request)
    return Settings(
        ids=saved.ids if saved else request.ids or "contiguous",
        min_count=max(1, request.min_count or 1),
        saved=saved,
        dense=saved.dense if saved else request.dense or "log",
        seed=(request.seed or 0) if request.shuffle else None,
        table_sizes=table_sizes,
        multi_hot=MultiHot(sizes, request.multi_hot_distribution or "uniform") if sizes else None,
    )


def _refuse_idle_flags(request: Request, has_vocabulary: bool) -> None:
    """A flag that would have no effect is more likely a mistake than a wish."""
    if (request.min_count or 0) > 1 and (request.ids == "raw" or has_vocabulary):
        other = "--vocab-from" if has_vocabulary else "--ids raw"
        raise UsageError(f"--min-count shapes a new vocabulary, and {other} builds none")
    if request.seed and not request.shuffle:
        raise UsageError("--seed needs --shuffle")
    if request.multi_hot_sizes is None and request.multi_hot_distribution:
        raise UsageError("--multi-hot-distribution needs --multi-hot-sizes")
    if request.multi_hot_sizes is not None and request.table_sizes is None:
        raise UsageError(
            "--multi-hot-sizes needs --table-sizes, since its ids are drawn from each table",
            "Pass the sizes that the trainer gets as --num_embeddings_per_feature.",
        )


def _sizes(given: Sizes | None, flag: str, highest: int) -> list[int] | None:
    if given is None:
        return None
    expected = f"{flag}: expected {SPARSE} numbers from 1 to {highest}, between commas"
    try:
        numbers: Iterable[Any] = (
            map(parse_count, given.split(",")) if isinstance(given, str) else given
        )
        sizes = list(map(operator.index, numbers))
    except TypeError:
        raise UsageError(f"{expected}, found {given!r}") from None
    if len(sizes) != SPARSE:
        raise UsageError(f"{expected}, found {len(sizes)} of them")
    if wrong := [size for size in sizes if not 1 <= size <= highest]:
        raise UsageError(f"{expected}, found {wrong[0]}")
    return sizes


def _saved(path: str | os.PathLike[str], request: Request) -> Saved:
    folder = open_folder(path)
    if not (catalog := folder.catalog):
        raise InputError(
            f"{folder.path} has no saved vocabulary, since dprep did not write it",
            "Convert the earlier days with dprep.",
        )
    for flag, asked, used in (
        ("--ids", request.ids, catalog.ids),
        ("--dense", request.dense, catalog.dense),
    ):
        if asked not in (None, used):
            raise UsageError(
                f"{flag} {asked} contradicts --vocab-from: {folder.path} has {flag} {used}",
                f"Leave out {flag}.",
            )
    names = {vocabulary_file(column) for column in range(SPARSE)}
    vocabulary = [file for file in folder.files if file.name in names]
    return Saved(folder.path, catalog.ids, catalog.dense, catalog.dense_minimum, vocabulary)
