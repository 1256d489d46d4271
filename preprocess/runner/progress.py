"""How a running job is heard."""

from collections.abc import Callable


class Progress:
    """Ignores everything. Subclass it to show what you need."""

    def start(self, stage: str, total: int, done: int) -> None:
        """A stage begins with `done` of its `total` bytes already behind it."""

    def advance(self, amount: int) -> None:
        """This many more bytes are done."""

    def finish(self) -> None:
        """The stage has ended, well or not."""

    def note(self, message: str) -> None:
        """Something that should not wait for the summary."""

    def warn(self, warning: str) -> None:
        """One of the report's warnings, known before the work starts."""


class Share:
    """Reports a task's size, which may be an estimate, as its true work gets done."""

    def __init__(self, report: Callable[[int], None], size: int) -> None:
        self._report, self._size, self._done = report, size, 0

    def advance(self, amount: int, total: int) -> None:
        before, self._done = self._done, self._done + amount
        self._report(self._size * self._done // total - self._size * before // total)
