"""Rows of named tensors, from shards in any of the token formats."""

import operator
import os
import warnings
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import DamagedError, InputError, UsageError, extra_needed, list_choices
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens.collection import ShardFinder
from dprep.formats.tokens.fengshen import FengshenStore
from dprep.formats.tokens.left_out import nested_warnings
from dprep.formats.tokens.store import MASK, TOKENS, Lookup, TokenStore

with extra_needed("torch"):
    import torch
    from torch.utils.data import Dataset

PathLike = str | os.PathLike[str]
Row = dict[str, torch.Tensor]


class _TensorSource(NamedTuple):
    store: TokenStore
    is_mask: bool


class MMapIndexDataset(Dataset[Row]):
    """A path is the `P` of Fengshen's `P_TENSOR.bin`, or anything else that names shards."""

    def __init__(
        self,
        datapaths: PathLike | Iterable[PathLike],
        input_tensor_name: str | Iterable[str] = (TOKENS,),
    ) -> None:
        paths = [datapaths] if isinstance(datapaths, str | os.PathLike) else list(datapaths)
        names = [input_tensor_name] if isinstance(input_tensor_name, str) else [*input_tensor_name]
        if not names:
            raise UsageError("input_tensor_name is empty", "Name a tensor, such as input_ids.")
        finder = ShardFinder(*names)
        prefixes = [prefix for path in paths for prefix in finder.prefixes(storage.absolute(path))]
        for warning in nested_warnings(map(storage.absolute, paths)):
            warnings.warn(warning, stacklevel=2)
        self._shards = [_open_shard(prefix, names, finder) for prefix in prefixes]
        self._first_rows = [0, *accumulate(s[names[0]].store.documents for s in self._shards)]
        self._files = RandomAccess()
        self._lookups: dict[tuple[int, str], Lookup] = {}

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, idx: int) -> Row:
        if not -len(self) <= (number := operator.index(idx)) < len(self):
            raise IndexError(f"row {number} is outside 0 to {len(self) - 1}")
        shard = bisect_right(self._first_rows, number := number % len(self)) - 1
        row = number - self._first_rows[shard]
        return {name: self._read(shard, name, row) for name in self._shards[shard]}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": RandomAccess(), "_lookups": {}}

    def _read(self, shard: int, name: str, row: int) -> torch.Tensor:
        store, is_mask = self._shards[shard][name]
        if (lookup := self._lookups.get((shard, name))) is None:
            lookup = self._lookups[shard, name] = store.lookup(self._files)
        start, end = lookup.extent(row)
        if not 0 <= start <= end <= store.tokens:
            raise DamagedError(
                f"{store.index_path}: row {row} runs from {start} to {end}, "
                f"and there are {store.tokens:,} values",
                f"To find the damage, run: dprep inspect {store.data_path} --verify",
            )
        if is_mask and lookup.loss_mask:
            return torch.from_numpy(lookup.loss_mask(start, end).astype(np.int64))
        values = np.frombuffer(lookup.tokens[start:end], lookup.dtype)
        return torch.from_numpy(values.astype(np.int64))


def _open_shard(prefix: str, names: list[str], finder: ShardFinder) -> dict[str, _TensorSource]:
    main, present = finder.open(prefix), finder.tensors(prefix)
    tensors = {}
    for name in names:
        if name in present:
            store = main if present[name] == prefix else FengshenStore(present[name])
            tensors[name] = _TensorSource(store, is_mask=False)
        elif name == MASK and main.has_mask:
            tensors[name] = _TensorSource(main, is_mask=True)
        else:
            raise InputError(
                f"{prefix} has no tensor {name!r}, only {list_choices(name, present)}",
                "Check --input_tensor_name.",
            )
        main.require_as_long(tensors[name].store)
    return tensors
