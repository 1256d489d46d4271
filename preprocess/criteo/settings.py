"""A conversion's settings: its flags, then the preset, a saved vocabulary and the defaults."""

import operator
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.units import parse_count, parse_number
from dprep.formats.criteo.catalog import CriteoCatalog, MultiHot
from dprep.formats.criteo.choices import CriteoFormat, Dense, Distribution, FitOn, Ids
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.folder import open_folder
from dprep.formats.errors import InputError, UsageError
from dprep.formats.manifest import OutputFile
from dprep.preprocess.runner.choices import CriteoPreset, PathLike

Sizes = str | int | Sequence[int]
Shares = str | Sequence[float]

NUMBERED_DAY = re.compile(r"day_[0-9]+")
MAX_TABLE_SIZE = (1 << 31) - 1
_MAX_MULTI_HOT_SIZE = 10_000
_MAX_UINT32 = (1 << 32) - 1
_DLRM_FLAGS = {"format", "memory_map", "max_ind_range", "sub_sample", "shuffle", "seed"}
_DLRM_FIXED = {"ids": "contiguous", "dense": "raw", "fit_on": "all", "min_count": 1}


class EarlierOutput(Struct, frozen=True):
    """What `--vocab-from` or `--extend-vocab` names. New files get its ids and dense scale."""

    folder: str
    catalog: CriteoCatalog
    vocabulary: list[OutputFile]
    vocabularies: list[str]
    extended: bool
    """Whether new values get ids of their own."""

    def identity(self) -> str:
        parts = [str(self.catalog.dense_minimum), *(file.xxh3_128 for file in self.vocabulary)]
        return storage.checksum_of(" ".join(parts).encode())

    @property
    def flag(self) -> str:
        return "--extend-vocab" if self.extended else "--vocab-from"

    @property
    def next_day(self) -> int:
        days = [day.name for day in self.catalog.days if day.labelled]
        numbers = [int(name[4:]) for name in days if NUMBERED_DAY.fullmatch(name)]
        return max(numbers) + 1 if numbers else self.catalog.days_before + len(days)


class CriteoSettings(Struct, frozen=True, kw_only=True):
    format: CriteoFormat
    memory_map: bool
    ids: Ids
    min_count: int
    max_ind_range: int | None
    saved: EarlierOutput | None
    fit_on: FitOn
    dense: Dense
    split: list[str] | None
    """The shares of train, valid and test, as fractions such as `4/5`."""
    sub_sample: float
    shuffle: bool
    seed: int
    table_sizes: list[int] | None
    multi_hot: MultiHot | None

    @property
    def contiguous(self) -> bool:
        return self.ids == "contiguous"

    @property
    def for_dlrm(self) -> bool:
        return self.format != "torchrec"

    @property
    def extended(self) -> EarlierOutput | None:
        return self.saved if self.saved and self.saved.extended else None

    @property
    def first_day(self) -> int:
        return self.extended.next_day if self.extended else 0

    def dense_minimum(self, lowest: int) -> int:
        """The m of the dense scale, for a job whose own rows give `lowest`."""
        return self.saved.catalog.dense_minimum if self.saved else lowest

    def as_flags(self) -> dict[str, Any]:
        # Those that came after the first release count only when used, so its jobs stay finished.
        later = {
            "format": self.for_dlrm and self.format,
            "memory_map": self.memory_map,
            "max_ind_range": self.max_ind_range,
            "extend_vocab": self.extended and self.extended.identity(),
            "fit_on": self.fit_on == "train" and self.fit_on,
            "split": self.split and ",".join(self.split),
            "sub_sample": self.sub_sample,
        }
        return {
            "ids": self.ids,
            "min_count": self.min_count,
            "vocab_from": self.saved.identity() if self.saved and not self.extended else None,
            "dense": self.dense,
            "shuffle": self.shuffle,
            "seed": self.seed if self.shuffle or self.sub_sample else None,
            "table_sizes": self.table_sizes,
            "multi_hot_sizes": self.multi_hot and self.multi_hot.sizes,
            "multi_hot_distribution": self.multi_hot and self.multi_hot.distribution,
            **{name: value for name, value in later.items() if value},
        }


class CriteoFlags(NamedTuple):
    """None stands for a flag that was left out."""

    format: CriteoFormat = "torchrec"
    memory_map: bool = False
    preset: CriteoPreset | None = None
    ids: Ids | None = None
    min_count: int | None = None
    max_ind_range: int | None = None
    vocab_from: PathLike | None = None
    extend_vocab: PathLike | None = None
    fit_on: FitOn | None = None
    dense: Dense | None = None
    split: Shares | None = None
    sub_sample: float | None = None
    shuffle: bool | None = None
    seed: int | None = None
    table_sizes: Sizes | None = None
    multi_hot_sizes: Sizes | None = None
    multi_hot_distribution: Distribution | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def builds_vocabulary(self) -> bool:
        return self.ids != "raw" and self.vocab_from is None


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


def resolve(flags: CriteoFlags) -> CriteoSettings:
    if flags.format != "torchrec":
        flags = _for_dlrm(flags)
    if flags.preset:
        flags = PRESETS[flags.preset]._replace(**flags.given)
    for flag, value, low, high in (
        ("--seed", flags.seed, 0, _MAX_UINT32),
        ("--min-count", flags.min_count, 0, _MAX_UINT32),
        ("--max-ind-range", flags.max_ind_range, 1, MAX_TABLE_SIZE),
        ("--sub-sample", flags.sub_sample, 0, 1),
    ):
        if value is not None and not low <= value <= high:
            raise UsageError(f"{flag} {value}: expected {low} to {high}")
    if saved := _open_saved(flags):
        flags = _follow(saved, flags)
    _refuse_unused_flags(flags)
    sizes = _parse_sizes(flags.multi_hot_sizes, "--multi-hot-sizes", _MAX_MULTI_HOT_SIZE)
    split = None if flags.split is None else _parse_split(flags.split)
    return CriteoSettings(
        format=flags.format,
        memory_map=flags.memory_map,
        ids=flags.ids or "contiguous",
        min_count=max(1, flags.min_count or 1),
        max_ind_range=flags.max_ind_range,
        saved=saved,
        fit_on=flags.fit_on or ("train" if split and flags.builds_vocabulary else "all"),
        dense=flags.dense or "log",
        split=split,
        sub_sample=float(flags.sub_sample or 0),
        shuffle=bool(flags.shuffle),
        seed=flags.seed or 0,
        table_sizes=_parse_sizes(flags.table_sizes, "--table-sizes", MAX_TABLE_SIZE),
        multi_hot=MultiHot(sizes, flags.multi_hot_distribution or "uniform") if sizes else None,
    )


def _for_dlrm(flags: CriteoFlags) -> CriteoFlags:
    for name, value in flags.given.items():
        if name not in _DLRM_FLAGS and value != _DLRM_FIXED.get(name):
            raise UsageError(
                f"--{name.replace('_', '-')} does not go with --format {flags.format}: its trainer "
                "takes plain integers, an id for every value, and holds out the last day",
                "Leave out one of the two.",
            )
    return flags._replace(dense="raw")


def _refuse_unused_flags(flags: CriteoFlags) -> None:
    """A flag that would have no effect is probably a mistake."""
    fitting = {"--min-count": (flags.min_count or 0) > 1, "--fit-on": flags.fit_on == "train"}
    for flag in (flag for flag, used in fitting.items() if used and not flags.builds_vocabulary):
        other = "--ids raw" if flags.vocab_from is None else "--vocab-from"
        raise UsageError(f"{flag} applies to a new vocabulary, and {other} builds none")
    if flags.seed and not flags.shuffle and flags.sub_sample is None:
        raise UsageError("--seed needs --shuffle or --sub-sample")
    if flags.memory_map and flags.format == "torchrec":
        raise UsageError("--memory-map needs --format dlrm")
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
    expected = f"{flag}: expected one number or {SPARSE}, comma-separated, from 1 to {highest}"
    numbers: Any = map(parse_count, given.split(",")) if isinstance(given, str) else given
    try:
        sizes = list(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
    except TypeError:
        raise UsageError(f"{expected}, found {given!r}") from None
    if len(sizes) not in (1, SPARSE):
        raise UsageError(f"{expected}, found {len(sizes)} of them")
    if wrong := [size for size in sizes if not 1 <= size <= highest]:
        raise UsageError(f"{expected}, found {wrong[0]}")
    return sizes * (SPARSE // len(sizes))


def _parse_split(given: Shares) -> list[str]:
    words = re.split("[,:/]", given) if isinstance(given, str) else list(map(str, given))
    shares = [share for share in map(parse_number, words) if share is not None]
    percentages = {"%" in word for word in words if parse_number(word)}
    if not (len(shares) == len(words) == 3 and shares[0] and len(percentages) == 1):
        raise UsageError(
            f"--split {given}: expected the shares of train, valid and test, with train's above 0",
            "Write all three alike, as in 8,1,1 or 90%,0,10%.",
        )
    return [str(Fraction(share, sum(shares))) for share in shares]


def _open_saved(flags: CriteoFlags) -> EarlierOutput | None:
    paths = [path for path in (flags.vocab_from, flags.extend_vocab) if path is not None]
    if len(paths) > 1:
        raise UsageError(
            "--vocab-from keeps a vocabulary as it is, and --extend-vocab adds to it",
            "Leave out one of the two.",
        )
    if not paths:
        return None
    folder, extended = open_folder(paths[0]), flags.vocab_from is None
    if not folder.catalog:
        raise InputError(
            f"{folder.path} has no saved vocabulary, since dprep did not write it",
            "Convert the earlier days with dprep.",
        )
    vocabularies = folder.vocabulary, folder.vocabularies
    return EarlierOutput(folder.path, folder.catalog, *vocabularies, extended)


def _follow(saved: EarlierOutput, flags: CriteoFlags) -> CriteoFlags:
    kept = {name: getattr(saved.catalog, name) for name in ("ids", "dense", "max_ind_range")}
    for name, used in kept.items():
        if (asked := getattr(flags, name)) not in (None, used):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(
                f"{flag} {asked} contradicts {saved.flag}: {saved.folder} has "
                + (f"{flag} {used}" if used else "none"),
                f"Leave out {flag}.",
            )
    if saved.extended and saved.catalog.folds_ids and flags.table_sizes is None:
        kept["table_sizes"] = saved.catalog.table_sizes  # other sizes would move the old ids' rows
    return flags._replace(**kept)
