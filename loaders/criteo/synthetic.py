"""Random batches, for trying a model without data."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import torch
from torch.utils.data import IterableDataset

from dprep.formats.criteo.columns import DENSE, SPARSE
from dprep.loaders.criteo.batches import checked_sizes
from dprep.loaders.criteo.tensors import Batch, make_batch

_DISTINCT_BATCHES = 10


class RandomBatches(IterableDataset[Batch]):
    """Ten batches, over and over: those of torchrec's `RandomRecDataset` for the same seed."""

    def __init__(
        self,
        batch_size: int,
        table_sizes: Sequence[int],
        *,
        batches: int | None = None,
        seed: int | None = None,
    ) -> None:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        sizes = checked_sizes(table_sizes).tolist()
        self._batches = [_batch(batch_size, sizes, generator) for _ in range(_DISTINCT_BATCHES)]
        self._count = batches

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("random batches without a limit have no length")
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        return islice(cycle(self._batches), self._count)


def _batch(rows: int, table_sizes: list[int], generator: torch.Generator | None) -> Batch:
    features = []
    for size in table_sizes:
        # torchrec draws each row's length, from 1 to 1, and that moves the generator on.
        torch.randint(1, 2, (rows,), dtype=torch.int32, generator=generator)
        features.append(torch.randint(size, (rows,), generator=generator))
    dense = torch.randn(rows, DENSE, generator=generator)
    labels = torch.randint(2, (rows,), generator=generator)
    return make_batch(dense, torch.cat(features), [1] * SPARSE, labels, offset_type=torch.int32)
