"""A drop-in replacement for `get_dataloader` in dlrm's `torchrec_dlrm/data/dlrm_dataloader.py`."""

from argparse import Namespace
from typing import Any

from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.stages import HELD_OUT_BY_NAME, stages_of
from dprep.formats.errors import UsageError
from dprep.loaders.criteo.batches import CriteoBatches, Folders, checked_stage, open_folders
from dprep.loaders.criteo.synthetic import RandomBatches
from dprep.loaders.criteo.tensors import Batch

_DATASETS = "criteo_1tb", "criteo_kaggle", "criteo_1t"  # the last is dlrm_main.py's default
_RANDOM_TABLE_SIZE = 100


def get_dataloader(args: Namespace, backend: str, stage: str) -> DataLoader[Batch]:
    """The loader that dlrm_main.py's arguments ask for. Only `batch_size` must be among them."""
    stage = checked_stage(stage)
    batch_size = args.batch_size if stage == "train" else _get(args, "test_batch_size")
    batch_size = args.batch_size if batch_size is None else batch_size
    one_hot = _get(args, "in_memory_binary_criteo_path")
    folder = _get(args, "synthetic_multi_hot_criteo_path") if one_hot is None else one_hot
    batches: IterableDataset[Batch]
    if folder is None:
        batches = _random_batches(args, stage, batch_size)
    else:
        batches = _stored_batches(args, stage, batch_size, folder, multi_hot=one_hot is None)
    pin_memory = getattr(args, "pin_memory", backend == "nccl")
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged, pin_memory=pin_memory)


def _random_batches(args: Namespace, stage: str, batch_size: int) -> RandomBatches:
    same_size = [_get(args, "num_embeddings") or _RANDOM_TABLE_SIZE] * SPARSE
    return RandomBatches(
        batch_size,
        _get(args, "num_embeddings_per_feature", same_size),
        batches=_get(args, f"limit_{stage}_batches"),
        seed=_get(args, "seed"),
    )


def _stored_batches(
    args: Namespace, stage: str, batch_size: int, folder: Folders, *, multi_hot: bool
) -> CriteoBatches:
    if (dataset := _get(args, "dataset_name", _DATASETS[0])) not in _DATASETS:
        raise UsageError(f"dataset_name={dataset!r}: expected one of {', '.join(_DATASETS)}")
    table_sizes = _get(args, "num_embeddings", _get(args, "num_embeddings_per_feature"))
    return CriteoBatches(
        folder,
        stage,
        batch_size,
        *_rank_and_world_size(),
        start_batch=_get(args, "start_batch", 0) if stage == "train" else 0,
        drop_last=stage == "train" and _get(args, "drop_last_training_batch", False),
        multi_hot=multi_hot,
        table_sizes=table_sizes,
        # With mapped files, torchrec takes the modulo batch by batch, which makes the ids int64.
        long_ids=_get(args, "mmap_mode", False) and table_sizes is not None and not multi_hot,
        shuffle_batches=_get(args, "shuffle_batches", False),
        shuffle_training_set=_get(args, "shuffle_training_set", False),
        # Without a common seed, the ranks' shares of a shuffled training set would overlap.
        seed=_get(args, "seed", 0),
        days=_days(folder, kaggle=dataset == "criteo_kaggle"),
    )


def _rank_and_world_size() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _days(folder: Folders, *, kaggle: bool) -> list[str] | None:
    """dlrm takes `train`, or day_0 to day_23, by their names, whatever else the folder holds.

    Days that are held out by their names, or have no labels, still serve their own stages.
    """
    first, *later = open_folders(folder)
    days = [day.describe() for day in first.days]
    wanted = ["train"] if kaggle else [f"day_{number}" for number in range(24)]
    if later or not (kaggle or {day.name for day in days} >= set(wanted)):
        return None
    stages = zip(days, stages_of(days), strict=True)
    others = [day.name for day, stage in stages if stage in {*HELD_OUT_BY_NAME, "predict"}]
    return list(dict.fromkeys(wanted + others))


def _get(args: Namespace, name: str, default: Any = None) -> Any:
    return default if (value := getattr(args, name, None)) is None else value


def _unchanged(batch: Batch) -> Batch:
    return batch
