"""Which samples a rank takes."""

from collections.abc import Iterator

from dprep.formats.errors import UsageError


def check_sampler(total: int, micro_batch_size: int, rank: int, ranks: int, consumed: int) -> None:
    if micro_batch_size < 1:
        raise UsageError(f"micro_batch_size is {micro_batch_size}: expected 1 or more")
    if not 0 <= rank < ranks:
        raise UsageError(f"rank is {rank}: expected 0 to {ranks - 1}, below world_size")
    if not 0 <= consumed <= total:
        raise UsageError(f"consumed_samples is {consumed}: expected 0 to {total}")


class RankSampler:
    """Contiguous micro-batches, taken by the ranks in turn. An incomplete last round is dropped.

    The ranks together always take the next samples in order. So one integer, the samples
    consumed by all ranks, resumes a run at any world size.
    """

    def __init__(
        self,
        total_samples: int,
        micro_batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        consumed_samples: int = 0,
    ) -> None:
        check_sampler(total_samples, micro_batch_size, rank, world_size, consumed_samples)
        self.total_samples = total_samples
        self.micro_batch_size = micro_batch_size
        self.rank = rank
        self.world_size = world_size
        self.consumed_samples = consumed_samples

    def __len__(self) -> int:
        left = self.total_samples - self.consumed_samples
        return left // (self.micro_batch_size * self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        size = self.micro_batch_size
        first, step = self.consumed_samples + self.rank * size, size * self.world_size
        for start in range(first, first + len(self) * step, step):
            yield list(range(start, start + size))
