"""A built blend as a torch dataset."""

from typing import Any

from dprep.formats.errors import extra_needed
from dprep.loaders.arrays import Array, Blend
from dprep.loaders.sampler import RankSampler

with extra_needed("torch"):
    import torch
    from torch.utils.data import DataLoader, Dataset

Item = dict[str, torch.Tensor]


class BlendDataset(Blend[torch.Tensor], Dataset[Item]):
    """The samples of a blend as tensors. See docs/loaders.md."""

    def _convert(self, arrays: dict[str, Array]) -> Item:
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def build_dataloader(
    data: BlendDataset,
    micro_batch_size: int,
    rank: int = 0,
    world_size: int = 1,
    consumed_samples: int = 0,
    num_workers: int = 0,
    **options: Any,
) -> DataLoader[Item]:
    """One rank's micro-batches, each read in one call. `options` go to torch's `DataLoader`."""
    sampler = RankSampler(len(data), micro_batch_size, rank, world_size, consumed_samples)
    if options.get("collate_fn"):  # which expects a list of items
        return DataLoader(data, batch_sampler=sampler, num_workers=num_workers, **options)
    return DataLoader(data, batch_size=None, sampler=sampler, num_workers=num_workers, **options)
