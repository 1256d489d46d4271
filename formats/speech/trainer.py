"""How long a config's `trainer` runs, to tell whether a plan lasts that long."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from dprep.formats.errors import ConfigError
from dprep.formats.speech.values import Setting

_LIMIT = "limit_train_batches"
_KEYS = "max_steps", "max_epochs", _LIMIT, "accumulate_grad_batches"


@dataclass(frozen=True)
class TrainerLength:
    max_batches: int | None
    max_epochs: int | None
    limit: int | float
    """The batches in one of Lightning's epochs, or as a float their share of the plan."""
    limit_override: str
    """What sets `limit_train_batches`, up to its `=`."""

    @classmethod
    def read(cls, find: Callable[[], Setting | None]) -> "TrainerLength | None":
        """None if it is absent or unreadable: these keys are Lightning's to refuse."""
        with suppress(ConfigError, OverflowError):
            if trainer := find():
                entries = {k: n for k, n in trainer.entries().items() if k in _KEYS and n.is_set}
                found = {key: node.real() for key, node in entries.items() if node.real() > 0}
                limit = found.get(_LIMIT, 1.0)
                is_count = limit > 1 or (_LIMIT in found and isinstance(entries[_LIMIT].value, int))
                batches = found.get("max_steps", 0) * found.get("accumulate_grad_batches", 1)
                return cls(
                    max_batches=int(batches) or None,
                    max_epochs=int(found.get("max_epochs", 0)) or None,
                    limit=int(limit) if is_count else limit,
                    limit_override=trainer.override(_LIMIT, ""),
                )
        return None

    def epoch(self, steps: int) -> int:
        """The batches in one of Lightning's epochs, from a loader of so many."""
        return self.limit if isinstance(self.limit, int) else max(1, int(self.limit * steps))

    def batches(self, steps: int) -> int:
        """In the whole run, or 0 if it has no end."""
        by_epochs = self.max_epochs and self.max_epochs * self.epoch(steps)
        return min(filter(None, (self.max_batches, by_epochs)), default=0)
