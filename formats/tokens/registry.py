"""The three token formats behind one set of functions.

A shard is named by its prefix, which is what its files' names start with: `shard` for Megatron's
`shard.bin`, `shard.ds` for nanotron's, and `shard_input_ids` for Fengshen's `shard_input_ids.bin`.
"""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import UsageError
from dprep.formats.inputs import natural_key
from dprep.formats.tokens import fengshen, megatron, nanotron
from dprep.formats.tokens.choices import TokenFormat
from dprep.formats.tokens.store import MASK_SUFFIX, FileMaker, TokenStore, TokenWriter


class _Format(NamedTuple):
    open: Callable[[str], TokenStore]
    suffixes: tuple[str, str]
    """Of the data and the index."""
    dtypes: tuple[str, ...]
    """The first that fits is the default."""


_FORMATS: dict[TokenFormat, _Format] = {
    "megatron": _Format(
        megatron.MegatronStore,
        megatron.SUFFIXES,
        ("uint16", "int32", "int64", "int16", "uint8", "int8"),
    ),
    "nanotron": _Format(nanotron.NanotronStore, nanotron.SUFFIXES, ("uint16", "uint32")),
    "fengshen": _Format(fengshen.FengshenStore, fengshen.SUFFIXES, ("int64",)),
}


def format_of(prefix: str) -> TokenFormat:
    if storage.stat(f"{prefix}.idx"):
        return "megatron"
    if prefix.endswith(nanotron.EXTENSION):
        return "nanotron"
    fengshens = storage.stat(f"{prefix}.npy") or prefix.endswith(f"_{fengshen.TOKENS}")
    return "fengshen" if fengshens else "megatron"


def open_store(prefix: str, format: TokenFormat | None = None) -> TokenStore:
    return _FORMATS[format or format_of(prefix)].open(prefix)


def files_of(prefix: str, format: TokenFormat | None = None) -> list[str]:
    """The files that decide a shard's documents: its data, its index, and any loss mask."""
    format = format or format_of(prefix)
    mask = f"{fengshen.mask_prefix(prefix)}.bin" if format == "fengshen" else prefix + MASK_SUFFIX
    files = [prefix + suffix for suffix in _FORMATS[format].suffixes]
    return [*files, mask] if storage.stat(mask) else files


def is_shard(prefix: str) -> bool:
    """Whether it has either of its two files."""
    names = _FORMATS[format_of(prefix)].suffixes
    return any(storage.file_size(prefix + suffix) is not None for suffix in names)


def prefixes_of(paths: Iterable[str]) -> list[str]:
    """The shards that these files belong to, in natural order."""
    found = set()
    for path in paths:
        stem, suffix = os.path.splitext(path)
        if suffix == nanotron.EXTENSION:
            found.add(path)
        elif (
            suffix in megatron.SUFFIXES
            or (suffix == ".index" and stem.endswith(nanotron.EXTENSION))
            or (suffix == ".npy" and _is_fengshens(stem))
        ):
            found.add(stem)
    return sorted(found, key=natural_key)


def _is_fengshens(stem: str) -> bool:
    return stem.endswith(f"_{fengshen.TOKENS}") or storage.stat(f"{stem}.bin") is not None


def choose_dtype(format: TokenFormat, highest: int, wanted: str | None = None) -> str:
    """The format's type for ids up to `highest`. One that is wanted may be too narrow."""
    allowed = _FORMATS[format].dtypes
    if wanted is None:
        return next((name for name in allowed if highest <= np.iinfo(name).max), allowed[-1])
    if wanted not in allowed:
        raise UsageError(
            f"--dtype {wanted}: {format}'s files hold {' or '.join(allowed)}", "Leave out --dtype."
        )
    return wanted


class Layout(Struct, frozen=True):
    """How shards are to be written."""

    format: TokenFormat
    dtype: str
    masked: bool = False
    tokenizer: str | None = None
    """The name that nanotron's metadata gives."""

    def prefix(self, name: str, tensor: str = fengshen.TOKENS) -> str:
        ending = {"megatron": "", "nanotron": nanotron.EXTENSION, "fengshen": f"_{tensor}"}
        return name + ending[self.format]

    def files(self, prefix: str) -> list[str]:
        files = [prefix + suffix for suffix in _FORMATS[self.format].suffixes]
        if self.format == "nanotron":
            files.append(prefix + nanotron.METADATA_SUFFIX)
        if self.masked and self.format == "fengshen":
            files += [fengshen.mask_prefix(prefix) + suffix for suffix in fengshen.SUFFIXES]
        elif self.masked:
            files.append(prefix + MASK_SUFFIX)
        return files

    def writer(self, files: FileMaker, prefix: str) -> TokenWriter:
        match self.format:
            case "megatron":
                return megatron.MegatronWriter(files, prefix, self.dtype, masked=self.masked)
            case "nanotron":
                return nanotron.NanotronWriter(
                    files, prefix, self.dtype, masked=self.masked, tokenizer=self.tokenizer
                )
            case "fengshen":
                return fengshen.FengshenWriter(files, prefix, masked=self.masked)
