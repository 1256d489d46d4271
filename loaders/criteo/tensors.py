"""A batch: torchrec's `Batch` where torchrec is installed, and plain tensors otherwise."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dprep.formats.criteo.columns import SPARSE_NAMES


class PlainBatch(NamedTuple):
    dense_features: Tensor
    sparse_features: Tensor
    """Shaped (rows, ids of a row): one column for each feature, or its multi-hot ids in turn."""
    labels: Tensor

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "PlainBatch":
        return PlainBatch(*(tensor.to(device, non_blocking=non_blocking) for tensor in self))


Batch = Any
"""A `torchrec.datasets.utils.Batch` or a `PlainBatch`."""


@cache
def has_torchrec() -> bool:
    # A torchrec that is installed but broken should raise, not change the batches' type.
    return find_spec("torchrec") is not None


def make_batch(
    dense: Tensor, values: Tensor, widths: Sequence[int], labels: Tensor, offset_type: torch.dtype
) -> Batch:
    """`values` holds each feature in turn, with `widths[feature]` ids for each row."""
    rows = len(dense)
    length_per_key = [rows * width for width in widths]
    if not has_torchrec():
        features = [feature.view(rows, -1) for feature in torch.split(values, length_per_key)]
        return PlainBatch(dense, torch.cat(features, dim=1), labels)

    from torchrec.datasets import utils
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

    lengths = torch.tensor(widths, dtype=torch.int32)[:, None].expand(-1, rows).flatten()
    offsets = torch.zeros(len(lengths) + 1, dtype=offset_type)
    torch.cumsum(lengths, 0, dtype=offset_type, out=offsets[1:])
    sparse = KeyedJaggedTensor(
        keys=SPARSE_NAMES,
        values=values,
        lengths=lengths.contiguous(),
        offsets=offsets,
        stride=rows,
        length_per_key=length_per_key,
        offset_per_key=[0, *accumulate(length_per_key)],
        index_per_key={name: index for index, name in enumerate(SPARSE_NAMES)},
    )
    return utils.Batch(dense_features=dense, sparse_features=sparse, labels=labels)
