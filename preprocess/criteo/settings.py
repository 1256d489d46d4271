"""A conversion's settings: its flags, then the preset, a saved vocabulary and the defaults."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.units import parse_count
from dprep.formats.criteo.catalog import MultiHot, vocabulary_file
from dprep.formats.criteo.choices import Dense, Distribution, Ids
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.folder import open_folder
from dprep.formats.errors import InputError, UsageError
from dprep.formats.manifest import OutputFile
from dprep.preprocess.runner.choices import CriteoPreset, PathLike

Sizes = str | Sequence[int]

MAX_TABLE_SIZE = (1 << 31) - 1
_MAX_MULTI_HOT_SIZE = 10_000
_MAX_UINT32 = (1 << 32) - 1


class EarlierOutput(Struct, frozen=True):
    """The output that `--vocab-from` names. New files get its ids and dense scale."""

    folder: str
    ids: Ids
    dense: Dense
    dense_minimum: int
    vocabulary: list[OutputFile]

    def identity(self) -> str:
        parts = [str(self.dense_minimum), *(file.xxh3_128 for file in self.vocabulary)]
        return storage.checksum_of(" ".join(parts).encode())


class CriteoSettings(Struct, frozen=True, kw_only=True):
    ids: Ids
    min_count: int
    saved: EarlierOutput | None
    dense: Dense
    seed: int | None
    """None leaves the rows in order."""
    table_sizes: list[int] | None
    multi_hot: MultiHot | None

    @property
    def contiguous(self) -> bool:
        return self.ids == "contiguous"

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


class CriteoFlags(NamedTuple):
    """None stands for a flag that was left out."""

    ids: Ids | None = None
    min_count: int | None = None
    dense: Dense | None = None
    shuffle: bool | None = None
    seed: int | None = None
    table_sizes: Sizes | None = None
    multi_hot_sizes: Sizes | None = None
    multi_hot_distribution: Distribution | None = None


PRESETS: dict[CriteoPreset, CriteoFlags] = {
    "mlperf": CriteoFlags(
        ids="contiguous",
        dense="log",
        shuffle=True,
        table_sizes="40000000,39060,17295,7424,20265,3,7122,1543,63,40000000,3067956,405282,10,"
        "2209,11938,155,4,976,14,40000000,40000000,40000000,590152,12973,108,36",
        multi_hot_sizes="3,2,1,2,6,1,1,1,1,7,3,8,1,6,9,5,1,1,1,12,100,27,10,3,1,1",
    )
}


def resolve(
    flags: CriteoFlags, preset: CriteoPreset | None, vocab_from: PathLike | None
) -> CriteoSettings:
    if preset:
        given = {name: value for name, value in flags._asdict().items() if value is not None}
        flags = PRESETS[preset]._replace(**given)
    _refuse_unused_flags(flags, vocab_from is not None)
    table_sizes = _parse_sizes(flags.table_sizes, "--table-sizes", MAX_TABLE_SIZE)
    sizes = _parse_sizes(flags.multi_hot_sizes, "--multi-hot-sizes", _MAX_MULTI_HOT_SIZE)
    for flag, value in (("--seed", flags.seed), ("--min-count", flags.min_count)):
        if value is not None and not 0 <= value <= _MAX_UINT32:
            raise UsageError(f"{flag} {value}: expected 0 to {_MAX_UINT32}")
    saved = None if vocab_from is None else _open_saved(vocab_from, flags)
    return CriteoSettings(
        ids=saved.ids if saved else flags.ids or "contiguous",
        min_count=max(1, flags.min_count or 1),
        saved=saved,
        dense=saved.dense if saved else flags.dense or "log",
        seed=(flags.seed or 0) if flags.shuffle else None,
        table_sizes=table_sizes,
        multi_hot=MultiHot(sizes, flags.multi_hot_distribution or "uniform") if sizes else None,
    )


def _refuse_unused_flags(flags: CriteoFlags, has_vocabulary: bool) -> None:
    """A flag that would have no effect is probably a mistake."""
    if (flags.min_count or 0) > 1 and (flags.ids == "raw" or has_vocabulary):
        other = "--vocab-from" if has_vocabulary else "--ids raw"
        raise UsageError(f"--min-count applies to a new vocabulary, and {other} builds none")
    if flags.seed and not flags.shuffle:
        raise UsageError("--seed needs --shuffle")
    if flags.multi_hot_sizes is None and flags.multi_hot_distribution:
        raise UsageError("--multi-hot-distribution needs --multi-hot-sizes")
    if flags.multi_hot_sizes is not None and flags.table_sizes is None:
        raise UsageError(
            "--multi-hot-sizes needs --table-sizes, since its ids are drawn from each table",
            "Pass the sizes that the trainer gets as --num_embeddings_per_feature.",
        )


def _parse_sizes(given: Sizes | None, flag: str, highest: int) -> list[int] | None:
    if given is None:
        return None
    expected = f"{flag}: expected {SPARSE} comma-separated numbers from 1 to {highest}"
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


def _open_saved(path: PathLike, flags: CriteoFlags) -> EarlierOutput:
    folder = open_folder(path)
    if not (catalog := folder.catalog):
        raise InputError(
            f"{folder.path} has no saved vocabulary, since dprep did not write it",
            "Convert the earlier days with dprep.",
        )
    for flag, asked, used in (
        ("--ids", flags.ids, catalog.ids),
        ("--dense", flags.dense, catalog.dense),
    ):
        if asked not in (None, used):
            raise UsageError(
                f"{flag} {asked} contradicts --vocab-from: {folder.path} has {flag} {used}",
                f"Leave out {flag}.",
            )
    names = {vocabulary_file(column) for column in range(SPARSE)}
    vocabulary = [file for file in folder.files if file.name in names]
    return EarlierOutput(folder.path, catalog.ids, catalog.dense, catalog.dense_minimum, vocabulary)
