"""A built blend as nanotron's trainer takes it. See docs/nanotron.md."""

import importlib
import random
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.errors import UsageError, extra_needed
from dprep.loaders.blend import BlendDataset
from dprep.loaders.sampler import check_sampler

with extra_needed("torch"):
    import torch
    from torch.utils.data import DataLoader, Dataset

Array = npt.NDArray[Any]
Arrays = dict[str, Array]

_MEGATRONS_OPTIONS = "eod_mask_loss", "reset_position_ids", "reset_attention_mask"


@dataclass
class TensorPointer:
    """Which pipeline rank holds a tensor. nanotron's own class is used where it is installed."""

    group_rank: int


def build_nanoset_dataloader(
    dataset: BlendDataset,
    sequence_length: int,
    parallel_context: Any,
    input_pp_rank: int,
    output_pp_rank: int,
    micro_batch_size: int,
    dataloader_num_workers: int,
    consumed_train_samples: int = 0,
    dataloader_drop_last: bool = True,
    dataloader_pin_memory: bool = True,
    use_position_ids: bool = False,
    use_doc_masking: bool | None = None,
) -> DataLoader[Arrays]:
    """nanotron's function of this name. `use_doc_masking` follows `use_position_ids` if unset."""
    _check_dataset(dataset, sequence_length)
    stage, data_group = parallel_context.pp_pg.rank(), parallel_context.dp_pg
    collator = _Collator(
        input_pp_rank,
        output_pp_rank,
        stage,
        _context_columns(parallel_context, sequence_length),
        use_position_ids,
        _pointer_class(),
    )
    sampler = _StridedBatches(
        len(dataset),
        micro_batch_size,
        data_group.rank(),
        data_group.size(),
        consumed_train_samples,
        dataloader_drop_last,
    )
    reads = stage in (input_pp_rank, output_pp_rank)
    by_document = use_position_ids if use_doc_masking is None else use_doc_masking
    return _CountingLoader(
        _NanotronDataset(dataset, sampler.first, reads=reads, by_document=by_document),
        batch_sampler=sampler,
        collate_fn=collator,
        num_workers=dataloader_num_workers if reads else 0,
        pin_memory=dataloader_pin_memory and torch.cuda.is_available(),
        worker_init_fn=partial(_seed_worker, data_group.rank()),
    )


class _NanotronDataset(Dataset[Arrays]):
    """Samples of `sequence_length + 1` tokens, or as many empty ones on a middle pipeline rank."""

    def __init__(
        self, blend: BlendDataset, consumed: int, *, reads: bool, by_document: bool
    ) -> None:
        self.blend = blend
        self.consumed_samples = consumed
        self._reads = reads
        self._by_document = by_document

    def __len__(self) -> int:
        return len(self.blend)

    def __getitem__(self, sample: int) -> Arrays:
        if not -len(self) <= sample < len(self):
            raise IndexError(f"sample {sample} is outside 0 to {len(self) - 1}")
        return {key: rows[0] for key, rows in self.__getitems__([sample]).items()}

    def __getitems__(self, samples: Sequence[int]) -> Arrays:
        """A whole batch at once, which is how the collator takes it."""
        if not self._reads:
            return {}
        index = self.blend.index
        if index.all_trained and not self._by_document:
            return {"input_ids": index.read(samples)[0]}
        batch = index.read_with_masks(samples)
        arrays: Arrays = {"input_ids": batch.tokens}
        if self._by_document:
            arrays["positions"] = batch.positions
        if batch.trained is not None:
            arrays["trained"] = batch.trained
        return arrays

    def get_consumption_stats(self) -> dict[str, dict[str, int]]:
        """By each source's path, the tokens that all data-parallel ranks have been handed."""
        index, tokens = self.blend.index, Counter[str]()
        drawn = index.drawn_before(self.consumed_samples)
        for stream, samples in zip(index.streams, drawn, strict=True):
            path = index.catalog.sources[stream.source].paths[0]
            tokens[path] += samples * index.catalog.sequence_length
        return {path: {"tokens": count} for path, count in tokens.items()}


class _StridedBatches:
    """The ranks take single samples in turn. Unless it is dropped, the last round wraps around."""

    def __init__(
        self, total: int, size: int, rank: int, ranks: int, consumed: int, drop_last: bool
    ) -> None:
        check_sampler(total, size, rank, ranks, consumed)
        if repeated := consumed % ranks:
            warnings.warn(
                f"consumed_train_samples is not a multiple of the {ranks} data-parallel ranks, "
                f"so the last {repeated} come again, as in nanotron",
                stacklevel=3,
            )
        self.first, self.round = consumed - repeated, size * ranks
        left = total - self.first
        self._end = self.first + (
            left // self.round * self.round if drop_last else -(-left // ranks) * ranks
        )
        self._total, self._rank, self._ranks = total, rank, ranks

    def __len__(self) -> int:
        return len(range(self.first, self._end, self.round))

    def __iter__(self) -> Iterator[list[int]]:
        for start in range(self.first, self._end, self.round):
            samples = range(start + self._rank, min(start + self.round, self._end), self._ranks)
            yield [sample % self._total for sample in samples]


class _CountingLoader(DataLoader[Arrays]):
    """Counts a batch as it is handed over: workers read well ahead of that."""

    dataset: _NanotronDataset
    batch_sampler: _StridedBatches
    collate_fn: "_Collator"

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.dataset.consumed_samples = consumed = self.batch_sampler.first
        batches: Iterator[Any] = map(
            self.collate_fn, map(self.dataset.__getitems__, self.batch_sampler)
        )
        # Without workers or pinning, torch's iterator does nothing but add a fifth to the time.
        for batch in super().__iter__() if self.num_workers or self.pin_memory else batches:
            consumed += self.batch_sampler.round
            self.dataset.consumed_samples = min(consumed, len(self.dataset))
            yield batch


@dataclass(frozen=True)
class _Collator:
    input_rank: int
    output_rank: int
    stage: int
    columns: slice
    with_positions: bool
    pointer: type

    def __call__(self, rows: Any) -> dict[str, Any]:
        second_input = "position_ids" if self.with_positions else "input_mask"
        batch = {key: self.pointer(self.input_rank) for key in ("input_ids", second_input)}
        batch |= {key: self.pointer(self.output_rank) for key in ("label_ids", "label_mask")}
        if self.stage not in (self.input_rank, self.output_rank):
            return batch
        ids = rows["input_ids"].astype(np.int64)
        arrays = self._inputs(ids, rows) if self.stage == self.input_rank else {}
        arrays |= self._labels(ids, rows) if self.stage == self.output_rank else {}
        # As in nanotron, they are views of one window. Only contiguous ones can be sent on.
        if self.input_rank != self.output_rank:
            arrays = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        return batch | {key: torch.from_numpy(array) for key, array in arrays.items()}

    def _inputs(self, windows: Array, rows: Arrays) -> Arrays:
        ids = windows[:, :-1][:, self.columns]
        if not self.with_positions:
            return {"input_ids": ids, "input_mask": np.ones(ids.shape, np.bool_)}
        if (positions := rows.get("positions")) is None:
            positions = np.tile(np.arange(windows.shape[1], dtype=np.int64), (len(windows), 1))
        # A context rank gets all the positions, as ring attention needs.
        return {"input_ids": ids, "position_ids": positions[:, :-1]}

    def _labels(self, windows: Array, rows: Arrays) -> Arrays:
        ids = windows[:, 1:][:, self.columns]
        mask = np.ones(ids.shape, np.bool_)
        for key in rows.keys() & {"positions", "trained"}:
            mask &= rows[key].astype(np.bool_)[:, 1:][:, self.columns]
        return {"label_ids": ids, "label_mask": mask}


def _check_dataset(dataset: BlendDataset, sequence_length: int) -> None:
    dataset.refuse_pairs("nanotron")
    if sequence_length != (built := dataset.index.catalog.sequence_length):
        raise UsageError(
            f"sequence_length is {sequence_length}, but {dataset.path} was built for {built}",
            "Make the two configs agree.",
        )
    chosen = [name for name in _MEGATRONS_OPTIONS if getattr(dataset, name)]
    if chosen := chosen + ["pad_id"] * (dataset.pad_id is not None):
        raise UsageError(
            f"the dataset's {chosen[0]} has no effect on nanotron's batches",
            "Leave it out, and see use_position_ids and use_doc_masking.",
        )


def _context_columns(parallel_context: Any, length: int) -> slice:
    group = getattr(parallel_context, "cp_pg", None)
    rank, ranks = (group.rank(), group.size()) if group is not None else (0, 1)
    if length % ranks:
        raise UsageError(f"sequence_length {length} does not divide among {ranks} context ranks")
    return slice(rank * length // ranks, (rank + 1) * length // ranks)


def _pointer_class() -> type:
    """nanotron knows a pointer by `isinstance`."""
    try:
        module = importlib.import_module("nanotron.parallel.pipeline_parallel.tensor_pointer")
    except ImportError as error:
        if error.name != "nanotron":
            warnings.warn(f"nanotron's TensorPointer cannot be imported: {error}", stacklevel=3)
        return TensorPointer
    theirs: type = module.TensorPointer
    return theirs


def _seed_worker(data_rank: int, worker: int) -> None:
    """As nanotron does: alike on the tensor and pipeline ranks that share a batch."""
    seed = 2 ** (worker + 1) * 3 ** (data_rank + 1) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
