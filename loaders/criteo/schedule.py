"""Which rows go into which rank's batches, as in torchrec. No file is touched here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

_BLOCK = 1 << 20


@dataclass(frozen=True)
class RankBatches:
    """The rows of one rank's batches. Ranks take turns, and share the leftover rows evenly."""

    rows: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False

    @property
    def full_rounds(self) -> int:
        rounds, left = divmod(self.rows, self.batch_size * self.world_size)
        # Leftover rows join the previous round if there are fewer of them than ranks.
        joins = not self.drop_last and 0 < left < self.world_size
        return max(0, rounds - joins)

    def __len__(self) -> int:
        left = self.rows - self.full_rounds * self.batch_size * self.world_size
        return self.full_rounds + (not self.drop_last and left >= self.world_size)

    def __getitem__(self, batch: int) -> range:
        if not 0 <= batch < len(self):
            raise IndexError(f"there is no batch {batch}: there are {len(self)}, counted from 0")
        round_rows = self.batch_size * self.world_size
        start = batch * round_rows
        stop = start + round_rows if batch < self.full_rounds else self.rows
        return _rank_rows(range(start, stop), self.rank, self.world_size)


def _rank_rows(rows: range, rank: int, world_size: int) -> range:
    """A rank's block of the rows. The low ranks take one more where they do not divide."""
    each, more = divmod(len(rows), world_size)
    return rows[rank * each + min(rank, more) : (rank + 1) * each + min(rank + 1, more)]


def shares_end_together(job: RankBatches) -> bool:
    """Whether the ranks have equally many batches if each batches its own block of the rows."""
    shares = job.rows // job.world_size, -(-job.rows // job.world_size)
    least, most = (RankBatches(rows, job.batch_size, drop_last=job.drop_last) for rows in shares)
    return len(least) == len(most)


def shuffled_share(
    rows: int, rank: int, world_size: int, state: np.random.RandomState
) -> npt.NDArray[Any]:
    """The rows of a rank, in order, when row i moves to place `state.permutation(rows)[i]`."""
    places: npt.NDArray[Any] = np.arange(rows, dtype=np.uint32 if rows <= 1 << 32 else np.uint64)
    state.shuffle(places)
    own = _rank_rows(range(rows), rank, world_size)
    order = np.empty(len(own), places.dtype)
    for start in range(0, rows, _BLOCK):
        block = places[start : start + _BLOCK]
        mine = np.flatnonzero((own.start <= block) & (block < own.stop))
        order[block[mine] - own.start] = start + mine
    return order
