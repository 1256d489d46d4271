"""Results go to stdout, and everything else to stderr. Users' text is only ever shown as text."""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO, TypeVar

from dprep.formats.base.units import format_size
from dprep.formats.errors import DprepError, harmless
from dprep.preprocess.runner.progress import Progress

AnyReport = TypeVar("AnyReport")

_LOG_SECONDS = 15


def printable(text: str, stream: TextIO | None = None) -> str:
    """With escapes for control characters, and for those that the stream cannot encode."""
    encoding = (stream or sys.stdout).encoding or "utf-8"
    return harmless(text).encode(encoding, "backslashreplace").decode(encoding)


def log(message: str) -> None:
    # A job must not die because nobody reads its progress any more.
    with suppress(OSError):
        print(printable(message, sys.stderr), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Printer:
    """Prints as --json and --quiet ask."""

    as_json: bool = False
    quiet: bool = False
    _warned: set[str] = field(default_factory=set)

    def progress(self) -> Progress:
        if self.quiet:
            return _QuietProgress(self)
        return _BarProgress(self) if sys.stderr.isatty() else _LogProgress(self)

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log(f"warning: {warning}")

    def result(
        self, report: AnyReport, describe: Callable[[AnyReport], str], warnings: Iterable[str] = ()
    ) -> None:
        """`describe` is called only if its text is wanted, since drawing takes time."""
        if self.as_json:
            _show_json(report)
        elif not self.quiet:
            print(printable(describe(report)), flush=True)
        for warning in warnings:
            self.warn(warning)

    def fail(self, error: DprepError) -> None:
        log(f"error: {error}")
        if self.as_json:
            _show_json({"complete": False, "error": error.message, "cure": error.cure})


def _show_json(report: object) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(report)), flush=True)


class _QuietProgress(Progress):
    def __init__(self, printer: Printer) -> None:
        self._printer = printer

    def warn(self, warning: str) -> None:
        self._printer.warn(warning)


class _LogProgress(_QuietProgress):
    """A line now and then, for a log file."""

    def start(self, stage: str, total: int, done: int) -> None:
        self._stage, self._total, self._done, self._done_before = stage, total, done, done
        self._started = self._last_line = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := time.monotonic()) - self._last_line >= _LOG_SECONDS and amount:
            self._last_line = now
            rate = (self._done - self._done_before) / (now - self._started)
            minutes = (self._total - self._done) / rate / 60
            self.note(
                f"{self._stage}: {self._done / self._total:.0%} of {format_size(self._total)}, "
                f"{format_size(rate)}/s, {minutes:,.1f} min left"
            )

    def note(self, message: str) -> None:
        log(message)


class _BarProgress(_LogProgress):
    _bar: Any = None

    def start(self, stage: str, total: int, done: int) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc=stage, total=total, initial=done, unit="B", unit_scale=True, leave=False
        )

    def advance(self, amount: int) -> None:
        self._bar.update(amount)

    def finish(self) -> None:
        self._bar.close()
