"""`CriteoBatches`: one rank's batches of one stage."""

import os
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.folder import CriteoFolder, open_folder
from dprep.formats.errors import UsageError
from dprep.loaders.criteo.days import STAGES, newest, stage_spans
from dprep.loaders.criteo.rows import StageRows, Values
from dprep.loaders.criteo.schedule import RankBatches, shares_end_together, shuffled_share
from dprep.loaders.criteo.tensors import Batch, make_batch

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MAX_WORKERS = 1024


class CriteoBatches(IterableDataset[Batch]):
    """Yields batches with `.dense_features`, `.sparse_features` and `.labels`.

    Its length is that of a whole pass. Only the first pass begins at `start_batch`.

        for batch in CriteoBatches("terabyte", "train", 2048, rank=0, world_size=8):
            ...
    """

    def __init__(
        self,
        folder: Folders,
        stage: str,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        start_batch: int = 0,
        drop_last: bool = False,
        multi_hot: bool = False,
        table_sizes: int | Sequence[int] | None = None,
        long_ids: bool = False,
        shuffle_batches: bool = False,
        shuffle_training_set: bool = False,
        seed: int = 0,
        days: Sequence[str] | None = None,
    ) -> None:
        stage = checked_stage(stage)
        if batch_size < 1:
            raise UsageError(f"batch_size={batch_size}: expected 1 or more")
        if not 0 <= rank < world_size:
            raise UsageError(f"rank={rank}: expected 0 to below world_size, which is {world_size}")
        opened = open_folders(folder)
        catalog = newest(opened).catalog
        if table_sizes is None and catalog and catalog.folds_ids:
            table_sizes = catalog.table_sizes
        self._moduli = None if table_sizes is None else checked_sizes(table_sizes)
        self.table_sizes: list[int] | None = catalog.table_sizes if catalog else None
        """The rows that each embedding table needs, if they are known."""
        if self._moduli is not None and not multi_hot:
            self.table_sizes = self._moduli.tolist()
        if multi_hot and len({str(f.catalog.table_sizes) for f in opened if f.catalog}) > 1:
            raise UsageError("the folders' multi-hot ids were drawn from different --table-sizes")
        self._rows = StageRows(stage_spans(opened, stage, days), multi_hot=multi_hot)
        self._multi_hot, self._long_ids = multi_hot, long_ids
        self._shuffle_batches = shuffle_batches
        self._share = (rank, world_size) if shuffle_training_set and stage == "train" else None
        self._seed = seed
        self._begin(epoch=0, at_pass=0)
        self._schedule = RankBatches(len(self._rows), batch_size, rank, world_size, drop_last)
        if self._order is not None:
            if not shares_end_together(self._schedule):
                warnings.warn(
                    "with shuffle_training_set, some ranks get one batch more than others, as in "
                    "torchrec, and may wait for them forever. Change drop_last or batch_size.",
                    stacklevel=2,
                )
            self._schedule = RankBatches(len(self._order), batch_size, drop_last=drop_last)
        if not 0 <= start_batch <= len(self):
            raise UsageError(f"start_batch={start_batch}: expected 0 to {len(self)}")
        if not len(self):
            warnings.warn(
                f"the {len(self._rows):,} rows of {stage} make no batch for each of "
                f"{world_size} ranks",
                stacklevel=2,
            )
        self._start_batch = start_batch
        self._passes = torch.zeros(_MAX_WORKERS, dtype=torch.int64)
        self._epoch = torch.zeros(2, dtype=torch.int64)
        # DataLoader's workers get a fresh copy on every pass, or else keep their first for good.
        if start_batch or shuffle_batches or self._share:
            for shared in (self._passes, self._epoch):
                shared.share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass's shuffles a function of the seed and this number."""
        if not 0 <= epoch < 1 << 32:
            raise UsageError(f"epoch={epoch}: expected 0 to {(1 << 32) - 1}")
        self._epoch[:] = torch.tensor([epoch, int(self._passes[0])])
        self._follow_epoch()

    def _follow_epoch(self) -> None:
        if (wanted := self._epoch.tolist()) != self._begun:
            self._begin(*wanted)

    def _begin(self, epoch: int, at_pass: int) -> None:
        self._begun, self._passes_drawn = [epoch, at_pass], at_pass
        self._state = np.random.RandomState([self._seed, epoch] if epoch else self._seed)
        self._order: Values | None = None  # freed before the next is drawn
        if self._share:
            self._order = shuffled_share(len(self._rows), *self._share, self._state)

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[Batch]:
        self._follow_epoch()
        worker = get_worker_info()
        own = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        passes = int(self._passes[own][0])
        self._passes[own] = passes + 1
        wanted = range(0 if passes else self._start_batch, len(self))[own]
        # A fresh copy replays the shuffles of earlier passes, to bring its generator up to date.
        for _ in range(self._passes_drawn, passes) if self._shuffle_batches else ():
            for number in range(len(self)):
                self._state.permutation(len(self._schedule[number]))
        self._passes_drawn = passes + 1
        # All batches share one generator, so the shuffles of skipped batches are drawn too.
        for number in range(len(self)) if self._shuffle_batches else wanted:
            rows = self._schedule[number]
            order = self._state.permutation(len(rows)) if self._shuffle_batches else slice(None)
            if number in wanted:
                yield self._batch(*(array[order] for array in self._read(rows)))

    def _read(self, rows: range) -> list[Values]:
        if self._order is None:
            return self._rows.read(rows)
        return self._rows.gather(self._order[rows.start : rows.stop])

    def _batch(self, dense: Values, labels: Values, *ids: Values) -> Batch:
        if self._multi_hot:
            values = np.concatenate([feature.ravel() for feature in ids])
        else:
            values = np.ascontiguousarray(ids[0].T)
            if self._moduli is not None:
                values %= self._moduli[:, None]
        return make_batch(
            torch.from_numpy(dense),
            torch.from_numpy(values.astype(np.int64) if self._long_ids else values).flatten(),
            self._rows.widths if self._multi_hot else [1] * SPARSE,
            torch.from_numpy(labels).flatten(),
            offset_type=torch.int64 if self._multi_hot else torch.int32,
        )


def open_folders(folders: Folders) -> list[CriteoFolder]:
    return list(map(open_folder, [folders] if isinstance(folders, str | os.PathLike) else folders))


def checked_stage(stage: str) -> str:
    if stage.lower() not in STAGES:
        raise StageError(f"stage={stage!r}: expected one of {', '.join(STAGES)}")
    return stage.lower()


def checked_sizes(table_sizes: int | Sequence[int]) -> Values:
    sizes = np.array(table_sizes if np.ndim(table_sizes) else [table_sizes] * SPARSE)
    if sizes.shape != (SPARSE,) or sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise UsageError(f"expected {SPARSE} table sizes of 1 or more, found {table_sizes!r}")
    return sizes.astype(np.int64)


class StageError(UsageError, ValueError):
    """Also a `ValueError`, which is what dlrm's `get_dataloader` raises."""
