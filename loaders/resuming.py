"""What the trainers' loaders share for resuming. It imports neither of Lightning's two packages."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from dprep.formats.errors import UsageError, extra_needed
from dprep.loaders.arrays import Blend

with extra_needed("torch"):
    from torch.utils.data import DistributedSampler

Index = TypeVar("Index")


def check_continues(data: Blend[Any], key: str, consumed: int) -> None:
    """A checkpoint of another blend will do if this one continues it."""
    if key == data.order_key:
        return
    if data.source or (shared := data.index.catalog.samples_shared_with(key)) is None:
        raise UsageError(
            f"the checkpoint was trained on blend {key}, "
            f"and this is {data.order_key}, whose order is another",
            "Resume with that blend or one that continues it, or load only the weights.",
        )
    if consumed > shared:
        raise UsageError(
            f"the checkpoint has consumed {consumed:,} samples of blend {key}, "
            f"and this blend has only the first {shared:,} in common with it",
            "Resume from an earlier checkpoint, or continue from a later `after_step`.",
        )


def last_batch_ends_epoch(trainer: Any) -> bool:
    """Before 2.5, Lightning resumes a checkpoint of an epoch's last batch within that epoch."""
    return bool(trainer) and hasattr(trainer.fit_loop, "restarted_mid_epoch")


class ResumingSampler(DistributedSampler[Index]):
    """Its base class tells Lightning that the data is already sharded among the ranks.

    `length` must count what lies behind a checkpoint too, since Lightning carries on counting.
    """

    def __init__(
        self, rest: Callable[[], Iterable[Index]], length: Callable[[], int], shuffle: bool = False
    ) -> None:
        self._rest, self._length, self.shuffle = rest, length, shuffle

    def __iter__(self) -> Iterator[Index]:
        # A generator, because torch makes iterators that it never uses.
        yield from self._rest()

    def __len__(self) -> int:
        return self._length()


class ResumableDataModule:
    """A mixin that counts what the model has been given, and resumes from that."""

    trainer: Any
    _counted_for: object = None

    def setup(self, stage: str | None = None) -> None:
        # Another trainer starts afresh, unless its checkpoint, which is loaded next, says not to.
        if stage == "fit" and self._counted_for not in (None, self.trainer):
            self._reset()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # Counted here, where a batch reaches the model: workers read well ahead of that.
        if self.trainer and self.trainer.training:
            self._count_batch()
            self._counted_for = self.trainer
        return batch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.trainer or self.trainer.state.fn in (None, "fit"):
            self._resume(state_dict)

    def _rank_and_size(self) -> tuple[int, int]:
        """The data-parallel rank and size: under model parallelism, not the global ones."""
        given = (self.trainer and self.trainer.distributed_sampler_kwargs) or {}
        return given.get("rank", 0), given.get("num_replicas", 1)

    def _reset(self) -> None:
        raise NotImplementedError

    def _count_batch(self) -> None:
        raise NotImplementedError

    def _resume(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError
